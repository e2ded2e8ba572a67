"""One rank's share of the state, copied to host memory as the very bytes of its safetensors file."""

import json
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from olmo_train.base.pieces import Piece

DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.bool: "BOOL",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.complex64: "C64",
}


class Region(NamedTuple):
    """Where a rank's part of a tensor lies in the whole."""

    whole_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    shape: tuple[int, ...]


def _pin(buffer: Tensor) -> None:
    """Pin a buffer where it lies, so that a GPU copies straight into it. `pin_memory` would round it up to 2ⁿ bytes."""
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
    weakref.finalize(buffer, runtime.cudaHostUnregister, buffer.data_ptr()).atexit = False


def _header(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Return the safetensors header. The widest types come first, which keeps each tensor aligned."""
    header = {}
    end = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):
        start = end
        end = start + tensor.nbytes
        header[name] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    return header


def _encoded(header: dict[str, Any]) -> bytes:
    """Return what comes before the tensors: the header's length, and the header, padded to 64 bytes."""
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % 64)
    return len(text).to_bytes(8, "little") + text


class Snapshot:
    """The buffer is made once and reused, so a save pauses training for one copy and nothing else.

    Ranks that hold the same piece divide its rows, so each value is written once.
    """

    def __init__(self, pieces: dict[str, Piece]) -> None:
        own = {name: piece.own_rows() for name, piece in pieces.items()}
        self.regions = {name: Region(rows.shape, rows.offsets, tuple(rows.local.shape)) for name, rows in own.items()}

        tensors = {name: rows.local for name, rows in own.items()}
        header = _header(tensors)
        prefix = _encoded(header)
        size = len(prefix) + sum(tensor.nbytes for tensor in tensors.values())

        # Zeroed now, so that the first save does not wait for the kernel to find the pages.
        self._buffer = torch.zeros(size, dtype=torch.uint8, device="cpu")
        self._on_gpu = any(piece.local.is_cuda for piece in pieces.values())
        if self._on_gpu:
            _pin(self._buffer)
        self._buffer.numpy()[: len(prefix)] = np.frombuffer(prefix, np.uint8)
        self.data = memoryview(self._buffer.numpy())  # type: ignore[arg-type]

        body = self._buffer[len(prefix) :]
        self.views: dict[str, Tensor] = {}
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            self.views[name] = body[start:end].view(tensors[name].dtype).view(entry["shape"])

    def take(self, pieces: dict[str, Piece]) -> None:
        for name, view in self.views.items():
            view.copy_(pieces[name].own_rows().local, non_blocking=True)
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()

    def non_finite(self) -> list[str]:
        """Return the names of the fp32 tensors that hold an infinity or a NaN."""
        names = []
        for name, view in self.views.items():
            if view.numel() and view.dtype == torch.float32:
                array = view.numpy()
                if not np.isfinite([array.min(), array.max()]).all():
                    names.append(name)
        return names
