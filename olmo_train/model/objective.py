"""What training minimises."""

import inspect
from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from olmo_train.base.errors import require
from olmo_train.base.micro_batch import MicroBatch
from olmo_train.base.registry import lookup, register
from olmo_train.config.plugins import construct
from olmo_train.model.readout import Readout


class Objective(ABC):
    """A loss that sees whole sequences under any layout. The z-loss and the blocks' losses are added to it."""

    @abstractmethod
    def loss(self, readout: Readout, batch: MicroBatch) -> Tensor:
        """Return (batch, seq). It is summed over the global batch, without the padding, and divided by the count."""

    def count(self, batch: MicroBatch) -> Tensor | None:
        """Return what each row adds to the count, (batch,). With None, `train.loss_divisor` says what is counted."""
        return None


@register("objective", "next_token")
class NextToken(Objective):
    """The step computes this one by `ChunkedLoss`, which needs one product with the head fewer."""

    def loss(self, readout: Readout, batch: MicroBatch) -> Tensor:
        return readout.cross_entropy(batch.targets)


def build_objective(entry: dict[str, Any]) -> Objective:
    """Return the objective that `train.objective` describes."""
    label = f"the objective {entry['name']!r}"
    chosen = lookup("objective", entry["name"])
    require(not inspect.isabstract(chosen), f"{label} must define loss(self, readout, batch)")
    objective = construct("objective", entry)
    require(isinstance(objective, Objective), f"{label} must be a subclass of olmo_train.Objective")

    for name, held in [("itself", objective), *vars(objective).items()]:
        parameters = list(held.parameters()) if isinstance(held, nn.Module) else [held]
        is_trainable = any(isinstance(value, nn.Parameter) and value.requires_grad for value in parameters)
        require(
            not is_trainable,
            f"{label} has parameters ({name}), which would be neither trained nor saved. Put them in a block, or "
            "freeze them with requires_grad_(False)",
        )
    return objective
