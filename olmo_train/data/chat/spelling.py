"""Turns a conversation into examples, in whichever of the usual spellings of tool data its template reads."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from olmo_train.data.chat.answers import AnswerFinder, Example
from olmo_train.data.chat.conversation import BadChatError, Chat, function_of, is_empty, with_function
from olmo_train.data.chat.coverage import require_all_used, require_known_names
from olmo_train.data.chat.messages import TOOL_ROLES, parsed
from olmo_train.data.chat.template import ChatTemplate


def _with_arguments(call: dict[str, Any], as_text: bool, number: int) -> dict[str, Any]:
    """Returns a call with its arguments as JSON text, or as an object."""
    function = function_of(call)
    if "arguments" not in function:
        return call
    given = {} if is_empty(function["arguments"]) else function["arguments"]
    if as_text:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, default=str)
        return with_function(call, arguments=text)

    arguments = parsed(parsed(given))  # Some files encode the text once more.
    if not isinstance(arguments, dict):
        raise BadChatError(f"its message {number} has a call whose 'arguments' are not a JSON object")
    return with_function(call, arguments=arguments)


def _nested(call: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool or a call in both of its forms at once: with its name under `function`, and without."""
    function = function_of(call)
    return function | call | {"type": "function", "function": function}


def _spellings(template: ChatTemplate, chat: Chat) -> Iterator[Chat]:
    """Yields the conversation as it was written, and then in the other ways in which templates want the same."""
    messages = [dict(message) for message in chat.messages]
    for number, message in enumerate(messages, 1):
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [_with_arguments(call, template.wants_arguments_as_text, number) for call in calls]
    yield chat.with_messages(messages)

    # Each change stays in the spellings that follow it.
    roles = {role: names for names in (TOOL_ROLES, ("developer", "system")) for role in names}
    for message in messages:
        role = message["role"]
        if role in roles and not template.names_role(role):
            message["role"] = next(filter(template.names_role, roles[role]), role)
    yield chat.with_messages(messages)

    calling = [message for message in messages if "tool_calls" in message]
    if not (calling or chat.tools):
        return
    for message in calling:
        message["tool_calls"] = [_nested(call) for call in message["tool_calls"]]
    yield chat.with_messages(messages)

    if chat.tools:
        wrapped = [{"type": "function", "function": function_of(tool)} for tool in chat.tools]
        yield replace(chat, messages=messages, tools=wrapped)

    for message in calling:
        message["content"] = message["content"] or None
    yield chat.with_messages(messages)


def spell(template: ChatTemplate, chat: Chat) -> list[Example]:
    """Returns the examples of a conversation, which hold all that it says, or refuses it.

    A conversation with no answer to learn has none.
    """
    require_known_names(template, chat)
    if not chat.learnt:
        return []

    errors = []
    for spelling in _spellings(template, chat):
        try:
            require_all_used(template, spelling)
            return AnswerFinder(template).examples(spelling)
        except BadChatError as error:
            errors.append(error)
    raise errors[0]
