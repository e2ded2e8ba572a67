"""The options of `prepare`."""

from dataclasses import dataclass, field
from typing import Any

from olmo_train.base.errors import require


@dataclass
class PrepareOptions:
    tokenizer: str  # `bytes`, `bpe` (train one), a tokenizer.json or a hub id
    vocab_size: int | None = None  # of a trained tokenizer
    eos_id: int | None = None
    text_field: str = "text"
    validation: float = 0.0
    skip_bad_records: bool = False
    overwrite: bool = False
    bos: bool = False  # begin each document with BOS
    # Whether a special token in the text is read as one. None refuses a text file that has the EOS.
    special_tokens: bool | None = None
    chat: bool = False  # the records are conversations
    chat_template: str | None = None  # a Jinja file, in place of the tokenizer's own template
    # New defaults for the template's variables.
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    ignore_field: list[str] = field(default_factory=list)  # of conversations and their messages
    exclude: list[str] = field(default_factory=list)  # globs for the names of files and folders
    separator: str | None = None  # the text between the documents of a text file

    def check(self) -> None:
        require(
            0 <= self.validation < 1,
            f"--validation is a fraction below 1, not {self.validation}",
        )
        require(self.chat or not self.chat_template, "--chat-template needs --chat")
        require(self.chat or not self.chat_template_kwargs, "--chat-template-kwargs needs --chat")
        require(self.chat or not self.ignore_field, "--ignore-field needs --chat")
        require(
            self.separator is None or self.separator.strip(),
            "--separator must be more than white space",
        )
        if self.chat:
            require(
                self.separator is None,
                "--separator is for text files, which --chat does not read",
            )
            require(
                self.special_tokens is not False,
                "with --chat, special tokens are always read as such",
            )
            require(not self.bos, "with --chat, the template decides on a BOS; leave out --bos")
            require(
                self.text_field == "text",
                "--chat finds the messages by their usual names; leave out --text-field",
            )
            require(
                self.tokenizer.lower() != "bpe",
                "--chat needs the tokenizer of the model to tune, not a new bpe",
            )
