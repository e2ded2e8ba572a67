"""Lengths of training, written as steps (`1000`), tokens (`50e9T`), epochs (`2ep`) or by the model's size (`2xC`)."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

from olmo_train.base.errors import UserError, require

TOKENS_PER_PARAMETER = 20  # The C is for Chinchilla, whose compute-optimal runs had about this many.
_SPAN = re.compile(r"(\d+\.?\d*|\.\d+)(e\+?\d{1,2})?\s*(t|ep|xc|)")
_UNITS = {"": "steps", "t": "tokens", "ep": "epochs", "xc": "xC"}
_FORMS = {
    "steps": "steps (1000)",
    "tokens": "tokens (50e9T)",
    "epochs": "epochs (2ep)",
    "xC": f"multiples of {TOKENS_PER_PARAMETER} tokens a parameter (2xC)",
}


class Span(NamedTuple):
    amount: Fraction
    unit: str


def parse_span(value: int | str, key: str = "a length", units: str = "steps, tokens, epochs, xC") -> Span:
    match = _SPAN.fullmatch(str(value).strip().lower().replace("_", "").replace("×", "x"))
    if not match or _UNITS[match[3]] not in units:
        forms = " or ".join(_FORMS[unit] for unit in units.split(", "))
        raise UserError(f"{key} must be in {forms}, not {value!r}")

    digits, exponent, suffix = match.groups(default="")
    span = Span(Fraction(digits + exponent), _UNITS[suffix])
    require(
        span.unit != "tokens" or not 0 < span.amount < 50,
        f"{key}: the T in {value!r} means tokens, not trillions; for trillions write {digits}e12T",
    )
    may_be_fractional = span.unit in ("epochs", "xC")
    is_whole = span.amount.denominator == 1
    require(is_whole or may_be_fractional, f"{key} must be a whole number of {span.unit}, not {value!r}")
    return span


def tokens_for(multiple: Fraction, parameters: int) -> int:
    """Returns the tokens that `multiple`xC stands for."""
    return math.ceil(multiple * TOKENS_PER_PARAMETER * parameters)


def parse_tokens(value: int | str, key: str = "a token count") -> int:
    """Returns a token count. It can be nothing else, so a plain number needs no T."""
    return value if isinstance(value, int) else int(parse_span(value, key, "tokens").amount)
