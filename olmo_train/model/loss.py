"""The head and its loss, a chunk of tokens at a time, so that the full logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from olmo_train.model.config import chunk_tokens

IGNORED = -100


def next_tokens(tokens: Tensor) -> Tensor:
    """The target of each position, (batch, seq). The last position has none."""
    return F.pad(tokens[:, 1:], (0, 1), value=IGNORED)


def _score_in_place(logits: Tensor, targets: Tensor, scale: Tensor, z_weight: float) -> tuple[Tensor, Tensor]:
    """Returns each token's cross-entropy and z-loss, and overwrites `logits` with the gradient of their
    sum times `scale`."""
    counted = targets != IGNORED
    scores = logits.float()
    log_z = scores.logsumexp(dim=-1)
    cross_entropy = log_z - scores.gather(-1, targets.clamp(min=0)[:, None])[:, 0]
    is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[:, None]
    softmax = (scores - log_z[:, None]).exp() * (1 + 2 * z_weight * log_z)[:, None]
    logits.copy_(torch.where(is_target, softmax - 1, softmax) * (scale * counted)[:, None])
    return cross_entropy * counted, z_weight * log_z.square() * counted


class _LossWithGradient(torch.autograd.Function):
    """Works out both gradients while each chunk's logits are at hand, instead of recomputing the logits."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, scale: Tensor, loss: "ChunkedLoss"
    ) -> tuple[Tensor, Tensor]:
        grad_hidden, grad_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        token_losses = hidden.new_empty((2, len(hidden)), dtype=torch.float32)
        buffer = hidden.new_empty((min(loss.chunk, len(hidden)), len(weight)))
        for start in range(0, len(hidden), loss.chunk):
            rows = slice(start, start + loss.chunk)
            logits = torch.mm(hidden[rows], weight.T, out=buffer[: len(hidden[rows])])
            token_losses[0, rows], token_losses[1, rows] = loss.score(logits, targets[rows], scale, loss.z_weight)
            torch.mm(logits, weight, out=grad_hidden[rows])
            if weight.dtype == torch.float32:
                grad_weight.addmm_(logits.T, hidden[rows])
            else:
                grad_weight += logits.T @ hidden[rows]
        ctx.gradients = grad_hidden, grad_weight.to(weight.dtype)
        ctx.mark_non_differentiable(token_losses)
        return token_losses.sum() * scale, token_losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grad_hidden, grad_weight = ctx.gradients
        del ctx.gradients
        return grad_hidden.mul_(upstream), grad_weight.mul_(upstream), None, None, None


class ChunkedLoss:
    def __init__(self, z_weight: float, chunk: int, compiled: bool) -> None:
        self.z_weight, self.chunk = z_weight, chunk
        self.score: Callable[..., tuple[Tensor, Tensor]] = _score_in_place
        if compiled:
            self.score = torch.compile(_score_in_place, fullgraph=True, dynamic=False)

    def __call__(self, hidden: Tensor, weight: Tensor, targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """hidden: (batch, seq, d_model); targets: (batch, seq).

        Returns the summed loss times `scale`, and the cross-entropy and z-loss of each sample, (2, batch).
        """
        loss, by_token = _LossWithGradient.apply(hidden.flatten(0, 1), weight, targets.flatten(), scale, self)
        return loss, by_token.unflatten(1, targets.shape).sum(dim=-1, dtype=torch.float64)


def token_cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """For evaluation: (batch, seq), with 0 where the target is IGNORED."""
    chunk = chunk_tokens(len(weight), weight.device.type)
    pairs = zip(hidden.flatten(0, 1).split(chunk), targets.flatten().split(chunk), strict=True)
    losses = [F.cross_entropy(F.linear(h, weight).float(), t, reduction="none") for h, t in pairs]
    return torch.cat(losses).view_as(targets)
