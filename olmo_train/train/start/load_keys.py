"""What `load_path` and its keys mean to a resume, which goes on from the run's own checkpoint instead."""

import os

from olmo_train.base.errors import require
from olmo_train.checkpoint.manifest import Manifest, step_of_folder
from olmo_train.config import RunConfig
from olmo_train.storage import LocalLocation, Location, locate


def _real_path(path: str) -> Location:
    location = locate(path)
    if isinstance(location, LocalLocation):
        return locate(os.path.realpath(location.url))
    return locate(str(location).rstrip("/"))


def own_step_in_load_path(config: RunConfig) -> int | None:
    """Returns the step that `load_path` names, if it names a step folder of this very run."""
    if not config.load_path:
        return None
    path = _real_path(config.load_path)
    return step_of_folder(path.name) if path.parent == _real_path(config.save_folder) else None


def _is_another_start(load_path: str, config: RunConfig, resumed_step: int) -> bool:
    """Returns whether a new `load_path` names other weights than those that the resume has.

    One that asks to go back, or to start a new stage, within the run's own folder is refused.
    """
    is_own_folder = _real_path(load_path) == _real_path(config.save_folder)
    step = resumed_step if is_own_folder else own_step_in_load_path(config)
    require(
        step is None or (step >= resumed_step and config.load_progress and config.load_optimizer),
        f"load_path ({load_path}) is inside save_folder, whose run would go on from step {resumed_step} "
        "instead. To start from it, use another save_folder; to go on, drop load_path",
    )
    return step != resumed_step


def ignored_load_keys(old: RunConfig, config: RunConfig, saved: Manifest) -> list[str]:
    """Returns a phrase for each key that asks for another start than the run, saved with `old`, had."""
    if not config.load_path:
        return []
    if not old.load_path or _real_path(old.load_path) != _real_path(config.load_path):
        phrase = f"load_path was {old.load_path or 'null'} and is now {config.load_path}"
        return [phrase] if _is_another_start(config.load_path, config, saved.progress.step) else []

    ignored = []
    if saved.progress.step == saved.progress.origin:
        for key in ("load_progress", "load_optimizer"):
            if getattr(old, key) != getattr(config, key):
                ignored.append(f"{key} is now {str(getattr(config, key)).lower()}")

    started_anew = bool(saved.data.n_ignored) or old.load_data_position is False
    asks_for_the_opposite = config.load_data_position is started_anew  # `auto` agrees with either.
    if asks_for_the_opposite and not config.load_progress:
        ignored.append(f"load_data_position is now {str(started_anew).lower()}")
    return ignored
