"""Config files to plain trees and back: bases, overrides and interpolations."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from olmo_train.base.errors import UserError, require
from olmo_train.base.registry import is_file_name
from olmo_train.config import olmo
from olmo_train.config.foreign import NATIVE_SECTIONS
from olmo_train.config.olmo_core import run as olmo_core
from olmo_train.config.schema import convert, guess_type
from olmo_train.config.yaml_text import MAX_BYTES, Quoted, apply_override, check_expansion, merge, parse_yaml
from olmo_train.storage import LocalLocation, Location, locate

MAX_EXTENDED_FILES = 32
NAMED_FOLDER = "runs/${run_name}"
_TOP_DEFAULTS = {"seed": 6198, "save_folder": NAMED_FOLDER}


def map_text(tree: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(tree, dict):
        return {key: map_text(value, change) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_text(value, change) for value in tree]
    return change(tree) if isinstance(tree, str) else tree


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, None if guess_type(data) is data else "'")


_Dumper.add_representer(str, _Dumper.represent_str)


def dump_yaml(tree: dict[str, Any]) -> str:
    """Text that loads back to the same values, even where one looks like an interpolation."""

    def escape(text: str) -> str:
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)

    return yaml.dump(map_text(tree, escape), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def shipped_configs() -> Path:
    package = Path(__file__).parents[1]
    return package / "shipped/configs" if (package / "shipped").is_dir() else package.parent / "configs"


def _find(name: str, beside: Location | None) -> Location:
    relative = beside is not None and "://" not in name and not name.startswith(("/", "~"))
    file = beside.parent / name if beside and relative else locate(name)
    shipped = shipped_configs() / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"
    return locate(shipped) if not file.exists() and shipped.is_file() else file


def _plugin_path(name: str, config: Location) -> str:
    if not is_file_name(name) or name.startswith(("/", "~", "${")):
        return name
    is_local = isinstance(config, LocalLocation) and "://" not in name
    require(is_local, f"{config} names the plug-in {name}, but code is never fetched: give a path on this machine")
    return str(Path(config.parent.url, name).absolute())


def with_free_values_typed(tree: dict[str, Any], as_written: dict[str, Any]) -> dict[str, Any]:
    """Return `tree` with numbers and booleans under `extra` and `callbacks`, except where they were quoted."""

    def typed(value: Any, written: Any) -> Any:
        if isinstance(value, dict):
            return {k: typed(v, written.get(k) if isinstance(written, dict) else None) for k, v in value.items()}
        if isinstance(value, list):
            return [typed(v, written[i] if isinstance(written, list) else None) for i, v in enumerate(value)]
        if isinstance(value, str):
            return str(value) if isinstance(written, Quoted) else guess_type(value)
        return value

    return tree | {key: typed(tree[key], as_written[key]) for key in ("extra", "callbacks") if key in tree}


def _read_with_bases(file: Location, read: list[Location]) -> dict[str, Any]:
    read.append(file)
    require(len(read) <= MAX_EXTENDED_FILES, f"{file}: `extends` goes in a circle, or over {MAX_EXTENDED_FILES} files")
    text = file.read_text(MAX_BYTES)
    # JSON is YAML, except that it may be indented with tabs.
    tree = parse_yaml(text.replace("\t", " ") if file.name.lower().endswith(".json") else text, str(file))
    require(isinstance(tree, dict), f"{file} is not a config: it must be a mapping of keys")
    if "plugins" in tree:
        tree["plugins"] = [_plugin_path(name, file) for name in convert(list[str], tree["plugins"], "plugins")]
    merged: dict[str, Any] = {}
    for name in convert(list[str], tree.pop("extends", None), "extends"):
        merged = merge(merged, _read_with_bases(_find(name, file), read))
    # A section whose keys are all commented out reads as null, and must not erase the base's.
    sections = (*NATIVE_SECTIONS, "model", "data")
    return merge(merged, {key: value for key, value in tree.items() if value is not None or key not in sections})


def read_config(path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """A config file as native keys, with its bases, overrides and interpolations applied, not yet checked."""
    file = _find(os.fspath(path), None)
    tree = _read_with_bases(file, [])
    is_olmo, is_olmo_core = olmo.is_olmo_config(tree), olmo_core.is_olmo_core_config(tree)
    if is_olmo_core:
        tree = olmo_core.with_native_top(tree)
    tree = _TOP_DEFAULTS | tree | {"run_name": tree.get("run_name") or Path(file.name).stem}
    for override in overrides:
        tree = apply_override(tree, override)
    tree = with_free_values_typed(_interpolate(tree), as_written=tree)
    if is_olmo_core:
        return olmo_core.translate(tree, beside=file.parent)
    return olmo.translate(tree) if is_olmo else tree


def parse_saved_config(text: str, origin: str) -> dict[str, Any]:
    """Returns the tree of a config that a run saved. It may be anyone's, so no other file or variable is read."""
    tree = parse_yaml(text, origin) or {}
    require(isinstance(tree, dict), f"{origin} is not a config: it must be a mapping of keys")
    return with_free_values_typed(tree, as_written=tree)


@cache
def _omegaconf() -> Any:
    from omegaconf import OmegaConf

    for name, resolver in olmo.RESOLVERS.items():
        OmegaConf.register_resolver(name, resolver, replace=True)
    return OmegaConf


def _interpolate(tree: dict[str, Any]) -> dict[str, Any]:
    from omegaconf.errors import OmegaConfBaseException

    check_expansion(tree)
    try:
        return _omegaconf().to_container(_omegaconf().create(map_text(tree, str)), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
