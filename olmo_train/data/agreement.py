"""Compares a run's inputs with each other: its sources, and its held-out sets."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from olmo_train.base.errors import UserError
from olmo_train.config.data import DataConfig
from olmo_train.config.loop import HeldOutSet
from olmo_train.data.files.tokens import TokenFile, expand, open_token_file
from olmo_train.data.stream import Stream
from olmo_train.storage import Location


def _trained_files(stream: Stream) -> Iterator[tuple[str, TokenFile]]:
    """Yields each file that the run may read, after the key that names it."""
    config = stream.config
    for name, corpus in stream.corpora.items():
        is_in_a_stage = any(stage.weights.get(name) for stage in config.stages)
        if config.named_sources[name].weight != 0 or is_in_a_stage:
            key = f"data.sources.{name}.paths" if config.sources else "data.paths"
            yield from ((key, file) for file in corpus.files if file.n_tokens)


def _held_out_files(sets: dict[str, HeldOutSet], stream: Stream) -> Iterator[tuple[str, TokenFile]]:
    """Yields each token file of the sets, after its key. What does not open is for its evaluator to report."""

    def opened(location: Location, dtype: str | None) -> TokenFile | None:
        with suppress(UserError):
            return open_token_file(location, dtype, stream.vocab_size)
        return None

    for label, held_out in sets.items():
        locations = []
        with suppress(UserError):
            locations = expand(held_out.paths)
        dtypes = [held_out.dtype or stream.config.dtype] * len(locations)
        with ThreadPoolExecutor(32) as pool:
            yield from ((f"eval.sets.{label}", file) for file in pool.map(opened, locations, dtypes) if file)


def _holds_the_same(trained: TokenFile, held_out: TokenFile) -> bool:
    """Compares two files of one length and one start, so that a link, a copy or another dtype is found too."""
    if trained.location.url == held_out.location.url or trained.windows_digest is None:
        return True
    sampled_alike = replace(held_out, n_windows=trained.n_windows)
    with suppress(UserError):  # A server that ignores Range shows only the start.
        return sampled_alike.digest_windows(held_out.location) == trained.windows_digest
    return True


def _held_out_problem(trained: list[tuple[str, TokenFile]], held_out: list[tuple[str, TokenFile]]) -> str | None:
    by_start: dict[tuple[int, str], list[tuple[str, TokenFile]]] = {}
    for key, file in trained:
        by_start.setdefault((file.n_tokens, file.digest), []).append((key, file))

    for held_key, held in held_out:
        for key, file in by_start.get((held.n_tokens, held.digest), []):
            if _holds_the_same(file, held):
                spelled = "" if file.location.url == held.location.url else f", as {held.location}"
                return (
                    f"{file.location} is in {key}, and in {held_key} too{spelled}, so the run would train on its "
                    f"held-out data. Narrow {key}, or take the file out of {held_key}"
                )
    return None


def _separator_problem(config: DataConfig, files: list[tuple[str, TokenFile]], eos_id: int | None) -> str | None:
    separators = {
        file.sidecar["eos_id"]: file.location
        for _, file in files
        if not file.is_chat and file.sidecar.get("eos_id") is not None
    }
    endings = " and ".join(f"{separator} in {location}" for separator, location in separators.items())
    if len(separators) > 1:
        return (
            f"data.document_masking needs one separator, but documents end with token {endings}. "
            "Prepare them with the same --eos-id, or set data.document_masking: false"
        )
    if separators and eos_id not in (None, *separators) and config.eos_token_id is None:
        return (
            f"documents end with token {endings}, but the tokenizer's end-of-text token is {eos_id}. "
            "For data.document_masking, set data.eos_token_id to the one that separates documents"
        )
    return None


def disagreements(stream: Stream, sets: dict[str, HeldOutSet], eos_id: int | None) -> list[str]:
    """Returns what would make a run's loss or its evaluation wrong. `eos_id` is its tokenizer's."""
    trained = list(_trained_files(stream))
    held_out = list(_held_out_files(sets, stream))
    problems = [_held_out_problem(trained, held_out)]
    if stream.config.document_masking:
        problems.append(_separator_problem(stream.config, trained + held_out, eos_id))
    return [problem for problem in problems if problem]
