"""The manifest, whose presence makes a folder a checkpoint. docs/checkpoints.md describes the format."""

import hashlib
import json
import re
import zlib
from dataclasses import asdict, dataclass
from typing import Any

from olmo_train.checkpoint.progress import GuardState, Progress
from olmo_train.errors import UserError, require
from olmo_train.model.config import ModelConfig
from olmo_train.schema import convert
from olmo_train.storage import Location, MissingError

FORMAT = "olmo_train.checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
CONFIG_FILE = "config.yaml"
BLOCK_BYTES = 4 << 20
_STEP_FOLDER = re.compile(r"step(0|[1-9]\d*)")


class DamagedError(UserError):
    """A checkpoint's file is missing, or is not what was written."""


@dataclass
class FileRecord:
    size: int
    sha256: str
    crc32: list[int]  # of each block, so that a rank can check the range that it reads without the rest

    @classmethod
    def of(cls, data: bytes | memoryview) -> "FileRecord":
        blocks = [zlib.crc32(data[start : start + BLOCK_BYTES]) for start in range(0, len(data), BLOCK_BYTES)]
        return cls(len(data), hashlib.sha256(data).hexdigest(), blocks)


@dataclass
class Manifest:
    progress: Progress
    guard: GuardState
    optimizer: str
    optimizer_updates: int
    seed: int
    model: ModelConfig
    eos_token_id: int | None
    shards: int
    replicas: int
    files: dict[str, FileRecord]
    data: dict[str, Any]  # the stream's fingerprint

    def encode(self) -> bytes:
        body = {"format": FORMAT, "version": VERSION} | asdict(self)
        return json.dumps(body | {"checksum": _checksum(body)}).encode()


def _checksum(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def read_manifest(folder: Location) -> Manifest:
    file = folder / MANIFEST
    try:
        body = json.loads(file.read())
    except MissingError:
        raise DamagedError(f"{file} is missing") from None
    except ValueError:
        raise DamagedError(f"{file} is damaged: it is not JSON") from None
    if not isinstance(body, dict) or body.get("format") != FORMAT or not isinstance(body.get("version"), int):
        raise DamagedError(f"{file} is damaged, or is not an olmo_train manifest")
    require(
        body["version"] <= VERSION,
        f"{folder} has checkpoint format version {body['version']}, newer than the version {VERSION} that this "
        "olmo_train reads; upgrade olmo_train",
    )
    if body.pop("checksum", None) != _checksum(body):
        raise DamagedError(f"{file} is damaged: its checksum does not match")
    fields = {key: value for key, value in body.items() if key not in ("format", "version")}
    manifest: Manifest = convert(Manifest, fields | {"data": {}})
    manifest.data = body["data"]
    require(all(re.fullmatch(r"\w[\w.-]*", name) for name in manifest.files), f"{file} lists a path, not a name")
    return manifest


def step_folder(run: Location, step: int) -> Location:
    return run / f"step{step}"


def step_folders(run: Location) -> list[int]:
    """The steps that have a folder, complete or not, newest first."""
    matches = (_STEP_FOLDER.fullmatch(name) for name, is_folder in run.children().items() if is_folder)
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def saved_steps(run: Location) -> list[int]:
    """The steps that have a manifest, newest first."""
    return [step for step in step_folders(run) if (step_folder(run, step) / MANIFEST).exists()]


def candidates(path: Location) -> list[Location]:
    """A step folder itself, or the checkpoints of a run folder, newest first."""
    return [path] if (path / MANIFEST).exists() else [step_folder(path, step) for step in saved_steps(path)]
