"""YAML and overrides to plain dicts whose scalars stay text.

YAML's own guesses turn the run name `no` into False and `1.10` into 1.1. Here the type of the config
field decides what a scalar means (see schema.py).
"""

import os
import re
from typing import Any

import yaml

from olmo_train.base.errors import UserError, require

MAX_BYTES = 4 << 20
MAX_VALUES = 100_000
MAX_EXPANDED_BYTES = 64 << 20
MAX_DEPTH = 32
_NULLS = ("", "~", "null", "Null", "NULL")
# Sections whose keys are names that the user chose.
_NAMED = ("sources", "weights", "sets", "tasks")
# A key that an interpolation reads: its leading dots, and its name.
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|deprecated|dict\.values)\s*:[\s'\"]*)?(\.*)([\w.\[\]-]+)['\"\s]*[,}]")
# The mapping that an interpolation such as ${tokens.${site}} chooses from.
_CHOICE = re.compile(r"\$\{\s*(\.*)([\w.-]+)[.\[]\$\{")
_ESCAPED = re.compile(r"(?<!\\)(?:\\\\)*\\\$\{")
_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:[\s'\"]*(\w+)")


class Quoted(str):
    """A scalar that was written in quotes, and so is text even where its key has no type."""


class _Parser:
    def __init__(self, text: str, origin: str) -> None:
        self.events = yaml.parse(text, yaml.SafeLoader)
        self.origin = origin
        self.anchors: dict[str | None, tuple[Any, int]] = {}
        self.values = 0

    def document(self) -> Any:
        starts = (event for event in self.events if isinstance(event, yaml.DocumentStartEvent))
        documents = [self.value(next(self.events), 0) for _ in starts]
        documents = [document for document in documents if document is not None]
        require(len(documents) <= 1, f"{self.origin} holds several YAML documents; a config is one")
        return documents[0] if documents else None

    def error(self, event: Any, problem: str) -> UserError:
        return UserError(f"{self.origin}, line {event.start_mark.line + 1}: {problem}")

    def value(self, event: Any, depth: int) -> Any:
        before = self.values
        self.values += self.anchors.get(event.anchor, (None, 1))[1]
        if depth > MAX_DEPTH:
            raise self.error(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self.values > MAX_VALUES:
            raise self.error(event, f"more than the limit of {MAX_VALUES:,} values")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(event, f"*{event.anchor} names no anchor; quote a value that starts with *")
            return self.anchors[event.anchor][0]
        if event.tag:
            raise self.error(event, f"YAML tags are not supported ({event.tag})")
        result: Any
        if isinstance(event, yaml.ScalarEvent):
            result = None if event.style is None and event.value in _NULLS else event.value
            result = Quoted(result) if event.style and "${" not in event.value else result
        elif isinstance(event, yaml.SequenceStartEvent):
            result = [self.value(item, depth + 1) for item in self.members()]
        else:
            result = self.mapping(depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = (result, self.values - before)
        return result

    def members(self) -> Any:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        for event in self.members():
            key = self.value(event, depth)
            key = str(key) if isinstance(key, Quoted) else key
            if not isinstance(key, str):
                raise self.error(event, "a key must be plain text")
            if key in own:
                raise self.error(event, f"duplicate key {key!r}")
            own[key] = self.value(next(self.events), depth)
        bases = own.pop("<<", [])
        for base in bases if isinstance(bases, list) else [bases]:
            require(isinstance(base, dict), f"{self.origin}: << takes a mapping")
            own = base | own
        return own


def parse_yaml(text: str, origin: str) -> Any:
    if pasted := re.search(r"^ *([\w.]+:|-)?\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, pasted.start()) + 1
        raise UserError(f"{origin}, line {line}: a no-break space; YAML takes plain spaces only")
    try:
        return _Parser(text, origin).document()
    except yaml.MarkedYAMLError as error:
        where = f"{origin}, line {error.problem_mark.line + 1}" if error.problem_mark else origin
        problem = "a tab; YAML takes spaces only" if "'\\t'" in str(error.problem) else error.problem
        raise UserError(f"{where}: {problem}") from None
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not UTF-8 YAML text: {str(error).splitlines()[0]}") from None


def check_expansion(tree: dict[str, Any]) -> None:
    """Interpolations, like aliases, can double a config with every line. This counts without expanding."""
    sizes: dict[tuple[str, ...], tuple[int, int]] = {}

    def size(path: tuple[str, ...], depth: int) -> tuple[int, int]:
        """Returns the values and the bytes that `path` expands to."""
        require(depth <= 2 * MAX_DEPTH, f"interpolations nest deeper than the limit of {MAX_DEPTH} levels")
        if path not in sizes:
            sizes[path], node = (1, 0), _node_at(tree, path)  # A circle is for OmegaConf to name.
            if isinstance(node, dict | list):
                keys = list(node if isinstance(node, dict) else map(str, range(len(node))))
                own, parts = keys, [(*path, key) for key in keys]
            else:
                own = [str(node), *(os.environ.get(name, "") for name in _VARIABLE.findall(str(node)))]
                parts = _paths_read(_REFERENCE.findall(own[0]), path)
            counts = [(1, sum(len(text.encode(errors="replace")) for text in own))]
            counts += [size(part, depth + 1) for part in parts]
            sizes[path] = (sum(values for values, _ in counts), sum(length for _, length in counts))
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
            keys = node if isinstance(node, dict) else map(str, range(len(node)))
            read = [(*path, key) for key in keys]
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


def merge(base: Any, update: Any) -> Any:
    """Mappings merge key by key; anything else, a list too, is replaced."""
    if isinstance(base, dict) and isinstance(update, dict):
        return base | {key: merge(base.get(key), value) for key, value in update.items()}
    return update


def apply_override(tree: dict[str, Any], override: str) -> dict[str, Any]:
    """Applies `a.b=value` or `--a.b=value`. A bare `--flag` is true, and a number in a key indexes a list."""
    key, equals, text = override.partition("=")
    require(
        key.strip("-") and (equals or key.startswith("--")), f"{override!r} is not an override; write it as key=value"
    )
    value: Any = text.strip() if equals else "true"
    if value.startswith(("[", "{", '"', "'")) or value in _NULLS:
        value = parse_yaml(value, f"the override of {key}")
    parts = key.strip().removeprefix("--").replace("[", ".").replace("]", "").split(".")
    require(len(parts) <= MAX_DEPTH, f"an override is nested deeper than the limit of {MAX_DEPTH} levels")

    def assign(node: Any, depth: int) -> Any:
        if depth == len(parts):
            return merge(node, value) if value else value
        part = parts[depth]
        if isinstance(node, list):
            require(part.isdecimal() and int(part) < len(node), f"{key}: the list has no item {part}")
            return [assign(item, depth + 1) if i == int(part) else item for i, item in enumerate(node)]
        node = node if isinstance(node, dict) else {}
        if part not in node and not (depth and parts[depth - 1] in _NAMED):
            part = part.replace("-", "_")
        return node | {part: assign(node.get(part), depth + 1)}

    return assign(tree, 0)
