"""The `parallel` section of a config. It changes how long a run takes, and not what it learns."""

from dataclasses import dataclass
from typing import Literal

from olmo_train.errors import require, require_positive


@dataclass
class ParallelConfig:
    strategy: Literal["fsdp", "hsdp", "ddp"] = "fsdp"
    """Shard over all ranks; shard within groups and replicate across them; or only replicate."""
    shard_size: int | None = None
    """`hsdp`: the ranks in a group. By default, those of one node. A smaller job is one group."""
    reshard: bool = True
    """`false` keeps whole weights and gradients for the length of a step: less traffic, more memory."""
    timeout: float = 1800.0
    """Seconds without progress after which every rank prints its stacks and the job ends."""

    def __post_init__(self) -> None:
        require_positive("parallel", self, "shard_size", "timeout")

    def shards(self, world_size: int, node_size: int) -> int:
        """Over how many ranks each tensor is split."""
        size = {"fsdp": world_size, "hsdp": min(self.shard_size or node_size, world_size), "ddp": 1}[self.strategy]
        require(world_size % size == 0, f"parallel.shard_size ({size}) must divide the {world_size} ranks")
        return size
