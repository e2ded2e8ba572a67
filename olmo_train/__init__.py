"""A pretraining trainer for OLMo-style language models: a config and a seed define a run."""

from importlib import import_module
from typing import Any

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
