"""The checkpoint that `replay --out` rebuilds. It gets its manifest only when the run's checksums vouch for it."""

from dataclasses import replace

from olmo_train.base.errors import require
from olmo_train.base.pieces import Piece
from olmo_train.checkpoint.manifest import MANIFEST, FileRecord, Manifest, file_name
from olmo_train.checkpoint.snapshot import Region, Snapshot
from olmo_train.checkpoint.writer import with_shares, write_snapshot
from olmo_train.job.world import Hosts
from olmo_train.storage import LocalLocation, Location


def _is_inside(folder: Location, other: Location) -> bool:
    if isinstance(folder, LocalLocation) and isinstance(other, LocalLocation):
        return folder.path.resolve().is_relative_to(other.path.resolve())
    return f"{folder.url.rstrip('/')}/".startswith(f"{other.url.rstrip('/')}/")


class Output:
    """Every rank makes the same calls."""

    def __init__(self, folder: Location, step: int, run: Location, hosts: Hosts) -> None:
        self.folder = folder
        self.step = step
        self._hosts = hosts
        self._manifest: Manifest | None = None
        hosts.on_first(lambda: self._require_free(run))

    def _require_free(self, run: Location) -> None:
        folder = self.folder
        require(not _is_inside(folder, run), f"--out {folder} is inside {run}, which a replay never writes to")
        require(not folder.exists() and not folder.children(), f"--out {folder} is not an empty folder")

        # Found now, and not after hours of training.
        (folder / ".probe").write(b"")
        folder.delete([".probe"])
        folder.remove_if_empty()

    @property
    def is_written(self) -> bool:
        return self._manifest is not None

    def write(self, manifest: Manifest, state: dict[str, dict[str, Piece]], small_files: dict[str, bytes]) -> None:
        """Write all but the manifest. `state` holds this rank's pieces, by kind of file."""

        def write_own_files() -> tuple[dict[str, FileRecord], dict[str, dict[str, Region]]]:
            records: dict[str, FileRecord] = {}
            regions = {}
            for kind, pieces in state.items():
                snapshot = Snapshot(pieces)
                snapshot.take(pieces)
                records |= write_snapshot(snapshot, file_name(kind, self._hosts.rank), self._create)
                regions[kind] = snapshot.regions

            if self._hosts.rank == 0:
                for name, data in small_files.items():
                    self._create(name, data)
                    records[name] = FileRecord.of(data)
            return records, regions

        self._manifest = with_shares(replace(manifest, files={}), self._hosts.on_each(write_own_files))

    def commit(self) -> None:
        manifest = self._manifest
        assert manifest

        def write_manifest() -> None:
            unseen = sorted(manifest.files.keys() - self.folder.children().keys())
            require(not unseen, f"rank 0 cannot see {', '.join(unseen[:1])}: all nodes must share --out, or use s3://")
            self._create(MANIFEST, manifest.encode())

        self._hosts.on_first(write_manifest)

    def discard(self) -> None:
        """Delete what was written."""
        manifest = self._manifest

        def delete() -> None:
            if manifest:
                self.folder.delete(list(manifest.files))
                self.folder.remove_if_empty()

        self._hosts.on_first(delete)

    def _create(self, name: str, data: bytes | memoryview) -> None:
        (self.folder / name).write(data)
