"""The two ways back from trouble: a save before an error ends the job, and a rollback after bad steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from olmo_train.base.console import warn
from olmo_train.base.errors import require
from olmo_train.checkpoint.lease import LeaseLostError
from olmo_train.checkpoint.progress import Progress
from olmo_train.config import RunConfig
from olmo_train.data.stream import Stream
from olmo_train.job import watchdog
from olmo_train.job.failure import is_a_hardware_fault
from olmo_train.plan.skips import after_rollback
from olmo_train.train.checkpointing import Checkpointing
from olmo_train.train.peers import Peers
from olmo_train.train.start.finder import Start, StartFinder
from olmo_train.train.step.audit import FailedAuditError
from olmo_train.train.step.guard import Guard
from olmo_train.train.undo import Undo


@contextmanager
def saving_on_error(
    undo: Undo, peers: Peers, checkpoints: Checkpointing, save: Callable[[Progress], None]
) -> Iterator[None]:
    """Call `save` before an error ends the job, if every rank still holds the whole state of one step."""
    undo.whole_at = None
    try:
        yield
    except LeaseLostError:
        raise
    except FailedAuditError:
        checkpoints.drop_unaudited()
        raise
    except Exception as error:
        if is_a_hardware_fault(error):  # No state can be trusted, and no peer is sure to answer.
            raise
        watchdog.note_error(error)
        watchdog.progress("saving")

        whole_at = undo.whole_at
        if peers.share(error, whole_at.step if whole_at else None) and whole_at:
            try:
                save(whole_at)
            except Exception as second_error:
                warn(f"could not save step {whole_at.step} after the error: {second_error}")
        raise


def load_before_bad_steps(
    config: RunConfig, stream: Stream, guard: Guard, checkpoints: Checkpointing, starts: StartFinder
) -> Start:
    """Load the tensors of the step that a tripped guard returns to. Return the start that goes on past the bad data."""
    tripped_at = guard.tripped_at
    assert tripped_at
    guard.require_rollback_left(tripped_at)
    to_step = checkpoints.reachable_return_step(tripped_at)
    tripped_at = guard.rollback(tripped_at, to_step)

    # If that step's save failed, an earlier one and a replay lead to the same weights.
    start = starts.resume(up_to=to_step)
    if start is None:
        require(checkpoints.from_seed, f"cannot roll back: no checkpoint is left from step {to_step} or before")
        starts.reset_state()
        start = Start(tokenizer=checkpoints.start.tokenizer, began_in_version=checkpoints.start.began_in_version)

    record = tripped_at.rollbacks[-1]
    warn(
        f"rollback {len(tripped_at.rollbacks)}: steps {record.first_bad_step} to {record.last_bad_step} were bad, "
        f"so the run returns to step {to_step} and goes on past their batches"
    )
    if to_step == tripped_at.origin and to_step % (config.checkpoint.every or 1):
        warn("that is where load_path began this run; one that had begun earlier would have gone back further")

    checkpoints.roll_back_to(start)
    guard_state = replace(start.guard, skipped_steps=guard.skipped_steps, bad_streak=0, spike_streak=0)
    progress = after_rollback(config, stream.epoch_size, start.progress, tripped_at)
    return replace(start, guard=guard_state, progress=progress, data_history=stream.history)
