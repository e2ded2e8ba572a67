"""The record of what a run reads: with it, every sample of the run, past or to come, is a function of its index.

A run's data is a list of eras. A new one begins where a resume changes the sources, and says where each goes on.
"""

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from olmo_train.data.mixture import Mixture


@dataclass(frozen=True)
class MaskRecord:
    digest: str
    windows: str | None
    location: str = ""


@dataclass(frozen=True)
class Part:
    """A stretch of tokens, such as a file. It is known by its tokens, so it may be moved or renamed."""

    n_tokens: int
    digest: str  # of its first tokens
    windows: str | None = None  # a hash of stretches spread over it
    mask: MaskRecord | None = None
    location: str = ""  # where it was last seen, to read it again once the config no longer names it
    dtype: str | None = None

    @property
    def identity(self) -> tuple[int, str]:
        return self.n_tokens, self.digest


@dataclass(frozen=True)
class PluginRecord:
    """How a plug-in's samples were made."""

    name: str
    options: dict[str, Any]  # with references in place of secrets
    code: str | None  # a hash of its class's code, if that is in a file
    checksums: dict[str, str]  # of some of its samples, by index

    def may_share_samples_with(self, other: "PluginRecord") -> bool:
        is_built_alike = (self.name, self.options) == (other.name, other.options)
        return is_built_alike or not self.checksums.items().isdisjoint(other.checksums.items())


@dataclass(frozen=True)
class Contents:
    """What a source holds, and how that is cut into samples."""

    parts: list[Part]
    seq_len: int
    n_samples: int
    packing: str | None = None  # a hash of how its conversations are packed, if it has any
    plugin: PluginRecord | None = None  # if a plug-in makes the samples, which then count as one part

    @property
    def used_parts(self) -> list[tuple[int, str]]:
        """The identities of the parts that give samples, in order."""
        shortest = 1 if self.packing else self.seq_len
        return [part.identity for part in self.parts if part.n_tokens >= shortest]

    def has_samples_of(self, other: "Contents") -> bool:
        """Returns whether each sample number means the same tokens in both."""
        is_cut_alike = (self.seq_len, self.n_samples) == (other.seq_len, other.n_samples)
        return is_cut_alike and self.used_parts == other.used_parts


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
    """A place in one pass over a source. The samples before it have been read, and so have all earlier passes."""

    contents: int  # an index into the history's `contents`
    shuffle: Shuffle
    place: int = 0
    # Indices into the history's `seen`. This pass leaves out each sample that shares a token with those.
    avoids: list[int] = field(default_factory=list)

    @property
    def is_fresh(self) -> bool:
        """Whether it is at the start of a first pass, which leaves nothing out."""
        return not (self.place or self.avoids or self.shuffle.epoch)

    @property
    def whole_passes(self) -> int:
        is_at_the_end = self.place == self.shuffle.size and not self.avoids
        return self.shuffle.epoch + 1 if is_at_the_end else self.shuffle.epoch

    @property
    def passes(self) -> float:
        return self.shuffle.epoch + self.place / self.shuffle.size


@dataclass(frozen=True)
class SourceStart:
    name: str
    cursor: Cursor  # where the source stands when the era begins


@dataclass(frozen=True)
class Mix:
    start: int  # a global sample index
    weights: list[float]  # one for each source of the era


@dataclass(frozen=True)
class Era:
    """A range of global sample indices, in which the sources stay the same. It ends where the next begins."""

    seed: int
    order: str
    seq_len: int
    epoch_size: int
    sources: list[SourceStart]
    mixes: list[Mix]
    tokens_before: int = 0  # in the samples of the earlier eras

    @property
    def start(self) -> int:
        return self.mixes[0].start

    def mixture(self) -> Mixture:
        """Returns the mixes, with indices that count from the era's start."""
        return Mixture([(mix.start - self.start, mix.weights) for mix in self.mixes])

    def counts(self, position: int) -> list[int]:
        """Returns how many samples each source gives from the era's start up to `position`."""
        return self.mixture().counts(max(0, position - self.start))


class SourceSummary(NamedTuple):
    name: str
    n_files: int
    n_tokens: int
    share: float


@dataclass(frozen=True)
class DataHistory:
    contents: list[Contents] = field(default_factory=list)
    seen: list[Cursor] = field(default_factory=list)  # left by the stages before this run, and by its ended eras
    eras: list[Era] = field(default_factory=list)
    n_ignored: int = 0  # This run does not go on from the first so many of `seen`: `load_data_position: false`.

    def contents_of(self, source: SourceStart) -> Contents:
        return self.contents[source.cursor.contents]

    def with_contents(self, contents: Contents) -> tuple["DataHistory", int]:
        """Returns a history that lists `contents`, and their index."""
        if contents in self.contents:
            return self, self.contents.index(contents)
        return replace(self, contents=[*self.contents, contents]), len(self.contents)

    def with_seen(self, cursor: Cursor) -> tuple["DataHistory", int]:
        """Returns a history in which all before `cursor` has been read, and the cursor's index."""
        if cursor in self.seen[self.n_ignored :]:
            return self, self.seen.index(cursor, self.n_ignored)
        return replace(self, seen=[*self.seen, cursor]), len(self.seen)

    def with_all_seen_by(self, other: "DataHistory") -> "DataHistory":
        history = self
        indices: list[int] = []  # here, of each of `other.seen`
        for cursor in other.seen:
            history, contents = history.with_contents(other.contents[cursor.contents])
            avoids = [indices[index] for index in cursor.avoids]
            history, index = history.with_seen(replace(cursor, contents=contents, avoids=avoids))
            indices.append(index)
        return history

    def era_number(self, index: int) -> int:
        """Returns which era holds the global sample `index`."""
        return bisect_right(self.eras, index, key=lambda era: era.start) - 1

    def counts(self, position: int) -> dict[str, int]:
        """Returns how many of the first `position` samples each source gives, by name."""
        counts: dict[str, int] = {}
        ends = [*(era.start for era in self.eras[1:]), position]
        for era, end in zip(self.eras, ends, strict=True):
            for source, count in zip(era.sources, era.counts(min(end, position)), strict=True):
                counts[source.name] = counts.get(source.name, 0) + count
        return counts

    def summaries(self, position: int) -> list[SourceSummary]:
        """Returns each source that the run has had, with its share of the first `position` samples."""
        counts = self.counts(position)
        latest = {source.name: self.contents_of(source) for era in self.eras for source in era.sources}

        summaries = []
        for name, contents in latest.items():
            n_files = 0 if contents.plugin else len(contents.parts)
            n_tokens = sum(part.n_tokens for part in contents.parts)
            summaries.append(SourceSummary(name, n_files, n_tokens, counts[name] / max(position, 1)))
        return summaries
