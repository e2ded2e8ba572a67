"""A plug-in's samples as a source, with the checks that they are a function of their index."""

import ast
import hashlib
import inspect
import json
import random
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from olmo_train.base.errors import UserError, require
from olmo_train.base.registry import lookup, named_by
from olmo_train.config.plugins import construct
from olmo_train.config.schema import differences
from olmo_train.config.variables import without_secrets
from olmo_train.data.history import Contents, Part, PluginRecord
from olmo_train.data.permutation import permute
from olmo_train.data.plugin_rows import checked_row
from olmo_train.data.source import ReadOptions, Row, Source

T = TypeVar("T")
MAX_TOKENS = 1 << 62  # Offsets are computed in int64.
_FIRST_PROBES = 8
_SPREAD_PROBES = 32
_ADVICE = "A sample must be a function of its index: draw from a generator of its own, such as random.Random(index)"


@cache
def _plugin_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "source")


def _in_plugin_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` in the one thread that builds and reads all plug-ins, so that none has to be thread-safe."""
    return _plugin_thread().submit(function, *arguments).result()


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def probe_indices(n_samples: int) -> list[int]:
    """Returns the samples that stand for a source. Checkpoints hold their hashes, so this rule cannot change."""
    first = range(min(n_samples, _FIRST_PROBES))
    spread = permute(np.arange(min(n_samples, _SPREAD_PROBES)), n_samples, key="probes")
    return sorted({*first, *spread.tolist(), n_samples - 1})


def _checksums(rows: dict[int, Row]) -> dict[str, str]:
    """Returns a hash of each row's ids and mask, by its index as text, as JSON needs it."""
    checksums = {}
    for index, row in sorted(rows.items()):
        assert row.is_label is not None
        checksums[str(index)] = _digest(np.stack([row.tokens, row.is_label]).astype("<i8").tobytes())
    return checksums


def _first_difference(old: dict[str, str], new: dict[str, str]) -> str | None:
    return next((index for index in old if old[index] != new.get(index)), None)


def _code_digest(plugin: Any) -> str | None:
    """Returns a hash of a class's own code, without its comments and docstrings, or None if it has no file."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(plugin)))
    except (OSError, TypeError, SyntaxError):
        return None

    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return _digest(ast.unparse(tree).encode())


def _global_random_states() -> dict[str, str]:
    """Returns the state of each generator that the whole process shares, by its module's name."""
    _, key, position, *_ = np.random.get_state(legacy=True)
    states = {"random": repr(random.getstate()), "numpy.random": f"{np.asarray(key).tolist()} {position}"}
    if torch := sys.modules.get("torch"):
        states["torch"] = _digest(torch.get_rng_state().numpy().tobytes())
    return states


class PluginSample(NamedTuple):
    source: "PluginSource"
    number: int

    @property
    def conversation_lengths(self) -> list[int]:
        return []

    def read(self, options: ReadOptions) -> Row:
        return self.source.read(self.number)

    def origin(self) -> dict[str, Any]:
        return {"path": None, "offset": None, "plugin": self.source.record.name, "index": self.number}


class PluginSource:
    """The user's object is never pickled: each rank builds its own, and compares some samples with the first rank's."""

    has_masks = True  # Any sample may bring one.
    has_chats = False

    def __init__(self, name: str, entry: dict[str, Any], seq_len: int, vocab_size: int) -> None:
        """`name` is the source's, and `entry` is its `plugin` key."""
        self._entry = entry
        self._seq_len = seq_len
        self._vocab_size = vocab_size
        self._plugin_name = entry["name"].strip().lower()
        self._label = f"source {name} (the plug-in {self._plugin_name!r})"
        self._plugin: Any = None
        _in_plugin_thread(self._open_and_try)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plugin": None}

    def __len__(self) -> int:
        return self._n_samples

    def __getitem__(self, index: int) -> PluginSample:
        return PluginSample(self, index)

    def read(self, index: int) -> Row:
        return _in_plugin_thread(self._read_noting_errors, index)

    def open_on_this_rank(self) -> None:
        _in_plugin_thread(self._open_again)

    def fingerprint(self) -> Contents:
        part = Part(self._n_samples * self._seq_len, self._tokens_digest)
        return Contents([part], self._seq_len, self._n_samples, plugin=self.record)

    def change_since(self, recorded: Contents, name: str) -> str | None:
        old = recorded.plugin
        new = self.record
        if old is None:
            return f"{self._label} was token files"
        if old.name != new.name:
            return f"{self._label} was the plug-in {old.name!r}"
        if changed := differences(old.options, new.options):
            phrases = [f"{key} was {was} and is now {now}" for key, (was, now) in changed.items()]
            return f"in {self._label}, {', '.join(phrases)}"

        if recorded.n_samples != self._n_samples:
            return f"{self._label} had {recorded.n_samples:,} samples and now has {self._n_samples:,}"
        if index := _first_difference(old.checksums, new.checksums):
            return f"sample {index} of {self._label} is not what it was"
        if old.code and new.code and old.code != new.code:
            return f"the code of {self._label} has changed, which may change its samples"
        return None

    # The rest runs in the plug-ins' thread.

    def _open_and_try(self) -> None:
        """Builds the plug-in twice, and refuses it unless both give the same samples, in either order of reading."""
        first, self._n_samples = self._build()
        indices = probe_indices(self._n_samples)
        rows, used_at_first = self._probe(first, indices)
        del first  # It may hold much memory.

        self._plugin, n_samples = self._build()
        require(
            n_samples == self._n_samples,
            f"{self._label} had {self._n_samples:,} samples, and {n_samples:,} when it was built again",
        )
        rows_again, used_again = self._probe(self._plugin, reversed(indices))
        checksums = _checksums(rows)
        if index := _first_difference(checksums, _checksums(rows_again)):
            raise UserError(f"sample {index} of {self._label} differed when it was made again. {_ADVICE}")

        # Only a use in both passes counts, since an import or another thread may draw a number once.
        if generators := sorted(used_at_first & used_again):
            raise UserError(
                f"{self._label} seeds or draws from the global generator of {generators[0]}, which the training step "
                f"and other threads use at the same time. {_ADVICE}"
            )

        options = {key: value for key, value in self._entry.items() if key != "name"}
        saved_options = json.loads(json.dumps(without_secrets(options)))
        code = _code_digest(type(self._plugin))
        self.record = PluginRecord(self._plugin_name, saved_options, code, checksums)
        self._tokens_digest = _digest(np.stack([row.tokens for row in rows.values()]).astype("<i8").tobytes())

    def _open_again(self) -> None:
        if self._plugin is not None:
            return
        plugin, n_samples = self._build()
        require(
            n_samples == self._n_samples,
            f"{self._label} has {self._n_samples:,} samples on the first rank, and {n_samples:,} on another",
        )
        rows, _ = self._probe(plugin, probe_indices(n_samples))
        if index := _first_difference(self.record.checksums, _checksums(rows)):
            raise UserError(f"sample {index} of {self._label} differs between the ranks. {_ADVICE}")
        self._plugin = plugin

    def _build(self) -> tuple[Any, int]:
        """Returns a new object of the user's class, and its length."""
        with self._refusing_errors(self._label):
            try:
                offered = named_by(lookup("source", self._plugin_name), {"vocab_size": self._vocab_size})
                plugin = construct("source", self._entry, seq_len=self._seq_len, **offered)
            except UserError as error:
                raise UserError(f"{self._label}: {error}") from None

            for method in ("__len__", "__getitem__"):
                require(hasattr(plugin, method), f"{self._label} needs a method {method}")
            n_samples = len(plugin)

        most = MAX_TOKENS // self._seq_len
        require(0 < n_samples <= most, f"{self._label} must have from 1 to {most:,} samples, not {n_samples:,}")
        return plugin, n_samples

    def _probe(self, plugin: Any, indices: Iterable[int]) -> tuple[dict[int, Row], set[str]]:
        """Returns these samples, and the global generators whose state changed while they were made."""
        before = _global_random_states()
        rows = {}
        for index in indices:
            with self._refusing_errors(f"sample {index} of {self._label}"):
                rows[index] = self._row(plugin, index)

        after = _global_random_states()
        return rows, {generator for generator in before if before[generator] != after[generator]}

    def _row(self, plugin: Any, index: int) -> Row:
        return checked_row(plugin[index], f"sample {index} of {self._label}", self._seq_len, self._vocab_size)

    def _read_noting_errors(self, index: int) -> Row:
        self._open_again()
        try:
            return self._row(self._plugin, index)
        except UserError:
            raise
        except Exception as error:  # It may be a passing fault, so it stays a crash, with the user's traceback.
            error.add_note(f"while making sample {index} of {self._label}")
            raise

    @staticmethod
    @contextmanager
    def _refusing_errors(what: str) -> Iterator[None]:
        """Turns an error before the run starts into a refusal, which all ranks get, and names the user's line."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            places = [
                f" at {frame.f_code.co_filename}:{line}"
                for frame, line in traceback.walk_tb(error.__traceback__)
                if not frame.f_globals.get("__name__", "").startswith(("olmo_train.", "contextlib"))
            ]
            raise UserError(f"{what} failed{places[0] if places else ''}: {error!r}") from error


def reopen_plugin(name: str, recorded: Contents, current: list[Source], vocab_size: int) -> Source:
    """Returns a source with the recorded samples: a `current` one, or else one built with the old options."""
    old = recorded.plugin
    assert old
    for source in current:
        is_alike = isinstance(source, PluginSource) and source.record.checksums == old.checksums
        if is_alike and len(source) == recorded.n_samples:
            return source

    rebuilt = PluginSource(name, {"name": old.name, **old.options}, recorded.seq_len, vocab_size)
    if len(rebuilt) != recorded.n_samples or rebuilt.record.checksums != old.checksums:
        raise UserError(str(rebuilt.change_since(recorded, name)))
    return rebuilt
