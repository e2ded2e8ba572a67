"""A pretraining trainer for OLMo-style language models: a config and a seed define a run."""

import os
from importlib import import_module
from typing import Any

# By default a waiting OpenMP thread spins for milliseconds, which on a busy machine keeps the thread that it waits for
# off its core. OpenMP reads this once, as torch loads.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")

# Imported on first use, so that the command line answers without loading torch.
_HOMES = {
    "RunConfig": "interop.configs",
    "Trainer": "train.trainer",
    "Transformer": "model.transformer",
    "Generator": "inference.generator",
    "ModelConfig": "config.model",
    "BlockOutput": "base.blocks",
    "Objective": "model.objective",
    "Callback": "train.callbacks",
    "register": "base.registry",
    "UserError": "base.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
