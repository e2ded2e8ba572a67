"""Checks that a template drops no part of a conversation, as it does with fields it does not know.

Each text gets a unique mark, the marked conversation is rendered, and every mark must be in the
result.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from olmo_train.data.chat.answers import END_THINK, THINK, AnswerFinder
from olmo_train.data.chat.conversation import (
    REASONING_FIELDS,
    BadChatError,
    Chat,
    Message,
    function_of,
    is_empty,
    with_function,
)
from olmo_train.data.chat.messages import TOOL_ROLES
from olmo_train.data.chat.template import ChatTemplate

_ROLES = ("system", "developer", "user", "assistant", *TOOL_ROLES)
# These identify a message and say nothing to a model, so a template need not spell them.
_BOOKKEEPING = {
    "id",
    "message_id",
    "tool_call_id",
    "tool_call_ids",
    "call_id",
    "index",
    "timestamp",
    "metadata",
}
# Digits, which survive whatever a template does to a text: JSON's escapes, trimming, or another
# letter case.
_MARK = "907153846{:07d}"
_MARKS = re.compile(r"907153846(\d{7})")


class _Marks:
    """Hands out marks, and remembers what each stands for."""

    def __init__(self) -> None:
        # For each mark: a description, and the field that --ignore-field could drop.
        self.meanings: list[tuple[str, str | None]] = []

    def new(self, what: str, field: str | None = None) -> str:
        self.meanings.append((what, field))
        return _MARK.format(len(self.meanings) - 1)

    def missing_from(self, text: str) -> list[tuple[str, str | None]]:
        found = {int(number) for number in _MARKS.findall(text)}
        return [meaning for number, meaning in enumerate(self.meanings) if number not in found]


def _fields_to_render(message: Message, is_learnt: bool) -> Iterator[str]:
    """Yield the fields that must be rendered, apart from the role, the content and the calls."""
    role = message["role"]
    for field in message:
        if field in ("role", "content", "tool_calls", *_BOOKKEEPING):
            continue
        if field == "name" and role in TOOL_ROLES:
            continue  # The call has the tool's name.
        if field in REASONING_FIELDS and role == "assistant" and not is_learnt:
            continue  # An answer that is only context may lose its reasoning.
        yield field


def _marked_call(call: dict[str, Any], what: str, marks: _Marks) -> dict[str, Any]:
    function = function_of(call)
    changes: dict[str, object] = {"name": function["name"] + marks.new(what)}
    for key in ("arguments", "parameters"):
        arguments = function.get(key)
        if is_empty(arguments):
            continue
        mark = marks.new(f"the {key!r} of {what}")
        if isinstance(arguments, dict):
            changes[key] = arguments | {mark: mark}
        else:
            changes[key] = f"{arguments}{mark}"
    return with_function(call, **changes)


def _marked_message(message: Message, name: str, is_learnt: bool, marks: _Marks) -> Message:
    marked = dict(message)
    if content := message["content"]:
        thought, has_thought, _ = content.partition(END_THINK)
        if is_learnt and has_thought and thought.replace(THINK, "").strip():
            mark = marks.new(f"the thought in the 'content' of {name}")
            content = content.replace(END_THINK, mark + END_THINK, 1)
        mark = marks.new(f"the 'content' of {name}, whose role is {message['role']!r}")
        marked["content"] = content + mark

    calls = message.get("tool_calls", [])
    if calls:
        marked["tool_calls"] = [
            _marked_call(call, f"call {number} in the 'tool_calls' of {name}", marks)
            for number, call in enumerate(calls, 1)
        ]

    for field in _fields_to_render(message, is_learnt):
        if isinstance(message[field], str):
            marked[field] = message[field] + marks.new(f"the {field!r} of {name}", field)
    return marked


def _marked(chat: Chat, marks: _Marks) -> Chat:
    """Mark the conversation up to its last answer. What follows that is not trained on."""
    messages = list(chat.messages)
    learnt = set(chat.learnt)
    for turn in range(chat.learnt[-1] + 1):
        name = f"its message {turn + 1}"
        messages[turn] = _marked_message(messages[turn], name, turn in learnt, marks)

    tools = []
    for tool in chat.tools or []:
        name = str(function_of(tool).get("name", ""))
        tools.append(with_function(tool, name=name + marks.new("its 'tools'", "tools")))
    return replace(chat, messages=messages, tools=tools or None)


def _require_other_values_used(template: ChatTemplate, chat: Chat) -> None:
    """Check the fields that are not text and so take no mark: removing one must change the text."""
    learnt = set(chat.learnt)
    first_turns: dict[str, int] = {}
    for turn, message in enumerate(chat.messages):
        for field in _fields_to_render(message, turn in learnt):
            if not isinstance(message[field], str):
                first_turns.setdefault(field, turn)

    for field, turn in first_turns.items():
        without = [{key: value for key, value in message.items() if key != field} for message in chat.messages]
        if template.render(chat.with_messages(without)) == template.render(chat):
            raise BadChatError(f"the chat template leaves out the {field!r} of its message {turn + 1}", field)


def require_known_names(template: ChatTemplate, chat: Chat) -> None:
    """Refuse a role or a variable that is probably misspelled."""
    for number, message in enumerate(chat.messages, 1):
        role = message["role"]
        if role not in _ROLES and not template.names_role(role):
            raise BadChatError(
                f"its message {number} has the role {role!r:.50}, which is none of {', '.join(_ROLES)}, "
                "and which the chat template does not name"
            )
    for name in chat.variables:
        if not template.has_variable(name):
            field = "documents" if name == "documents" else "chat_template_kwargs"
            raise BadChatError(f"its {field!r} sets {name!r:.50}, for which the chat template has no use", field)


def require_all_used(template: ChatTemplate, chat: Chat) -> None:
    """Refuse a conversation of which the template would leave something out, and name it."""
    marks = _Marks()
    marked = _marked(chat, marks)
    missing = marks.missing_from(template.render(marked))
    if missing:
        # Earlier reasoning is in the example of its own turn.
        examples = AnswerFinder(template).examples(marked)
        missing = marks.missing_from("\n".join(example.text for example in examples))
    if missing:
        named = list(dict.fromkeys(what for what, _ in missing))[:4]
        raise BadChatError(f"the chat template leaves out {'; and '.join(named)}", field=missing[0][1])
    _require_other_values_used(template, chat)
