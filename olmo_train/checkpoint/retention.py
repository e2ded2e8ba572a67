"""Deletes checkpoints. It knows the trainer's files by name, and leaves every other file alone."""

import re
from collections.abc import Collection

from olmo_train.checkpoint.config import CheckpointConfig
from olmo_train.checkpoint.manifest import CONFIG_FILE, MANIFEST, step_folder, step_folders
from olmo_train.data.token_files import TOKENIZER_FILE
from olmo_train.storage import Location

_TENSOR_FILE = re.compile(r"(model|optim)-\d{5,}\.safetensors")
_SMALL_FILES = (CONFIG_FILE, TOKENIZER_FILE)
_OUR_PATH = re.compile(rf"step\d+/({'|'.join([_TENSOR_FILE.pattern, MANIFEST, *_SMALL_FILES])})")


def delete_checkpoint(folder: Location) -> None:
    """The manifest goes first, so that a kill leaves a partial save and never a damaged checkpoint. The
    tensors go last, because they are what marks a folder as the trainer's."""
    names = folder.children()
    tensors = [name for name in names if _TENSOR_FILE.fullmatch(name)]
    if tensors or MANIFEST in names:
        for group in ([MANIFEST], _SMALL_FILES, tensors):
            folder.delete([name for name in group if name in names])
        folder.remove_if_empty()


def prune(
    run: Location, config: CheckpointConfig, newest: int, return_to: int | None, damaged: Collection[int]
) -> None:
    """Runs when step `newest` has just been saved. `return_to` is the step that a rollback would need."""
    steps = step_folders(run)
    intact = [s for s in steps if s == newest or (s not in damaged and (step_folder(run, s) / MANIFEST).exists())]
    so_far = [step for step in intact if step <= newest]
    kept = {*so_far[: config.keep], *filter(config.is_permanent, so_far), *(set(intact) - set(so_far))}
    if return_to is not None:
        kept.update([step for step in so_far if step <= return_to][:1])
    for step in steps:
        if step not in kept:
            delete_checkpoint(step_folder(run, step))
    run.discard_unfinished(_OUR_PATH.fullmatch)
