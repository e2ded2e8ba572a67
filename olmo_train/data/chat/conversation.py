"""A conversation, in the one form that every kind of record is read into."""

from dataclasses import dataclass, field, replace
from typing import Any

# A `role`, and text as its `content`. An assistant's may have reasoning and `tool_calls`.
Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class BadChatError(Exception):
    """A conversation cannot be used. The message is printed after the file's name and the line."""

    def __init__(self, message: str, field: str | None = None) -> None:
        """Create the error. `field` names a field that the user could ignore to get past it."""
        if field:
            message += f" (--ignore-field {field} goes on without it)"
        super().__init__(message)


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    learnt: tuple[int, ...] = ()  # the messages that count in the loss, by index
    tools: list[dict[str, Any]] | None = None
    # The template's own variables, such as enable_thinking.
    variables: dict[str, Any] = field(default_factory=dict)

    def with_messages(self, messages: list[Message]) -> "Chat":
        return replace(self, messages=messages)


def is_empty(value: object) -> bool:
    """Return whether a field has no content. In a table, every record has every column."""
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Return the named part of a tool or a call. OpenAI's form nests it under `function`."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: dict[str, Any], **changes: object) -> dict[str, Any]:
    """Return a tool or a call with changes to its name or its arguments."""
    function = function_of(call)
    if function is call:
        return call | changes

    # It may have both the flat and the nested form at once.
    repeated = {key: value for key, value in changes.items() if key in call}
    return call | repeated | {"function": function | changes}
