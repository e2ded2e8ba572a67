"""Prints docs/config.md, from the config dataclasses and the docstrings of their fields."""

import ast
import dataclasses
import inspect
import json
import types
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from olmo_train.config import RunConfig
from olmo_train.config.data import DATA_LIMITS
from olmo_train.config.files import MAX_EXTENDED_FILES
from olmo_train.config.interpolations import MAX_EXPANDED_BYTES
from olmo_train.config.model import MAX_PARAMETERS, MODEL_LIMITS
from olmo_train.config.run import MAX_STEP_TOKENS, SECTION_LIMITS
from olmo_train.config.yaml_text import MAX_BYTES, MAX_DEPTH, MAX_VALUES

INTRODUCTION = f"""\
# Config reference

<!-- Made from the dataclasses by `make docs`. -->

- `extends` names one file or a list, relative to this file, or a shipped config such as `olmo2-7b.yaml`. Later
  files win. Mappings merge key by key, and a list is replaced whole.
- An override is `a.b=value` or `--a.b=value`. A number in a key indexes a list.
- `${{model.d_model}}` reads another key, and `${{oc.env:NAME}}` an environment variable. Under `extra`, `log` and
  a plug-in's options, the run [saves the reference](changing.md#variables-in-a-config) and not the text.
- The key's type decides what a value means: `2e3` and `2_000` are counts, `FP32` is `fp32`, and a run named `no` or
  `1.10` keeps that name. Paths are relative to the working folder, and may begin with `~`.
- A config may have {MAX_BYTES >> 20} MiB a file, {MAX_EXTENDED_FILES} files and {MAX_DEPTH} levels. Once its aliases \
and interpolations are expanded, it may have
  {MAX_VALUES:,} values and {MAX_EXPANDED_BYTES >> 20} MiB.
- A model may have {MAX_PARAMETERS:,} parameters, and a step {MAX_STEP_TOKENS:,} tokens. The tables give the
  limits of single keys."""
LIMITS = SECTION_LIMITS | {"model": MODEL_LIMITS, "data": DATA_LIMITS}
WORDS = {Any: "anything", int: "integer", float: "number", str: "text", bool: "boolean", type(None): "null"}


def options_of(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)


def describe(kind: Any) -> str:
    def one(option: Any) -> str:
        if get_origin(option) is Literal:
            return ", ".join(f"`{name}`" for name in get_args(option))
        if get_origin(option) in (list, dict):
            return f"{'list of' if get_origin(option) is list else 'name →'} {describe(get_args(option)[-1])}"
        return WORDS.get(option, "section")

    return ", ".join(map(one, options_of(kind)))


def docstrings(section: type) -> dict[str, str]:
    [definition] = ast.parse(inspect.getsource(section)).body
    pairs = pairwise(definition.body)
    return {a.target.id: b.value.value for a, b in pairs if isinstance(a, ast.AnnAssign) and isinstance(b, ast.Expr)}


def default_of(field: dataclasses.Field) -> str:
    value = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if value is dataclasses.MISSING:
        return "required"
    return "" if value in (None, [], {}) else "`" + json.dumps(value).strip('"') + "`"


def rows(section: type, prefix: str) -> Iterator[str]:
    kinds, meanings = get_type_hints(section), docstrings(section)
    for field in dataclasses.fields(section):
        kind, key = kinds[field.name], prefix + field.name
        if not dataclasses.is_dataclass(kind):
            default = "" if key in ("run_name", "save_folder") else default_of(field)
            limit = LIMITS.get(prefix[:-1], {}).get(field.name)
            meaning = meanings[field.name] + (f" At most {limit:,}." if limit else "")
            yield f"| `{key}` | {describe(kind)} | {default} | {meaning} |"
        inner = {list: f"{key}[].", dict: f"{key}.NAME."}.get(get_origin(kind), f"{key}.")
        for part in filter(dataclasses.is_dataclass, (kind, *get_args(kind))):
            yield from rows(part, inner) if prefix else ()


def main() -> None:
    sections = {name: kind for name, kind in get_type_hints(RunConfig).items() if dataclasses.is_dataclass(kind)}
    print(INTRODUCTION)
    for name, section in ({"": RunConfig} | sections).items():
        print(f"\n## {name or 'Top level'}\n\n| key | type | default | meaning |\n| --- | --- | --- | --- |")
        print("\n".join(rows(section, name and f"{name}.")))


if __name__ == "__main__":
    main()
