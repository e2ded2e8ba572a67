"""Chooses the next token from the logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from olmo_train.base.errors import require


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def __post_init__(self) -> None:
        require(
            0 <= self.temperature < math.inf,
            f"the temperature must be 0 or more, not {self.temperature}",
        )
        require(self.top_k is None or self.top_k > 0, f"top-k must be above 0, not {self.top_k}")
        require(0 < self.top_p <= 1, f"top-p must be above 0 and at most 1, not {self.top_p}")

    def choose(self, logits: Tensor, uniform: float) -> int:
        """Return a token for `logits`: (vocabulary,).

        The only randomness is `uniform`, in [0, 1).
        """
        if self.temperature == 0:
            return int(logits.argmax())

        top_k = min(self.top_k or len(logits), len(logits))
        scores, ids = logits.double().topk(top_k)
        probabilities = ((scores - scores[0]) / self.temperature).softmax(dim=0)

        cumulative = probabilities.cumsum(dim=0)
        n_kept = int(torch.searchsorted(cumulative, self.top_p)) + 1
        nucleus = cumulative[:n_kept]
        return int(ids[torch.searchsorted(nucleus, uniform * nucleus[-1])])
