"""Plug-ins with a mistake that a loss curve would not show, and their correct twins."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from olmo_train import Callback, register


class Mixer(nn.Module):
    """Projects what `mix` makes of the positions. The projection starts at zero, which hides any leak."""

    def __init__(self, config, layer):
        super().__init__()
        self.layer, self.out = layer, nn.Linear(config.d_model, config.d_model, bias=False)
        nn.init.zeros_(self.out.weight)

    def forward(self, x):
        return x + self.out(self.mix(x))


def mixer(name, mix, **attributes):
    for kind in ("attention", "mlp"):
        register(kind, name)(type(name, (Mixer,), {"mix": mix} | attributes))


def previous(self, x):
    return F.pad(x, (0, 0, 1, -1))


def by_fourier(self, x):
    size, decay = 2 * x.shape[1], 0.5 ** torch.arange(x.shape[1])[:, None]
    return torch.fft.irfft(torch.fft.rfft(x, size, 1) * torch.fft.rfft(decay, size, 0), size, 1)[:, : x.shape[1]]


mixer("bidirectional", lambda self, x: F.scaled_dot_product_attention(x, x, x))
mixer("one_ahead", lambda self, x: F.pad(x, (0, 0, -1, 1)))
mixer("detached_mean", lambda self, x: x.detach().mean(1, keepdim=True).expand_as(x))
mixer("chunk_mean", lambda self, x: x.unflatten(1, (-1, 4)).mean(2).repeat_interleave(4, dim=1))
mixer("second_layer_only", lambda self, x: x.flip(1) if self.layer else x)
mixer("training_only", lambda self, x: x.flip(1) if self.training else x)
mixer("fourier", by_fourier)
mixer("noisy", lambda self, x: F.dropout(x, 0.5))
mixer("whole_length_only", lambda self, x: x.view(len(x), 200, -1).cumsum(1))
mixer("shift", previous)
mixer("shift_anyway", previous, mixes_documents=True)
mixer("false_promise", previous, splits_by_context=True)
mixer("crashes", lambda self, x: self.absent)


@register("mlp", "shift_within_documents")
class ShiftWithinDocuments(Mixer):
    def forward(self, x, documents):
        goes_on = F.pad(documents[:, 1:] == documents[:, :-1], (1, 0))
        return x + self.out(previous(self, x) * goes_on[..., None])


@register("attention", "ignores_its_mask")
class IgnoresItsMask(Mixer):
    def forward(self, x, mask):
        return self.out(F.scaled_dot_product_attention(x, x, x, is_causal=True))


@register("attention", "wants_more")
class WantsMore(Mixer):
    def forward(self, x, alibi):
        return x


@register("mlp", "narrow")
class Narrow(Mixer):
    def forward(self, x):
        return x[..., :1]


@register("mlp", "stacked")
class Stacked(nn.Module):
    """Dense, with a child that has the name of the built-in experts."""

    def __init__(self, config, layer):
        super().__init__()
        self.experts = nn.Module()
        self.experts.up = nn.Parameter(0.1 * torch.randn(4, 16, config.d_model))
        self.down = nn.Linear(64, config.d_model)
        self.roles = config.extra.get("roles", {"experts.up": "expert"})

    def forward(self, x):
        return self.down(F.gelu(F.linear(x, self.experts.up.flatten(0, 1))))


@register("mlp", "misspelt")
class Misspelt(Mixer):
    roles: ClassVar = {"out": "router"}


register("loss", "three_arguments")(lambda logits, targets, weights: weights)
register("loss", "averaged")(lambda logits, targets: F.cross_entropy(logits, targets))
register("loss", "accuracy")(lambda logits, targets: (logits.argmax(-1) == targets).float())
register("schedule", "one_argument")(lambda t: 0.1)
register("schedule", "no_return")(lambda t, schedule: None)


@register("optimizer", "no_step")
class NoStep(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        raise KeyError("momentum")


@register("callback", "no_row")
class NoRow(Callback):
    def on_log(self, trainer):
        pass
