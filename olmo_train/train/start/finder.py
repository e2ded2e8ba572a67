"""Where a run starts: its own newest intact checkpoint, or else `load_path`, or else the seed."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from olmo_train.base.console import say, warn
from olmo_train.base.errors import UserError, require
from olmo_train.checkpoint.manifest import (
    VERSION,
    DamagedError,
    Manifest,
    Permanent,
    each_saved_step,
    has_manifest,
    step_folder,
    step_of_folder,
)
from olmo_train.checkpoint.progress import Change, GuardState, Progress
from olmo_train.checkpoint.reader import Checkpoint
from olmo_train.checkpoint.run_folder import check_version
from olmo_train.checkpoint.state import Weights
from olmo_train.config import RunConfig
from olmo_train.config.schema import differences
from olmo_train.data.history import DataHistory
from olmo_train.data.inputs import check_same_tokenizer
from olmo_train.data.stream import Stream
from olmo_train.data.tokenizer import Tokenizer, with_extras_of
from olmo_train.interop.adapt import adapted
from olmo_train.interop.olmo.checkpoint import UNSHARDED
from olmo_train.interop.olmo_core.checkpoint import newest_olmo_core_step
from olmo_train.interop.weights import open_checkpoint, use_weights
from olmo_train.job.world import Hosts
from olmo_train.model.transformer import Transformer
from olmo_train.optim.optimizer import Optimizer
from olmo_train.parallel.build import materialise
from olmo_train.plan.extension import Extension
from olmo_train.plan.skips import skip_warnings, with_skips
from olmo_train.plan.steps import Plan
from olmo_train.storage import LocalLocation, Location, locate
from olmo_train.train.start.changes import changed_keys, saved_config
from olmo_train.train.start.new_stage import foreign_progress, history_of, repeat_warnings


@dataclass
class Start:
    description: str = "new weights"
    progress: Progress = field(default_factory=Progress)
    guard: GuardState = field(default_factory=GuardState)
    tokenizer: Tokenizer | None = None
    callbacks: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    data_history: DataHistory = field(default_factory=DataHistory)
    began_in_version: int = VERSION  # of the checkpoint format: a run keeps the defaults that it began with
    # The rest is set when the start is a checkpoint in the run's own folder.
    manifest: Manifest | None = None
    saved_config: RunConfig | None = None
    damaged_steps: list[int] = field(default_factory=list)  # later ones, which were passed over
    changes: list[Change] = field(default_factory=list)  # from the checkpoint's config to this job's
    permanent: Permanent = field(default_factory=Permanent)
    refusal: str | None = None  # why `fit()` must fail, although the checkpoint loads


def _real_path(path: str) -> Location:
    location = locate(path)
    return locate(os.path.realpath(location.url) if isinstance(location, LocalLocation) else str(location).rstrip("/"))


def _describe(changes: dict[str, tuple[object, object]]) -> str:
    return "; ".join(f"{key} was {old} and is now {new}" for key, (old, new) in changes.items())


class StartFinder:
    """Finds a run's start and loads it. With no model it only makes the checks, which is what `check` needs."""

    def __init__(
        self,
        config: RunConfig,
        stream: Stream,
        tokenizer: Tokenizer | None,
        hosts: Hosts,
        model: Transformer | None = None,
        optimizer: Optimizer | None = None,
    ) -> None:
        self.config, self.stream, self.tokenizer = config, stream, tokenizer
        self.hosts, self.model, self.optimizer = hosts, model, optimizer
        self.run = locate(config.save_folder)

    def start(self) -> Start:
        self.hosts.on_first(lambda: check_version(self.run))
        start = self.resume()
        return self._with_skips(self._compared_with_config(start) if start else self.begin())

    def _with_skips(self, start: Start) -> Start:
        progress = with_skips(self.config, self.stream.epoch_size, start.progress)
        start.warnings += skip_warnings(self.config, self.stream.epoch_size, start.progress, progress)
        return replace(start, progress=progress)

    def peek(self, damaged_steps: Collection[int]) -> Start | None:
        """Returns the checkpoint that a resume would now use, after every check but without loading a tensor."""
        self.hosts.on_first(lambda: check_version(self.run))
        start = StartFinder(self.config, self.stream, self.tokenizer, self.hosts).resume(damaged_steps=damaged_steps)
        return start and self._with_skips(self._compared_with_config(start))

    def resume(self, up_to: int | None = None, damaged_steps: Collection[int] = ()) -> Start | None:
        """Loads the run's newest intact checkpoint. Another job may be saving and deleting checkpoints meanwhile."""
        damaged, damage = list(damaged_steps), None
        while (step := self.hosts.on_first(lambda: self._newest_step(up_to, damaged))) is not None:
            if damage:
                warn(f"{damage}; falling back to an earlier checkpoint")
            try:
                start = self._resume_from(step_folder(self.run, step))
                return replace(start, damaged_steps=[later for later in damaged if later > step])
            except DamagedError as error:
                # A checkpoint that is being deleted loses its manifest first.
                damage = error if self.hosts.on_first(partial(has_manifest, self.run, step)) else None
                if damage:
                    damaged.append(step)
        require(len(damaged) == len(damaged_steps), f"{damage}, and {self.run} has no intact checkpoint to go on from")
        return None

    def _newest_step(self, up_to: int | None, damaged: Collection[int]) -> int | None:
        # Twice, because another job may replace the only checkpoint between the listing and the look inside.
        steps = (step for _ in range(2) for step in each_saved_step(self.run, up_to) if step not in damaged)
        return next(steps, None)

    def reset_state(self) -> None:
        assert self.model and self.optimizer
        materialise(self.model)
        self.optimizer.reset()

    def begin(self) -> Start:
        """Expects the model and the optimizer as they are when new."""
        theirs = self.hosts.on_first(lambda: newest_olmo_core_step(self.run))  # Its folders have the names of ours.
        require(not theirs, f"{self.run} holds OLMo-core's checkpoints; use another save_folder, and it as load_path")
        if self.config.load_path:
            return use_weights(self.config.load_path, self._begin_from, self.hosts)
        require(not self.config.load_data_position, "load_data_position needs a load_path")
        olmos = [name for name in self.hosts.on_first(self.run.children) if UNSHARDED.fullmatch(name)]
        require(not olmos, f"{self.run} holds OLMo's checkpoints; name one as load_path, or use another save_folder")
        return Start(tokenizer=self.tokenizer)

    def _restore(self, weights: Weights, with_optimizer: bool) -> None:
        if model := self.model:
            self.hosts.on_each(lambda: weights.restore(model, self.optimizer if with_optimizer else None))

    def _data_change(self, saved: Manifest) -> str | None:
        return self.stream.change_since(saved.data, saved.progress.position)

    def _resume_from(self, folder: Location) -> Start:
        checkpoint, config = open_checkpoint(folder, self.hosts), self.config
        saved = checkpoint.manifest
        if folder.name != f"step{saved.progress.step}":
            raise UserError(f"{folder} holds step {saved.progress.step}; to start from it, use it as load_path")
        was, now = (
            {"seed": seed, "model": model.architecture() | model.context_settings(), "optim.name": optimizer}
            for seed, model, optimizer in [
                (saved.seed, saved.model, saved.optimizer),
                (config.seed, config.model, config.optim.name),
            ]
        )
        changes = differences(was, now)
        require(not changes, f"{self.run} holds another run: {_describe(changes)}. Use another save_folder")
        change = None if config.data.allow_change else self._data_change(saved)
        require(
            not change,
            f"{self.run} holds a run on other data: {change}. Use another save_folder, or set data.allow_change: true",
        )
        old, tokenizer = self.hosts.on_first(lambda: (saved_config(checkpoint), checkpoint.tokenizer()))
        self._restore(checkpoint, with_optimizer=True)
        tokenizer = with_extras_of(tokenizer, self.tokenizer)
        start = Start(str(folder), saved.progress, saved.guard, tokenizer, saved.callbacks)
        start.began_in_version = saved.began_in_version
        return replace(start, data_history=DataHistory.of(saved.data), manifest=saved, saved_config=old)

    def _compared_with_config(self, start: Start) -> Start:
        """Returns a resume with what this job's config changes, what it must keep, and whether it is refused."""
        assert start.manifest
        config, old, progress, epoch_size = self.config, start.saved_config, start.progress, self.stream.epoch_size
        start.permanent = start.manifest.permanent
        if change := self._data_change(start.manifest):
            start.changes.append(Change(progress.step, progress.tokens, "data", None, change))
        if old:
            start.changes += changed_keys(old, config, progress)
            decay_step = Plan(old, epoch_size, progress).decay_step
            start.permanent = start.permanent.with_steps_of(old.checkpoint, decay_step, progress.step)
            if warning := self.hosts.on_first(Extension(old, config, epoch_size, progress).resume_warning):
                start.warnings.append(warning)
        unmet = [str(change) for change in start.changes]
        if self.hosts.on_first(lambda: self._ignores_a_new_load_path(start)):
            start.warnings.append(f"load_path ({config.load_path}) is not used: {self.run} has its own checkpoint")
            unmet.append(f"load_path was {(old and old.load_path) or 'null'} and is now {config.load_path}")
        if config.load_path and not config.load_progress and config.load_data_position != start.data_history.continues:
            unmet.append(f"the run began with load_data_position: {str(start.data_history.continues).lower()}")
            start.warnings.append(f"{unmet[-1]}, and a resume keeps to that")
        if (step := self.hosts.on_first(self._own_step_in_load_path)) is not None:
            start.permanent = start.permanent.with_step(step)
        if unmet and progress.step >= Plan(config, epoch_size, progress).last_step:
            start.refusal = (
                f"{self.run} is already at step {progress.step}, so nothing would be trained with this config: "
                f"{'; '.join(unmet)}. For a new run, use another run_name or save_folder"
            )
        return start

    def _own_step_in_load_path(self) -> int | None:
        """Returns the step that `load_path` names, if it names a step folder of this very run."""
        path = _real_path(self.config.load_path) if self.config.load_path else None
        return step_of_folder(path.name) if path and path.parent == _real_path(self.run.url) else None

    def _ignores_a_new_load_path(self, start: Start) -> bool:
        """Returns whether this resume passes over a `load_path` that the run did not begin with.

        One that asks to go back, or to start a new stage, within the run's own folder is refused.
        """
        config, old, step = self.config, start.saved_config, self._own_step_in_load_path()
        if not config.load_path or not old:
            return False
        path = _real_path(config.load_path)
        if old.load_path and _real_path(old.load_path) == path:
            return False
        if path == _real_path(self.run.url):
            step = start.progress.step
        require(
            step is None or (step >= start.progress.step and config.load_progress and config.load_optimizer),
            f"load_path ({config.load_path}) is inside save_folder, whose run would go on from step "
            f"{start.progress.step} instead. To start from it, use another save_folder; to go on, drop load_path",
        )
        return step != start.progress.step

    def _begin_from(self, weights: Weights) -> Start:
        config, converted = self.config, adapted(weights, self.config)
        ours, theirs = config.model, converted.model
        changes = differences({"model": theirs.architecture()}, {"model": ours.architecture()})
        hint = ". To add or drop tokens, set load_resize_vocab: true" * ("model.embedding_size" in changes)
        require(not changes, f"load_path {weights.name} holds another model: {_describe(changes)}{hint}")
        if changes := differences({"model": theirs.context_settings()}, {"model": ours.context_settings()}):
            say(f"Unlike in {weights.name}: {_describe(changes)}")
        tokenizer = self.hosts.on_first(weights.tokenizer)
        check_same_tokenizer(self.tokenizer, tokenizer, f"load_path ({weights.name})")
        with_optimizer = config.load_optimizer and bool(weights.optimizer)
        require(
            not with_optimizer or weights.optimizer == config.optim.name,
            f"{weights.name} holds {weights.optimizer} state, not {config.optim.name}; set load_optimizer: false",
        )
        start = Start(weights.name, tokenizer=with_extras_of(tokenizer, self.tokenizer))
        anew = "To start a new stage from step 0, set load_progress: false"
        if config.load_progress and isinstance(weights, Checkpoint):
            start.progress, start.guard = weights.manifest.progress, weights.manifest.guard
            start.callbacks, start.data_history = weights.manifest.callbacks, DataHistory.of(weights.manifest.data)
            if change := self._data_change(weights.manifest):
                require(
                    config.data.allow_change, f"load_path {weights.name} was trained on other data: {change}. {anew}"
                )
                start.warnings.append(f"the data has changed: {change}")
            old = self.hosts.on_first(lambda: saved_config(weights)) if with_optimizer else None
            if warning := old and Extension(old, config, self.stream.epoch_size, start.progress).branch_warning():
                start.warnings.append(warning)
        elif config.load_progress:
            start.progress = self.hosts.on_first(lambda: foreign_progress(weights, self.stream, anew))
            has_position = start.progress.position or not config.load_data_position
            require(has_position, f"{weights.name} holds no data position; set load_data_position: false")
        else:
            start.data_history = self.hosts.on_first(lambda: history_of(weights, config, self.stream))
            start.warnings += repeat_warnings(start.data_history, config, self.stream)
        plan, step = Plan(config, self.stream.epoch_size, start.progress), start.progress.step
        has_steps_left = not step or (step < plan.final_step and step <= plan.last_step)
        require(has_steps_left, f"{weights.name} is at step {step}, and this run ends at {plan.last_step}. {anew}")
        self._restore(converted, with_optimizer)
        return replace(start, progress=replace(start.progress, origin=start.progress.step))
