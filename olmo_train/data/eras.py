"""Ends an era of a run's data and begins the next, so that each source's cursor only moves forward."""

from collections.abc import Sequence
from dataclasses import replace

from olmo_train.data.history import Contents, Cursor, DataHistory, Era, Mix, SourceStart
from olmo_train.data.source_order import SourceOrder, own_shuffle


def cursors_at(history: DataHistory, position: int) -> list[SourceStart]:
    """Returns where each source of the last era stands once the samples before `position` have been read."""
    era = history.eras[-1]
    return [
        SourceStart(source.name, SourceOrder(history, era, source).cursor_after(count))
        for source, count in zip(era.sources, era.counts(position), strict=True)
    ]


def with_read_up_to(history: DataHistory, position: int) -> DataHistory:
    """Returns `history`, with what its last era read before `position` among the seen."""
    for before, after in zip(history.eras[-1].sources, cursors_at(history, position), strict=True):
        if after != before:
            history, _ = history.with_seen(after.cursor)
    return history


def seen_of(history: DataHistory, contents: Contents, first: int) -> list[int]:
    """Returns the indices, from `first` on, of the furthest cursor of each pass that has read from these contents."""
    ours = set(contents.used_parts)
    furthest: list[int] = []
    for index in sorted(range(first, len(history.seen)), key=lambda index: -history.seen[index].place):
        cursor = history.seen[index]
        is_superseded = any(_is_one_pass(history, cursor, history.seen[other]) for other in furthest)
        if not is_superseded and not ours.isdisjoint(history.contents[cursor.contents].used_parts):
            furthest.append(index)
    return sorted(furthest)


def _is_one_pass(history: DataHistory, one: Cursor, other: Cursor) -> bool:
    is_same_order = (one.shuffle, one.avoids) == (other.shuffle, other.avoids)
    return is_same_order and history.contents[one.contents].has_samples_of(history.contents[other.contents])


def _passes_over_least_read_part(history: DataHistory, contents: Contents, seen: list[int]) -> int:
    passes = dict.fromkeys(contents.used_parts, 0)
    for cursor in (history.seen[index] for index in seen):
        for part in passes.keys() & history.contents[cursor.contents].used_parts:
            passes[part] = max(passes[part], cursor.whole_passes)
    return min(passes.values())


def _next_cursor(history: DataHistory, era: Era, name: str, index: int, taken: Sequence[Cursor]) -> Cursor:
    """Returns where the source with the contents at `index` goes on. It may not finish a pass that is `taken`."""
    contents = history.contents[index]
    seen = seen_of(history, contents, history.n_ignored)
    epoch = _passes_over_least_read_part(history, contents, seen)
    to_avoid = [other for other in seen if history.seen[other].shuffle.epoch >= epoch]

    for candidate in to_avoid:
        cursor = history.seen[candidate]
        covers_the_rest = set(to_avoid) <= {candidate, *cursor.avoids}
        is_free = not any(_is_one_pass(history, cursor, other) for other in taken)
        if covers_the_rest and is_free and contents.has_samples_of(history.contents[cursor.contents]):
            return replace(cursor, contents=index)

    if contents.packing or any(history.contents[history.seen[other].contents].packing for other in to_avoid):
        # Rows of conversations cannot be matched by their place in a file. `starts_over` tells when this repeats.
        if to_avoid and epoch:
            epoch = max(history.seen[other].shuffle.epoch for other in to_avoid) + 1
        to_avoid = []
    return Cursor(index, own_shuffle(era, name, contents, epoch), avoids=to_avoid)


def starts_over(history: DataHistory, source: SourceStart, first: int) -> bool:
    """Returns whether a source begins a first pass that disregards what `history.seen[first:]` read of it."""
    return source.cursor.is_fresh and bool(seen_of(history, history.contents_of(source), first))


def remade_plugin(history: DataHistory, source: SourceStart) -> Contents | None:
    """Returns what a plug-in held when it was read before, if `source` is it with other samples, and starts anew."""
    contents = history.contents_of(source)
    if not contents.plugin or not source.cursor.is_fresh:
        return None

    for cursor in history.seen[history.n_ignored :]:
        earlier = history.contents[cursor.contents]
        is_related = earlier.plugin and earlier.plugin.may_share_samples_with(contents.plugin)
        if is_related and not earlier.has_samples_of(contents):
            return earlier
    return None


def _kept_cursors(history: DataHistory, carried: list[SourceStart], contents: dict[str, Contents]) -> dict[str, Cursor]:
    """Returns the cursor of each source that stays, by its new name. It keeps that even if it shares files."""
    unclaimed = list(carried)
    cursors: dict[str, Cursor] = {}

    def claim(name: str, candidates: list[SourceStart]) -> None:
        for source in candidates:
            if name not in cursors and contents[name].has_samples_of(history.contents_of(source)):
                cursors[name] = source.cursor
                unclaimed.remove(source)

    for name in contents:
        claim(name, [source for source in unclaimed if source.name == name])
    for name in contents:  # It may have been renamed.
        claim(name, list(unclaimed))
    return cursors


def with_era(history: DataHistory, era: Era, contents: dict[str, Contents], position: int = 0) -> DataHistory:
    """Returns `history` with `era` from `position` on. Its sources, which it does not yet list, hold `contents`."""
    carried: list[SourceStart] = []
    taken: list[Cursor] = []
    if history.eras:
        last = history.eras[-1]
        carried = cursors_at(history, position)
        if (last.seed, last.order) != (era.seed, era.order):  # The user wants another order for what is left.
            taken = [source.cursor for source in carried]
            carried = []
        carried = [source for source in carried if source.cursor.place]
        history = with_read_up_to(history, position)

    indices = {}
    for name in contents:
        history, indices[name] = history.with_contents(contents[name])

    cursors: dict[str, Cursor] = {}
    for name, cursor in _kept_cursors(history, carried, contents).items():
        cursors[name] = replace(cursor, contents=indices[name])
    for name in contents:
        if name not in cursors:
            cursors[name] = _next_cursor(history, era, name, indices[name], [*taken, *cursors.values()])

    era = replace(era, sources=[SourceStart(name, cursors[name]) for name in contents])
    ended = [
        replace(earlier, mixes=[mix for mix in earlier.mixes if mix.start < position])
        for earlier in history.eras
        if earlier.start < position
    ]
    return replace(history, eras=[*ended, era])


def with_mixes(era: Era, mixes: list[Mix], is_stage_start: bool) -> Era:
    """Returns `era` with `mixes` from the first one's start on. `is_stage_start`: one of `data.stages` is there."""
    begun = [mix for mix in era.mixes if mix.start < mixes[0].start]
    # A mix that goes on keeps its start, which decides how it interleaves.
    goes_on = begun and begun[-1].weights == mixes[0].weights and not is_stage_start
    new = mixes[1:] if goes_on else mixes
    return replace(era, mixes=begun + new)
