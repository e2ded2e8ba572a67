"""Reads a token file's header or index, as NumPy, llm.c, Megatron and datatrove write them."""

import io
import re
import struct
from contextlib import suppress
from tokenize import TokenError
from typing import NamedTuple

import numpy as np

from olmo_train.base.errors import UserError, require
from olmo_train.storage import DeniedError, Location, MissingError
from olmo_train.storage.location import RangeIgnoredError

# What `prepare --chat` adds to a token file's name, for its label mask and its examples' lengths.
MASK_SUFFIX = ".mask"
LENGTHS_SUFFIX = ".lengths"
# The suffixes of files that lie beside token files, each with a glob that leaves them out.
COMPANIONS = {".idx": "*.bin", ".ds.index": "*.ds", ".ds.metadata": "*.ds", ".ds.loss": "*.ds"}
COMPANIONS |= {f".npy{suffix}": "*.npy" for suffix in (MASK_SUFFIX, LENGTHS_SUFFIX)}
COMPANIONS |= {".npy.unfinished": "*.npy"}
# The name of a token file that `prepare` writes. The group is its part.
SHARD_NAME = re.compile(r"(part-\d{5,})-\d{3,}\.npy")
UNFINISHED_FILE = "prepare.unfinished"  # lies beside those for as long as they are not all there
LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version
_LLMC_EVALUATION_MAGIC = 20240522
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9xQBQQ")  # version, dtype code, sequences, document boundaries
# 6 and 7 are floats, and the last two are fairseq's.
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}


class Declared(NamedTuple):
    dtype: np.dtype
    header_bytes: int
    n_tokens: int | None


def declared_format(file: Location, head: bytes, size: int) -> Declared | None:
    """Return how to read a file of `size` bytes that begins with `head`, or None if nothing says."""
    return npy_format(file, head) or _llmc(file, head, size) or _megatron(file) or _datatrove(file, size)


def _start_of(companion: Location) -> bytes:
    """Return the first bytes of a file that need not exist."""
    try:
        return companion.read(0, 4096)
    except (MissingError, DeniedError):
        # A bucket that may not be listed answers 403 for a missing key.
        return b""


def npy_format(file: Location, head: bytes, kinds: str = "iu") -> Declared | None:
    stream = io.BytesIO(head)
    npy = np.lib.format
    if not head.startswith(npy.MAGIC_PREFIX):
        return None
    try:
        if npy.read_magic(stream) == (1, 0):
            shape, fortran_order, dtype = npy.read_array_header_1_0(stream)
        else:
            shape, fortran_order, dtype = npy.read_array_header_2_0(stream)
    except (ValueError, TokenError) as error:
        raise UserError(f"{file} has a damaged .npy header: {error}") from None
    require(
        dtype.kind in kinds and not fortran_order,
        f"{file} must hold integers in C order, not {dtype}",
    )
    return Declared(dtype, stream.tell(), int(np.prod(shape)))


def _llmc(file: Location, head: bytes, size: int) -> Declared | None:
    """Read llm.c's header of 256 int32s: a magic number, a version, the token count, and zeros."""
    # Two uint16 tokens can spell the magic number, so the zeros must be there too.
    if size < 12 or any(head[LLMC_HEADER_BYTES // 2 : LLMC_HEADER_BYTES]):
        return None
    magic, version, n_tokens = struct.unpack_from("<III", head)
    require(
        magic != _LLMC_EVALUATION_MAGIC,
        f"{file} holds llm.c's multiple-choice examples, not training tokens",
    )
    if all(magic != known for known, _ in _LLMC_DTYPES):
        return None
    require(
        (magic, version) in _LLMC_DTYPES,
        f"{file} has an llm.c header of the unknown version {version}",
    )

    dtype = _LLMC_DTYPES[magic, version]
    if n_tokens and size == LLMC_HEADER_BYTES + 4 * n_tokens:
        # Forks with a larger vocabulary write uint32 under GPT-2's magic number.
        dtype = "<u4"
    return Declared(np.dtype(dtype), LLMC_HEADER_BYTES, n_tokens)


def _megatron(file: Location) -> Declared | None:
    """Read Megatron's index: a header, each sequence's int32 length, then each int64 byte offset."""
    if not file.name.lower().endswith(".bin"):
        return None
    suffix = ".IDX" if file.name.endswith(".BIN") else ".idx"
    index = file.with_suffix(suffix, replacing=file.name[-4:])
    head = _start_of(index)
    if not head.startswith(_MEGATRON_MAGIC):
        return None

    require(len(head) >= _MEGATRON_HEADER.size, f"{index} is cut short")
    version, code, n_sequences, _ = _MEGATRON_HEADER.unpack_from(head)
    require(version == 1, f"{index} is a Megatron index of the unknown version {version}")
    require(
        code in _MEGATRON_DTYPES,
        f"{index} has the dtype code {code}, which is not one of Megatron's integers",
    )
    dtype = np.dtype(_MEGATRON_DTYPES[code])

    index_size = index.stat().size
    start = _MEGATRON_HEADER.size
    if index_size == start - 8 + 12 * n_sequences:
        # fairseq's index, from which Megatron's comes, lacks the header's last field and the
        # documents.
        start -= 8
    require(index_size >= start + 12 * n_sequences, f"{index} is cut short")
    if not n_sequences:
        return Declared(dtype, 0, 0)

    with suppress(RangeIgnoredError):
        last_length = int.from_bytes(index.read(start + 4 * n_sequences - 4, 4), "little")
        last_offset = int.from_bytes(index.read(start + 12 * n_sequences - 8, 8), "little")
        return Declared(dtype, 0, last_offset // dtype.itemsize + last_length)
    return Declared(dtype, 0, None)


def _datatrove(file: Location, size: int) -> Declared | None:
    """Read datatrove's metadata, or else its index.

    The metadata's lines are `tokenizer|bytes a token` and the token count. The index has each
    document's end as uint64.
    """
    if not file.name.lower().endswith(".ds"):
        return None
    metadata = file.with_suffix(".metadata")
    index = file.with_suffix(".index")
    if lines := _start_of(metadata).strip().splitlines():
        require(
            len(lines) > 1 and lines[1].strip().isdigit(),
            f"{metadata} has no token count on its second line",
        )
        width = lines[0].rpartition(b"|")[2].strip()
        n_tokens = int(lines[1])
    elif _start_of(index):
        try:
            width = b""
            n_tokens = int.from_bytes(index.read(max(index.stat().size - 8, 0), 8), "little")
        except RangeIgnoredError:
            return None
    else:
        return None
    # Only the metadata of later versions gives the width.
    is_wide = width == b"4" or (width != b"2" and size > 2 * n_tokens)
    return Declared(np.dtype("<u4" if is_wide else "<u2"), 0, n_tokens)
