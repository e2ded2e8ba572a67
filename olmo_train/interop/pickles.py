"""Reads the numbers and names in another trainer's pickles, and runs no code from them."""

import io
import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from olmo_train.base.errors import UserError

_EXPECTED_PACKAGES = (
    "pathlib",
    "numpy",
    "torch",
    "collections",
    "_codecs",
    "datetime",
    "olmo_core",
)


class Inert(dict):  # type: ignore[type-arg]
    """Stands for any object in a pickle, and only keeps what it would have been made from."""

    arguments: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        if module.partition(".")[0] not in _EXPECTED_PACKAGES:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return Inert

    def persistent_load(self, _: Any) -> None:
        return None


def unpickle(data: bytes) -> Any:
    return _PlainUnpickler(io.BytesIO(data)).load()


def read_plain(file: Path | io.BytesIO) -> dict[str, Any]:
    """Return what `torch.save` wrote, without its tensors."""
    with zipfile.ZipFile(file) as archive:
        name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        return unpickle(archive.read(name))


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn any failure into an error that names `what`. Unpickling can raise anything."""
    try:
        yield
    except Exception as error:
        refused = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
        reason = f"it asks to run {refused[1]}" if refused else str(error).partition("\n")[0]
        raise UserError(f"cannot load {what}: {reason}") from None
