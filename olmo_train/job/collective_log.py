"""What torch has recorded of this rank's collectives. torch has no public names for these."""

from typing import Any

import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.distributed.distributed_c10d import _world


def issued_collectives() -> dict[str, int]:
    """Return how many collectives this rank has issued in each of its groups, by the group's name."""
    groups: dict[Any, str] = dict(_world.pg_names)
    known = [group for group in groups if dist.get_backend(group) in ("gloo", "nccl")]
    return {groups[group]: group._get_sequence_number_for_group() for group in known}


def flight_record() -> bytes:
    """Return the last collectives, as `torchfrtrace` reads them: NCCL's, or on a CPU gloo's."""
    uses_nccl = dist.is_initialized() and dist.get_backend() == "nccl"
    return c10d._dump_nccl_trace() if uses_nccl else c10d._dump_fr_trace()  # type: ignore[attr-defined]
