"""Errors that the user can act on, and the filter that keeps secrets out of what is shown."""

import re

_URL_USER = re.compile(r"(?<=://)[^/\s@]+@")
_URL_QUERY = re.compile(r"(/[^\s?/]*)\?[^\s=]+=[^\s'\"]*")


def redact(text: str) -> str:
    """Drops the password and the query (a presigned URL's signature) from every URL in `text`."""
    return _URL_QUERY.sub(r"\1", _URL_USER.sub("", text))


class UserError(Exception):
    """A problem whose message names its cause. The command line prints it alone and exits 2."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_positive(section: str, config: object, *names: str, or_zero: bool = False) -> None:
    """Checks those of the named fields that hold a number."""
    for name in names:
        value = getattr(config, name)
        if isinstance(value, int | float) and (value < 0 or (value == 0 and not or_zero)):
            raise UserError(f"{section}.{name} must be {'0 or more' if or_zero else 'above 0'}, not {value}")
