"""The sections of a config, and its text as typed values. Nothing here loads torch."""

from olmo_train.config.files import dump_yaml, shipped_configs
from olmo_train.config.run import RunConfig

__all__ = ["RunConfig", "dump_yaml", "shipped_configs"]
