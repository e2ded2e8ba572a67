"""Scores the samples of a step with a stored model, to find the ones that caused a spike."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from olmo_train.base.errors import require
from olmo_train.checkpoint.state import Weights
from olmo_train.config import RunConfig
from olmo_train.data.inputs import masking_eos_id
from olmo_train.data.tokenizer import check_same_tokenizer
from olmo_train.evaluation.scoring import Scorer
from olmo_train.interop.weights import use_weights
from olmo_train.job.hardware import survey
from olmo_train.job.world import join_world
from olmo_train.parallel.build import build_model
from olmo_train.parallel.layout import Layout
from olmo_train.parallel.mesh import mesh_for
from olmo_train.plan.parameters import require_separate_conversations
from olmo_train.plan.setup import uses_bf16
from olmo_train.tools.inspection import read_step

_BATCH_TOKENS = 8192


def worst_samples_first(config: RunConfig, step: int, checkpoint: str) -> list[dict[str, Any]]:
    """Returns the step's samples, each with its place in the batch and its mean loss, which is None if not finite."""
    world = join_world(config.train.device)
    samples, batch, ours = world.hosts.on_first(lambda: read_step(config, step))
    batch = batch._replace(masked=np.zeros_like(batch.masked))  # A sample that was filtered out is scored too.
    tokens = batch.tokens
    seq_len = tokens.shape[1]

    def losses_of(weights: Weights) -> list[float]:
        model, theirs = weights.model, world.hosts.on_first(weights.tokenizer)
        weights.require_plugins()
        check_same_tokenizer(ours, theirs, weights.name)
        require(tokens.max() < model.vocab_size, f"token {tokens.max()} is outside the vocabulary of {weights.name}")
        require(seq_len <= model.context, f"data.seq_len ({seq_len}) is longer than the context of {weights.name}")
        if batch.packed:
            require_separate_conversations(model, "scoring packed conversations")
        bf16 = uses_bf16(config.train.precision, survey(world).native_bf16)
        mesh = mesh_for(Layout(world.size, world.size), world, config.parallel.timeout)
        split = build_model(model, weights.seed, mesh, dtype=torch.bfloat16 if bf16 else torch.float32)
        world.hosts.on_each(lambda: weights.restore(split.model))
        scorer = Scorer(split, max(1, _BATCH_TOKENS // seq_len), masking_eos_id(config, ours or theirs))

        def score(items: Sequence[int]) -> list[float]:
            totals = scorer.token_losses(batch.select(list(items))).sum(1).tolist()
            return [total / max(1, len(batch.targets(row))) for row, total in zip(items, totals, strict=True)]

        with scorer.evaluating():
            return scorer.map(len(samples), score)

    losses = use_weights(checkpoint, losses_of, world.hosts)
    scored = [
        sample | {"sample": number, "loss": loss if math.isfinite(loss) else None}
        for number, (sample, loss) in enumerate(zip(samples, losses, strict=True))
    ]
    return sorted(scored, key=lambda sample: -math.inf if sample["loss"] is None else -sample["loss"])
