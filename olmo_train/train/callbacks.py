"""Hooks for a user's own code. Nothing that the trainer itself does is a callback."""

import copy
import inspect
import json
from collections import Counter
from functools import cached_property
from typing import TYPE_CHECKING, Any

from olmo_train.base.errors import UserError, require
from olmo_train.base.registry import lookup
from olmo_train.config import RunConfig
from olmo_train.config.schema import convert

if TYPE_CHECKING:
    from olmo_train.train.trainer import Trainer


class Callback:
    """Every method is called on every rank, so it may use collectives."""

    @cached_property
    def state(self) -> dict[str, Any]:
        """JSON values. Rank 0's are saved with each checkpoint, and all ranks get them at a resume or a rollback."""
        return {}

    def on_start(self, trainer: "Trainer") -> None:
        """Called before the first step of a job, with `state` restored."""

    def before_update(self, trainer: "Trainer") -> None:
        """Called once a step, when the gradients are complete and not yet measured or clipped."""

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        """Called for a logged step, before the next one begins. It may add numbers to the row."""

    def on_end(self, trainer: "Trainer") -> None:
        """Called when a job has finished or stopped, after its last save."""


def _construct(name: str, options: dict[str, Any]) -> Callback:
    make = lookup("callback", name)
    signature = inspect.signature(make)
    try:
        signature.bind(**options)
    except TypeError as error:
        raise UserError(f"the callback {name!r} takes {signature}: {error}") from None
    for key, parameter in signature.parameters.items():
        if key in options and parameter.annotation in (int, float, bool, str):
            options[key] = convert(parameter.annotation, options[key], f"{key} of the callback {name!r}")
    callback = make(**options)
    require(isinstance(callback, Callback), f"the callback {name!r} must be a subclass of olmo_train.Callback")
    return callback


class Callbacks(dict[str, Callback]):
    """A run's callbacks in order, by name. A second of one name is `name#2`."""

    def __init__(self, config: RunConfig) -> None:
        seen = Counter[str]()
        for entry in copy.deepcopy(config.callbacks):
            seen[name := entry.pop("name").lower()] += 1
            self[name if seen[name] == 1 else f"{name}#{seen[name]}"] = _construct(name, entry)
        self._initial_states = self.states()

    def call(self, method: str, *arguments: Any) -> None:
        for callback in self.values():
            getattr(callback, method)(*arguments)

    def implement(self, method: str) -> bool:
        """Return whether any callback has its own version of this method."""
        default = getattr(Callback, method)
        return any(getattr(getattr(each, method), "__func__", None) is not default for each in self.values())

    def states(self) -> dict[str, Any]:
        """Return a copy of each one's state, as a resume will find it."""
        states = {}
        for name, callback in self.items():
            try:
                states[name] = json.loads(json.dumps(callback.state))
            except (TypeError, ValueError) as error:
                raise UserError(f"the state of the callback {name!r} must hold JSON values: {error}") from None
        return states

    def restore(self, states: dict[str, Any]) -> None:
        for name, callback in self.items():
            callback.state = copy.deepcopy(states.get(name, self._initial_states[name]))
