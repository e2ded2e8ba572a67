"""One update: accumulate gradients over the micro-batches, then clip and apply them, or skip them."""

import hashlib
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from olmo_train.base.micro_batch import IGNORED, MicroBatch
from olmo_train.base.pieces import local, piece_of
from olmo_train.checkpoint.progress import Progress
from olmo_train.checkpoint.state import saved_buffers
from olmo_train.config import RunConfig
from olmo_train.config.model import chunk_tokens
from olmo_train.data.loader import Batch
from olmo_train.job.hardware import Mark
from olmo_train.metrics.outcome import Outcome
from olmo_train.model.loss import ChunkedLoss, chosen_token_loss
from olmo_train.optim.optimizer import Optimizer
from olmo_train.parallel.build import SplitModel
from olmo_train.parallel.data import restoring, settle_buffers
from olmo_train.parallel.feed import model_inputs
from olmo_train.plan.batches import micro_batches_on
from olmo_train.plan.estimate import Setup
from olmo_train.plan.steps import Plan
from olmo_train.train.step.guard import Guard
from olmo_train.train.step.runners import Accumulation, PipelineSchedule, Runner


class TrainStep:
    def __init__(
        self,
        config: RunConfig,
        setup: Setup,
        split: SplitModel,
        optimizer: Optimizer,
        guard: Guard,
        eos_id: int | None,
        before_update: Callable[[], None],
    ) -> None:
        model, mesh, self.split = split.model, split.mesh, split
        self.config, self.setup, self.mesh, self.device = config, setup, mesh, mesh.world.device
        self.model, self.optimizer, self.guard, self.eos_id = model, optimizer, guard, eos_id
        self._before_update = before_update
        token_loss = chosen_token_loss(config.train.loss, config.extra)
        chunk = chunk_tokens(config.model.n_logits, self.device.type)
        loss = ChunkedLoss(config.train.z_loss, chunk, setup.compiled, token_loss)
        self.runner: Runner = (PipelineSchedule if split.pipeline else Accumulation)(split, loss, setup.reshard)
        twice = ["embedding.weight"] if split.pipeline and split.pipeline.is_tied else []
        copies = [
            piece_of(parameter).copies * (1 + (name in twice)) for name, parameter in optimizer.parameters.items()
        ]
        numbers = {name: number for number, name in enumerate(split.trained_names)}
        self._copies = self._to_device(np.array(copies, float))
        self._numbers = self._to_device(np.array([numbers[name] for name in optimizer.parameters], np.int64))
        # All the ranks that work on one share of a batch hold its rows, and one of them counts those.
        self._counts_rows = not (mesh.pipeline_rank or mesh.context_rank or mesh.tensor_rank)
        self._has_buffers = bool(config.model.plugin_kinds and saved_buffers(model))
        self.has_run = False

    def __call__(self, batch: Batch, progress: Progress, plan: Plan, from_host: dict[str, list[float]]) -> Outcome:
        """`batch` is this rank's share. The numbers `from_host` are summed over the ranks with the step's own."""
        self._seed_dropout(progress)
        buffers_before = [buffer.clone() for buffer in self._buffers()]
        batch_size, layout = plan.batch_size(progress.step), self.mesh.layout
        count, size = micro_batches_on(layout, batch_size, self.setup.micro_batch_size)
        rows, by_source = self._padded(batch, count * size)
        is_target, seq_len = rows.targets != IGNORED, self.config.data.seq_len
        n_targets = is_target.sum(dim=1) * self._counts_rows
        if self.config.train.loss_divisor == "tokens":
            divisor = self._count(None, batch_size * seq_len, batch)
        else:
            divisor = self._count(is_target, batch_size * (seq_len - 1), batch)
        if balancing := self.runner.balancing:
            balancing.begin_step(self._count(rows.counted, batch_size * seq_len, batch))
        if batch.is_label is not None:  # Counted on the host, so that nothing waits for the device.
            labels = (int(batch.is_label[row : row + size].sum()) for row in range(0, count * size, size))
            self.runner.loss.most_targets = max(labels)
        # FSDP averages the gradients over its ranks, and what is wanted is their sum.
        with restoring(self._buffers(frozen=True)):
            losses = self.runner.run(rows, size, scale=(layout.data * layout.context / divisor).float()) / layout.tensor
        for parameter in self.optimizer.parameters.values():
            if parameter.grad is None:  # A plug-in may leave one unused.
                parameter.grad = torch.zeros_like(parameter)
        self._before_update()

        sums = {
            "loss": losses.sum(dim=1) / divisor,
            "source_loss": (by_source * losses[0]).sum(dim=1),
            "source_targets": (by_source * n_targets).sum(dim=1),
            "grad_squares": self._squares(self.optimizer.gradients()),
        }
        sums |= balancing.sums() if balancing else {}
        sums |= {} if batch.is_label is None else {"targets": n_targets.sum()}
        if self.config.log.layer_norms:
            sums["weight_squares"] = self._squares([local(p) for p in self.optimizer.parameters.values()])
        from_host = from_host | {"masked": [(batch.masked.sum() + batch.masked_examples) * self._counts_rows]}
        sums = self._all_reduce(sums | {name: self._to_device(np.array(v, float)) for name, v in from_host.items()})

        grad_norm, lr = sums["grad_squares"].sum().sqrt(), plan.learning_rate(progress.step)
        skip = self.guard.is_bad(progress, sums["loss"].sum(), grad_norm)
        self.optimizer.step(lr, ((grad_norm + 1e-6) / plan.max_grad_norm(progress.step)).clamp(min=1).float(), skip)
        if balancing:
            balancing.update_biases(sums["expert_counts"], skip)
        settle_buffers(self._buffers(), buffers_before, skip, self.mesh)
        self.has_run = True
        sums |= {"grad_norm": grad_norm[None], "skipped": skip[None].double()}
        values = torch.cat(list(sums.values())).to("cpu", non_blocking=True)
        sizes = {name: len(part) for name, part in sums.items()}
        return Outcome(progress, lr, sizes, values, self.runner.loss_times, Mark(self.device))

    def _buffers(self, frozen: bool = False) -> list[Tensor]:
        buffers = saved_buffers(self.model) if self._has_buffers else {}
        return [buffer for name, buffer in buffers.items() if (name in self.split.frozen_buffers) == frozen]

    def _padded(self, batch: Batch, n_rows: int) -> tuple[MicroBatch, Tensor]:
        """Return the batch on the device, padded to `n_rows`, and which source each row is from, (sources, rows)."""
        rows = model_inputs(batch, n_rows, self.eos_id, self._to_device, counts=bool(self.config.model.moe))
        sources = np.pad(batch.sources, (0, n_rows - len(batch.tokens)))
        return rows, self._to_device(np.arange(len(self.config.data.named_sources))[:, None] == sources)

    def _count(self, flags: Tensor | None, if_none_is_masked: int, batch: Batch) -> Tensor:
        """Count over the global batch, so that neither micro-batches nor ranks weigh a token differently."""
        if flags is None or (batch.is_label is None and not self.config.data.repetition_filter):
            return torch.full((), if_none_is_masked, dtype=torch.float64, device=self.device)
        return self._all_reduce({"count": flags.sum() * self._counts_rows})["count"][0].clamp(min=1)

    def _squares(self, pieces: list[Tensor]) -> Tensor:
        """Return this rank's part of each parameter's squared norm, such that the all-reduce counts each value once."""
        if self.device.type == "cpu":  # By rows: over a whole large tensor, an fp32 sum drifts.
            squares = torch.stack([torch.linalg.vector_norm(piece, dim=-1).double().square().sum() for piece in pieces])
        else:
            squares = torch.stack(torch._foreach_norm(pieces)).double().square()
        of_all_stages = squares.new_zeros(len(self.split.trained_names))
        return of_all_stages.index_put_((self._numbers,), squares * self._copies.reciprocal())

    def _all_reduce(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        flat = torch.cat([part.double().flatten() for part in parts.values()])
        if self.mesh.layout.ranks > 1:
            dist.all_reduce(flat)
        return dict(zip(parts, flat.split([part.numel() for part in parts.values()]), strict=True))

    def _to_device(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor

    def _seed_dropout(self, progress: Progress) -> None:
        """Make masks a function of (seed, step, rank), so that a checkpoint needs no generator state."""
        model = self.config.model
        if model.dropout or model.embedding_dropout or model.attention_dropout or self.config.uses_plugins:
            key = f"{self.config.seed}/dropout/{progress.step}/{self.mesh.world.rank}"
            torch.manual_seed(int.from_bytes(hashlib.sha256(key.encode()).digest()[:7]))
