"""The focal loss, which weighs hard tokens more. Choose it with `train.objective: {name: focal}`."""

from torch import Tensor

from olmo_train import Objective, register


@register("objective", "focal")
class Focal(Objective):
    def __init__(self, gamma: float = 2.0) -> None:
        self.gamma = gamma

    def loss(self, readout, batch) -> Tensor:
        logp = readout.logprobs(batch.targets)  # (batch, seq), and 0 where there is no target
        return -((1 - logp.exp()) ** self.gamma) * logp
