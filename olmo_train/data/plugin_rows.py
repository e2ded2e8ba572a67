"""Checks what a plug-in's source returns for one index, and copies it into arrays."""

from typing import Any

import numpy as np

from olmo_train.base.errors import UserError, require
from olmo_train.data.source import Row


def _as_array(values: Any, what: str, seq_len: int) -> np.ndarray:
    """Returns a copy of a list, an array, a tensor or bytes with `seq_len` items."""
    try:
        array = np.asarray(list(values) if isinstance(values, bytes | bytearray) else values).copy()
    except (ValueError, TypeError, RuntimeError) as error:
        raise UserError(f"{what} must be a list, an array or a CPU tensor of numbers: {error}") from None

    require(array.ndim, f"{what} must be a list, an array or a tensor, not a {type(values).__name__}")
    require(array.shape == (seq_len,), f"{what} must have the shape ({seq_len},) of data.seq_len, not {array.shape}")
    return array


def checked_row(item: Any, label: str, seq_len: int, vocab_size: int) -> Row:
    """Returns what `__getitem__` gave, which is ids or (ids, label mask), as a row."""
    is_pair = isinstance(item, tuple | list) and len(item) == 2
    has_mask = is_pair and hasattr(item[0], "__len__") and getattr(item[0], "ndim", 1) > 0
    ids, mask = item if has_mask else (item, None)

    tokens = _as_array(ids, f"{label}: the ids", seq_len)
    require(tokens.dtype.kind in "iu", f"{label}: the ids must be whole numbers, not {tokens.dtype.name}")
    outside = np.flatnonzero((tokens < 0) | (tokens >= vocab_size))
    if len(outside):
        raise UserError(
            f"{label}: the id {tokens[outside[0]]} at position {outside[0]} is outside the vocabulary "
            f"(model.vocab_size is {vocab_size})"
        )

    flags = np.ones(seq_len, bool) if mask is None else _as_array(mask, f"{label}: the label mask", seq_len)
    require(
        flags.dtype.kind in "biuf" and np.isin(flags, (0, 1)).all(),
        f"{label}: the label mask must hold only true and false, or 1 and 0. It says which of the ids are targets",
    )
    is_label = flags.astype(bool)
    is_label[0] = False  # Nothing predicts it.
    return Row(tokens.astype(np.int64), is_label)
