"""Reads one message of a record: its role, its text, its tool calls, and whether it is to be learnt."""

import json
from collections.abc import Collection
from typing import Any

from olmo_train.data.chat.conversation import (
    REASONING_FIELDS,
    BadChatError,
    Message,
    function_of,
    is_empty,
)

_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_CALLING_ROLES = ("function_call", "tool_call")  # Such a turn's text is the JSON of its calls.
_ROLES = {
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "ai", *_CALLING_ROLES], "assistant"),
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
}
TOOL_ROLES = ("tool", "environment", "ipython")
_TEXT_PARTS = ("text", "input_text", "output_text")
# The fields that say whether a message is learnt, each with the value that means yes.
_FLAGS = {
    "weight": True,
    "loss_mask": True,
    "loss": True,
    "train": True,
    "training": True,
    "masked": False,
}
_FLAG_VALUES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


def parsed(value: object) -> Any:
    """Parse a value if it is JSON text, and return anything else as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def read_flag(value: object) -> bool | None:
    """Read 0, 1, true or false, in any letter case. Return None for anything else."""
    return _FLAG_VALUES.get(str(value).strip().lower())


def _text_of_part(part: object) -> str | None:
    if not isinstance(part, dict):
        return part if isinstance(part, str) else None
    others = [key for key, value in part.items() if key not in ("type", "text") and not is_empty(value)]
    is_text = part.get("type") in (None, *_TEXT_PARTS) and isinstance(part.get("text"), str)
    return part["text"] if is_text and not others else None


def _text(content: object, role: str, name: str) -> str:
    """Return a message's content as one text. A tool's result may be any JSON."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and content:
        texts = [text for text in map(_text_of_part, content) if text is not None]
        is_result = role in TOOL_ROLES and not isinstance(content[0], dict)
        if len(texts) == len(content) and not is_result:
            return "".join(texts)
    if role in TOOL_ROLES and content is not None:
        return json.dumps(content, ensure_ascii=False, default=str)
    raise BadChatError(f"{name} has no text in 'content' (or 'value'), or has more than text there")


def _calls(given: object, name: str, field: str) -> list[dict[str, Any]]:
    given = parsed(given)
    calls = [parsed(call) for call in (given if isinstance(given, list) else [given])]
    if not all(isinstance(call, dict) and isinstance(function_of(call).get("name"), str) for call in calls):
        raise BadChatError(f"{name} has a {field!r} that is not JSON with a function's 'name'")
    return calls


def _take_is_learnt(message: Message, name: str) -> bool:
    """Remove a message's flags, and return whether it counts in the loss."""
    is_assistant = message["role"] == "assistant"
    is_learnt = is_assistant
    for field in [field for field in _FLAGS if field in message]:
        value = message.pop(field)
        flag = read_flag(value)
        if flag is None:
            raise BadChatError(f"{name} has the {field!r} {value!r:.50}, which must be 0 or 1", field)
        if flag != _FLAGS[field]:
            is_learnt = False
        elif not is_assistant:
            raise BadChatError(f"{name} has the {field!r} {value!r}, but only an assistant's turn is learnt", field)
    return is_learnt


def _drop_repeated_reasoning(message: Message) -> None:
    """Keep one copy of the reasoning, which some servers return under two names."""
    fields = [field for field in REASONING_FIELDS if field in message]
    for field in fields[1:]:
        if message[field] == message[fields[0]]:
            del message[field]


def read_message(given: object, name: str, ignored: Collection[str] = ()) -> tuple[Message, bool]:
    """Return a message, and whether it counts in the loss.

    Errors call it `name` ("its message 2").
    """
    given = parsed(given)
    fields = given if isinstance(given, dict) else {}
    if fields.get("role") is None:
        fields = {_SHAREGPT_KEYS.get(key, key): value for key, value in fields.items() if value is not None}
    content = fields.get("content")
    message = {key: value for key, value in fields.items() if key not in ignored and not is_empty(value)}

    if not isinstance(message.get("role"), str):
        raise BadChatError(f"{name} has no 'role' (or 'from')")
    given_role = message["role"].strip().lower()
    message["role"] = _ROLES.get(given_role, given_role)

    calls = []
    if "tool_calls" in message:
        calls = _calls(message["tool_calls"], name, "tool_calls")
    bare_calls = []
    if "function_call" in message:
        bare_calls = _calls(message.pop("function_call"), name, "function_call")
    if given_role in _CALLING_ROLES and not (calls or bare_calls):
        bare_calls = _calls(content, name, given_role)
        content = ""
    calls += [{"type": "function", "function": function_of(call)} for call in bare_calls]
    if calls:
        message["tool_calls"] = calls

    in_place_of_text = ("tool_calls", "function_calls", *REASONING_FIELDS)
    if not content and any(field in message for field in in_place_of_text):
        content = ""
    message["content"] = _text(content, message["role"], name)
    _drop_repeated_reasoning(message)
    return message, _take_is_learnt(message, name)
