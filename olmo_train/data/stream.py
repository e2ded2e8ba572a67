"""The training data as a function: from a global sample index to a source, a file and an offset."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from olmo_train.base.errors import require
from olmo_train.config.data import DataConfig
from olmo_train.config.spans import parse_tokens
from olmo_train.data.files.corpus import Corpus, Example, SampleReader
from olmo_train.data.files.formats import LLMC_HEADER_BYTES
from olmo_train.data.files.label_masks import with_label_masks
from olmo_train.data.files.tokens import TokenFile, open_token_files
from olmo_train.data.history import DataHistory, Shuffle, source_orders
from olmo_train.data.mixture import Mixture
from olmo_train.data.permutation import permute

_index_lock = threading.Lock()


class Sample(NamedTuple):
    source: int
    file: TokenFile
    offset: int  # in tokens
    examples: tuple[Example, ...] = ()  # the conversations of a packed sample, the first of which is at `offset`


@lru_cache(maxsize=2)
def _olmo_order(size: int, seed: int) -> np.ndarray:
    order = np.arange(size, dtype=np.uint32)
    np.random.Generator(np.random.PCG64(seed)).shuffle(order)
    return order


def _shuffled(places: np.ndarray, size: int, shuffle: Shuffle) -> np.ndarray:
    if shuffle.order == "olmo":
        with _index_lock:  # Or each prefetching thread would build the index.
            return _olmo_order(size, shuffle.seed + shuffle.epoch)[places]
    return permute(places, size, key=f"{shuffle.seed}/{shuffle.name}/{shuffle.epoch}")


def _same_masks(old: list[Any] | None, new: list[Any] | None) -> bool:
    """Compares the hashes that both sides have. A server that ignores Range gives only that of a file's start."""
    if not (old and new):
        return old == new
    pairs = (pair for was, now in zip(old, new, strict=True) for pair in zip(was or [""], now or [""], strict=False))
    return all(was == now or None in (was, now) for was, now in pairs)


class Stream:
    """Opening one looks at every file, so one rank does it and sends the result to the others."""

    def __init__(self, config: DataConfig, seed: int, vocab_size: int, batch_size: int) -> None:
        self.config, self.vocab_size = config, vocab_size
        self.seed = seed if config.seed is None else config.seed
        sources = config.named_sources
        self.names = list(sources)
        self.corpora: list[Corpus] = []
        for name, source in sources.items():
            files = open_token_files(source.paths, source.dtype or config.dtype, vocab_size)
            self.corpora.append(Corpus(with_label_masks(files, source.label_masks), config.seq_len))
            self.corpora[-1].report_packing(f"source {name}" if config.sources else "data.paths")
        self.reader = SampleReader(config, vocab_size, self.files)
        self.epoch_size = sum(map(len, self.corpora))
        require(
            self.epoch_size >= batch_size,
            f"the data is smaller than one batch: it holds {self.epoch_size} samples of data.seq_len "
            f"{config.seq_len}, and train.global_batch_size is {batch_size}",
        )
        if config.order == "olmo":
            self.epoch_size -= self.epoch_size % batch_size
        first = []
        for (name, source), corpus in zip(sources.items(), self.corpora, strict=True):
            require(len(corpus), f"no file of data source {name} is as long as data.seq_len ({config.seq_len})")
            first.append(len(corpus) if source.weight is None else source.weight)
        self.stages: list[tuple[int, list[float]]] = [(0, first)] + [
            (-(-parse_tokens(stage.at) // config.seq_len), [stage.weights.get(name, 0) for name in sources])
            for stage in config.stages
        ]
        self.mixture = Mixture(self.stages)
        self.go_on_from(DataHistory())

    def go_on_from(self, history: DataHistory) -> None:
        """Takes note of what earlier stages have read, which decides where each source begins."""
        self.history = history
        self._orders = source_orders(self.fingerprint())

    @property
    def mix_changes(self) -> list[int]:
        """The global sample indices at which another mix takes over."""
        return [start for start, _ in self.stages[1:]]

    @property
    def files(self) -> list[TokenFile]:
        return [file for corpus in self.corpora for file in corpus.files]

    def samples(self, indices: Sequence[int]) -> list[Sample]:
        # Grouped by source and pass, because the permutation works on arrays.
        groups: dict[tuple[int, Shuffle], dict[int, int]] = defaultdict(dict)
        for index in indices:
            source, draw = self.mixture.pick(index)
            shuffle, place = self._orders[source].find(draw)
            groups[source, shuffle][index] = place
        found = {}
        for (source, shuffle), places in groups.items():
            numbers = _shuffled(np.array(list(places.values())), len(self.corpora[source]), shuffle)
            for index, number in zip(places, numbers.tolist(), strict=True):
                found[index] = Sample(source, *self.corpora[source].find(number))
        return [found[index] for index in indices]

    def read(self, file: TokenFile, offset: int, examples: tuple[Example, ...] = ()) -> np.ndarray:
        return self.reader.tokens(file, offset, examples)

    def passes(self, n_samples: int) -> dict[str, float]:
        """How often the first `n_samples` go over each source."""
        counts = self.mixture.counts(n_samples)
        return {name: counts[i] / len(self.corpora[i]) for i, name in enumerate(self.names)}

    def fingerprint(self) -> dict[str, Any]:
        """All that decides the stream, as JSON."""
        return {
            "seed": self.seed,
            "seq_len": self.config.seq_len,
            "order": self.config.order,
            "epoch_size": self.epoch_size,
            "sizes": {name: len(corpus) for name, corpus in zip(self.names, self.corpora, strict=True)},
            "history": asdict(self.history),
            "stages": [[start, weights] for start, weights in self.stages],
            "sources": {
                name: [[str(file.location), file.n_tokens, file.digest] for file in corpus.files]
                for name, corpus in zip(self.names, self.corpora, strict=True)
            },
            "windows": {
                name: [file.windows_digest for file in corpus.files]
                for name, corpus in zip(self.names, self.corpora, strict=True)
            },
            "masks": {
                name: [file.mask and [file.mask.digest, file.mask.windows_digest] for file in corpus.files]
                for name, corpus in zip(self.names, self.corpora, strict=True)
                if any(file.mask for file in corpus.files)
            },
            "packings": {
                name: corpus.packing.digest
                for name, corpus in zip(self.names, self.corpora, strict=True)
                if corpus.packing is not None
            },
        }

    def change_since(self, old: dict[str, Any], position: int) -> str | None:
        """Why the first `position` samples are not those of the fingerprint `old`, or None if they are.

        Files may have moved, and stages that have not begun may differ.
        """
        new = self.fingerprint()
        for key in ("seed", "seq_len", "order"):
            if old[key] != new[key]:
                return f"data.{key} was {old[key]} and is now {new[key]}"
        if list(old["sources"]) != self.names:
            return f"the sources were {', '.join(old['sources'])} and are now {', '.join(self.names)}"
        for name, corpus in zip(self.names, self.corpora, strict=True):
            before, after = old["sources"][name], new["sources"][name]
            if len(before) != len(after):
                odd = sorted({file[0] for file in before} ^ {file[0] for file in after})
                return f"there were {len(before)} files and are now {len(after)} ({', '.join(odd[:3])})"
            # A version 1 checkpoint knows only the start of each file.
            old_windows = old["windows"][name] if "windows" in old else [None] * len(before)
            files = zip(before, after, old_windows, new["windows"][name], corpus.files, strict=True)
            for (old_path, *was), (path, *now), windows_were, windows, file in files:
                if file.header_bytes == LLMC_HEADER_BYTES == (was[0] - now[0]) * file.dtype.itemsize:
                    return f"an earlier olmo_train read the llm.c header of {path} as tokens, and it is now skipped"
                if was != now or (windows_were and windows and windows_were != windows):
                    change = "holds other tokens" if was[0] == now[0] else f"has {now[0]} tokens, not {was[0]}"
                    return f"{path} {change}" + (f" (it stands for {old_path})" if old_path != path else "")
            if old.get("packings", {}).get(name) != new["packings"].get(name):
                return f"the conversations of source {name} are packed into other samples"
            if not _same_masks(old.get("masks", {}).get(name), new["masks"].get(name)):
                return f"the label masks of source {name} have changed, or have been added or removed"
        if old["epoch_size"] != self.epoch_size:
            return "with data.order: olmo, train.global_batch_size decides where an epoch ends"
        was, now = ([stage for stage in side["stages"] if stage[0] < position] for side in (old, new))
        return None if was == now else f"the sources' weights, by first sample, were {was} and are now {now}"
