"""Reads a run's record, and works out where a replay starts, which segments it crosses and what it compares."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain

from olmo_train.base.console import warn
from olmo_train.base.errors import UserError, require
from olmo_train.checkpoint.manifest import (
    MANIFEST,
    DamagedError,
    Manifest,
    each_saved_step,
    newest_manifest,
    read_manifest,
    step_folder,
)
from olmo_train.checkpoint.reader import Checkpoint
from olmo_train.checkpoint.run_folder import UNWRITTEN_ROWS_FILE, check_version, read_run_config
from olmo_train.checkpoint.segments import SEGMENTS_FILE, Segment, read_segments
from olmo_train.data.history import DataHistory
from olmo_train.data.tokenizer import Tokenizer
from olmo_train.metrics.history import CHECKSUM, METRICS_FILE, PEAK_GRAD_NORM, Row, parse_rows
from olmo_train.storage import Location, MissingError

_NORM = "optim/total_grad_norm"  # Null if it was not finite, which shows a skip since the newest checkpoint.


@dataclass
class Leg:
    """The steps of a replay that lie in one segment."""

    segment: Segment
    start: Manifest  # the state before them
    last_step: int

    @property
    def first_step(self) -> int:
        return self.start.progress.step + 1

    def __str__(self) -> str:
        if self.first_step >= self.last_step:
            return f"step {self.last_step}"
        return f"steps {self.first_step} to {self.last_step}"


@dataclass
class Route:
    legs: list[Leg]
    checkpoint: Manifest | None  # that it starts from, or None for the run's origin
    rows: dict[int, Row]  # by step: what a replay needs of each row that was logged on the way
    skipped_steps: set[int]  # that the guard skipped
    newest_data: DataHistory  # It knows where the files were last seen.
    tokenizer: Tokenizer | None

    @property
    def start_step(self) -> int:
        return self.legs[0].start.progress.step

    @property
    def last_step(self) -> int:
        return self.legs[-1].last_step

    @property
    def peak_norms(self) -> dict[int, float]:
        """By logged step, the largest gradient norm since the one before."""
        return {step: row.get(PEAK_GRAD_NORM) or 0.0 for step, row in self.rows.items()}


def recorded_segments(run: Location) -> list[Segment]:
    """Return the run's segments, or say why it has none."""
    check_version(run)
    if segments := read_segments(run):
        return segments

    require(not (run / MANIFEST).exists(), f"{run} is one checkpoint; give the folder of its run")
    require(read_run_config(run) or newest_manifest(run), f"{run} holds no run")
    raise UserError(
        f"{run} cannot be replayed: it has no {SEGMENTS_FILE}. Release 0.2 and earlier recorded neither checksums "
        "of the weights nor what their bits depend on. Steps that the run trains from now on can be replayed"
    )


def segment_of(segments: list[Segment], step: int) -> Segment:
    """Return the segment that trained `step`."""
    return next((segment for segment in reversed(segments) if segment.step < step), segments[0])


def find_route(run: Location, from_step: int | None, to_step: int, rebuilds: bool, damaged: Collection[int]) -> Route:
    """Return the way to `to_step`. It goes on to the next checksum if only that can vouch for the result."""
    segments = recorded_segments(run)
    first = segments[0]
    earliest = to_step if from_step is None else from_step
    if earliest < first.step:
        why = "load_path began it there" if first.origin else "the steps before have no record, as under release 0.2"
        raise UserError(f"{run} can be replayed only from step {first.step} on: {why}")

    up_to = max(to_step - 1, first.step) if from_step is None else from_step
    checkpoint = _nearest_checkpoint(run, first.step, up_to, damaged)
    require(
        checkpoint or first.origin,
        f"{run} has no intact checkpoint from step {first.step} to step {up_to}, and no record of how it began",
    )
    start_step = checkpoint.progress.step if checkpoint else first.step

    rows = _logged_rows(run, segments, start_step, to_step)
    require(
        rows and max(rows) >= to_step,
        f"{run} has recorded no checksum at or after step {max(to_step, start_step + 1)}, "
        "so a replay could not be compared with it",
    )
    last_step = max(rows) if rebuilds or min(rows) > to_step else to_step

    newest = newest_manifest(run) or segments[-1].start
    return Route(
        legs=_legs(segments, checkpoint, last_step),
        checkpoint=checkpoint,
        rows={step: row for step, row in rows.items() if step <= last_step},
        skipped_steps={*newest.guard.skipped_at, *(step for step, row in rows.items() if row.get(_NORM, 0) is None)},
        newest_data=newest.data,
        tokenizer=_tokenizer(run),
    )


def _nearest_checkpoint(run: Location, first: int, last: int, damaged: Collection[int]) -> Manifest | None:
    for step in each_saved_step(run, up_to=last):
        if step < first:
            break
        if step not in damaged:
            try:
                return read_manifest(step_folder(run, step))
            except DamagedError as error:
                warn(f"{error}; going back further")
    return None


def _legs(segments: list[Segment], checkpoint: Manifest | None, last_step: int) -> list[Leg]:
    start_step = checkpoint.progress.step if checkpoint else segments[0].step
    ends = [min(segment.step, last_step) for segment in segments[1:]] + [last_step]

    legs = []
    for segment, end in zip(segments, ends, strict=True):
        # The config that made the first weights is needed for them, even if it trained no step that survives.
        makes_the_weights = segment.origin and not checkpoint
        if end > max(segment.step, start_step) or makes_the_weights:
            # At a segment's first step, only the segment knows what a rollback or a new config changed.
            start = checkpoint if checkpoint and start_step > segment.step else segment.start
            legs.append(Leg(segment, start, end))
    return legs


def _logged_rows(run: Location, segments: list[Segment], after: int, to_step: int) -> dict[int, Row]:
    """Return the rows with a checksum after a step, up to the first at or after `to_step`."""
    rows: dict[int, Row] = {}

    def add(row: Row) -> None:
        step = row["step"]
        # A run that has just rolled back may not yet have dropped the rows that it undid.
        survives = row.get("optim/rollbacks") == len(segment_of(segments, step).start.progress.rollbacks)
        if step > after and CHECKSUM in row and survives:
            needed = [key for key in row if key in (CHECKSUM, _NORM, PEAK_GRAD_NORM) or key.startswith("eval/")]
            rows.setdefault(step, {key: row[key] for key in needed})

    with suppress(MissingError), (run / METRICS_FILE).open() as lines:
        for row in parse_rows(lines):
            add(row)
            if rows and row["step"] >= to_step and row["step"] in rows:
                return rows

    for row in _rows_in_newest_checkpoint(run):
        add(row)
    last_step = min((step for step in rows if step >= to_step), default=to_step)
    return {step: row for step, row in rows.items() if step <= last_step}


def _rows_in_newest_checkpoint(run: Location) -> list[Row]:
    """Return the rows that a stopped job has left for the next one to log."""
    manifest = newest_manifest(run)
    if not manifest:
        return []

    unwritten = b""
    with suppress(DamagedError):
        checkpoint = Checkpoint(step_folder(run, manifest.progress.step), manifest)
        unwritten = checkpoint.read_file(UNWRITTEN_ROWS_FILE) or b""
    unlogged = [manifest.unlogged["row"]] if manifest.unlogged else []
    return list(chain(parse_rows(unwritten.splitlines()), unlogged))


def _tokenizer(run: Location) -> Tokenizer | None:
    for step in each_saved_step(run):
        with suppress(DamagedError):
            folder = step_folder(run, step)
            return Checkpoint(folder, read_manifest(folder)).tokenizer()
    return None
