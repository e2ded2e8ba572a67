"""Ranks compare their devices, versions and configs through the store, before any process group could mismatch."""

import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from olmo_train.base.console import warn
from olmo_train.base.errors import UserError
from olmo_train.base.own_code import code_digest
from olmo_train.base.registry import is_file_name
from olmo_train.config import RunConfig
from olmo_train.config.schema import flatten
from olmo_train.job.device import pick_device, torch_build
from olmo_train.job.launch import Job

_comparisons = itertools.count()


class FaultyHostError(UserError):
    """One host lacks what the others have, so the job may well work without it. `rank` is on it, if it is known."""

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


def _by_value(values: Sequence[Hashable]) -> dict[Any, list[int]]:
    """Return the ranks that have each value, the commonest value first."""
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        ranks[value].append(rank)
    return {value: ranks[value] for value, _ in Counter(values).most_common()}


def _each_value(job: Job, values: Sequence[Hashable]) -> str:
    return "; ".join(f"{job.describe(ranks)}: {value}" for value, ranks in _by_value(values).items())


def agree_on_device(job: Job, wanted: str, topic: str) -> torch.device:
    """Return this rank's device. If the ranks cannot work together, all raise the same error."""
    mine = {"torch": torch_build(), "problem": "", "type": "", "name": "CPU"}
    try:
        device = pick_device(wanted)
        mine["type"] = device.type
        if device.type == "cuda":
            mine["name"] = torch.cuda.get_device_name(device)
    except UserError as error:
        mine["problem"] = str(error)
    ranks = job.exchange(topic, mine)

    builds = [rank["torch"] for rank in ranks]
    if len(set(builds)) > 1:
        raise UserError(f"the ranks have different versions of torch. {_each_value(job, builds)}")

    on_gpu = [rank["type"] == "cuda" for rank in ranks]
    refused = [number for number, rank in enumerate(ranks) if rank["problem"]]
    if any(on_gpu) and not all(on_gpu):
        raise _missing_gpus(job, on_gpu, ranks[refused[0]]["problem"] if refused else f"{builds[0]}, sees none")
    if refused:
        where = "" if len(refused) == job.size else f"{job.describe(refused)}: "
        raise UserError(where + ranks[refused[0]]["problem"])

    names = [rank["name"] for rank in ranks]
    if len(set(names)) > 1:
        warn(f"the ranks have different cards, and the slowest sets the pace. {_each_value(job, names)}")
    return device


def _missing_gpus(job: Job, on_gpu: list[bool], reason: str) -> UserError:
    lacking = [rank for rank, has_gpu in enumerate(on_gpu) if not has_gpu]
    message = f"there is no GPU for {job.describe(lacking)}, though the other ranks have one: {reason}"
    all_hosts = {member.host for member in job.members}
    if {job.members[rank].host for rank in lacking} == all_hosts:
        return UserError(message)
    return FaultyHostError(message, lacking[0])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _settings(config: RunConfig) -> dict[str, tuple[str, str]]:
    """Return, by key, a digest of the value and a text for it that holds no secret."""
    shown = flatten(config.to_dict())
    values = flatten(asdict(config))
    values["callbacks"] = shown["callbacks"]  # Each host may give them its own name or token.
    settings = {key: (_digest(value), f"{shown.get(key)!s:.80}") for key, value in values.items()}

    # Code may lie at another path on each host, but must be the same.
    code = [Path(name).expanduser().read_bytes() if is_file_name(name) else name for name in config.plugins]
    for key, digest in {"plugins": _digest(code), "olmo_train's own code": code_digest()}.items():
        settings[key] = (digest, f"checksum {digest}")
    return settings


def agree_on_config(job: Job, config: RunConfig) -> None:
    """Raise the same error on all ranks if their configs, plug-ins or versions of this package differ."""
    if job.size == 1:
        return
    topic = f"configs/{next(_comparisons)}"
    mine = _settings(config)
    if len(set(job.exchange(topic, _digest(sorted(mine.items()))))) == 1:
        return

    settings = job.exchange(f"{topic}/whole", mine)
    for key in dict.fromkeys(itertools.chain(*settings)):
        values = [tuple(of_rank.get(key, ("", "not set"))) for of_rank in settings]
        if len(set(values)) > 1:
            sides = [f"{job.describe(ranks)}: {text}" for (_, text), ranks in _by_value(values).items()]
            raise UserError(f"the ranks must all run one config, but {key} differs. {'; '.join(sides[:4])}")
