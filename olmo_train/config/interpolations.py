"""Follows a config's `${...}` interpolations without expanding them: how large they get, and what they read."""

import os
import re
from typing import Any

from olmo_train.base.errors import require
from olmo_train.config.yaml_text import MAX_DEPTH, MAX_VALUES

MAX_EXPANDED_BYTES = 64 << 20
# A key that an interpolation reads: its leading dots, and its name.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|deprecated|dict\.values)\s*:[\s'\"]*)?(\.*)([\w.\[\]-]+)['\"\s]*[,}]")
# The mapping that an interpolation such as ${tokens.${site}} chooses from.
_CHOICE = re.compile(r"\$\{\s*(\.*)([\w.-]+)[.\[]\$\{")
_ESCAPED = re.compile(r"(?<!\\)(?:\\\\)*\\\$\{")
_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:[\s'\"]*(\w+)")


def _keys_of(node: dict[str, Any] | list[Any]) -> list[str]:
    return list(node) if isinstance(node, dict) else [str(index) for index in range(len(node))]


def check_expansion(tree: dict[str, Any]) -> None:
    """Refuses a config that would expand past the limits. Interpolations, like aliases, can double it with a line."""
    sizes: dict[tuple[str, ...], tuple[int, int]] = {}

    def size(path: tuple[str, ...], depth: int) -> tuple[int, int]:
        """Returns the values and the bytes that `path` expands to."""
        require(depth <= 2 * MAX_DEPTH, f"interpolations nest deeper than the limit of {MAX_DEPTH} levels")
        if path in sizes:
            return sizes[path]
        sizes[path] = (1, 0)  # It ends a circle, which is for OmegaConf to name.

        node = _node_at(tree, path)
        if isinstance(node, dict | list):
            texts = _keys_of(node)
            parts = [(*path, key) for key in texts]
        else:
            variables = _VARIABLE.findall(str(node))
            texts = [str(node), *(os.environ.get(name, "") for name in variables)]
            parts = _paths_read(_REFERENCE.findall(str(node)), path)

        n_values = 1
        n_bytes = sum(len(text.encode(errors="replace")) for text in texts)
        for part in parts:
            its_values, its_bytes = size(part, depth + 1)
            n_values += its_values
            n_bytes += its_bytes
        sizes[path] = (n_values, n_bytes)
        return sizes[path]

    values, length = size((), 0)
    require(values <= MAX_VALUES, f"interpolations expand the config past the limit of {MAX_VALUES:,} values")
    require(
        length <= MAX_EXPANDED_BYTES,
        f"aliases and interpolations expand the config past the limit of {MAX_EXPANDED_BYTES >> 20} MiB",
    )


def _paths_read(references: list[tuple[str, str]], path: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Returns the keys that the interpolations at `path` name, each of which is its leading dots and the rest."""
    return [(*path[: -len(dots)], *re.findall(r"[\w-]+", name)) for dots, name in references]


def reads_the_environment(tree: dict[str, Any], path: tuple[str, ...]) -> bool:
    """Returns whether the value at `path` takes from a variable that is set, itself or through other keys."""
    pending = [path]
    visited = {path}
    while pending:
        path = pending.pop()
        node = _node_at(tree, path)
        if isinstance(node, dict | list):
            read = [(*path, key) for key in _keys_of(node)]
        else:
            text = _ESCAPED.sub("", str(node))
            names = _VARIABLE.findall(text)
            has_computed_name = len(re.findall(r"\$\{\s*oc\.env", text)) > len(names)
            if has_computed_name or any(name in os.environ for name in names):
                return True
            read = _paths_read(_REFERENCE.findall(text) + _CHOICE.findall(text), path)
        pending += set(read) - visited
        visited.update(read)
    return False


def _node_at(node: Any, path: tuple[str, ...]) -> Any:
    for part in path:
        if isinstance(node, dict):
            node = node.get(part, "")
        elif isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            node = node[int(part)]
    return node
