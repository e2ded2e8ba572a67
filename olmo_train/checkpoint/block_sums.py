"""A checksum for every 4 KiB of a tensor file, so that a rank can check a small piece without reading around it."""

import hashlib

import numpy as np

SUFFIX = ".sums"
BLOCK_BYTES = 4096
SUM_BYTES = 4


def block_sums(data: bytes | bytearray | memoryview, sha256: str) -> bytes:
    """Return the top half of a 64-bit dot product of each block's 32-bit words with random weights.

    Any change goes unnoticed with a chance of about 2⁻³². The weights come from the file's hash, so the sums of
    another file do not pass. It is one NumPy call, where a CRC for each block would fight training for the GIL.
    """
    weights = np.frombuffer(hashlib.shake_128(sha256.encode()).digest(2 * BLOCK_BYTES), "<u8")

    n_whole = len(data) - len(data) % BLOCK_BYTES
    whole_blocks = memoryview(data)[:n_whole]
    padded_tail = bytes(data[n_whole:]) + bytes(-len(data) % BLOCK_BYTES)

    sums = []
    for part in (whole_blocks, padded_tail):
        words = np.frombuffer(part, "<u4").reshape(-1, BLOCK_BYTES // 4)
        sums.append(np.einsum("ij,j->i", words, weights))
    return (np.concatenate(sums) >> np.uint64(32)).astype("<u4").tobytes()
