"""Loads a config, ours or another trainer's, and takes what it leaves out from `load_path`."""

from olmo_train.config import RunConfig, read_config
from olmo_train.config.run import model_comes_from_load_path

__all__ = ["RunConfig", "model_comes_from_load_path", "read_config"]
