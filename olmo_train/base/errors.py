"""Errors that the user can act on, and filters that keep secrets and terminal codes out of text."""

import re

# A path may hold a space, so only a line's end or the next URL ends it.
_IN_URL = r"(?:(?!://)[^\n?])"
# Up to the host's @. A password that was not percent-encoded may hold any character, and is told
# from a port.
_URL_USER = re.compile(r"(?<=://)(?:[^/?\s:@[]*:(?!\d*(?:[/?\s:,;)'\"]|$))(?:(?!://)[^\n@])*@)?(?:[^/?\s]*@)?")
# In an s3://, gs:// or hf:// name, ? is a wildcard or a letter. urllib3's messages give a URL
# without its host.
_URL_QUERY = re.compile(
    rf"((?:(?<!s3|gs|hf)://|with url: /){_IN_URL}*)\?\S*[^\s'\":;,)\]]",
    re.IGNORECASE,
)
_STORE_SIGNATURE = re.compile(
    rf"((?:s3|gs|hf)://{_IN_URL}*)\?\S*(?:Signature|token)=[^\s'\"]*",
    re.IGNORECASE,
)
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")
_CONTROL_OR_LINE_BREAK = re.compile(r"[\0-\x1f\x7f-\x9f\u2028\u2029]")
_SHORTEST_HIDDEN = 8  # A shorter value would be found inside ordinary words.
# Each value that a config took from the environment, and its reference.
_secrets: dict[str, str] = {}


def remember_secret(value: str, reference: str) -> None:
    """Make every later message of this process show `reference` in place of `value`."""
    if len(value) >= _SHORTEST_HIDDEN:
        _secrets[value] = reference


def hide_secrets(text: str) -> str:
    """Return `text` with a reference in place of each remembered secret."""
    for value in sorted(_secrets, key=len, reverse=True):
        text = text.replace(value, _secrets[value])
    return text


def on_one_line(text: str) -> str:
    """Return `text` with its line breaks and other control characters spelled out."""
    return _CONTROL_OR_LINE_BREAK.sub(
        lambda match: match[0].encode("unicode_escape").decode(),
        text,
    )


def redact(text: str) -> str:
    """Remove the user, the password and the query (a token, or a signature) from each URL."""
    text = _URL_USER.sub("", text)
    text = _URL_QUERY.sub(r"\1", text)
    return _STORE_SIGNATURE.sub(r"\1", text)


def escape_controls(text: str) -> str:
    """Escape the characters that a terminal would obey. Tabs and newlines stay."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class UserError(Exception):
    """A problem whose message names its cause. The command line prints it alone and exits 2."""

    def __init__(self, message: str) -> None:
        super().__init__(escape_controls(redact(hide_secrets(message))))


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_positive(section: str, config: object, *names: str, or_zero: bool = False) -> None:
    """Refuse a number below 0, or 0 itself unless `or_zero`, in any of the named fields."""
    for name in names:
        value = getattr(config, name)
        if isinstance(value, int | float) and (value < 0 or (value == 0 and not or_zero)):
            bound = "0 or more" if or_zero else "above 0"
            raise UserError(f"{section}.{name} must be {bound}, not {value}")


def require_at_most(section: str, config: object, limits: dict[str, int]) -> None:
    """Refuse a number above its limit in any of the fields in `limits`."""
    for name, limit in limits.items():
        value = getattr(config, name)
        if isinstance(value, int | float) and value > limit:
            raise UserError(f"{section}.{name} is {value:,.0f}, above the limit of {limit:,}")
