"""The end of a forward pass: the last hidden state and the head.

What a loss needs of them is computed a chunk of tokens at a time, so the full logits never exist.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from olmo_train.base.micro_batch import IGNORED
from olmo_train.config.model import chunk_tokens
from olmo_train.model.kernels.cpu import linear

_NEVER = -1e30  # the logit of a row that is no token; -inf would give 0 × inf in a divergence


class VocabularySlice(NamedTuple):
    """Says that a weight holds only the rows from `first_id` on. `combine` takes the sum or the max over all slices."""

    first_id: int
    combine: Callable[[Tensor, str], Tensor]


_WHOLE_VOCABULARY = VocabularySlice(0, lambda values, operation: values)


class Readout:
    """Every tensor that goes in or comes out is (batch, seq), of whole sequences, under any layout."""

    def __init__(self, hidden: Tensor, weight: Tensor, vocab_size: int) -> None:
        """hidden: (batch, seq, d_model); weight: (rows, d_model), whose rows from `vocab_size` on are padding."""
        self._hidden = hidden
        self._weight = weight
        self.vocab_size = vocab_size
        self._scored: list[tuple[Tensor, Tensor]] = []  # targets, and their scores

    @property
    def hidden(self) -> Tensor:
        """What the head multiplies: (batch, seq, d_model)."""
        return self._all_positions(self._whole_hidden())

    def logprobs(self, targets: Tensor) -> Tensor:
        """Return the log-probability of each target in fp32, and 0 where it is IGNORED. It has a gradient."""
        return self._scores(targets)[..., 0].where(targets != IGNORED, 0)

    def cross_entropy(self, targets: Tensor) -> Tensor:
        return -self.logprobs(targets)

    def log_normalisers(self, targets: Tensor) -> Tensor:
        """Return logsumexp(logits) at each position that has a target, and else 0."""
        return self._scores(targets)[..., 1].where(targets != IGNORED, 0)

    def kl(self, other: "Readout", temperature: float = 1.0) -> Tensor:
        """Return KL(other ‖ self) at each position, over the tokens that both have. `other` gets no gradient."""
        hidden, weight, vocabulary = self.sliced()
        vocabulary = vocabulary or _WHOLE_VOCABULARY
        with torch.no_grad():
            their_hidden = self._own_positions(other.hidden, fill=0).flatten(0, 1)
            their_weight = other._whole_weight()[vocabulary.first_id : vocabulary.first_id + len(weight)]
        n_real = max(0, min(self.vocab_size, other.vocab_size) - vocabulary.first_id)

        divergence = _Divergence(their_hidden, their_weight, n_real, temperature, vocabulary)
        return self._all_positions(self._by_chunks(divergence, hidden, weight)[..., 0])

    def _scores(self, targets: Tensor) -> Tensor:
        """Return (batch, seq, 2): the log-probabilities and the normalisers. The trainer asks again, for its log."""
        for earlier, scores in self._scored:
            if earlier is targets:
                return scores
        hidden, weight, vocabulary = self.sliced()
        own_targets = self._own_positions(targets, fill=IGNORED)
        if own_targets.shape != hidden.shape[:2]:
            raise ValueError(f"every position needs a target or {IGNORED}, but targets is {tuple(targets.shape)}")

        statistic = _LogProbabilities(own_targets.reshape(-1, 1), vocabulary or _WHOLE_VOCABULARY)
        scores = self._by_chunks(statistic, hidden, weight)
        self._scored.append((targets, self._all_positions(scores)))
        return self._scored[-1][1]

    def _by_chunks(self, statistic: "_Statistic", hidden: Tensor, weight: Tensor) -> Tensor:
        """Return the statistic of each of this rank's positions, (batch, seq, numbers)."""
        rows = hidden.flatten(0, 1)
        # By the whole vocabulary, so that tensor ranks with slices of different sizes keep in step.
        size = chunk_tokens(self.vocab_size, weight.device.type)
        chunks = [slice(start, start + size) for start in range(0, len(rows), size)]
        return _ByChunks.apply(rows, weight, statistic, chunks).unflatten(0, hidden.shape[:2])

    def whole(self) -> tuple[Tensor, Tensor]:
        """Return the hidden state and the head's weight, the same on every tensor rank."""
        return self._whole_hidden(), self._whole_weight()

    # Tensor and context parallelism override what follows.

    def sliced(self) -> tuple[Tensor, Tensor, VocabularySlice | None]:
        """Return the hidden state and this rank's rows of the head. The ranks' gradients of the first are summed."""
        return self._hidden, self._weight, None

    def _whole_hidden(self) -> Tensor:
        return self._hidden

    def _whole_weight(self) -> Tensor:
        return self._weight

    def _own_positions(self, whole: Tensor, fill: int) -> Tensor:
        return whole

    def _all_positions(self, own: Tensor) -> Tensor:
        return own


class _Statistic(ABC):
    """A few numbers for each token that depend on its logits. These are (tokens, vocabulary), in fp32."""

    @abstractmethod
    def values(self, logits: Tensor, tokens: slice) -> Tensor:
        """Return (tokens, numbers)."""

    @abstractmethod
    def gradient(self, logits: Tensor, tokens: slice, values: Tensor, upstream: Tensor) -> Tensor:
        """Return the gradient of the logits. `upstream` is that of `values`."""


def _logsumexp(logits: Tensor, vocabulary: VocabularySlice) -> Tensor:
    peak = vocabulary.combine(logits.amax(dim=-1, keepdim=True), "max")
    return peak + vocabulary.combine((logits - peak).exp_().sum(dim=-1, keepdim=True), "sum").log()


class _LogProbabilities(_Statistic):
    """The log-probability of the target, and the log of the normaliser."""

    def __init__(self, targets: Tensor, vocabulary: VocabularySlice) -> None:
        self.ids = targets - vocabulary.first_id  # (tokens, 1)
        self.vocabulary = vocabulary

    def _target_columns(self, logits: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        """Return a column for each token, and whether it is the target's: that may be in another rank's slice."""
        columns = self.ids[tokens].clamp(0, logits.shape[1] - 1)
        return columns, columns == self.ids[tokens]

    def values(self, logits: Tensor, tokens: slice) -> Tensor:
        columns, is_target = self._target_columns(logits, tokens)
        at_target = self.vocabulary.combine(logits.gather(1, columns) * is_target, "sum")
        log_z = _logsumexp(logits, self.vocabulary)
        return torch.cat([at_target - log_z, log_z], dim=1)

    def gradient(self, logits: Tensor, tokens: slice, values: Tensor, upstream: Tensor) -> Tensor:
        columns, is_target = self._target_columns(logits, tokens)
        of_logprob, of_log_z = upstream.split(1, dim=1)
        probabilities = logits.sub_(values[:, 1:]).exp_()
        return probabilities.mul_(of_log_z - of_logprob).scatter_add_(1, columns, of_logprob * is_target)


class _Divergence(_Statistic):
    """KL(theirs ‖ ours), and the logs of our normaliser and of theirs."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, n_real: int, temperature: float, vocabulary: VocabularySlice
    ) -> None:
        """`hidden` and `weight` are the other model's. Only the first `n_real` rows of this slice are tokens."""
        self.hidden = hidden
        self.weight = weight
        self.n_real = n_real
        self.temperature = temperature
        self.vocabulary = vocabulary

    def _tempered(self, logits: Tensor, tokens: slice) -> tuple[Tensor, Tensor]:
        """Return our logits and theirs, of one shape, at the temperature and without the padding rows."""
        theirs = F.linear(self.hidden[tokens], self.weight).float()
        padding = (0, max(0, logits.shape[1] - self.n_real))
        return (
            F.pad(logits[:, : self.n_real] / self.temperature, padding, value=_NEVER),
            F.pad(theirs[:, : self.n_real] / self.temperature, padding, value=_NEVER),
        )

    def values(self, logits: Tensor, tokens: slice) -> Tensor:
        ours, theirs = self._tempered(logits, tokens)
        our_log_z = _logsumexp(ours, self.vocabulary)
        their_log_z = _logsumexp(theirs, self.vocabulary)

        their_logprobs = theirs - their_log_z
        terms = their_logprobs.exp() * (their_logprobs - (ours - our_log_z))
        divergence = self.vocabulary.combine(terms.sum(dim=-1, keepdim=True), "sum")
        return torch.cat([divergence, our_log_z, their_log_z], dim=1)

    def gradient(self, logits: Tensor, tokens: slice, values: Tensor, upstream: Tensor) -> Tensor:
        ours, theirs = self._tempered(logits, tokens)
        difference = (ours - values[:, 1:2]).exp() - (theirs - values[:, 2:]).exp()
        return difference * (upstream[:, :1] / self.temperature)


class _ByChunks(torch.autograd.Function):
    """Keeps no logits: the backward pass computes each chunk's again."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, statistic: _Statistic, chunks: list[slice]) -> Tensor:
        values = torch.cat([statistic.values(linear(hidden[tokens], weight).float(), tokens) for tokens in chunks])
        ctx.save_for_backward(hidden, weight, values)
        ctx.statistic = statistic
        ctx.chunks = chunks
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None, None]:  # type: ignore[override]
        hidden, weight, values = ctx.saved_tensors
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        for tokens in ctx.chunks:
            logits = linear(hidden[tokens], weight).float()
            grad_logits = ctx.statistic.gradient(logits, tokens, values[tokens], upstream[tokens]).to(hidden.dtype)
            grad_hidden[tokens] = linear(grad_logits, weight.T)
            grad_weight += linear(grad_logits.T, hidden[tokens].T)
        return grad_hidden, grad_weight.to(weight.dtype), None, None
