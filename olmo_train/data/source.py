"""What the stream needs of a source, be it token files or a plug-in. Mixing, shuffling and cursors are the stream's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from olmo_train.config.data import DataConfig
from olmo_train.data.history import Contents


class Row(NamedTuple):
    """The values of one sample."""

    tokens: np.ndarray  # (seq_len,)
    is_label: np.ndarray | None  # (seq_len,), true where a token is a target; None if the batch has no masks


@dataclass(frozen=True)
class ReadOptions:
    """How samples are read. All batches of some sources carry the same arrays, so all ranks run the same kernels."""

    seq_len: int
    vocab_size: int
    cached: bool
    has_masks: bool
    has_chats: bool

    @classmethod
    def of(cls, sources: Sequence["Source"], config: DataConfig, vocab_size: int) -> "ReadOptions":
        has_masks = any(source.has_masks for source in sources)
        has_chats = any(source.has_chats for source in sources)
        return cls(config.seq_len, vocab_size, config.cache, has_masks, has_chats)


class Sample(Protocol):
    """A sample that has been found, and not yet read."""

    @property
    def conversation_lengths(self) -> list[int]:
        """The length of each conversation that is packed into it. Plain text has none."""

    def read(self, options: ReadOptions) -> Row:
        """Returns its values. Many threads call this at once."""

    def origin(self) -> dict[str, Any]:
        """Returns where it comes from, for `inspect`."""


class Source(Protocol):
    """A length, samples by index, and a fingerprint. It is opened on one rank, and pickled for the others."""

    @property
    def has_masks(self) -> bool: ...

    @property
    def has_chats(self) -> bool: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...

    def fingerprint(self) -> Contents:
        """Returns the record by which a later job knows this source again."""

    def change_since(self, recorded: Contents, name: str) -> str | None:
        """Returns why the source does not hold what was recorded, or None if it does."""

    def open_on_this_rank(self) -> None:
        """Makes what was not pickled, and refuses a rank on which the samples differ."""
