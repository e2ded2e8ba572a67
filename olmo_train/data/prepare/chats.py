"""Reads the conversations of an input file, and renders them with the chat template."""

from collections.abc import Iterator
from dataclasses import replace
from typing import IO, Any

from olmo_train.base.errors import UserError, require
from olmo_train.data.chat.conversation import BadChatError
from olmo_train.data.chat.records import CHAT_FIELDS, chat_of
from olmo_train.data.chat.spelling import spell
from olmo_train.data.chat.template import ChatTemplate, with_defaults
from olmo_train.data.prepare.documents import DocumentReader, Passage, kind_of
from olmo_train.data.prepare.options import PrepareOptions
from olmo_train.data.prepare.skipped import Skipped
from olmo_train.data.tokenizer import Tokenizer
from olmo_train.storage import Location, locate

_MAX_TEMPLATE_BYTES = 1 << 20


def _with_settings(tokenizer: Tokenizer, **changes: Any) -> Tokenizer:
    extras = replace(tokenizer.extras, settings=tokenizer.extras.settings | changes)
    return replace(tokenizer, extras=extras)


def _with_template_defaults(tokenizer: Tokenizer, variables: dict[str, Any]) -> Tokenizer:
    """Write the variables into the templates, so that the model is prompted as it was trained."""
    templates = tokenizer.extras.chat_templates
    sources = {name: with_defaults(source, variables) for name, source in templates.items()}
    named = [{"name": name, "template": source} for name, source in sources.items()]
    return _with_settings(tokenizer, chat_template=named if len(named) > 1 else sources["default"])


def for_chat(tokenizer: Tokenizer, options: PrepareOptions) -> Tokenizer:
    """Return the tokenizer with the template to use, and with the tokens that end a turn in that."""
    size = tokenizer.vocab_size
    require(
        (tokenizer.eos_id or 0) in range(size),
        f"--eos-id {tokenizer.eos_id} is outside the vocabulary of {size}",
    )
    if file := options.chat_template:
        require(
            not file.lower().endswith(".json"),
            f"--chat-template takes a Jinja file, and {file} is JSON",
        )
        source = locate(file).read_text(_MAX_TEMPLATE_BYTES).replace("\r\n", "\n")
        require(source, f"{file} is empty")
        tokenizer = _with_settings(tokenizer, chat_template=source)
    require(
        tokenizer.extras.chat_template,
        f"the tokenizer {options.tokenizer} has no chat template; give --chat-template FILE",
    )

    name = file or f"the chat template of {options.tokenizer}"
    tokenizer = _with_settings(tokenizer, **tokenizer.named_tokens)
    if options.chat_template_kwargs:
        ChatTemplate(tokenizer, name).require_variables(options.chat_template_kwargs)
        tokenizer = _with_template_defaults(tokenizer, options.chat_template_kwargs)

    ends = list(ChatTemplate(tokenizer, name).turn_ends.values())
    eos_id = ends[0] if tokenizer.eos_id is None else tokenizer.eos_id
    return replace(tokenizer, eos_id=eos_id, extras=replace(tokenizer.extras, turn_end_ids=ends))


class ChatReader(DocumentReader):
    """Reads conversations. Each passage is one whole example, as the template renders it."""

    def __init__(self, options: PrepareOptions, skipped: Skipped, tokenizer: Tokenizer) -> None:
        super().__init__(options, skipped)
        self._fields = tuple(field for field in CHAT_FIELDS if field not in options.ignore_field)
        self._template = ChatTemplate(tokenizer)

    def _text(self, file: Location, raw: IO[bytes]) -> Iterator[Passage]:
        raise UserError(f"--chat reads records, from .jsonl, .json, .csv, .parquet or .arrow; {file} is none")

    def _document(self, record: object, file: Location, place: str) -> Iterator[Passage]:
        try:
            is_row = kind_of(file) in ("csv", "tsv")
            chat = chat_of(record, self._options.ignore_field, is_row)
            examples = spell(self._template, chat)
            for example in examples:
                example.text.encode()
        except BadChatError as error:
            self._skipped.record(f"{file}, {place}: {error}")
        except UnicodeEncodeError:
            self._skipped.record(f"{file}, {place}: its text holds half of a surrogate pair")
        except RecursionError:
            self._skipped.record(f"{file}, {place}: it is nested too deeply")
        else:
            if not examples:
                self._skipped.unanswered(f"{file}, {place}")
            for number, example in enumerate(examples):
                answers = tuple(example.answers)
                yield Passage(example.text, "", True, answers, repeats_conversation=number > 0)
