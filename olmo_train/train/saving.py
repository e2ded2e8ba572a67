"""A run's side of saving: when a save is due, what goes into it, and what may then be deleted."""

import time
from functools import partial

from olmo_train.checkpoint.manifest import CONFIG_FILE, Manifest, step_folder, step_folders
from olmo_train.checkpoint.progress import Progress
from olmo_train.checkpoint.retention import delete_checkpoint, prune
from olmo_train.checkpoint.saver import Saver
from olmo_train.checkpoint.state import model_tensors, optimizer_tensors
from olmo_train.config import RunConfig
from olmo_train.data.stream import Stream
from olmo_train.data.token_files import TOKENIZER_FILE
from olmo_train.storage import Location, StorageError, locate
from olmo_train.train.monitor import Monitor
from olmo_train.train.start import Start
from olmo_train.train.step import TrainStep

RUN_FOLDER_VERSION = b"# olmo_train run folder, format version 1\n"


def probe_folder(run: Location, name: str) -> None:
    """Finds an unwritable folder now, and not at the first save."""
    try:
        (run / name).write(b"")
        run.delete([name])
    except StorageError as error:
        raise StorageError(f"save_folder {run} is not writable: {error}") from None


class Saving:
    def __init__(self, config: RunConfig, step: TrainStep, stream: Stream, start: Start, monitor: Monitor) -> None:
        self._config, self._step, self._stream = config, step, stream
        self._run, self._world = locate(config.save_folder), step.world
        self._damaged = set(start.damaged_steps)
        self._eos_id = start.tokenizer.eos_id if start.tokenizer else None
        self._saved_at = time.monotonic()
        files = {CONFIG_FILE: config.to_yaml().encode()}
        files |= {TOKENIZER_FILE: start.tokenizer.text.encode()} if start.tokenizer else {}
        self.saver = Saver(
            self._run,
            self._world.background,
            step.setup.shards,
            lambda: {"model": model_tensors(step.model), "optim": optimizer_tensors(step.optimizer)},
            files,
            before_commit=monitor.persist,
            on_failure=partial(monitor.alert, "Save failed"),
        )
        world, leads_node = self._world, self._world.rank % self._world.node_size == 0
        world.hosts.on_each(lambda: probe_folder(self._run, f".probe{world.rank}") if leads_node else None)
        world.hosts.on_first(lambda: (self._run / CONFIG_FILE).write(RUN_FOLDER_VERSION + files[CONFIG_FILE]))

    def clock_vote(self) -> list[float]:
        """The clock never queues a save behind one in flight: on a slow store the run would only wait."""
        minutes = self._config.checkpoint.every_minutes
        is_late = minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes
        return [self._world.rank == 0 and is_late and not self.saver.is_busy()]

    def save(self, progress: Progress, is_final: bool) -> None:
        config, step = self._config, self._step
        manifest = Manifest(
            progress=progress,
            guard=step.guard.state(),
            optimizer=config.optim.name,
            optimizer_updates=int(step.optimizer.n_updates),
            seed=config.seed,
            model=config.model,
            eos_token_id=self._eos_id,
            shards=step.setup.shards,
            replicas=self._world.size // step.setup.shards,
            files={},
            data=self._stream.fingerprint(),
        )
        return_to = None if is_final else step.guard.return_step(progress)

        def clear_old() -> None:
            self._damaged.discard(progress.step)
            prune(self._run, config.checkpoint, progress.step, return_to, self._damaged)
            self._damaged.clear()

        self.saver.save(manifest, after_commit=clear_old)
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        if error := self.saver.wait():
            raise error

    def abandon_after(self, step: int) -> None:
        """After a rollback, the later checkpoints belong to a history that no longer is the run's."""

        def delete() -> None:
            for later in step_folders(self._run):
                if later > step:
                    delete_checkpoint(step_folder(self._run, later))

        self._world.hosts.on_first(delete)
