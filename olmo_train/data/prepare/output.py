"""The folder that `prepare` writes. It holds a whole output, or is marked as unfinished.

A first output is written in place, beside the mark. Where there is a whole one already, new shards
wait in a hidden folder until all are written, so that a failure leaves the old output as it was.
"""

import re
import shutil
from pathlib import Path

from olmo_train.base.errors import UserError, require
from olmo_train.data.files.formats import LENGTHS_SUFFIX, MASK_SUFFIX, SHARD_NAME, UNFINISHED_FILE
from olmo_train.data.files.tokens import SIDECAR_SUFFIX, TOKENIZER_FILE, read_sidecar
from olmo_train.data.tokenizer import Tokenizer
from olmo_train.data.tokenizer_extras import EXTRAS_FILE
from olmo_train.storage import Location
from olmo_train.storage.local import LocalLocation

TRAIN = "train"
VALIDATION = "validation"
Folders = dict[str, Location]  # by split
_WAITING_FOLDER = ".unfinished"
_MARK = b"olmo-train prepare has not finished writing this folder. Run it again, and it writes what is missing.\n"
# The sidecar is last: it says that a shard is whole.
_SUFFIXES = ("", MASK_SUFFIX, LENGTHS_SUFFIX, SIDECAR_SUFFIX)
_SHARD_FILE = re.compile(rf"{SHARD_NAME.pattern}({'|'.join(map(re.escape, _SUFFIXES))})(\.unfinished)?")


def is_output(name: str) -> bool:
    """Return whether `prepare` writes files of this name."""
    others = (TOKENIZER_FILE, EXTRAS_FILE, UNFINISHED_FILE)
    return bool(_SHARD_FILE.fullmatch(name)) or name in others or name.removesuffix(".unfinished") in others


def _by_split(folder: Location) -> Folders:
    return {TRAIN: folder, VALIDATION: folder / VALIDATION}


def _move(source: Location, target: Location) -> None:
    if isinstance(source, LocalLocation):
        try:
            shutil.move(source.path, Path(target.url))
        except OSError as error:
            raise UserError(f"cannot move {source} to {target}: {error.strerror or error}") from None
        return
    with source.open() as reader, target.create() as writer:  # A bucket cannot rename.
        shutil.copyfileobj(reader, writer)


class Output:
    def __init__(self, folder: Location, has_validation: bool) -> None:
        self.final = _by_split(folder)
        self.waiting = _by_split(folder / _WAITING_FOLDER)
        self.target = self.final  # where new shards are written
        self._splits = [TRAIN, VALIDATION] if has_validation else [TRAIN]
        # By shard: where it is, and the splits that it has.
        self._kept: dict[str, tuple[Folders, list[str]]] = {}

    def begin(self, recipes: dict[str, str], overwrite: bool) -> None:
        """Choose where to write.

        `recipes` has, for each part, the hash of its input and options.
        """
        names = {split: folder.children() for split, folder in self.final.items()}
        has_shards = any(SHARD_NAME.fullmatch(name) for found in names.values() for name in found)
        if UNFINISHED_FILE in names[TRAIN] or not has_shards:
            self._mark(self.final)
            return

        self.target = self.waiting
        for split, folder in self.final.items():
            for name in names[split]:
                shard = SHARD_NAME.fullmatch(name)
                if not shard or (shard[1] in recipes and name + SIDECAR_SUFFIX not in names[split]):
                    continue
                recipe = recipes.get(shard[1])
                require(
                    overwrite or read_sidecar(folder / name).get("recipe", "") == recipe,
                    f"{folder / name} was made from other input or with other options; "
                    "use another --out, or pass --overwrite",
                )

    def _mark(self, folders: Folders) -> None:
        for split, folder in folders.items():
            if split in self._splits or any(map(SHARD_NAME.fullmatch, folder.children())):
                (folder / UNFINISHED_FILE).write(_MARK)

    def begin_shard(self, shard: str) -> None:
        """Delete what an earlier run left in the target under this shard's name."""
        if self.target is self.waiting:
            self._mark(self.waiting)
        for folder in self.target.values():
            _delete(folder, [shard + suffix for suffix in reversed(_SUFFIXES)])

    def keep(self, shard: str, folders: Folders, splits: list[str]) -> None:
        """Record that a finished shard belongs to the output."""
        self._kept[shard] = (folders, splits)

    def _unwanted(self, split: str) -> list[str]:
        """Return a split's files that belong to no kept shard, or that a waiting shard replaces."""
        wanted = {
            shard + suffix
            for shard, (folders, splits) in self._kept.items()
            if folders is self.final and split in splits
            for suffix in _SUFFIXES
        }
        shard_files = filter(_SHARD_FILE.fullmatch, self.final[split].children())
        return [name for name in shard_files if name not in wanted]

    def finish(self, tokenizer: Tokenizer) -> None:
        """Leave only the kept shards in the folder.

        If this is interrupted, a rerun completes it.
        """
        unwanted = {split: self._unwanted(split) for split in self.final}
        arriving = {shard: splits for shard, (folders, splits) in self._kept.items() if folders is self.waiting}
        if arriving or any(unwanted.values()):
            self._mark(self.final)

        for split, names in unwanted.items():
            self.final[split].delete(names)
        for split in reversed(self._splits):  # The training split's sidecar comes last of all.
            present = self.waiting[split].children()
            for name in [shard + suffix for shard in arriving for suffix in _SUFFIXES]:
                if name in present:
                    _move(self.waiting[split] / name, self.final[split] / name)
        for split in self._splits:
            # Its extras may have changed, although no shard had to.
            tokenizer.save(self.final[split])

        for folder in reversed(self.waiting.values()):
            folder.delete([name for name in folder.children() if is_output(name)])
            folder.remove_if_empty()
        if VALIDATION not in self._splits:
            self._remove_validation_folder()
        for folder in reversed(self.final.values()):
            _delete(folder, [UNFINISHED_FILE])

    def _remove_validation_folder(self) -> None:
        folder = self.final[VALIDATION]
        names = list(folder.children())
        if UNFINISHED_FILE in names and all(map(is_output, names)):
            folder.delete(names)
            folder.remove_if_empty()


def _delete(folder: Location, names: list[str]) -> None:
    """Delete only the files that exist, so that a first run needs to delete nothing but its mark."""
    folder.delete([name for name in names if (folder / name).exists()])
