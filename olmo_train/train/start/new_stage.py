"""The data of a run that starts from `load_path` at step 0: where each source goes on, and what would repeat."""

import json
from dataclasses import replace
from typing import Any

from olmo_train.base.errors import UserError, require
from olmo_train.checkpoint.progress import Progress
from olmo_train.checkpoint.reader import Checkpoint
from olmo_train.checkpoint.state import Weights
from olmo_train.config import RunConfig
from olmo_train.config.schema import convert
from olmo_train.config.yaml_text import MAX_BYTES, parse_yaml
from olmo_train.data.eras import remade_plugin, seen_of, starts_over, with_era, with_read_up_to
from olmo_train.data.history import DataHistory, SourceStart
from olmo_train.data.source_order import SourceOrder
from olmo_train.data.stream import Stream
from olmo_train.interop.olmo.checkpoint import OlmoCheckpoint
from olmo_train.interop.olmo_core.checkpoint import OlmoCoreCheckpoint
from olmo_train.plan.steps import Plan
from olmo_train.storage import fetch, locate


def foreign_progress(weights: Weights, stream: Stream, advice: str) -> Progress:
    """Returns the progress of OLMo's or OLMo-core's run, whose samples `stream` must repeat; else that of a new run."""
    progress = Progress()
    needs = ""
    if isinstance(weights, OlmoCheckpoint):
        progress = weights.progress(stream.epoch_size)
        needs = "data.order: olmo" if progress.position and stream.config.order != "olmo" else ""
    elif isinstance(weights, OlmoCoreCheckpoint):
        progress, needs = weights.progress(stream)
    require(not needs, f"the data position in {weights.name} needs {needs}. {advice}")
    return progress


def history_of(weights: Weights, load_data_position: bool | str, stream: Stream) -> DataHistory:
    """Returns the history of a stage that follows `weights`."""
    if isinstance(weights, Checkpoint):
        saved = weights.manifest
        earlier = with_read_up_to(saved.data, saved.progress.furthest_position)
    elif load_data_position is True or (load_data_position and _names_the_same_files(weights, stream)):
        earlier = _foreign_history(weights, stream, must_have_begun=load_data_position is True)
    else:
        earlier = DataHistory()
    # What was seen is kept for the stages to come, even if this one does not go on from it.
    return stream.new_history(replace(earlier, n_ignored=0 if load_data_position else len(earlier.seen)))


def _olmo_config(weights: OlmoCheckpoint) -> dict[str, Any]:
    file = f"{weights.name}/config.yaml"
    return dict(parse_yaml(locate(fetch(file)).read_text(MAX_BYTES), file))


def _names_the_same_files(weights: Weights, stream: Stream) -> bool:
    """Returns whether OLMo's or OLMo-core's run had the config's paths. Their checkpoints say no more of the files."""
    section = None
    if isinstance(weights, OlmoCheckpoint):
        section = _olmo_config(weights).get("data")
    elif isinstance(weights, OlmoCoreCheckpoint):
        section = json.loads((weights.folder / "config.json").read_text(MAX_BYTES)).get("dataset")
    paths = section.get("paths") if isinstance(section, dict) else None
    return bool(paths) and paths in (stream.config.paths, [file.location.url for file in stream.files])


def _foreign_history(weights: Weights, stream: Stream, must_have_begun: bool) -> DataHistory:
    """Returns what another trainer has read, given that it read the files of `stream`."""
    advice = "To start the data anew, set load_data_position: false"
    position = foreign_progress(weights, stream, advice).position
    require(position or not must_have_begun, f"{weights.name} holds no data position. {advice}")

    seed = stream.seed
    if isinstance(weights, OlmoCheckpoint):
        saved = _olmo_config(weights)
        own = convert(int | None, (saved.get("data") or {}).get("seed"), f"data.seed of {weights.name}")
        seed = convert(int, saved.get("seed"), f"seed of {weights.name}") if own is None else own
    era = replace(stream.new_history(DataHistory()).eras[-1], seed=seed)
    return with_read_up_to(with_era(DataHistory(), era, stream.contents), position)


def require_unseen_samples(history: DataHistory, allow_change: bool) -> None:
    """Refuses a source of the last era that cannot go on, as asked, because its samples are packed or made anew."""
    if allow_change:
        return

    for source in history.eras[-1].sources:
        if earlier := remade_plugin(history, source):
            now = history.contents_of(source)
            raise UserError(
                f"the plug-in of source {source.name} has been trained on, with {earlier.n_samples:,} samples of "
                f"{earlier.seq_len} tokens. It now gives {now.n_samples:,} of {now.seq_len}, which are not all the "
                "same ones, so it cannot go on with the unseen ones. To keep its place, give it the code, the options "
                "and the data.seq_len that it had. To start it anew, set data.allow_change: true"
            )
        require(
            not starts_over(history, source, history.n_ignored),
            f"some conversations of source {source.name} have been trained on, and with other files or another "
            "data.seq_len they are packed into other samples, so it cannot go on with the unseen ones. To keep "
            "its place, give it the files and the data.seq_len that it had, and put new files in a source of their "
            "own. To start it anew, set data.allow_change: true",
        )


def repeat_warnings(history: DataHistory, config: RunConfig, epoch_size: int) -> list[str]:
    """Returns a warning for each source of a new stage that will give tokens which the earlier stages had."""
    plan = Plan(config, epoch_size)
    era = history.eras[-1]
    counts = era.counts(plan.tokens_after(plan.final_step) // era.seq_len)

    warnings = []
    for source, count in zip(era.sources, counts, strict=True):
        reason = _why_it_repeats(history, source, count) if count else None
        if reason:
            warnings.append(f"source {source.name} will repeat data that load_path was trained on: {reason}")
    return warnings


def _why_it_repeats(history: DataHistory, source: SourceStart, count: int) -> str | None:
    seen = [history.seen[index] for index in seen_of(history, history.contents_of(source), first=0)]
    if not seen:
        return None
    if starts_over(history, source, first=0):
        passes = max(cursor.passes for cursor in seen)
        key = "load_data_position: false" if history.n_ignored else "data.allow_change: true"
        return f"{passes:.3g} passes were made over those files, and with {key} this run starts over"

    unseen = SourceOrder(history, history.eras[-1], source).n_unseen()
    return f"it has {unseen:,} unseen samples, and this run takes {count:,}" if count > unseen else None
