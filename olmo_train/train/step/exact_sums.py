"""Sums of losses and of squares that are the same bits however their terms are divided among the ranks."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

MEAN_UNIT = 2.0**-40  # for the terms of a mean over the batch, which is then exact up to 8,192
TOTAL_UNIT = 2.0**-24  # for the terms of a sum over its tokens, up to 5e8

_ROW_BITS = 36  # A row of up to 2¹⁷ values then has an exact sum.
# A sum of squares is kept as digits of 24 bits, so that 2²⁹ rows can be added without a carry.
_DIGIT_UNITS = [2.0**exponent for exponent in range(24, -121, -24)]
N_DIGITS = len(_DIGIT_UNITS)
_EAGER_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 24}


def rounded(terms: Tensor, unit: float) -> Tensor:
    """Return the terms as fp64 multiples of `unit`, a power of two. Any order of adding them gives one result."""
    return (terms.double() / unit).round() * unit


class TokenMean:
    """This rank's part of a mean over the global batch's tokens."""

    def __init__(self, shape: tuple[int, ...], per_token: Tensor, is_exact: bool) -> None:
        self._total = per_token.new_zeros(shape)
        self._per_token = per_token
        self._is_exact = is_exact

    def add(self, total: Tensor, index: int | tuple[()] = ()) -> None:
        """`total` is a sum over one micro-batch."""
        term = total.detach()
        self._total[index] += rounded(term.double() * self._per_token, MEAN_UNIT) if self._is_exact else term

    def result(self) -> Tensor:
        return self._total if self._is_exact else self._total * self._per_token


def _row_squares(rows: Tensor) -> Tensor:
    """Return each row's sum of squares. Its terms are whole numbers of a unit, so no kernel's order shows."""
    largest = rows.abs().amax(dim=1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    units = ((rows / largest).square() * 2.0**_ROW_BITS).round().double().sum(dim=1)
    return units * largest[:, 0].double().square() * 2.0**-_ROW_BITS


def _row_squares_in_chunks(rows: Tensor) -> Tensor:
    at_once = max(1, _EAGER_CHUNK[rows.device.type] // rows.shape[1])
    return torch.cat([_row_squares(chunk) for chunk in rows.split(at_once)])


@cache
def _compiled_row_squares() -> Callable[[Tensor], Tensor]:
    return torch.compile(_row_squares, fullgraph=True, dynamic=True)


def squared_norm_digits(pieces: list[Tensor], compiled: bool) -> Tensor:
    """Return (pieces, N_DIGITS). Added over the ranks, and then over the digits, that is each squared norm.

    FSDP cuts a tensor between its rows, and a vector anywhere. So each row is summed where it lies.
    """
    by_row = []
    for piece in pieces:
        if piece.ndim == 1 or not piece.numel():
            by_row.append(piece.double().square().flatten())
        else:
            rows = piece.flatten(0, -2)
            by_row.append(_compiled_row_squares()(rows) if compiled else _row_squares_in_chunks(rows))

    rest = torch.cat(by_row)
    digits = []
    for unit in _DIGIT_UNITS:
        digits.append((rest / unit).floor() * unit)
        rest = rest - digits[-1]
    by_piece = torch.stack(digits, dim=1).split([len(rows) for rows in by_row])
    return torch.stack([of_piece.sum(dim=0) for of_piece in by_piece])
