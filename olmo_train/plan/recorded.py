"""Makes a resumed run choose as it did before, even if `auto` would now choose otherwise.

A `same_bits` run does so anywhere, and another on the same GPUs. `check` and `train` both come here.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from olmo_train.base.errors import UserError
from olmo_train.checkpoint.conditions import Conditions
from olmo_train.checkpoint.manifest import Manifest, candidates, newest_manifest, read_manifest
from olmo_train.checkpoint.segments import SEGMENTS_FILE, read_segments
from olmo_train.config import RunConfig
from olmo_train.config.files import parse_saved_config
from olmo_train.config.schema import differences
from olmo_train.job.cards import DEFAULT_CARD, Machine, card_name
from olmo_train.plan.estimate import Setup
from olmo_train.plan.setup import USABLE_FRACTION, choose_setup, peak_bytes
from olmo_train.plan.workload import NEXT_TOKEN, Workload
from olmo_train.storage import locate

_MEMORY_KEYS = ("activation_checkpointing", "micro_batch_size")  # in the order in which they are given up
# If one of these keys changes, a run without `same_bits` chooses anew.
_CHOSEN_BY = {
    *("train.global_batch_size", "train.micro_batch_size", "train.activation_checkpointing", "data.seq_len"),
    *("parallel.strategy", "parallel.shard_size", "parallel.reshard", "parallel.interleave"),
    *("parallel.tensor", "parallel.context", "parallel.pipeline", "parallel.expert"),
}


def recorded_conditions(config: RunConfig) -> Conditions | None:
    """Return the conditions that this job should keep: those of the run that it goes on with."""
    if not config.train.same_bits:
        return _unchanged_gpu_run(config)
    latest = latest_conditions(config)
    return latest if latest and latest.same_bits else None


def latest_conditions(config: RunConfig) -> Conditions | None:
    """Return the conditions of the last steps of the run that this job goes on with, if it has recorded any."""
    manifest = _latest_record(config)
    return manifest.conditions[-1] if manifest and manifest.conditions else None


def _unchanged_gpu_run(config: RunConfig) -> Conditions | None:
    """Return the conditions of the run that this job resumes, if that was on GPUs and nothing asks for others."""
    run = locate(config.save_folder)
    with suppress(UserError):  # The run's start says what is wrong with its folder.
        for segment in read_segments(run)[-1:]:
            conditions = segment.conditions
            if conditions.on_cpu or conditions.same_bits or not newest_manifest(run):
                return None
            before = parse_saved_config(segment.config, SEGMENTS_FILE)
            now = parse_saved_config(config.to_yaml(), SEGMENTS_FILE)
            return conditions if _CHOSEN_BY.isdisjoint(differences(before, now)) else None
    return None


def _latest_record(config: RunConfig) -> Manifest | None:
    run = locate(config.save_folder)
    if manifest := newest_manifest(run):
        return manifest

    with suppress(UserError):  # The job before this one may have ended before it saved.
        for segment in read_segments(run)[-1:]:
            if segment.config == config.to_yaml():
                return segment.start

    if config.load_path and config.load_progress:
        with suppress(UserError):  # The run's start says what is wrong with `load_path`.
            for folder in candidates(locate(config.load_path))[:1]:
                return read_manifest(folder)
    return None


def choose_recorded_setup(
    config: RunConfig, machine: Machine, total_tokens: int, recorded: Conditions | None, workload: Workload = NEXT_TOKEN
) -> Setup:
    """Settle every `auto` as `recorded` has it. Where that cannot run here, give up as few of them as possible."""
    if recorded and not recorded.same_bits:
        as_before = _as_before(config, machine, total_tokens, recorded, workload)
        return as_before or choose_setup(config, machine, total_tokens, workload)

    kept = _recorded_choices(config, machine, recorded) if recorded else {}
    while kept:
        settled = replace(config, train=replace(config.train, **kept))
        to_give_up = [key for key in _MEMORY_KEYS if key in kept]
        with suppress(UserError):
            setup = choose_setup(settled, machine, total_tokens, workload)
            if not to_give_up or peak_bytes(settled, setup) <= USABLE_FRACTION * machine.memory_bytes:
                return setup
        if not to_give_up:
            break
        del kept[to_give_up[0]]
    return choose_setup(config, machine, total_tokens, workload)


def _as_before(
    config: RunConfig, machine: Machine, total_tokens: int, recorded: Conditions, workload: Workload
) -> Setup | None:
    """Return the set-up with the recorded micro-batch, recomputing and sharding, if it fits the same GPUs."""
    is_same_card = machine.device_type == "cuda" and machine.card == (card_name(recorded.device) or DEFAULT_CARD)
    if not is_same_card or recorded.ranks != machine.ranks:
        return None

    choices = settled_keys(recorded)
    settled = replace(config, train=replace(config.train, **{key: choices[key] for key in _MEMORY_KEYS}))
    if config.parallel.strategy == "hsdp" and config.parallel.shard_size == "auto":
        settled = replace(settled, parallel=replace(settled.parallel, shard_size=recorded.shards))
    if config.parallel.reshard == "auto" and recorded.reshard is not None:
        settled = replace(settled, parallel=replace(settled.parallel, reshard=recorded.reshard))
    setup = choose_setup(settled, machine, total_tokens, workload)
    return setup if peak_bytes(settled, setup) <= USABLE_FRACTION * machine.memory_bytes else None


def _recorded_choices(config: RunConfig, machine: Machine, recorded: Conditions) -> dict[str, Any]:
    """Return the recorded value of each key of `train` that is `auto`, if this machine can have it."""
    choices = settled_keys(recorded)
    if recorded.precision == "bf16" and not machine.native_bf16:
        del choices["precision"]
    if recorded.compiled and not machine.has_compiler:
        del choices["compile"]
    return {key: value for key, value in choices.items() if getattr(config.train, key) == "auto"}


def settled_keys(conditions: Conditions) -> dict[str, Any]:
    """Return the keys of `train` that may be `auto`, with the values that they had under `conditions`."""
    share = conditions.recompute
    return {
        "micro_batch_size": conditions.micro_batch_size,
        "activation_checkpointing": bool(share) if share in (0, 1) else share,
        "precision": conditions.precision,
        "compile": conditions.compiled,
    }


def conditions_of(setup: Setup, device: str, torch: str, threads: int | None, deterministic: bool | None) -> Conditions:
    """Return the conditions of a job with this set-up. The other arguments say what its machine is."""
    layout = setup.layout
    conditions = Conditions(
        step=0,
        same_bits=setup.same_bits,
        micro_batch_size=setup.micro_batch_size,
        recompute="selective" if setup.selective else float(setup.recompute),
        precision="bf16" if setup.bf16 else "fp32",
        compiled=setup.compiled,
        tensor=layout.tensor,
        context=layout.context,
        pipeline=layout.pipeline,
        interleave=layout.interleave,
        expert=layout.expert,
        device=device,
        torch=torch,
        deterministic=deterministic,
        threads=threads,
    )
    if setup.same_bits:
        return conditions
    return replace(conditions, ranks=layout.ranks, shards=layout.shards, reshard=setup.reshard)
