"""Refuses a `save_folder` that has no checkpoint to resume, and yet is not free for a new run."""

import re
from contextlib import suppress
from typing import Any

from olmo_train.base.errors import UserError, redact, require
from olmo_train.checkpoint.lease import has_holder
from olmo_train.checkpoint.manifest import CONFIG_FILE, step_of_folder
from olmo_train.checkpoint.run_folder import read_run_config
from olmo_train.config import RunConfig
from olmo_train.config.files import parse_saved_config
from olmo_train.config.schema import convert, differences
from olmo_train.metrics.history import METRICS_FILE
from olmo_train.storage import DeniedError, LocalLocation, Location, MissingError, locate

# What a step, an average or an export of ours holds, and a model of Hugging Face's, OLMo's or OLMo-core's.
_MODEL_FILE = re.compile(r"manifest\.json|.*\.safetensors|pytorch_model.*\.bin|model\.pt|model_and_optim")


def check_folder_is_free(run: Location, config: RunConfig) -> None:
    """Raise if a new run here would damage a stored model, or put an end to another run that has not saved yet."""
    _refuse_a_models_folder(run)
    if has_holder(run) or _has_metrics(run):
        _refuse_another_run(run, config)


def _refuse_a_models_folder(run: Location) -> None:
    advice = "Use another save_folder; to start from these weights, name this one as load_path"
    for name in sorted(run.children()):
        require(not _MODEL_FILE.fullmatch(name), f"save_folder {run} holds a model ({name}), and not a run. {advice}")

    real = locate(run.path.resolve()) if isinstance(run, LocalLocation) else run
    if step_of_folder(real.name) is not None:
        with suppress(DeniedError):
            is_a_step = read_run_config(real.parent) is not None
            require(not is_a_step, f"save_folder {run} is where the run in {real.parent} saves a step. Use another")


def _has_metrics(run: Location) -> bool:
    try:
        return (run / METRICS_FILE).stat().size > 0
    except MissingError:
        return False


def _refuse_another_run(run: Location, config: RunConfig) -> None:
    text = read_run_config(run)
    if text is None:
        return

    try:
        theirs = convert(RunConfig, parse_saved_config(text, str(run / CONFIG_FILE)))
    except UserError:  # It was edited by hand, and no longer says which run this is.
        return

    changes = differences(_identity(theirs), _identity(config))
    listed = "; ".join(f"{key} was {old} and is now {new}" for key, (old, new) in changes.items())
    require(
        not changes,
        f"{run} holds another run, which has not saved yet: {listed}. Use another save_folder, or delete this one "
        "if that run has ended",
    )


def _identity(config: RunConfig) -> dict[str, Any]:
    """Return the keys that tell one run from another."""
    return {
        "seed": config.seed,
        "load_path": config.load_path and redact(config.load_path),
        "model": config.model.architecture() | config.model.context_settings(),
        "optim.name": config.optim.name,
        "data.seq_len": config.data.seq_len,
    }
