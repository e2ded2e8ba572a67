"""Builds a plug-in's object from a config entry of the form `{name: ..., option: ...}`."""

import copy
import inspect
from typing import Any

from olmo_train.base.registry import lookup, require_signature
from olmo_train.config.schema import convert

_SCALARS = {"int": int, "float": float, "bool": bool, "str": str}


def construct(kind: str, entry: dict[str, Any], **given: Any) -> Any:
    """Call the class that `entry` names, with the entry's other keys and with `given`.

    An option whose parameter is annotated as a number, a bool or a str is converted, as a config key is.
    """
    options = copy.deepcopy(entry)
    name = options.pop("name").strip().lower()
    make = lookup(kind, name)
    require_signature(f"the {kind} {name!r}", make, **given | options)

    for key, parameter in inspect.signature(make).parameters.items():
        # Under `from __future__ import annotations`, an annotation is text.
        scalar = _SCALARS.get(getattr(parameter.annotation, "__name__", str(parameter.annotation)))
        if scalar and key in options:
            options[key] = convert(scalar, options[key], f"{key} of the {kind} {name!r}")
    return make(**given | options)
