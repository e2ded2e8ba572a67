"""Loads a config, ours or another trainer's, and takes what it leaves out from `load_path`."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any, Self

from olmo_train.base.errors import UserError
from olmo_train.config import run
from olmo_train.config.files import ConfigTree, find_config, read_tree, register_resolvers, resolve
from olmo_train.config.model import ModelConfig
from olmo_train.config.run import require_plain_names, with_points_in_tokens
from olmo_train.config.schema import convert, flatten
from olmo_train.config.variables import references_in, require_values
from olmo_train.config.yaml_text import merge
from olmo_train.interop.olmo import config as olmo
from olmo_train.interop.olmo_core.config import run as olmo_core


def read_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Return a config file as unchecked native keys, after its bases, overrides and interpolations."""
    file = find_config(os.fspath(path))
    written = read_tree(file)
    register_resolvers(olmo.RESOLVERS)

    if olmo_core.is_olmo_core_config(written):
        theirs = resolve(olmo_core.with_native_top(written), file, overrides)
        tree = olmo_core.translate(theirs, beside=file.parent)
    elif olmo.is_olmo_config(written):
        tree = olmo.translate(resolve(written, file, overrides))
    else:
        tree = resolve(written, file, overrides)
    return ConfigTree(tree, [os.fspath(path), *overrides])


class RunConfig(run.RunConfig):
    """A run's config, with the ways to load one. Code that only reads one needs just the base."""

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Self:
        """Read a YAML file, ours, OLMo's or OLMo-core's, or a shipped config by name."""
        return cls.from_dict(read_config(path, overrides))

    @classmethod
    def from_dict(cls, tree: dict[str, Any], *, offline: bool = False) -> Self:
        """Check a config, and import its plug-ins. `offline`, it takes nothing from `load_path`."""
        given = tree
        if not offline:
            require_values(tree, "the config")
            require_plain_names(tree)
        if "save_folder" not in tree:
            run_name = convert(str, tree.get("run_name", cls.run_name), "run_name")
            tree = tree | {"save_folder": f"runs/{run_name}"}

        if model_comes_from_load_path(tree) and not offline:
            stored = _stored_model(tree)
            model = _changed_model(stored, tree.get("model") or {})
            tree = _with_extra_of(stored, tree) | {"model": model}
        config: Self = convert(cls, with_points_in_tokens(tree))
        config.load_plugins()

        has_own_model = not model_comes_from_load_path(given)
        has_plugins = config.plugins or config.uses_plugins
        if config.load_path and has_own_model and has_plugins and not offline:
            # If the run needs `load_path`, its start says what is wrong with that.
            with suppress(UserError):
                tree = _with_extra_of(_stored_model(tree), tree)
            config = convert(cls, with_points_in_tokens(tree))

        config.arguments = given.arguments if isinstance(given, ConfigTree) else []
        config.given_keys = set(flatten(given))
        return config


def _stored_model(tree: dict[str, Any]) -> ModelConfig:
    from olmo_train.interop.weights import stored_model  # It loads torch.

    return stored_model(tree["load_path"], tree["save_folder"])


def _with_extra_of(stored: ModelConfig, tree: dict[str, Any]) -> dict[str, Any]:
    """Merge the stored model's `extra` under the config's own, less the values that were not saved."""

    def known(values: dict[str, Any]) -> dict[str, Any]:
        kept = {}
        for key, value in values.items():
            if isinstance(value, dict):
                kept[key] = known(value)
            elif not references_in(value):
                kept[key] = value
        return kept

    return tree | {"extra": merge(known(stored.extra), tree.get("extra") or {})}


def _changed_model(stored: ModelConfig, changes: dict[str, Any]) -> dict[str, Any]:
    """Return the stored model with the config's keys on top."""
    model = asdict(stored)
    vocab_size = convert(int, changes.get("vocab_size", stored.vocab_size), "model.vocab_size")
    if stored.embedding_size and vocab_size > stored.embedding_size:
        # The vocabulary has outgrown the padded size, so pad it again with the same alignment.
        alignment = math.gcd(stored.embedding_size, 128)
        model["embedding_size"] = vocab_size + -vocab_size % alignment
    return merge(model, changes)


def model_comes_from_load_path(tree: dict[str, Any]) -> bool:
    model = tree.get("model") or {}
    has_load_path = isinstance(tree.get("load_path"), str)
    return has_load_path and isinstance(model, dict) and "d_model" not in model
