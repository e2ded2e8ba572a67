"""A held-out set that is still text, which `prepare` tokenizes with the model's tokenizer."""

import codecs
from tempfile import TemporaryDirectory

import numpy as np

from olmo_train.base.errors import UserError, require
from olmo_train.data.files.tokens import HEAD_BYTES, open_token_files, read_sidecar
from olmo_train.data.loader import Batch
from olmo_train.data.prepare import PrepareOptions, prepare
from olmo_train.data.prepare.documents import kind_of
from olmo_train.data.prepare.streams import suffix_of
from olmo_train.data.tokenizer import Tokenizer
from olmo_train.storage import Location, locate

MAX_TEXT_BYTES = 256 << 20  # Every rank holds the tokens in memory.
_TOKEN_SUFFIXES = ("npy", "bin", "ds")
_TEXT_SUFFIXES = ("txt", "text", "md")


def is_text(file: Location, dtype: str | None) -> bool:
    """Return whether a file holds documents and not tokens, by its name or else its first bytes."""
    suffix = suffix_of(file)
    if suffix in _TOKEN_SUFFIXES:
        return False
    if kind_of(file) != "text":
        return True
    if dtype == "uint8":  # Then a text's bytes are its tokens.
        return False
    if not file.exists() or read_sidecar(file):
        return False
    if suffix in _TEXT_SUFFIXES:
        return True

    head = file.read(0, HEAD_BYTES)
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)  # The last character may be cut.
    except UnicodeDecodeError:
        return False
    return b"\0" not in head


def _tokenize(files: list[Location], tokenizer: Tokenizer) -> np.ndarray:
    """Return the tokens that `prepare` makes of the files, with a BOS if the model uses one."""
    with TemporaryDirectory() as scratch:
        tokenizer.save(locate(f"{scratch}/tokenizer"))
        options = PrepareOptions(f"{scratch}/tokenizer", bos=tokenizer.bos_id is not None)
        try:
            prepare([file.url for file in files], f"{scratch}/tokens", options)
        except UserError as error:
            advice = "To read it with such options, run `olmo-train prepare` and evaluate on its *.npy"
            raise UserError(f"{error}. {advice}") from None

        parts = open_token_files([f"{scratch}/tokens/*.npy"], None, tokenizer.vocab_size)
        return np.concatenate([np.fromfile(part.location.url, part.dtype) for part in parts])


class TextSamples:
    """All of the text, in samples of `seq_len` tokens. The last may be shorter, and is padded."""

    has_chats = False

    def __init__(
        self,
        files: list[Location],
        tokenizer: Tokenizer | None,
        seq_len: int,
        vocab_size: int,
    ) -> None:
        if tokenizer is None:
            raise UserError(f"{files[0]} is text, and the model has no tokenizer to read it; set data.tokenizer")
        size = sum(file.stat().size for file in files)
        require(
            size <= MAX_TEXT_BYTES,
            f"{files[0]}: a held-out text may have {MAX_TEXT_BYTES >> 20} MiB in all; "
            "run `olmo-train prepare` and evaluate on its *.npy",
        )

        self.tokenizer = tokenizer
        self._seq_len = seq_len
        self._tokens = _tokenize(files, tokenizer)
        largest = int(self._tokens.max())
        require(
            largest < vocab_size,
            f"{files[0]} has the token {largest}, but model.vocab_size is {vocab_size}",
        )

    def __len__(self) -> int:
        # A last sample of one token would have no target.
        return len(range(0, len(self._tokens) - 1, self._seq_len))

    def batch(self, numbers: list[int]) -> Batch:
        tokens = np.zeros((len(numbers), self._seq_len), np.int64)
        is_label = np.zeros(tokens.shape, bool)
        for row, number in enumerate(numbers):
            sample = self._tokens[number * self._seq_len :][: self._seq_len]
            tokens[row, : len(sample)] = sample
            is_label[row, 1 : len(sample)] = True

        sources = np.zeros(len(numbers), np.int64)
        masked = np.zeros(len(numbers), bool)
        return Batch(tokens, sources, masked, is_label)
