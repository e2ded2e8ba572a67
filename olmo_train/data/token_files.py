"""Token files: flat arrays of ids, headerless as OLMo writes them or from `np.save`, and their sidecars."""

import hashlib
import io
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from tokenize import TokenError
from typing import Any

import numpy as np

from olmo_train.errors import UserError, require
from olmo_train.storage import DeniedError, Location, MissingError, fetch, locate

SIDECAR_SUFFIX = ".json"
SIDECAR_FORMAT = "olmo_train.tokens"
SIDECAR_VERSION = 1
TOKENIZER_FILE = "tokenizer.json"
_HEAD_BYTES = 16 << 10
_fetch_once = cache(fetch)


@dataclass(frozen=True)
class TokenFile:
    location: Location
    dtype: np.dtype
    header_bytes: int
    n_tokens: int
    digest: str  # of its first tokens, so that a file keeps its identity when it is moved
    sidecar: dict[str, Any]

    def read(self, offset: int, count: int, vocab_size: int, cached: bool = False) -> np.ndarray:
        """`count` tokens from token `offset` on."""
        file = locate(_fetch_once(self.location)) if cached else self.location
        data = file.read(self.header_bytes + offset * self.dtype.itemsize, count * self.dtype.itemsize)
        require(len(data) == count * self.dtype.itemsize, f"{self.location} has shrunk since the run started")
        return self.checked(np.frombuffer(data, self.dtype), offset, vocab_size)

    def checked(self, tokens: np.ndarray, offset: int, vocab_size: int) -> np.ndarray:
        tokens = tokens.astype(np.int64)
        outside = np.flatnonzero((tokens < 0) | (tokens >= vocab_size))
        if len(outside):
            raise UserError(
                f"{self.location}: token {tokens[outside[0]]} at offset {offset + outside[0]} is outside the "
                f"vocabulary (model.vocab_size is {vocab_size}, and the file is read as dtype {self.dtype})"
            )
        return tokens


def read_sidecar(file: Location) -> dict[str, Any]:
    """What `prepare` recorded about a token file; empty if it did not write the file."""
    location = file.with_suffix(SIDECAR_SUFFIX)
    try:
        sidecar = json.loads(location.read())
    except (MissingError, DeniedError):  # A bucket that may not be listed answers 403 for a missing key.
        return {}
    except ValueError as error:
        raise UserError(f"{location} is not valid JSON: {error}") from None
    if not isinstance(sidecar, dict) or sidecar.get("format") != SIDECAR_FORMAT:
        return {}
    require(
        sidecar.get("version") == SIDECAR_VERSION,
        f"{location} has format version {sidecar.get('version')}, newer than this olmo_train reads; upgrade it",
    )
    return sidecar


def _read_npy_header(file: Location, head: bytes) -> tuple[np.dtype, int, int]:
    """Returns the dtype, the header's length and the number of tokens."""
    stream, npy = io.BytesIO(head), np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read(stream)
    except (ValueError, TokenError) as error:
        raise UserError(f"{file} has a damaged .npy header: {error}") from None
    require(dtype.kind in "iu" and not fortran_order, f"{file} must hold integers in C order, not {dtype}")
    return dtype, stream.tell(), int(np.prod(shape))


def open_token_file(file: Location, dtype: str | None, vocab_size: int) -> TokenFile:
    size, sidecar = file.stat().size, read_sidecar(file)
    head = file.read(0, _HEAD_BYTES) if size else b""
    header_bytes, declared = 0, sidecar.get("tokens")
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        found, header_bytes, declared = _read_npy_header(file, head)
    else:
        require(sidecar or dtype, f"{file} has no header or sidecar to give its dtype; set data.dtype")
        found = np.dtype(sidecar.get("dtype", dtype))
    require(dtype in (None, found.name), f"{file} holds {found.name}, but the config gives dtype {dtype}")
    n_tokens = size // found.itemsize if declared is None else declared
    require(
        size == header_bytes + n_tokens * found.itemsize,
        f"{file} has changed size or has the wrong dtype: its {size} bytes are not {n_tokens} {found} tokens",
    )
    first = np.frombuffer(head, found, min(n_tokens, 1024), header_bytes)
    if declared is None and found == np.uint16 and len(first) >= 16:
        high_half = vocab_size >> 16
        require(
            int(first[1::2].max()) > high_half or int(first[::2].max()) <= high_half,
            f"{file} is read as dtype uint16, but its bytes look like uint32; set data.dtype: uint32",
        )
    digest = hashlib.sha256(first.astype("<i8").tobytes()).hexdigest()[:12]
    opened = TokenFile(file, found, header_bytes, n_tokens, digest, sidecar)
    opened.checked(first, 0, vocab_size)
    return opened


def expand(paths: list[str]) -> list[Location]:
    return [file for path in paths for file in locate(path).glob()]


def open_token_files(paths: list[str], dtype: str | None, vocab_size: int) -> list[TokenFile]:
    """Expands the globs and looks at the start of every file, many at a time."""
    files = expand(paths)
    for file in files:
        require(not file.name.endswith(SIDECAR_SUFFIX), f"{file} is no token file; end the pattern with *.npy")
    with ThreadPoolExecutor(32) as pool:
        return list(pool.map(lambda file: open_token_file(file, dtype, vocab_size), files))
