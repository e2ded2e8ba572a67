"""The `parallel` section of a config. It changes how long a run takes, and not what it learns."""

from dataclasses import dataclass
from typing import Literal

from olmo_train.base.errors import require_positive


@dataclass
class ParallelConfig:
    strategy: Literal["fsdp", "hsdp", "ddp"] = "fsdp"
    """Shard over all ranks; shard within groups and replicate across them; or only replicate."""
    shard_size: int | Literal["auto"] | None = None
    """`hsdp`: a group's fewest ranks; by default a node's. `auto` is [the fastest](planner.md#what-auto-chooses)."""
    reshard: bool | Literal["auto"] = "auto"
    """`false` keeps weights whole through a step: less traffic, more memory. [`auto`](planner.md#what-auto-chooses)."""
    timeout: float | Literal["auto"] = "auto"
    """Seconds without progress that [end the job](cluster.md#when-a-rank-fails). `auto` goes by the run's own pace."""
    tensor: int = 1
    """Split each matrix, and the sequence between the branches, over this many ranks."""
    context: int = 1
    """Split each sequence over this many ranks."""
    pipeline: int = 1
    """Split the layers over this many ranks. Data parallelism takes the ranks that these three leave."""
    expert: int = 1
    """Spread each layer's experts over this many of the data × context ranks."""
    interleave: int = 1
    """Stages for each pipeline rank. 1 is the 1F1B schedule; more shrink its bubble, and keep more activations."""

    def __post_init__(self) -> None:
        degrees = ("tensor", "context", "pipeline", "expert", "interleave")
        require_positive("parallel", self, "shard_size", *degrees, "timeout")
