"""The order in which one source gives its samples: the rest of the pass that it is in, and then whole passes."""

import threading
from bisect import bisect_right
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache

import numpy as np

from olmo_train.data.history import Contents, Cursor, DataHistory, Era, Shuffle, SourceStart
from olmo_train.data.permutation import permute, unpermute

_BLOCK = 1 << 16  # Places that are sifted at once.
_index_lock = threading.RLock()  # Or each prefetching thread would build the same index.


@lru_cache(maxsize=2)
def _olmo_order(size: int, seed: int) -> np.ndarray:
    order = np.arange(size, dtype=np.uint32)
    np.random.Generator(np.random.PCG64(seed)).shuffle(order)
    return order


@lru_cache(maxsize=2)
def _olmo_places(size: int, seed: int) -> np.ndarray:
    places = np.empty(size, np.uint32)
    places[_olmo_order(size, seed)] = np.arange(size, dtype=np.uint32)
    return places


def _key(shuffle: Shuffle) -> str:
    return f"{shuffle.seed}/{shuffle.name}/{shuffle.epoch}"


def _samples_at(places: np.ndarray, n_samples: int, shuffle: Shuffle) -> np.ndarray:
    if shuffle.order == "olmo":
        with _index_lock:
            return _olmo_order(n_samples, shuffle.seed + shuffle.epoch)[places].astype(np.int64)
    return permute(places, n_samples, _key(shuffle))


def _places_of(samples: np.ndarray, n_samples: int, shuffle: Shuffle) -> np.ndarray:
    if shuffle.order == "olmo":
        with _index_lock:
            return _olmo_places(n_samples, shuffle.seed + shuffle.epoch)[samples]
    return unpermute(samples, n_samples, _key(shuffle))


def _first_samples(contents: Contents) -> np.ndarray:
    """Returns the number of each part's first sample, and then the count of all. It is for plain text."""
    return np.cumsum([0, *(part.n_tokens // contents.seq_len for part in contents.parts)])


def _same_parts(ours: Contents, theirs: Contents) -> np.ndarray:
    """Returns, for each of our parts, the indices of theirs with the same tokens, padded with -1: (copies, parts)."""
    copies = defaultdict(list)
    for index, part in enumerate(theirs.parts):
        if part.n_tokens >= theirs.seq_len:
            copies[part.identity].append(index)

    table = np.full((max(map(len, copies.values()), default=0), len(ours.parts)), -1)
    for index, part in enumerate(ours.parts):
        found = copies.get(part.identity, [])
        table[: len(found), index] = found
    return table


class _Pass:
    """Tells which samples a cursor's pass leaves out, and which it has read. It stores nothing for each sample."""

    def __init__(self, history: DataHistory, cursor: Cursor, known: dict[int, "_Pass"]) -> None:
        """`known` holds the passes of `history.seen` that are already built."""
        self.cursor = cursor
        self.contents = history.contents[cursor.contents]
        self.firsts = _first_samples(self.contents)
        self._avoided = []
        for index in cursor.avoids:
            if index not in known:
                known[index] = _Pass(history, history.seen[index], known)
            self._avoided.append((known[index], _same_parts(self.contents, known[index].contents)))

    def leaves_out(self, samples: np.ndarray) -> np.ndarray:
        """Returns which of these samples hold a token that was read before this pass."""
        parts = np.searchsorted(self.firsts, samples, side="right") - 1
        starts = (samples - self.firsts[parts]) * self.contents.seq_len

        is_seen = np.zeros(len(samples), bool)
        for earlier, same_parts in self._avoided:
            for their_parts in same_parts[:, parts]:
                asked = np.flatnonzero((their_parts >= 0) & ~is_seen)
                if earlier.cursor.whole_passes > self.cursor.shuffle.epoch:
                    is_seen[asked] = True
                else:
                    is_seen[asked] = earlier.has_read_any(their_parts[asked], starts[asked], self.contents.seq_len)
        return is_seen

    def has_read_any(self, parts: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
        """Returns whether this pass has read any of the `length` tokens from each start, in each of its parts."""
        seq_len = self.contents.seq_len
        samples = self.firsts[parts] + starts // seq_len
        lasts = np.minimum(self.firsts[parts] + (starts + length - 1) // seq_len, self.firsts[parts + 1] - 1)

        is_read = np.zeros(len(parts), bool)
        while True:
            asked = np.flatnonzero((samples <= lasts) & ~is_read)
            if not len(asked):
                return is_read
            is_read[asked] = self._has_read(samples[asked])
            samples = samples + 1

    def _has_read(self, samples: np.ndarray) -> np.ndarray:
        is_read = _places_of(samples, self.contents.n_samples, self.cursor.shuffle) < self.cursor.place
        if self._avoided and is_read.any():
            is_read[is_read] = ~self.leaves_out(samples[is_read])
        return is_read


class _PlacesLeft:
    """The places of a pass from its cursor on, without those that it leaves out. It looks only as far as is asked."""

    def __init__(self, history: DataHistory, cursor: Cursor) -> None:
        self._cursor = cursor
        self._pass = _Pass(history, cursor, {}) if cursor.avoids else None
        self._blocks = range(cursor.place, cursor.shuffle.size, _BLOCK)
        self._counts = [0]  # of the places left before each block that has been sifted, and after the last
        self._recent: dict[int, np.ndarray] = {}

    def _sifted(self, block: int) -> np.ndarray:
        assert self._pass
        if block not in self._recent:
            shuffle = self._cursor.shuffle
            places = np.arange(self._blocks[block], min(self._blocks[block] + _BLOCK, shuffle.size))
            samples = _samples_at(places, self._pass.contents.n_samples, shuffle)
            if len(self._recent) >= 4:
                del self._recent[next(iter(self._recent))]
            self._recent[block] = places[~self._pass.leaves_out(samples)]
        return self._recent[block]

    def count_up_to(self, most: int) -> int:
        """Returns how many places are left, or `most` if there are more."""
        if not self._pass:
            return min(most, self._cursor.shuffle.size - self._cursor.place)
        with _index_lock:
            while self._counts[-1] < most and len(self._counts) <= len(self._blocks):
                self._counts.append(self._counts[-1] + len(self._sifted(len(self._counts) - 1)))
            return min(most, self._counts[-1])

    def estimate(self) -> int:
        """Returns how many places are left, judged by the first blocks. For a small source it is exact."""
        n_places = self._cursor.shuffle.size - self._cursor.place
        if not self._pass or not n_places:
            return n_places
        n_blocks = min(len(self._blocks), 16)
        with _index_lock:
            found = sum(len(self._sifted(block)) for block in range(n_blocks))
        return found * n_places // min(n_places, n_blocks * _BLOCK)

    def __getitem__(self, number: int) -> int:
        """Returns the place that is left with this number. `count_up_to` must have shown that there is one."""
        if not self._pass:
            return self._cursor.place + number
        with _index_lock:
            block = bisect_right(self._counts, number) - 1
            return int(self._sifted(block)[number - self._counts[block]])


def own_shuffle(era: Era, name: str, contents: Contents, epoch: int) -> Shuffle:
    """Returns the order of a pass that a source begins in this era."""
    size = era.epoch_size if era.order == "olmo" else contents.n_samples
    return Shuffle(era.order, era.seed, name, epoch, size)


class SourceOrder:
    """Maps the count of a source's earlier draws in an era to the sample that it gives next."""

    def __init__(self, history: DataHistory, era: Era, source: SourceStart) -> None:
        self._start = source.cursor
        self._contents = history.contents_of(source)
        self._left = _PlacesLeft(history, source.cursor)

        avoided = [history.seen[index].shuffle.epoch for index in source.cursor.avoids]
        next_epoch = max([source.cursor.shuffle.epoch, *avoided]) + 1
        self._next_pass = own_shuffle(era, source.name, self._contents, next_epoch)

    def _find(self, draw: int) -> tuple[Shuffle, int]:
        """Returns the pass that a draw belongs to, and its place in that pass."""
        n_left = self._left.count_up_to(draw + 1)
        if draw < n_left:
            return self._start.shuffle, self._left[draw]
        passes, place = divmod(draw - n_left, self._next_pass.size)
        return replace(self._next_pass, epoch=self._next_pass.epoch + passes), place

    def samples(self, draws: list[int]) -> list[int]:
        """Returns the number, within the source, of the sample that each draw gives."""
        # Grouped by pass, because the permutation works on arrays.
        places: dict[Shuffle, dict[int, int]] = defaultdict(dict)
        for draw in draws:
            shuffle, place = self._find(draw)
            places[shuffle][draw] = place

        found: dict[int, int] = {}
        for shuffle, by_draw in places.items():
            numbers = _samples_at(np.array(list(by_draw.values())), self._contents.n_samples, shuffle)
            found.update(zip(by_draw, numbers.tolist(), strict=True))
        return [found[draw] for draw in draws]

    def cursor_after(self, n_draws: int) -> Cursor:
        if not n_draws:
            return self._start
        shuffle, place = self._find(n_draws - 1)
        if shuffle == self._start.shuffle:
            return replace(self._start, place=place + 1)
        return Cursor(self._start.contents, shuffle, place + 1)

    def n_unseen(self) -> int:
        """Returns about how many samples the source can give before it repeats a token."""
        return 0 if self._start.shuffle.epoch else self._left.estimate()
