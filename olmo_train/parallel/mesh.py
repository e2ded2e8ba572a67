"""The process groups of a layout."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from olmo_train.job.world import World, collective_timeout
from olmo_train.parallel.layout import Layout


class Mesh:
    """This rank's place in a layout, and its process groups. A kind of parallelism that is not in use has none."""

    def __init__(self, layout: Layout, world: World) -> None:
        self.layout = layout
        self.world = world
        if world.device.type == "cpu":
            # Imported only here, as it uses torch's private names, and a rename must not stop a GPU job.
            from olmo_train.parallel.gloo import replace_functional_all_gather

            replace_functional_all_gather()

        # The ranks are pipeline × data × context × tensor. FSDP works over data × context.
        self.pipeline_rank, within_stage = divmod(world.rank, layout.ranks // layout.pipeline)
        self.fsdp_rank, self.tensor_rank = divmod(within_stage, layout.tensor)
        self.data_rank, self.context_rank = divmod(self.fsdp_rank, layout.context)

        # For FSDP, those same ranks are replicate × shard. It needs the axis "shard" even with one rank on it.
        sizes = {
            "pipeline": layout.pipeline,
            "replicate": layout.replicas,
            "shard": layout.shards,
            "tensor": layout.tensor,
        }
        axes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
        whole = init_device_mesh(world.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
        self.weights = whole[tuple(name for name in ("replicate", "shard") if name in axes)]
        self.tensor = whole["tensor"] if layout.tensor > 1 else None
        self.pipeline = whole.get_group("pipeline") if layout.pipeline > 1 else None

        # These two groups are no axis of that mesh.
        ranks = torch.arange(layout.ranks, device="cpu")
        ranks = ranks.view(layout.pipeline, layout.data, layout.context, layout.tensor)
        self.context: dist.ProcessGroup | None = None
        if layout.context > 1:
            context_innermost = ranks.transpose(2, 3)
            self.context = _own_group(context_innermost.reshape(-1, layout.context))
        self.pipeline_ends: dist.ProcessGroup | None = None  # The first and the last stage share a tied embedding.
        if layout.pipeline > 1:
            pairs = torch.stack([ranks[0].flatten(), ranks[-1].flatten()], dim=1)
            self.pipeline_ends = _own_group(pairs)

        self.experts: DeviceMesh | None = None  # Its ranks hold different experts.
        self.expert_weights: DeviceMesh | None = None  # Its ranks shard and replicate the same ones.
        expert_groups = self._add_expert_meshes() if layout.sets_experts_apart else []

        self.groups = [*whole.get_all_groups(), *expert_groups, self.context, self.pipeline_ends]

    def _add_expert_meshes(self) -> list[dist.ProcessGroup]:
        """Arrange the same ranks as stage × replicate × shard × expert, and return that mesh's groups."""
        layout = self.layout
        ranks = torch.arange(layout.ranks, device="cpu").view(layout.pipeline, -1, layout.expert, layout.tensor)
        ranks = ranks.transpose(2, 3)  # Tensor ranks do not split an expert's products, so they shard its weights.
        ranks = ranks.reshape(layout.pipeline, layout.expert_replicas, layout.expert_shards, layout.expert)
        whole = DeviceMesh(self.world.device.type, ranks, mesh_dim_names=("stage", "replicate", "shard", "expert"))
        self.expert_weights = whole[("replicate", "shard") if layout.expert_replicas > 1 else "shard"]
        self.experts = whole["expert"] if layout.expert > 1 else None
        return whole.get_all_groups()


_meshes: dict[tuple[Layout, World], Mesh] = {}


def mesh_for(layout: Layout, world: World, timeout: float | str) -> Mesh:
    """Return a layout's mesh, which a process makes once: a group's threads and buffers last until it ends."""
    if (layout, world) not in _meshes:
        _meshes[layout, world] = Mesh(layout, world)

    # A subgroup does not inherit a timeout, and DTensor's caches may answer with an equal mesh of an earlier run.
    subgroups = [group for mesh in _meshes.values() for group in mesh.groups]
    for group in filter(None, [*subgroups, dist.group.WORLD, world.hosts.group, world.background.group]):
        group.set_timeout(collective_timeout(timeout))
    return _meshes[layout, world]


def _own_group(rows: torch.Tensor) -> dist.ProcessGroup | None:
    """Make a group of each row of ranks, and return the one that this rank is in."""
    return dist.new_subgroups_by_enumeration(rows.tolist())[0]
