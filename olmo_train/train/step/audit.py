"""Finds a device that computes wrongly: ranks on different hosts compute the same micro-batch, and compare."""

import math
from collections import Counter
from collections.abc import Callable

from olmo_train.job.agreement import FaultyHostError
from olmo_train.job.launch import rendezvous
from olmo_train.parallel.layout import Layout
from olmo_train.parallel.mesh import Mesh

Checksums = tuple[int, ...]


class FailedAuditError(FaultyHostError):
    """Every rank raises it, before the step's update."""


def audit_distance(layout: Layout, node_size: int) -> int:
    """Return how many data ranks away an auditor is. With 0, each rank can only repeat its own work.

    Ranks that share their experts compute together, so the distance keeps such a group whole.
    """
    ranks_of_one = layout.context * layout.tensor
    together = layout.expert // math.gcd(layout.expert, layout.context)
    to_next_host = -(-node_size // ranks_of_one)
    for distance in (-(-to_next_host // together) * together, together):
        if distance < layout.data:
            return distance
    return 0


class Audit:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._distance = audit_distance(mesh.layout, mesh.world.node_size)

    def audited_share(self, turns: int = 1) -> int:
        """Return the data rank whose first micro-batch this rank computes again."""
        return (self._mesh.data_rank + turns * self._distance) % self._mesh.layout.data

    def compare(
        self, own: Checksums, audited: Checksums, compute: Callable[[int], Checksums], step: int, last_passed: int
    ) -> None:
        """Raise `FailedAuditError` unless all agree. `compute` checksums a data rank's first micro-batch."""
        hosts = self._mesh.world.hosts
        results = hosts.gather((own, audited))
        if all(results[rank][0] == results[self._auditor(rank, 1)][1] for rank in range(hosts.size)):
            return

        third = hosts.gather(compute(self.audited_share(turns=2)))
        blame: Counter[int] = Counter()
        for rank in range(hosts.size):
            auditor = self._auditor(rank, 1)
            judge = self._auditor(rank, 2)
            opinions = [(rank, results[rank][0]), (auditor, results[auditor][1]), (judge, third[judge])]
            blame.update(_outvoted(opinions))
        most = max(blame.values())
        raise self._error(sorted(rank for rank, count in blame.items() if count == most), step, last_passed)

    def _auditor(self, rank: int, turns: int) -> int:
        """Return the rank that has the same place in the model as `rank`, and computes its micro-batch again."""
        layout = self._mesh.layout
        in_a_stage = layout.ranks // layout.pipeline
        first_of_stage = rank - rank % in_a_stage
        return first_of_stage + (rank - turns * self._distance * layout.context * layout.tensor) % in_a_stage

    def _error(self, suspects: list[int], step: int, last_passed: int) -> FailedAuditError:
        job = rendezvous()
        who = job.describe(suspects) if len(suspects) == 1 else f"one of {job.describe(suspects)}"
        is_one_host = len({job.members[rank].host for rank in suspects}) == 1
        return FailedAuditError(
            f"{who} computes wrongly: its gradients failed the audit at step {step}. The last step that passed one is "
            f"{last_passed}, and the next job goes on from a checkpoint no later than that",
            suspects[0] if is_one_host else None,
        )


def _outvoted(opinions: list[tuple[int, Checksums]]) -> set[int]:
    """Return the ranks that may be wrong about one micro-batch. `opinions` are what each rank computed for it."""
    by_rank: dict[int, set[Checksums]] = {}
    for rank, checksums in opinions:
        by_rank.setdefault(rank, set()).add(checksums)
    if unsteady := {rank for rank, values in by_rank.items() if len(values) > 1}:
        return unsteady

    # With only two hosts the third opinion is the first's again, which proves nothing.
    votes = Counter(checksums for values in by_rank.values() for checksums in values)
    if len(votes) == 1:
        return set()
    return {rank for rank, values in by_rank.items() if votes[next(iter(values))] == 1}
