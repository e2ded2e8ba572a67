"""Turns a batch that the loader has read into the tensors of a forward pass, for training and evaluation alike."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from olmo_train.base.micro_batch import IGNORED, MicroBatch
from olmo_train.data.loader import PADDING, Batch
from olmo_train.model.loss import next_tokens
from olmo_train.model.masks import document_ids


def model_inputs(
    batch: Batch, n_rows: int, eos_id: int | None, to_device: Callable[[np.ndarray], Tensor], counts: bool = False
) -> MicroBatch:
    """Return the batch on the device, padded to `n_rows`. Attention in plain text stops at `eos_id`, if there is one.

    With `counts`, the result says which positions are padding.
    """

    def padded(array: np.ndarray, value: int = 0) -> Tensor:
        padding = [(0, n_rows - len(array))] + [(0, 0)] * (array.ndim - 1)
        return to_device(np.pad(array, padding, constant_values=value))

    tokens = padded(batch.tokens)
    is_ignored = padded(batch.masked, True)[:, None]  # rows of padding, and those that the repetition filter masks
    labels = tokens if batch.is_label is None else tokens.masked_fill(~padded(batch.is_label), IGNORED)
    targets = next_tokens(labels).masked_fill(is_ignored, IGNORED)
    documents = None if eos_id is None else document_ids(tokens, eos_id)
    counted = ~is_ignored.expand_as(tokens) if counts else None
    if not batch.packed:
        return MicroBatch(tokens, targets, None, documents, counted)

    examples = padded(batch.packed.examples)
    # An EOS within a conversation only ends a turn.
    documents = examples if documents is None else examples.where(padded(batch.packed.is_chat)[:, None], documents)
    if counted is not None:
        counted = counted & (examples != PADDING)
    return MicroBatch(tokens, targets, padded(batch.packed.positions), documents, counted)
