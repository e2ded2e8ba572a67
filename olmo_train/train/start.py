"""Where a run starts: its own newest intact checkpoint, or else `load_path`, or else the seed."""

from dataclasses import dataclass, field, replace

from olmo_train.checkpoint.manifest import CONFIG_FILE, DamagedError, saved_steps, step_folder
from olmo_train.checkpoint.progress import GuardState, Progress
from olmo_train.checkpoint.reader import Checkpoint, first_intact
from olmo_train.checkpoint.state import Weights
from olmo_train.config import RunConfig
from olmo_train.console import say, warn
from olmo_train.data.stream import Stream
from olmo_train.data.tokenizer import Tokenizer
from olmo_train.errors import UserError, require
from olmo_train.interop.olmo_checkpoint import UNSHARDED, OlmoCheckpoint
from olmo_train.interop.weights import open_checkpoint, use_weights
from olmo_train.model.transformer import Transformer
from olmo_train.optim.optimizer import Optimizer
from olmo_train.parallel.world import Hosts
from olmo_train.schema import differences
from olmo_train.storage import Location, locate
from olmo_train.train.inputs import check_same_tokenizer
from olmo_train.train.plan import Plan


@dataclass
class Start:
    description: str = "new weights"
    progress: Progress = field(default_factory=Progress)
    guard: GuardState = field(default_factory=GuardState)
    tokenizer: Tokenizer | None = None
    is_saved: bool = False  # in the run's own folder
    damaged_steps: list[int] = field(default_factory=list)


def _describe(changes: dict[str, tuple[object, object]]) -> str:
    return "; ".join(f"{key} was {old} and is now {new}" for key, (old, new) in changes.items())


class Starter:
    """With no model, it makes every check and loads nothing, which is what `check` needs."""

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
        return self.resume() or self.begin()

    def resume(self, up_to: int | None = None) -> Start | None:
        steps = [s for s in self.hosts.on_first(lambda: saved_steps(self.run)) if up_to is None or s <= up_to]
        if not steps:
            return None
        try:
            start = first_intact([step_folder(self.run, step) for step in steps], self._resume_from)
        except DamagedError as error:
            raise UserError(f"{error}, and {self.run} has no intact checkpoint to go on from") from None
        return replace(start, damaged_steps=[step for step in steps if step > start.progress.step])

    def begin(self) -> Start:
        """Expects the model and the optimizer as they are when new."""
        if self.config.load_path:
            return use_weights(self.config.load_path, self._begin_from, self.hosts)
        olmos = [name for name in self.hosts.on_first(self.run.children) if UNSHARDED.fullmatch(name)]
        require(not olmos, f"{self.run} holds OLMo's checkpoints; name one as load_path, or use another save_folder")
        return Start(tokenizer=self.tokenizer)

    def _restore(self, weights: Weights, with_optimizer: bool) -> None:
        if model := self.model:
            self.hosts.on_each(lambda: weights.restore(model, self.optimizer if with_optimizer else None))

    def _data_change(self, checkpoint: Checkpoint) -> str | None:
        change = self.stream.change_since(checkpoint.manifest.data, checkpoint.manifest.progress.position)
        if change and self.config.data.allow_change:
            warn(f"the data has changed: {change}")
            return None
        return change

    def _resume_from(self, folder: Location) -> Start:
        checkpoint, config = open_checkpoint(folder, self.hosts), self.config
        saved = checkpoint.manifest
        if folder.name != f"step{saved.progress.step}":
            raise UserError(f"{folder} holds step {saved.progress.step}; to start from it, use it as load_path")
        was, now = (
            {"seed": seed, "model": model.architecture() | model.reach(), "optim.name": optimizer}
            for seed, model, optimizer in [
                (saved.seed, saved.model, saved.optimizer),
                (config.seed, config.model, config.optim.name),
            ]
        )
        changes = differences(was, now)
        require(not changes, f"{self.run} holds another run: {_describe(changes)}. Use another save_folder")
        change = self._data_change(checkpoint)
        require(
            not change,
            f"{self.run} holds a run on other data: {change}. Use another save_folder, or set data.allow_change: true",
        )
        self.hosts.on_first(lambda: checkpoint.read_file(CONFIG_FILE))
        tokenizer = self.hosts.on_first(checkpoint.tokenizer)
        self._restore(checkpoint, with_optimizer=True)
        return Start(str(folder), saved.progress, saved.guard, self.tokenizer or tokenizer, is_saved=True)

    def _begin_from(self, weights: Weights) -> Start:
        config, ours, theirs = self.config, self.config.model, weights.model
        changes = differences({"model": theirs.architecture()}, {"model": ours.architecture()})
        require(not changes, f"load_path {weights.name} holds another model: {_describe(changes)}")
        if changes := differences({"model": theirs.reach()}, {"model": ours.reach()}):
            say(f"Unlike in {weights.name}: {_describe(changes)}")
        tokenizer = self.hosts.on_first(weights.tokenizer)
        check_same_tokenizer(self.tokenizer, tokenizer, f"load_path ({weights.name})")
        with_optimizer = config.load_optimizer and weights.optimizer is not None
        require(
            not with_optimizer or weights.optimizer == config.optim.name,
            f"{weights.name} holds {weights.optimizer} state, not {config.optim.name}; set load_optimizer: false",
        )
        start = Start(weights.name, tokenizer=self.tokenizer or tokenizer)
        anew = "To start a new stage from step 0, set load_progress: false"
        if config.load_progress and isinstance(weights, Checkpoint):
            change = self._data_change(weights)
            require(not change, f"load_path {weights.name} was trained on other data: {change}. {anew}")
            start.progress, start.guard = weights.manifest.progress, weights.manifest.guard
        elif config.load_progress and isinstance(weights, OlmoCheckpoint):
            start.progress = self.hosts.on_first(lambda: weights.progress(self.stream.epoch_size))
            follows = config.data.order == "olmo" or not start.progress.position
            require(follows, f"the data position in {weights.name} needs data.order: olmo. {anew}")
        plan, step = Plan(config, self.stream.epoch_size, start.progress), start.progress.step
        has_steps_left = not step or (step < plan.final_step and step <= plan.last_step)
        require(has_steps_left, f"{weights.name} is at step {step}, and this run ends at {plan.last_step}. {anew}")
        self._restore(weights, with_optimizer)
        return replace(start, progress=replace(start.progress, origin=start.progress.step))
