"""segments.jsonl: the config and the state with which each stretch of a run began, so that it can be trained again.

A segment begins with the run, at each rollback, and at each resume that changes anything. It lasts until the next one
begins. A line holds only the fields that differ from the line before, since a config and a list of files can be long.
"""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from olmo_train.base.console import warn
from olmo_train.base.errors import UserError, require
from olmo_train.base.own_code import code_digest
from olmo_train.checkpoint.conditions import Conditions
from olmo_train.checkpoint.lease import Lease
from olmo_train.checkpoint.manifest import VERSION, DamagedError, Manifest
from olmo_train.config.schema import convert
from olmo_train.storage import Location, MissingError

SEGMENTS_FILE = "segments.jsonl"
_OWN_KEYS = ("version", "code", "config", "origin")  # A line's other keys are a manifest's.
_Fields = dict[str, Any]


@dataclass(frozen=True)
class Origin:
    """The tensors that a run began with."""

    load_path: str | None  # the checkpoint that `load_path` then led to, or None for the seed's weights
    weights: int  # their checksum
    moments: int  # the checksum of the optimizer's state


@dataclass
class Segment:
    config: str  # as config.yaml holds it
    start: Manifest  # as a checkpoint at the segment's start would have it, without files
    origin: Origin | None = None  # in the run's first segment
    code: str = field(default_factory=code_digest)  # a hash of the olmo_train that trained it

    @property
    def step(self) -> int:
        return self.start.progress.step

    @property
    def conditions(self) -> Conditions:
        return self.start.conditions[-1]


def _fields(segment: Segment) -> _Fields:
    origin = asdict(segment.origin) if segment.origin else None
    fields = {"version": VERSION, "code": segment.code, "config": segment.config, "origin": origin}
    fields |= asdict(segment.start)
    return dict(json.loads(json.dumps(fields)))  # as they will be read


def _segment(fields: _Fields) -> Segment:
    start = {key: value for key, value in fields.items() if key not in _OWN_KEYS}
    origin = convert(Origin | None, fields["origin"])
    return Segment(fields["config"], convert(Manifest, start), origin, fields["code"])


def _read_fields(file: Location) -> list[_Fields]:
    try:
        lines = file.read().splitlines()
    except MissingError:
        return []

    records: list[_Fields] = []
    fields: _Fields = {}
    for line in filter(bytes.strip, lines):
        try:
            fields = fields | json.loads(line)
            is_known = fields["version"] <= VERSION
            is_whole = fields["progress"]["step"] >= 0 and fields.keys() >= {*_OWN_KEYS, "data", "conditions"}
        except (ValueError, KeyError, TypeError):
            is_whole = False
        if not is_whole:
            raise DamagedError(f"{file} is damaged, in record {len(records) + 1}")
        require(is_known, f"{file} is from a newer olmo_train; upgrade olmo_train")
        records.append(fields)
    return records


def read_segments(run: Location) -> list[Segment]:
    """Return a run's segments in order. Several may begin at one step, and then the last of them holds."""
    file = run / SEGMENTS_FILE
    records = _read_fields(file)
    try:
        return [_segment(fields) for fields in records]
    except UserError as error:
        raise DamagedError(f"{file} is damaged: {error}") from None


def _goes_on_alike(old: _Fields, new: _Fields) -> bool:
    is_set_up_alike = all(old[key] == new[key] for key in ("code", "config", "data", "conditions"))
    return is_set_up_alike and old["progress"]["rollbacks"] == new["progress"]["rollbacks"]


def add_segment(lease: Lease, segment: Segment) -> None:
    """Record that the steps after the segment's start are its own. One with an origin begins the record anew."""
    file = lease.run / SEGMENTS_FILE
    try:
        stored = [] if segment.origin else _read_fields(file)
    except DamagedError as error:
        warn(f"{error}, so the steps up to {segment.step} cannot be replayed")
        stored = []

    records = [fields for fields in stored if fields["progress"]["step"] < segment.step or fields["origin"]]
    new = _fields(segment)
    if not records or not _goes_on_alike(records[-1], new):
        records.append(new)
    if records != stored:
        lease.write(file, _encode(records))


def _encode(records: list[_Fields]) -> bytes:
    lines = []
    before: _Fields = {}
    for fields in records:
        changed = {key: value for key, value in fields.items() if key not in before or before[key] != value}
        lines.append(json.dumps(changed).encode() + b"\n")
        before = fields
    return b"".join(lines)
