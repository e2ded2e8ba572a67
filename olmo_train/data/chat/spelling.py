"""Renders a conversation as examples, with its tool data in whichever form its template reads."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from olmo_train.data.chat.answers import AnswerFinder, RenderedExample
from olmo_train.data.chat.conversation import (
    BadChatError,
    Chat,
    function_of,
    is_empty,
    with_function,
)
from olmo_train.data.chat.coverage import require_all_used, require_known_names
from olmo_train.data.chat.messages import TOOL_ROLES, parsed
from olmo_train.data.chat.template import ChatTemplate


def _with_arguments(call: dict[str, Any], as_text: bool, number: int) -> dict[str, Any]:
    """Return a call with its arguments as JSON text, or as an object."""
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
    """Return a tool or a call in both forms at once: flat, and nested under `function`."""
    function = function_of(call)
    return function | call | {"type": "function", "function": function}


def _forms(template: ChatTemplate, chat: Chat) -> Iterator[Chat]:
    """Yield the conversation as it was written, then in the other forms that templates expect."""
    messages = [dict(message) for message in chat.messages]
    for number, message in enumerate(messages, 1):
        if calls := message.get("tool_calls"):
            as_text = template.wants_arguments_as_text
            message["tool_calls"] = [_with_arguments(call, as_text, number) for call in calls]
    yield chat.with_messages(messages)

    # Each change stays in the forms that follow it.
    for message in messages:
        role = message["role"]
        for synonyms in (TOOL_ROLES, ("developer", "system")):
            if role in synonyms and not template.names_role(role):
                message["role"] = next(filter(template.names_role, synonyms), role)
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


def spell(template: ChatTemplate, chat: Chat) -> list[RenderedExample]:
    """Return a conversation's examples, or refuse it if the template would drop a part of it.

    A conversation with no answer to learn has none.
    """
    require_known_names(template, chat)
    if not chat.learnt:
        return []

    errors = []
    for form in _forms(template, chat):
        try:
            require_all_used(template, form)
            return AnswerFinder(template).examples(form)
        except BadChatError as error:
            errors.append(error)
    raise errors[0]
