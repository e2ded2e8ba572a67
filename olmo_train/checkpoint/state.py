"""The tensors of a run, under the names that a checkpoint gives them, and what they can be loaded from."""

from abc import ABC, abstractmethod
from typing import Any

from torch import nn

from olmo_train.base.pieces import Piece, piece_of, replicated_piece
from olmo_train.config.model import ModelConfig
from olmo_train.data.tokenizer import Tokenizer
from olmo_train.model.building import saved_buffers
from olmo_train.optim.optimizer import Optimizer


class Weights(ABC):
    """A stored model: one of our checkpoints, OLMo's or OLMo-core's, or a Hugging Face model."""

    name: str
    model: ModelConfig
    seed = 0
    optimizer: str | None = None  # the name of the one whose state is stored; None or empty if there is no state
    optimizer_updates: int = 0
    optimizer_description: dict[str, Any] | None = None

    @abstractmethod
    def fill(self, kind: str, targets: dict[str, Piece]) -> None:
        """Copy into each target its piece of the tensor of that name. `kind` is "model" or "optim"."""

    @abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    def require_plugins(self) -> None:  # noqa: B027
        """Refuse a model that needs a plug-in which the user has not imported."""

    def restore(self, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        """Load this rank's pieces of the weights and, if an optimizer is given, of its state."""
        self.fill("model", model_pieces(model))
        if optimizer:
            optimizer.reset(self.optimizer_description)
            self.fill("optim", optimizer.pieces())
            optimizer.n_updates.fill_(self.optimizer_updates)


def model_pieces(model: nn.Module) -> dict[str, Piece]:
    """Return this rank's piece of each parameter and saved buffer, by name."""
    pieces = {name: piece_of(parameter) for name, parameter in model.named_parameters()}

    any_parameter = next(model.parameters())  # Its mesh says which ranks hold a copy of a buffer.
    for name, buffer in saved_buffers(model).items():
        pieces[name] = replicated_piece(buffer, beside=any_parameter)
    return pieces
