"""How much memory a rank needs, from the config alone. `check` prints it, and `auto` batches rely on it."""

from typing import NamedTuple

from olmo_train.config import RunConfig
from olmo_train.errors import require
from olmo_train.model.config import chunk_tokens

USABLE_FRACTION = 0.85  # The rest is left to the runtime, the collectives' buffers and fragmentation.


class Mode(NamedTuple):
    device_type: str
    bf16: bool
    compiled: bool
    shards: int
    recompute: bool = False


def n_moments(config: RunConfig) -> int:
    """AdamW keeps two numbers for a weight, and Muon one."""
    by_muon = config.model.n_layers * config.model.block_parameters if config.optim.name == "muon" else 0
    return 2 * config.model.n_parameters - by_muon


def memory_estimate(config: RunConfig, micro_batch: int, mode: Mode) -> dict[str, int]:
    """Bytes of tensors at the peak of a step, by what holds them."""
    device_type, bf16, compiled, shards, recompute = mode
    model, size = config.model, 2 if bf16 else 4
    d, kv, ff = model.d_model, model.kv_heads * model.head_dim, model.ff_width
    tokens = micro_batch * config.data.seq_len
    blocks, head = model.n_layers * model.block_parameters, model.n_logits * d
    ends = model.n_parameters - blocks

    # What a block keeps for its backward pass. Uncompiled, each norm and the SiLU keep theirs too.
    kept = size * (6 * d + 2 * kv + 3 * ff + (d + kv) * model.qk_norm)
    kept += 0 if compiled else size * ff + 4 * (2 * d + (d + kv) * model.qk_norm)
    if device_type == "cpu" and model.attention_dropout:  # Only the kernel that stores every score has dropout.
        kept += 12 * model.n_heads * config.data.seq_len
    n_kept = 1 if recompute else model.n_layers
    activations = tokens * (n_kept * kept + size * (model.n_layers - n_kept + 4) * d + size * 2 * ff)
    logits = min(tokens, chunk_tokens(model.n_logits, device_type)) * model.n_logits
    loss = logits * (size + 4 * (bf16 and not compiled)) + head * (4 + 2 * bf16)
    # The ends' gradients are reduced last, when the activations have gone.
    last_reduction = ends * (size + 4)
    gathered = (size + 4) * blocks if not config.parallel.reshard else (3 * size + 4) * model.block_parameters
    return {
        "weights, gradients and moments": 4 * (2 * model.n_parameters + n_moments(config)) // shards,
        "gathered weights": size * ends + gathered,
        "activations and loss": max(activations + loss, last_reduction),
    }


def micro_batch_size(share: int, at_most: int) -> int:
    """The largest that divides a rank's share of the batch, so that all micro-batches have one shape."""
    return next(size for size in range(min(share, at_most), 0, -1) if share % size == 0)


def fit_to_memory(config: RunConfig, share: int, mode: Mode, memory: float) -> tuple[int, Mode]:
    """Settles an `auto` micro-batch size and `auto` activation checkpointing.

    By the estimate and not by trial: a rank that runs out of memory inside a collective hangs the rest.
    """
    micro, recompute = config.train.micro_batch_size, config.train.activation_checkpointing
    sizes = [n for n in range(share, 0, -1) if share % n == 0] if micro == "auto" else [micro_batch_size(share, micro)]
    modes = [mode._replace(recompute=choice) for choice in ([False, True] if recompute == "auto" else [recompute])]
    choices = [(size, mode) for mode in modes for size in sizes]
    fitting = (c for c in choices if sum(memory_estimate(config, *c).values()) <= USABLE_FRACTION * memory)
    return next(fitting, choices[-1])


def check_batch_sizes(config: RunConfig, world_size: int) -> None:
    sizes = {"train.global_batch_size": config.train.global_batch_size}
    sizes |= {f"train.batch_ramp.{i}.size": stage.size for i, stage in enumerate(config.train.batch_ramp)}
    for key, size in sizes.items():
        require(size % world_size == 0, f"the {world_size} ranks must divide {key} ({size})")
