"""Reads one rank's batches ahead of the steps that need them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np

from olmo_train.config.data import RepetitionFilter
from olmo_train.data.files.corpus import Place, SampleReader
from olmo_train.data.stream import Stream

READ_THREADS = 32
PADDING = -1  # in place of an example's number


class Packed(NamedTuple):
    """Where the conversations lie in a batch. A sample of plain text is one example."""

    examples: np.ndarray  # (samples, seq_len): the number of each token's example within its sample
    positions: np.ndarray  # (samples, seq_len): each example starts at 0
    is_chat: np.ndarray  # (samples,)


class Batch(NamedTuple):
    tokens: np.ndarray  # (samples, seq_len)
    sources: np.ndarray  # (samples,)
    masked: np.ndarray  # (samples,), true where a sample is left out of the loss
    is_label: np.ndarray | None = None  # (samples, seq_len), if the data has masks: true where a token is a target
    packed: Packed | None = None  # if the data has conversations
    masked_examples: int = 0  # how many conversations the repetition filter has taken out of `is_label`

    def select(self, rows: list[int]) -> "Batch":
        is_label = None if self.is_label is None else self.is_label[rows]
        packed = self.packed and Packed(*(array[rows] for array in self.packed))
        return Batch(self.tokens[rows], self.sources[rows], self.masked[rows], is_label, packed)

    def targets(self, row: int) -> np.ndarray:
        """Returns the ids of a sample that count in the loss."""
        counts = np.full(self.tokens.shape[1], True) if self.is_label is None else self.is_label[row]
        return self.tokens[row, 1:][counts[1:] & ~self.masked[row]]


def is_repetitive(tokens: np.ndarray, rule: RepetitionFilter) -> bool:
    for period in range(rule.min_period, min(rule.max_period + 1, len(tokens))):
        breaks = np.flatnonzero(tokens[:-period] != tokens[period:])
        longest_run = np.diff(breaks, prepend=-1, append=len(tokens) - period).max() - 1
        if longest_run >= (rule.max_count - 1) * period:
            return True
    return False


def _packed(places: Sequence[Place], seq_len: int) -> Packed:
    examples, positions = np.full((len(places), seq_len), PADDING, np.int32), np.zeros((len(places), seq_len), np.int64)
    for row, (_, _, chats) in enumerate(places):
        lengths = np.array([chat.length for chat in chats] or [seq_len])
        used = lengths.sum()
        examples[row, :used] = np.repeat(np.arange(len(lengths)), lengths)
        positions[row, :used] = np.arange(used) - np.repeat(lengths.cumsum() - lengths, lengths)
    return Packed(examples, positions, np.array([bool(chats) for _, _, chats in places], bool))


def read_places(reader: SampleReader, places: Sequence[Place], readers: ThreadPoolExecutor) -> Batch:
    """Returns the samples at these places, as those of source 0 and with none filtered."""

    def read_all(read: Callable[..., np.ndarray], dtype: type) -> np.ndarray:
        return np.array(list(readers.map(lambda place: read(*place), places)), dtype).reshape(-1, reader.seq_len)

    return Batch(
        read_all(reader.tokens, np.int64),
        np.zeros(len(places), np.int64),
        np.zeros(len(places), bool),
        read_all(reader.labels, bool) if reader.has_masks else None,
        _packed(places, reader.seq_len) if reader.has_chats else None,
    )


def read_batch(stream: Stream, indices: Sequence[int], readers: ThreadPoolExecutor) -> Batch:
    """Returns the samples with these global indices, of which the repetition filter has masked its own."""
    samples = stream.samples(indices)
    reader = stream.reader_for(indices[0], samples) if indices else stream.reader
    batch = read_places(reader, [sample[1:] for sample in samples], readers)
    n_masked = 0
    if rule := stream.config.repetition_filter:
        for row, (tokens, sample) in enumerate(zip(batch.tokens, samples, strict=True)):
            batch.masked[row] = not sample.examples and is_repetitive(tokens, rule)
            # A conversation is judged alone, so that it costs its neighbours nothing.
            for start, stop in pairwise([0, *accumulate(example.length for example in sample.examples)]):
                if batch.is_label is not None and is_repetitive(tokens[start:stop], rule):
                    batch.is_label[row, start:stop], n_masked = False, n_masked + 1
    return batch._replace(sources=np.array([sample.source for sample in samples], np.int64), masked_examples=n_masked)


class Loader:
    """Yields a batch for each range of global sample indices. It has no state that a resume needs."""

    def __init__(self, stream: Stream, steps: Iterator[Sequence[int]]) -> None:
        self._stream, self._steps = stream, steps
        self._batchers = ThreadPoolExecutor(min(stream.config.prefetch, READ_THREADS), "batch")
        self._readers = ThreadPoolExecutor(READ_THREADS, "read")
        self._ahead: deque[Future[Batch]] = deque()
        self._fill()

    def _fill(self) -> None:
        for indices in islice(self._steps, self._stream.config.prefetch - len(self._ahead)):
            self._ahead.append(self._batchers.submit(read_batch, self._stream, indices, self._readers))

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> Batch:
        if not self._ahead:
            raise StopIteration
        batch = self._ahead.popleft().result()
        self._fill()
        return batch

    def close(self) -> None:
        self._batchers.shutdown(wait=False, cancel_futures=True)
        self._readers.shutdown(wait=False, cancel_futures=True)
