"""Carries the tensors from the trainer of one segment to that of the next, which may split them another way."""

from collections import ChainMap

from olmo_train.base.pieces import Piece
from olmo_train.checkpoint.state import Weights, model_pieces
from olmo_train.job.world import Hosts
from olmo_train.model.transformer import Transformer
from olmo_train.optim.optimizer import Optimizer


class Handover(Weights):
    """A copy of a trainer's tensors in host memory. Every rank must make it, and restore it."""

    def __init__(self, model: Transformer, optimizer: Optimizer, hosts: Hosts) -> None:
        self._hosts = hosts
        self._pieces = {"model": _on_host(model_pieces(model)), "optim": _on_host(optimizer.pieces())}
        self.optimizer_updates = int(optimizer.n_updates)
        self.optimizer_description = dict(ChainMap(*hosts.gather(optimizer.describe())))

    def tokenizer(self) -> None:
        return None

    def fill(self, kind: str, targets: dict[str, Piece]) -> None:
        kept = self._pieces[kind]
        lacking = []
        for name, target in targets.items():
            if name in kept and kept[name].slices == target.slices:
                target.local.copy_(kept[name].local)
            else:
                lacking.append(name)

        # No rank has the moments of a parameter that was frozen. They stay zero.
        for name in sorted({name for names in self._hosts.gather(lacking) for name in names}):
            piece = kept.get(name)
            for theirs in self._hosts.gather(piece if piece and piece.copy_index == 0 else None):
                if theirs and name in lacking:
                    _copy_overlap(theirs, targets[name])


def _on_host(pieces: dict[str, Piece]) -> dict[str, Piece]:
    return {name: piece._replace(local=piece.local.to("cpu", copy=True)) for name, piece in pieces.items()}


def _copy_overlap(source: Piece, target: Piece) -> None:
    values = source.local
    place = target.local
    for dim, (held, wanted) in enumerate(zip(source.slices, target.slices, strict=True)):
        start = max(held.start, wanted.start)
        length = min(held.stop, wanted.stop) - start
        if length <= 0:
            return
        values = values.narrow(dim, start - held.start, length)
        place = place.narrow(dim, start - wanted.start, length)
    place.copy_(values)
