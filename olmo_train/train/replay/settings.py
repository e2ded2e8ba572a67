"""Gives a replay the config and the data that a segment had, and says where this job cannot match it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from olmo_train.base.errors import UserError, require
from olmo_train.base.own_code import code_digest
from olmo_train.checkpoint.segments import SEGMENTS_FILE
from olmo_train.config import RunConfig
from olmo_train.config.data import DataConfig
from olmo_train.config.files import parse_saved_config, with_free_values_typed
from olmo_train.config.schema import convert
from olmo_train.config.variables import references_in
from olmo_train.config.yaml_text import apply_override
from olmo_train.data.history import DataHistory
from olmo_train.data.inputs import open_stream
from olmo_train.data.stream import Stream
from olmo_train.job.world import World
from olmo_train.parallel.exact_gradients import largest_exact_norm
from olmo_train.parallel.layout import allowed_layouts
from olmo_train.plan.recorded import settled_keys
from olmo_train.train.replay.route import Leg, Route
from olmo_train.train.start.conditions import device_kind


def config_of(leg: Leg, route: Route, world: World, scratch: str, overrides: Sequence[str]) -> RunConfig:
    """Return the segment's config for these ranks. Whatever it would write or send goes to `scratch`, or nowhere."""
    segment = leg.segment
    tree = parse_saved_config(segment.config, SEGMENTS_FILE)
    plugins = tree.pop("plugins", [])  # Nothing that a run folder names is imported, and no compiled code is read.
    tree["train"] |= {"compile_cache": None, "time_limit_minutes": None}
    tree["train"]["device"] = "cpu" if world.device.type == "cpu" else "gpu"
    tree["train"] |= settled_keys(segment.conditions)
    tree["train"]["kernels"] = [] if world.device.type == "cpu" else segment.conditions.kernels or []
    tree["log"] |= {"wandb": None, "tensorboard": False, "profile_steps": []}
    tree["eval"] = {}
    tree["save_folder"] = scratch
    tree["load_path"] = segment.origin.load_path if segment.origin and not route.checkpoint else None
    tree["extra"] = leg.start.model.extra  # with the secrets that this environment shares with the run's
    tree["parallel"] |= _sharding(leg, world)
    if route.tokenizer:
        tree["data"]["tokenizer"] = None

    for override in overrides:
        tree = apply_override(tree, override)
    if overrides:
        tree = with_free_values_typed(tree, as_written=tree)
    _require_secrets(tree)

    try:
        config: RunConfig = convert(RunConfig, tree | {"save_folder": scratch})
        config.load_plugins()
    except UserError as error:
        if not plugins:
            raise
        raise UserError(
            f"{error}. The run was trained with {', '.join(plugins)}, and a replay imports no code by itself: "
            "if you trust that code, pass it with --plugin"
        ) from None

    try:
        allowed_layouts(config, world.size, world.node_size)
    except UserError as error:
        problem = str(error).partition(". ")[0]
        raise UserError(f"the bits of {leg} need the run's own degrees of parallelism, and {problem}") from None
    return config


def _sharding(leg: Leg, world: World) -> dict[str, Any]:
    """Return the keys of `parallel` that shard as the run did or, on other ranks, that need the least memory."""
    start = leg.segment.start
    conditions = leg.segment.conditions
    ranks = start.shards * start.replicas * conditions.tensor * conditions.pipeline
    if world.size != ranks:
        return {"strategy": "fsdp", "shard_size": None}

    as_recorded: dict[str, Any] = {"strategy": "hsdp", "shard_size": start.shards}
    if conditions.reshard is not None:  # With less memory or more, `auto` would choose anew.
        as_recorded["reshard"] = conditions.reshard
    return as_recorded


def _require_secrets(tree: dict[str, Any]) -> None:
    """Refuse options of plug-ins that came from the environment, since the run has not saved their values."""
    options = {"callbacks": tree.get("callbacks"), "train.objective": tree["train"].get("objective")}
    for name, source in (tree["data"].get("sources") or {}).items():
        options[f"data.sources.{name}.plugin"] = source.get("plugin")

    for key, values in options.items():
        references = ", ".join(references_in(values))
        require(not references, f"{key} holds {references}, whose value is not saved; give it as an override")


def stream_of(leg: Leg, config: RunConfig, newest: DataHistory) -> Stream:
    """Return the segment's data: from the config's paths if they still hold it, or from where it was last seen."""
    try:
        return _checked_stream(config, leg.start.data)
    except UserError as error:
        with suppress(UserError):
            moved = _at_last_locations(config.data, leg.start.data, newest)
            return _checked_stream(replace(config, data=moved), leg.start.data)
        raise UserError(
            f"cannot read the data of {leg}: {error}. If it has moved, give its paths as an override"
        ) from None


def _checked_stream(config: RunConfig, history: DataHistory) -> Stream:
    stream = open_stream(config)
    changes = [stream.change_since(history), *stream.source_changes_since(history)]
    require(not any(changes), "; ".join(filter(None, changes)))
    stream.go_on_from(history)
    return stream


def _at_last_locations(data: DataConfig, history: DataHistory, newest: DataHistory) -> DataConfig:
    """Return the section with each source's recorded files by name, since a glob may now match others."""
    last_seen = {part.identity: part for contents in newest.contents for part in contents.parts if part.location}

    sources = data.named_sources
    for source in history.eras[-1].sources:
        section = sources.get(source.name)
        if section and not section.plugin:
            parts = [last_seen.get(part.identity, part) for part in history.contents_of(source).parts]
            masks = [part.mask.location for part in parts if part.mask] if section.label_masks else []
            sources[source.name] = replace(section, paths=[part.location for part in parts], label_masks=masks)

    if data.sources:
        return replace(data, sources=sources)
    return replace(data, paths=sources["data"].paths, label_masks=sources["data"].label_masks)


def obstacles(leg: Leg, route: Route, config: RunConfig, world: World) -> list[str]:
    """Return why this job cannot be expected to give the bits of a leg. Every rank must call it."""
    recorded = leg.segment.conditions
    here = replace(recorded, device=device_kind(world), torch=str(torch.__version__))
    reasons = list(recorded.differences(here).values())

    if not recorded.same_bits and recorded.ranks != world.size:
        ranks = f"which were {recorded.ranks} and are {world.size}"
        reasons.append(f"without train.same_bits they depend on the ranks, {ranks}")
    if leg.segment.code != code_digest():
        reasons.append("olmo_train's own code has changed since")
    if recorded.deterministic is False:
        reasons.append("the run had train.deterministic: false")
    for key, value in settled_keys(recorded).items():
        if getattr(config.train, key) != value:
            reasons.append(f"an override changes train.{key}")

    if recorded.same_bits:
        limit = largest_exact_norm(config.model.n_parameters)
        steps = range(leg.first_step, leg.last_step + 1)
        inexact = [step for step, norm in route.peak_norms.items() if step in steps and norm > limit]
        if inexact:
            reasons.append(
                f"a gradient up to step {min(inexact)} was too large to sum exactly, so other ranks may round"
            )
    return reasons
