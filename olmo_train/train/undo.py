"""Takes back a step or a log that an error has cut off, so that the state before it can be saved."""

from collections.abc import Iterator
from contextlib import contextmanager

from olmo_train.checkpoint.progress import Progress
from olmo_train.checkpoint.state import saved_buffers
from olmo_train.parallel.build import SplitModel
from olmo_train.train.callbacks import Callbacks


class Undo:
    """Until the update begins, a step changes only the gradients, a plug-in's buffers and the callbacks' state."""

    def __init__(self, split: SplitModel, callbacks: Callbacks, has_plugins: bool) -> None:
        self._split = split
        self._callbacks = callbacks
        self._has_plugins = has_plugins
        self._shards = dict(split.model.named_parameters(remove_duplicate=False))
        self._is_possible = False
        self.whole_at: Progress | None = None  # after an error that was undone: the step whose state this rank holds
        self.is_mid_pass = False  # FSDP cannot go on from a forward or backward pass that was cut off

    @contextmanager
    def on_error(self, progress: Progress, callbacks_act: bool = True) -> Iterator[None]:
        """Return to the present state, which is that of `progress`, if the block raises before `begin_update`."""
        model = self._split.model
        states = self._callbacks.states() if callbacks_act else None
        buffers = saved_buffers(model) if self._has_plugins else {}
        copies = {name: buffer.clone() for name, buffer in buffers.items()}
        self.whole_at = None
        self._is_possible = True
        try:
            yield
        except Exception:
            if self._is_possible:
                if states is not None:
                    self._callbacks.restore(states)
                for name, copy in copies.items():
                    model.get_buffer(name).copy_(copy)
                self._put_shards_back()
                self.whole_at = progress
            raise

    def begin_update(self) -> None:
        self._is_possible = False

    def _put_shards_back(self) -> None:
        """In a pass, FSDP puts gathered and rounded weights in the place of the shards. Those must never be saved."""
        model = self._split.model
        self._split.free_whole_weights()
        for path, shard in self._shards.items():
            module, _, name = path.rpartition(".")
            if model.get_parameter(path) is not shard:
                model.get_submodule(module).register_parameter(name, shard)
                self.is_mid_pass = True
