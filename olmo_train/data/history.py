"""How far a chain of runs has read each source, so that a later stage can go on from there."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from olmo_train.config.schema import convert
from olmo_train.data.mixture import Mixture


class SourceSummary(NamedTuple):
    name: str
    n_files: int
    n_tokens: int
    share: float


@dataclass(frozen=True)
class Shuffle:
    """The order of one pass over a source."""

    order: str
    seed: int
    name: str
    epoch: int
    size: int  # of the pass, which OLMo's order cuts to whole batches


@dataclass(frozen=True)
class Cursor:
    """A source is known by its tokens, so it may be renamed or moved between stages."""

    files: list[str]
    seq_len: int
    shuffle: Shuffle  # the last pass that was begun
    drawn: int  # from that pass

    @property
    def passes(self) -> float:
        return self.shuffle.epoch + self.drawn / self.shuffle.size


@dataclass(frozen=True)
class DataHistory:
    earlier: list[Cursor] = field(default_factory=list)  # left by the stages before this run
    continues: bool = False  # whether this run's sources go on from them

    @classmethod
    def of(cls, fingerprint: dict[str, Any]) -> "DataHistory":
        history: DataHistory = convert(cls, fingerprint.get("history", {}))
        return history


@dataclass(frozen=True)
class SourceOrder:
    """Finishes the pass that `earlier` began, if there is one, and then shuffles each pass as `own` says."""

    files: list[str]
    seq_len: int
    own: Shuffle
    earlier: Cursor | None

    def find(self, draw: int) -> tuple[Shuffle, int]:
        """Returns the pass that the source's `draw`-th sample in this run belongs to, and its place in that pass."""
        first_epoch = 0
        if earlier := self.earlier:
            if earlier.drawn + draw < earlier.shuffle.size:
                return earlier.shuffle, earlier.drawn + draw
            first_epoch, draw = earlier.shuffle.epoch + 1, earlier.drawn + draw - earlier.shuffle.size
        own = self.own
        return Shuffle(own.order, own.seed, own.name, first_epoch + draw // own.size, own.size), draw % own.size

    def cursor(self, n_drawn: int) -> Cursor:
        shuffle, place = self.find(n_drawn - 1)
        return Cursor(self.files, self.seq_len, shuffle, place + 1)


def source_orders(fingerprint: dict[str, Any]) -> list[SourceOrder]:
    """Returns the order of each source of a stream. Only one of two sources with the same files can go on."""
    history, seq_len, orders = DataHistory.of(fingerprint), fingerprint["seq_len"], []
    unclaimed = {(*cursor.files, cursor.seq_len): cursor for cursor in history.earlier if history.continues}
    for name, listed in fingerprint["sources"].items():
        shortest = 1 if name in fingerprint.get("packings", {}) else seq_len  # of the files that give samples
        files = [f"{n_tokens}:{digest}" for _, n_tokens, digest in listed if n_tokens >= shortest]
        size = fingerprint.get("sizes", {}).get(name) or sum(n_tokens // seq_len for _, n_tokens, _ in listed)
        size = fingerprint["epoch_size"] if fingerprint["order"] == "olmo" else size
        own = Shuffle(fingerprint["order"], fingerprint["seed"], name, 0, size)
        orders.append(SourceOrder(files, seq_len, own, unclaimed.pop((*files, seq_len), None)))
    return orders


def furthest(cursors: Iterable[Cursor]) -> list[Cursor]:
    """Returns one cursor for each source: the one that has read the most."""
    by_progress = sorted(cursors, key=lambda cursor: cursor.passes)
    return list({(*cursor.files, cursor.seq_len): cursor for cursor in by_progress}.values())


def cursors_after(fingerprint: dict[str, Any], position: int) -> list[Cursor]:
    """Returns where each source stands after a stream's first `position` samples, earlier stages' sources included."""
    counts = Mixture(fingerprint["stages"]).counts(position)
    own = [order.cursor(count) for order, count in zip(source_orders(fingerprint), counts, strict=True) if count]
    also_seen = convert(list[Cursor], fingerprint.get("also_seen"))
    return furthest([*DataHistory.of(fingerprint).earlier, *also_seen, *own])


def with_also_seen(fingerprint: dict[str, Any], cursors: Iterable[Cursor]) -> dict[str, Any]:
    """Returns the fingerprint for an average, whose inputs may each have read other samples."""
    return fingerprint | {"also_seen": [asdict(cursor) for cursor in furthest(cursors)]}
