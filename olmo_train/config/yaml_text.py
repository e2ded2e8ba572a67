"""YAML and overrides to plain dicts whose scalars stay text.

YAML's own guesses turn the run name `no` into False and `1.10` into 1.1. Here the type of the config
field decides what a scalar means (see schema.py).
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from olmo_train.base.errors import UserError, require

MAX_BYTES = 4 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 32
_NULLS = ("", "~", "null", "Null", "NULL")
# Sections whose keys are names that the user chose.
_NAMED = ("sources", "weights", "sets", "tasks")


class Quoted(str):
    """A scalar that was written in quotes, and so is text even where its key has no type."""


def _scalar(event: yaml.ScalarEvent) -> str | None:
    if event.style is None and event.value in _NULLS:
        return None
    if event.style and "${" not in event.value:
        return Quoted(event.value)
    return event.value


class _Parser:
    def __init__(self, text: str, origin: str) -> None:
        self.events = yaml.parse(text, yaml.SafeLoader)
        self.origin = origin
        self.anchors: dict[str | None, tuple[Any, int]] = {}  # each one's value, and how many values that holds
        self.n_values = 0  # so far, with the aliases expanded

    def document(self) -> Any:
        starts = (event for event in self.events if isinstance(event, yaml.DocumentStartEvent))
        documents = [self.value(next(self.events), 0) for _ in starts]
        documents = [document for document in documents if document is not None]
        require(len(documents) <= 1, f"{self.origin} holds several YAML documents; a config is one")
        return documents[0] if documents else None

    def error(self, event: Any, problem: str) -> UserError:
        return UserError(f"{self.origin}, line {event.start_mark.line + 1}: {problem}")

    def value(self, event: Any, depth: int) -> Any:
        """Returns the value that begins with `event`."""
        n_before = self.n_values
        _, n_aliased = self.anchors.get(event.anchor, (None, 1))
        self.n_values += n_aliased
        if depth > MAX_DEPTH:
            raise self.error(event, f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self.n_values > MAX_VALUES:
            raise self.error(event, f"more than the limit of {MAX_VALUES:,} values")

        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.error(event, f"*{event.anchor} names no anchor; quote a value that starts with *")
            return self.anchors[event.anchor][0]
        if event.tag:
            raise self.error(event, f"YAML tags are not supported ({event.tag})")

        result: Any
        if isinstance(event, yaml.ScalarEvent):
            result = _scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            result = [self.value(item, depth + 1) for item in self.members()]
        else:
            result = self.mapping(depth + 1)
        if event.anchor:
            self.anchors[event.anchor] = (result, self.n_values - n_before)
        return result

    def members(self) -> Iterator[Any]:
        """Yields the first event of each member of the collection that has just begun."""
        for event in self.events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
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


def merge(base: Any, update: Any) -> Any:
    """Returns `update` over `base`. Mappings merge key by key; anything else, a list too, is replaced."""
    if isinstance(base, dict) and isinstance(update, dict):
        return base | {key: merge(base.get(key), value) for key, value in update.items()}
    return update


def apply_override(tree: dict[str, Any], override: str) -> dict[str, Any]:
    """Applies `a.b=value` or `--a.b=value`. A bare `--flag` is true, and a number in a key indexes a list."""
    key, equals, text = override.partition("=")
    has_value = equals or key.startswith("--")
    require(key.strip("-") and has_value, f"{override!r} is not an override; write it as key=value")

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
        is_users_name = depth > 0 and parts[depth - 1] in _NAMED
        if part not in node and not is_users_name:
            part = part.replace("-", "_")
        return node | {part: assign(node.get(part), depth + 1)}

    return assign(tree, 0)
