"""Checks at start-up that the attention kernels can be trusted on this device."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from olmo_train.base.errors import require
from olmo_train.config import RunConfig
from olmo_train.job import hardware
from olmo_train.model.attention import attend
from olmo_train.model.masks import MAX_DENSE_POSITIONS, Mask, dense_mask, sparse_mask


def _output_and_gradients(kernel: Callable[..., Tensor], mask: Mask, *inputs: Tensor) -> list[Tensor]:
    *qkv, upstream = inputs
    leaves = [tensor.detach().requires_grad_() for tensor in qkv]
    out = kernel(*leaves, mask)
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]


def attention_error(config: RunConfig, dtype: torch.dtype, device: torch.device, packed: bool = False) -> Tensor:
    """Return the largest relative error of the run's kernels against the math one in fp32, forward and backward."""
    # A rank's own share of a long sequence is all that is known to fit.
    model, seq = config.model, -(-config.data.seq_len // (config.parallel.context * config.parallel.tensor))
    generator = torch.Generator().manual_seed(0)
    # q, k, v and the output's gradient, in the layout that the model has: heads are strided.
    inputs = [
        torch.randn(1, seq, heads, model.head_size, generator=generator).to(device, dtype).transpose(1, 2)
        for heads in (model.n_heads, model.kv_heads, model.kv_heads, model.n_heads)
    ]
    # The math kernel stores every score, so it gets only the first positions.
    n, group = min(seq, MAX_DENSE_POSITIONS), model.n_heads // model.kv_heads
    inputs[3][:, :, n:] = 0
    positions = torch.arange(seq, device=device)[None]
    documents = positions * 3 // n if config.data.document_masking or packed else None

    def compared_part(tensor: Tensor) -> Tensor:
        """The first positions of the last key head, and of the query heads that share it."""
        return tensor[:, -(group if tensor.shape[1] == model.n_heads else 1) :, :n].float()

    errors = []
    for window in {model.sliding_window if model.slides(layer) else None for layer in range(model.n_layers)}:
        dense = dense_mask(positions[:, :n], n, documents, window)
        with sdpa_kernel(SDPBackend.MATH):
            expected = _output_and_gradients(attend, dense, *map(compared_part, inputs))
        if documents is None and (window or seq) >= seq and config.parallel.context == 1:
            results = [_output_and_gradients(attend, None, *inputs)]
        else:
            results = [_output_and_gradients(attend, dense, *(tensor[:, :, :n] for tensor in inputs))]
            if device.type == "cuda":
                sparse = sparse_mask(1, positions[0], seq, documents, window)
                results.append(_output_and_gradients(torch.compile(attend, dynamic=False), sparse, *inputs))
        pairs = (pair for result in results for pair in zip(result, expected, strict=True))
        errors += [(compared_part(got) - want).norm() / want.norm() for got, want in pairs]
    return torch.stack(errors).max()


def check_attention(config: RunConfig, dtype: torch.dtype, device: torch.device, packed: bool = False) -> None:
    """Some ROCm kernels have returned wrong values for custom masks and for a strided V, with no error."""
    error = float(attention_error(config, dtype, device, packed))
    require(
        error < (3e-2 if dtype == torch.bfloat16 else 2e-3),
        f"the attention kernel on {hardware.device_name(device)} differs from the math one by {error:.1%} at this "
        "run's shapes, so training would be wrong; try another torch build",
    )
