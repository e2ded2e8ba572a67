"""Plain data to typed config dataclasses, with a message that names the key when it does not fit."""

import dataclasses
import difflib
import math
import re
import types
from collections.abc import Iterable
from decimal import Decimal
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from olmo_train.base.errors import UserError, hide_secrets, redact, require
from olmo_train.config.variables import Reference, Secret

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", type(None): "null"}
_URL_PATH = re.compile(r"(https?://[^/\s'\"]+)/[^\s'\"]+", re.IGNORECASE)
_field_types = cache(get_type_hints)


def convert(kind: Any, value: Any, key: str = "") -> Any:
    """Return `value` as an instance of the type `kind`."""
    if kind is Any:
        return _plain_data(value, key)

    is_union = get_origin(kind) in (Union, types.UnionType)
    options = get_args(kind) if is_union else (kind,)
    spells_none = str not in options and isinstance(value, str) and value.lower() == "none"
    if type(None) in options and (value is None or spells_none):
        return None

    for option in options:
        if dataclasses.is_dataclass(option) and isinstance(value, dict | None):
            return _section(option, value or {}, f"{key}." if key else "")
        if get_origin(option) is dict and isinstance(value, dict | None):
            _, item_kind = get_args(option)
            return {name: convert(item_kind, item, f"{key}.{name}") for name, item in (value or {}).items()}
        if get_origin(option) is list and isinstance(value, list | tuple | str | None):
            [item_kind] = get_args(option)
            items = [value] if isinstance(value, str) else value or []
            return [convert(item_kind, item, f"{key}[{index}]") for index, item in enumerate(items)]
        if isinstance(value, str | int | float):
            try:
                return _scalar(option, value)
            except (ValueError, ArithmeticError, KeyError):
                continue

    shown = value.reference if isinstance(value, Secret) else redact(hide_secrets(repr(value)))
    shown = _URL_PATH.sub(r"\1/...", shown)  # A URL in the wrong place may be a webhook's, whose path is its secret.
    raise UserError(f"{key} must be {' or '.join(map(_describe, options))}, not {shown:.80}")


def _plain_data(value: Any, key: str) -> Any:
    if isinstance(value, dict):
        return convert(dict[str, Any], value, key)
    if isinstance(value, list | tuple):
        return convert(list[Any], value, key)
    require(isinstance(value, str | int | float | None), f"{key} must be plain data, not a {type(value).__name__}")
    return value


def guess_type(text: str) -> Any:
    """Return the number or the boolean that `text` spells, or else the text: for a value whose key has no type."""
    if text.lower() in ("true", "false"):
        return _scalar(bool, text)
    if re.fullmatch(r"[+-]?(0|[1-9][\d_]*)", text):
        return int(text.replace("_", ""))
    is_number = re.fullmatch(r"[+-]?(\d*\.\d+|\d+\.|\d+(?=e))(e[+-]?\d{1,2})?", text, re.IGNORECASE)
    return float(text) if is_number else text


def _scalar(kind: Any, value: str | float) -> Any:
    text = str(value).strip().lower()
    if kind is str:
        return value if isinstance(value, str) and isinstance(value, Secret | Reference) else str(value)
    if kind is bool:
        return _BOOLEANS[text]
    if get_origin(kind) is Literal and text in get_args(kind):
        return text
    if kind is float and math.isfinite(float(text)):
        return float(text)
    if kind is int:
        number = Decimal(text)  # It reads 2e3 exactly, however large.
        if abs(number) < 2**64 and number == int(number):
            return int(number)
    raise ValueError(value)


def _section(kind: Any, values: dict[str, Any], prefix: str) -> Any:
    fields = _field_types(kind)
    for name in values:
        if name not in fields:
            raise UserError(unknown_key(prefix, name, fields, elsewhere=_nested_keys(kind, prefix)))

    for field in dataclasses.fields(kind):
        optional = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        require(optional or field.name in values, f"{prefix}{field.name} is missing from the config")
    return kind(**{name: convert(fields[name], value, prefix + name) for name, value in values.items()})


def _nested_keys(kind: Any, prefix: str) -> Iterable[str]:
    for name, inner in _field_types(kind).items():
        yield prefix + name
        if dataclasses.is_dataclass(inner):
            yield from _nested_keys(inner, f"{prefix}{name}.")


def unknown_key(prefix: str, name: str, known: Iterable[str], elsewhere: Iterable[str] = ()) -> str:
    """Return the message for a key that does not exist. It suggests one of another section, or a similar one."""
    known = list(known)
    nearest = [key for key in elsewhere if key.endswith(f".{name}")]
    nearest += [prefix + key for key in difflib.get_close_matches(name.lower(), known, n=1)]
    hint = f"did you mean {nearest[0]}?" if nearest else f"the keys here are {', '.join(known)}"
    return f"unknown key {prefix}{name}; {hint}"


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(get_args(kind))
    if get_origin(kind) is list:
        return "a list"
    return _NAMES.get(kind, "a mapping of keys")


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested mappings as one, with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the dotted keys whose values differ, each with its old and its new value."""
    old = flatten(old)
    new = flatten(new)
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
