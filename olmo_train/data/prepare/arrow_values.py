"""Turns a value of a Parquet or Arrow file back into the JSON value that it was made from."""

import json
from contextlib import suppress
from typing import Any


def as_written(value: Any, arrow_type: Any) -> Any:
    """Return a value as JSON had it: parse Arrow's JSON type, and drop the nulls that pad structs."""
    if isinstance(value, str):
        if getattr(arrow_type, "extension_name", None) == "arrow.json":
            with suppress(ValueError, RecursionError):
                return json.loads(value)
        return value

    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    if isinstance(value, dict):
        present = {key: item for key, item in value.items() if item is not None}
        return {key: as_written(item, arrow_type.field(key).type) for key, item in present.items()}
    if isinstance(value, list) and hasattr(arrow_type, "item_type"):  # A map is a list of pairs.
        return {key: as_written(item, arrow_type.item_type) for key, item in value}
    if isinstance(value, list):
        return [as_written(item, arrow_type.value_type) for item in value]
    return value
