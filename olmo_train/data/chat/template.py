"""Renders a Jinja chat template as transformers does, and finds the tokens that end an answer."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from olmo_train.base.errors import UserError, require
from olmo_train.data.chat.conversation import REASONING_FIELDS, BadChatError, Chat, Message
from olmo_train.data.tokenizer import Tokenizer

# Stands for a text: private-use characters, which real text hardly has.
BLANK = "\ue000\ue001\ue002"
_QUESTION = {"role": "user", "content": "Hello"}
_ANSWER = {"role": "assistant", "content": BLANK}
_SYSTEM = {"role": "system", "content": "Be brief"}
_TOOL = {
    "name": "look",
    "description": "Looks.",
    "parameters": {"type": "object", "properties": {}},
}
# Templates read either the nested or the flat form.
_TOOLS = [{"type": "function", "function": _TOOL, **_TOOL}]
_SET_BY_THE_RECORD = {"messages", "tools", "add_generation_prompt"}


class _GenerationMarks(Extension):
    """Accepts and ignores `{% generation %}`, since templates disagree on what it encloses."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Serialize a value. Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _with_reasoning_aliases(message: Message) -> Message:
    """Give an answer's reasoning under each of the names that templates read."""
    reasoning = next((message[field] for field in REASONING_FIELDS if field in message), None)
    return message if reasoning is None else dict.fromkeys(REASONING_FIELDS, reasoning) | message


def with_defaults(source: str, variables: dict[str, Any]) -> str:
    """Return a template in which these variables have other defaults, for every program that renders it."""
    lines = [f"{{% set {name} = {name} | default({value!r}) %}}\n" for name, value in variables.items()]
    return "".join(lines) + source


class ChatTemplate:
    """The tokenizer's template.

    It runs in Jinja's sandbox, where it reaches no file and no Python code.
    """

    def __init__(self, tokenizer: Tokenizer, name: str = "the chat template") -> None:
        self._tokenizer = tokenizer
        self._name = name
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationMarks, loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        functions = {"raise_exception": _raise, "strftime_now": datetime.now().strftime}

        sources = tokenizer.extras.chat_templates
        self._templates: dict[str, Template] = {}
        self._variables: set[str] = set()
        self._constants: set[object] = set()
        for key in sources.keys() & {"default", "tool_use"}:
            try:
                tree = sandbox.parse(sources[key])
                self._templates[key] = sandbox.from_string(
                    sources[key],
                    functions | tokenizer.named_tokens,
                )
            except TemplateSyntaxError as error:
                raise UserError(f"{name} is not a Jinja template: line {error.lineno}: {error.message}") from None
            self._constants |= {node.value for node in tree.find_all(nodes.Const)}
            self._variables |= {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}

    def has_variable(self, name: str) -> bool:
        return name in self._variables and name not in _SET_BY_THE_RECORD

    def require_variables(self, variables: dict[str, Any]) -> None:
        for name in variables:
            require(
                self.has_variable(name),
                f"--chat-template-kwargs: {self._name} has no variable {name!r} to set",
            )

    def names_role(self, role: str) -> bool:
        """Return whether `role` is a string constant of the template, as one that it handles is."""
        return role in self._constants

    def render(self, chat: Chat, add_generation_prompt: bool = False) -> str:
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        given = {
            "messages": [_with_reasoning_aliases(message) for message in chat.messages],
            "tools": chat.tools,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            return self._templates[name].render({"documents": None} | chat.variables | given)
        except Exception as error:  # A template's expressions can raise anything.
            raise BadChatError(f"the chat template fails on it: {error}") from None

    def encode_prompt(self, text: str, variables: dict[str, Any]) -> list[int]:
        """Return the ids of a user's message, and of what opens the assistant's answer."""
        self.require_variables(variables)
        chat = Chat([{"role": "user", "content": text}], variables=variables)
        try:
            rendered = self.render(chat, add_generation_prompt=True)
        except BadChatError as error:
            raise UserError(f"the prompt cannot be used: {error}") from None
        return self._tokenizer.encode([rendered], special_tokens=True)[0].tolist()

    def _rendered_call(self, arguments: object) -> str:
        """Render a probe that ends in a tool call. Return "" if the template fails on it."""
        function = {"name": "look", "arguments": arguments}
        call_id = "a" * 9  # Mistral's ids have 9 letters.
        call = {"id": call_id, "type": "function", "function": function, **function}
        for content in ("", None):
            answer = {"role": "assistant", "content": content, "tool_calls": [call]}
            with suppress(BadChatError):
                text = self.render(Chat([_QUESTION, answer], tools=_TOOLS))
                if "4071" in text:
                    return text
        return ""

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        """Whether the template needs arguments as JSON text: an object fails, or prints as Python."""
        as_object = self._rendered_call({"at": 4071})
        if as_object and "{'at': 4071}" not in as_object:
            return False
        return '{"at": 4071}' in self._rendered_call('{"at": 4071}')

    @cached_property
    def _added_tokens(self) -> dict[str, int]:
        """The tokenizer's added tokens with their ids, the longest first."""
        added = self._tokenizer.engine.get_added_tokens_decoder()
        by_length = sorted(added.items(), key=lambda item: -len(item[1].content))
        return {token.content: index for index, token in by_length if token.content.strip()}

    def _token_at_start(self, text: str) -> str:
        """Return the special token that a text begins with, after any white space, or nothing."""
        return next((token for token in self._added_tokens if text.lstrip().startswith(token)), "")

    def _texts_after_answers(self) -> tuple[list[str], list[str]]:
        """Render some plain conversations.

        Return what follows their earlier and their last answers.
        """
        exchange = [_QUESTION, _ANSWER]
        chats = [Chat(exchange * 2), Chat(exchange), Chat([_SYSTEM, *exchange * 2])]
        if "tool_use" in self._templates:
            chats.append(replace(chats[0], tools=_TOOLS))

        after_earlier = []
        after_last = []
        failure = ""
        for chat in chats:
            try:
                tails = self.render(chat).split(BLANK)[1:]
            except BadChatError as error:
                failure = f" ({error})"
            else:
                after_earlier += tails[:-1]
                after_last += tails[-1:]
        require(
            after_last,
            f"{self._name} does not spell the answer of a plain conversation{failure}",
        )
        return after_earlier, after_last

    def _ends_of_answers(self) -> list[str]:
        """Return the tokens that end a text answer.

        The last answer's may differ from the others'.
        """
        after_earlier, after_last = self._texts_after_answers()
        for tail in after_earlier + after_last:
            require(
                self._token_at_start(tail),
                f"{self._name} follows an answer with {tail[:20]!r}, which is not a special token of this tokenizer, "
                "so the model could not learn to stop. End the assistant's turn with one, such as {{ eos_token }}",
            )

        # A token that also ends the reasoning, as gpt-oss's <|end|> does, is no stop token.
        after_reasoning = ""
        with suppress(BadChatError):
            text = self.render(Chat([_QUESTION, _ANSWER | {"reasoning_content": BLANK}]))
            after_reasoning = "".join(text.split(BLANK)[1:-1])

        ends = [token for token in map(self._token_at_start, after_earlier) if token not in after_reasoning]
        for tail in after_last:
            token = self._token_at_start(tail)
            if token in after_reasoning:
                token = self._token_at_start(tail.partition(token)[2]) or token
            ends.append(token)
        return ends

    @cached_property
    def turn_ends(self) -> dict[str, int]:
        """The tokens at which the assistant stops, after an answer or a tool call, with their ids."""
        ends = self._ends_of_answers()

        call = self._rendered_call('{"at": 4071}' if self.wants_arguments_as_text else {"at": 4071})
        after_call = call.rpartition("4071")[2].rstrip()
        if not any(token in after_call for token in ends):
            ends += [token for token in self._added_tokens if after_call.endswith(token)][:1]
        return {token: self._added_tokens[token] for token in ends}

    @cached_property
    def turn_end(self) -> re.Pattern[str]:
        """Match any of `turn_ends`."""
        return re.compile("|".join(map(re.escape, sorted(self.turn_ends, key=len, reverse=True))))
