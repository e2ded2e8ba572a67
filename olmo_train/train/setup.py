"""Fits a config to the machine at hand: what `auto` means here, and whether the kernels can be trusted."""

from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from olmo_train.config import RunConfig
from olmo_train.errors import require
from olmo_train.model.attention import attend, dense_mask, make_mask
from olmo_train.parallel import hardware
from olmo_train.parallel.world import World
from olmo_train.train.estimate import Mode, check_batch_sizes, fit_to_memory

# Compiling takes a CPU about a minute and saves it a sixth of its time: this much work repays that.
_WORTH_COMPILING_FLOPS = 4e13


@dataclass(frozen=True)
class Setup:
    dtype: torch.dtype
    compiled: bool
    recompute: bool
    shards: int
    micro_batch_size: int

    def __str__(self) -> str:
        return (
            f"{'bf16' if self.dtype == torch.bfloat16 else 'fp32'}, {'compiled' if self.compiled else 'not compiled'}, "
            f"micro-batches of at most {self.micro_batch_size}{', recomputing blocks' * self.recompute}"
        )


def choose_setup(config: RunConfig, world: World, total_tokens: int) -> Setup:
    """Depends on the config and the hardware alone, so that a resume chooses as its run did."""
    train, model, device = config.train, config.model, world.device
    check_batch_sizes(config, world.size)
    shards = config.parallel.shards(world.size, world.node_size)
    facts = (
        hardware.has_native_bf16(device),
        hardware.has_compiler(device),
        hardware.memory_bytes(device, world.node_size),
    )
    native_bf16, has_compiler, memory = map(min, zip(*world.hosts.gather(facts), strict=True))
    bf16 = native_bf16 if train.precision == "auto" else train.precision == "bf16"
    require(has_compiler or train.compile is not True, "train.compile needs a C++ compiler, and none is on PATH")
    repays = device.type == "cuda" or total_tokens * model.flops_per_token(config.data.seq_len) > _WORTH_COMPILING_FLOPS
    compiled = has_compiler and repays if train.compile == "auto" else train.compile
    narrowed = config.data.document_masking or (model.sliding_window or model.context) < config.data.seq_len
    require(
        not (narrowed and device.type == "cuda") or (compiled and not model.attention_dropout and model.head_dim >= 16),
        "on a GPU, document masking and sliding windows use the flex kernel, which needs train.compile, "
        "no model.attention_dropout, and heads of at least 16",
    )
    mode = Mode(device.type, bool(bf16), bool(compiled), shards)
    micro, mode = fit_to_memory(config, train.global_batch_size // world.size, mode, memory)
    return Setup(torch.bfloat16 if bf16 else torch.float32, mode.compiled, mode.recompute, shards, micro)


def check_attention(config: RunConfig, dtype: torch.dtype, device: torch.device) -> None:
    """Compares the kernels that the run will use with the math one, forward and backward.

    Some ROCm kernels have returned wrong values for custom masks and for a strided V, with no error.
    """
    model, seq = config.model, config.data.seq_len
    generator = torch.Generator().manual_seed(0)
    # In the layout that the model has: heads are strided.
    q, k, v, upstream = (
        torch.randn(1, seq, heads, model.head_dim, generator=generator).to(device, dtype).transpose(1, 2)
        for heads in (model.n_heads, model.kv_heads, model.kv_heads, model.n_heads)
    )
    tokens = torch.zeros(1, seq, dtype=torch.long, device=device)
    documents = (torch.arange(seq, device=device) * 3 // seq)[None] if config.data.document_masking else None
    # The math kernel stores every score, so it gets the last head's group, and only so many keys.
    group, n = model.n_heads // model.kv_heads, min(seq, 4096)

    def run(kernel, mask, *inputs) -> list[torch.Tensor]:  # type: ignore[no-untyped-def]
        leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
        out = kernel(*leaves, mask)
        return [out.detach(), *torch.autograd.grad(out, leaves, inputs[3])]

    def part(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[:, -(group if tensor.shape[1] == model.n_heads else 1) :, :n].float()

    upstream[:, :, n:] = 0
    for window in {model.sliding_window if model.slides(layer) else None for layer in range(model.n_layers)}:
        with sdpa_kernel(SDPBackend.MATH):
            mask = dense_mask(torch.arange(n, device=device)[None], n, documents, window)
            expected = run(attend, mask, *map(part, (q, k, v, upstream)))
        # Training on a GPU takes the sparse mask, and evaluation the dense one.
        for sparse in {False, device.type == "cuda" and (documents is not None or (window or seq) < seq)}:
            kernel = torch.compile(attend, dynamic=False) if sparse else attend
            results = run(kernel, make_mask(tokens, documents, window, sparse), q, k, v, upstream)
            errors = [
                float((part(got) - want).norm() / want.norm()) for got, want in zip(results, expected, strict=True)
            ]
            require(
                all(error < (3e-2 if dtype == torch.bfloat16 else 2e-3) for error in errors),
                f"the attention kernel on {hardware.device_name(device)} differs from the math one by "
                f"{max(errors):.1%} at this run's shapes, so training would be wrong; try another torch build",
            )
