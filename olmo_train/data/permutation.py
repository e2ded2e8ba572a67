"""A keyed shuffle of range(size) that is computed for each index and never stored."""

import hashlib

import numpy as np

_ROUNDS = 8


def _scramble(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def _round_keys(key: str) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * _ROUNDS), "<u8")


def _walk(indices: np.ndarray, size: int, round_keys: np.ndarray, backwards: bool) -> np.ndarray:
    """Sends each index through a Feistel network until it lands inside range(size).

    The network is a bijection on a power of four. Applying it again to a value that lands past
    `size`, until it lands inside, leaves a bijection on range(size).
    """
    half = np.uint64(max(3, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = indices.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left = values[pending] >> half
        right = values[pending] & mask
        if backwards:
            for round_key in round_keys[::-1]:
                left, right = right ^ (_scramble(left + round_key) & mask), left
        else:
            for round_key in round_keys:
                left, right = right, left ^ (_scramble(right + round_key) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def permute(indices: np.ndarray, size: int, key: str) -> np.ndarray:
    """Returns where the shuffle named `key` sends each of `indices`."""
    return _walk(indices, size, _round_keys(key), backwards=False)


def unpermute(values: np.ndarray, size: int, key: str) -> np.ndarray:
    """Returns the indices that `permute` sends to `values`."""
    return _walk(values, size, _round_keys(key), backwards=True)
