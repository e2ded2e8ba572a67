"""Times a short all-reduce within each node and between neighbouring nodes, to find a slow link before it costs."""

import statistics
import time
from dataclasses import dataclass
from functools import cache

import torch
import torch.distributed as dist

from olmo_train.job import hardware
from olmo_train.job.cards import peak_flops
from olmo_train.job.launch import rendezvous
from olmo_train.job.world import World

_PAYLOAD_BYTES = {"cuda": 1 << 27, "cpu": 1 << 20}
_REPEATS = 3
_FAR_BELOW = 1 / 3  # of the median host's rate
_WORTH_A_WARNING_SECONDS = 0.1  # of traffic in a step
_ASSUMED_MFU = 0.45


@dataclass(frozen=True)
class Rates:
    """Bytes a second that one link carries in an all-reduce, by node. A list is empty if there is no such link."""

    hosts: list[str]
    within: list[float]
    between: list[float]


def _bus_rate(ranks_of_groups: list[list[int]], device: torch.device) -> float:
    """Return the rate of this rank's group, or 0 if it is in none. All the groups run at once."""
    group, _ = dist.new_subgroups_by_enumeration(ranks_of_groups) if ranks_of_groups else (None, None)
    if group is None:
        return 0.0
    payload = torch.zeros(_PAYLOAD_BYTES[device.type] // 4, device=device)
    dist.all_reduce(payload[:1], group=group)  # This connects the ranks, and starts them together.

    seconds = []
    for _ in range(_REPEATS):
        began = hardware.Mark(device)
        dist.all_reduce(payload, group=group)
        ended = hardware.Mark(device)
        ended.wait()
        seconds.append(ended.seconds_since(began))
    size = group.size()
    dist.destroy_process_group(group)  # NCCL holds buffers on the device for each.
    return 2 * (size - 1) / size * payload.nbytes / min(seconds)


def pairings(n_nodes: int) -> list[list[tuple[int, int]]]:
    """Return rounds of disjoint pairs, in which each node meets both its neighbours in a ring."""
    pairs = [(node, (node + 1) % n_nodes) for node in range(n_nodes if n_nodes > 2 else n_nodes - 1)]
    odd_one = [pairs.pop()] if n_nodes > 2 and n_nodes % 2 else []
    return [round_ for round_ in (pairs[0::2], pairs[1::2], odd_one) if round_]


@cache
def measure(world: World) -> Rates:
    """Every rank must call it. A node's rate to the others is that of its better pair, as a slow partner slows it."""
    members = rendezvous().members
    ranks_by_node: dict[str, list[int]] = {}
    for rank, member in enumerate(members):
        ranks_by_node.setdefault(member.node, []).append(rank)
    nodes = list(ranks_by_node.values())

    def rates_of(groups: list[list[int]]) -> list[float]:
        """Time the groups, and return each node's rate. A rank that came late has seen the truest time."""
        by_rank = world.hosts.gather(_bus_rate(groups, world.device))
        rate_of_rank: dict[int, float] = {}
        for group in groups:
            rate_of_rank |= dict.fromkeys(group, max(by_rank[rank] for rank in group))
        return [rate_of_rank.get(ranks[0], 0.0) for ranks in nodes]

    within = rates_of([ranks for ranks in nodes if len(ranks) > 1])
    rounds = [rates_of([sorted(nodes[a] + nodes[b]) for a, b in pairs]) for pairs in pairings(len(nodes))]
    between = [max(of_node) for of_node in zip(*rounds, strict=True)]
    hosts = [members[ranks[0]].host for ranks in nodes]
    return Rates(hosts, within if all(within) else [], between)


def compute_rate(device: torch.device) -> float:
    """Return the FLOP/s that a step may reach: a share of a known card's peak, or else of a product timed now."""
    peak = peak_flops(hardware.device_name(device))
    if peak is None:
        is_gpu = device.type == "cuda"
        size = 4096 if is_gpu else 256
        matrix = torch.ones(size, size, device=device, dtype=torch.bfloat16 if is_gpu else torch.float32)
        peak = 2 * size**3 / min(_product_seconds(matrix) for _ in range(_REPEATS))
    return _ASSUMED_MFU * peak


def _product_seconds(matrix: torch.Tensor) -> float:
    hardware.Mark(matrix.device).wait()
    began = time.perf_counter()
    matrix @ matrix
    hardware.Mark(matrix.device).wait()
    return time.perf_counter() - began


def _show(rate: float) -> str:
    return f"{rate / 1e9:.3g} GB/s" if rate >= 1e9 else f"{rate / 1e6:.3g} MB/s"


def _kinds(rates: Rates) -> list[tuple[str, str, list[float]]]:
    kinds = [("device", "within a node", rates.within), ("node", "between nodes", rates.between)]
    return [kind for kind in kinds if kind[2]]


def summary(rates: Rates) -> str:
    parts = []
    for _, where, by_node in _kinds(rates):
        slowest = f" (slowest {_show(min(by_node))})" if len(set(by_node)) > 1 else ""
        parts.append(f"{_show(statistics.median_high(by_node))} {where}{slowest}")
    return f"All-reduce: {', '.join(parts)}"


def warnings(rates: Rates, bytes_a_step: dict[str, int], compute_seconds: float) -> list[str]:
    """Return what is too slow. `bytes_a_step` is the layout's traffic on a `device`'s links and on a `node`'s."""
    found = []
    for link, where, by_node in _kinds(rates):
        usual = statistics.median_high(by_node)
        needed = bytes_a_step[link] / max(compute_seconds, _WORTH_A_WARNING_SECONDS)
        for bar, reason in [
            (_FAR_BELOW * usual, f"far below the other hosts' {_show(usual)}; check their links, or leave them out"),
            (needed, f"below the {_show(needed)} that this layout needs to keep its devices busy; see docs/cluster.md"),
        ]:
            slow = {host: rate for host, rate in zip(rates.hosts, by_node, strict=True) if rate < bar}
            if slow:
                names = ", ".join(list(slow)[:8]) + (f" and {len(slow) - 8} more" if len(slow) > 8 else "")
                found.append(f"an all-reduce {where} runs at {_show(min(slow.values()))} on {names}, {reason}")
    return found
