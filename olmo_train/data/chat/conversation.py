"""A conversation, in the one form that every kind of record is read into."""

from dataclasses import dataclass, field, replace
from typing import Any

# It has a `role` and a text as its `content`. An assistant's may have reasoning, and a list of `tool_calls`.
Message = dict[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class BadChatError(Exception):
    """Its text is about one conversation, and follows the name of the file and the line."""

    def __init__(self, message: str, field: str | None = None) -> None:
        """`field` is one without which the record would do."""
        super().__init__(message + (f" (--ignore-field {field} goes on without it)" if field else ""))


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    learnt: tuple[int, ...] = ()  # the messages that count in the loss, by index
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as enable_thinking

    def with_messages(self, messages: list[Message]) -> "Chat":
        return replace(self, messages=messages)


def is_empty(value: object) -> bool:
    """Returns whether a field says nothing. A table gives every record all the fields that any has."""
    return value is None or value in ([], {}) or (isinstance(value, str) and not value.strip())


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a tool, or of a call, that has its name. OpenAI's form has it under `function`."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_function(call: dict[str, Any], **changes: object) -> dict[str, Any]:
    """Returns a tool or a call with changes to that part."""
    function = function_of(call)
    if function is call:
        return call | changes
    repeated = {key: value for key, value in changes.items() if key in call}  # It may have both forms at once.
    return call | repeated | {"function": function | changes}
