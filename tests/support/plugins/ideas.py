"""Plug-ins that use as much of plain torch as a researcher might."""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

from olmo_train import Callback, register
from olmo_train.model.attention import attend
from olmo_train.model.rope import rotate


@register("mlp", "plain_swiglu")
class PlainSwiGLU(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.gate, self.up = (nn.Linear(config.d_model, config.ff_width, bias=False) for _ in range(2))
        self.down = nn.Linear(config.ff_width, config.d_model, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


@register("mlp", "kitchen_sink")
class KitchenSink(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        d, width = config.d_model, config.extra.get("width", 20) + layer
        self.conv = nn.Conv1d(d, d, 3, padding=2, groups=d)
        self.net = nn.Sequential(nn.Linear(d, width), nn.GELU(), nn.Dropout(config.dropout))
        self.down = nn.Linear(width, d)
        self.down.weight.data.mul_(0.5)
        self.gate, self.unused = nn.Parameter(torch.tensor(0.25)), nn.Parameter(torch.ones(3))
        self.offset = nn.Parameter(torch.empty(d))
        self.fixed = nn.Parameter(torch.randn(width) + random.random(), requires_grad=False)
        self.register_buffer("signs", torch.randn(width).sign(), persistent=False)
        self.register_buffer("floor", torch.full((d,), -math.inf))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(d))

    def reset_parameters(self):
        nn.init.constant_(self.offset, 0.125)

    def forward(self, x):
        out = self.conv((x - self.mean.clone()).mT)[..., : x.shape[1]].mT
        if self.training:
            self.calls += 1
            self.mean.lerp_(x.detach().float().mean((0, 1)), 0.1)
        return (self.down(self.net(out) * self.signs + self.fixed) * self.gate + self.offset).maximum(self.floor)


@register("mlp", "forgetful")
class Forgetful(nn.Module):
    def __init__(self, config, layer):
        super().__init__()
        self.scale = nn.Parameter(torch.empty(config.d_model))


@register("mlp", "broken")
class Broken(PlainSwiGLU):
    def forward(self, x):
        return self.the_users_own_mistake(x)


@register("attention", "plain_softmax")
class PlainSoftmax(nn.Module):
    splits_by_context = True

    def __init__(self, config, layer):
        super().__init__()
        d, kv, self.head_dim = config.d_model, config.kv_heads * config.head_dim, config.head_dim
        self.q, self.k, self.v, self.out = (nn.Linear(d, width, bias=False) for width in (d, kv, kv, d))

    def forward(self, x, rope, mask):
        q, k, v = (project(x).unflatten(-1, (-1, self.head_dim)) for project in (self.q, self.k, self.v))
        q, k, v = (t.transpose(1, 2) for t in (rotate(q, rope, False), rotate(k, rope, False), v))
        return self.out(attend(q, k, v, mask).transpose(1, 2).flatten(2))


@register("attention", "running_mean")
class RunningMean(nn.Linear):
    def __init__(self, config, layer):
        super().__init__(config.d_model, config.d_model)

    def forward(self, x):
        return super().forward(x.cumsum(1) / torch.arange(1, x.shape[1] + 1, device=x.device)[:, None])


@register("loss", "smoothed")
def smoothed(logits, targets, extra):
    return F.cross_entropy(logits, targets, reduction="none", label_smoothing=extra["smoothing"])


register("optimizer", "torch_adamw")(torch.optim.AdamW)


@register("optimizer", "normalised")
class Normalised(torch.optim.Optimizer):
    """Its state has a number, a scalar from a reduction, and a tensor of another shape."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                state["total"] = weight.grad.square().sum() + state.get("total", 0)
                state["columns"] = weight.grad.square().sum(0, keepdim=True) + state.get("columns", 0)
                size = (state["total"] + state["columns"]).sqrt() + 1e-6
                weight.sub_(weight.grad / size, alpha=group["lr"] * state["count"] ** 0.5)


@register("schedule", "halving")
def halving(t, schedule):
    return schedule.peak * 0.5 ** (t - schedule.warmup)


@register("callback", "counter")
class Counter(Callback):
    def __init__(self, by: int = 1, label=None):
        self.by, self.label = by, label or "count"
        self.state["events"] = ""

    def on_start(self, trainer):
        self.state["events"] += "s"

    def before_update(self, trainer):
        self.state["count"] = self.state.get("count", 0) + self.by
        self.norm = sum(p.grad.full_tensor().square().sum() for p in trainer.model.parameters()).sqrt()

    def on_log(self, trainer, row):
        row |= {self.label: self.state["count"], "norm": self.norm}

    def on_end(self, trainer):
        (trainer._monitor.run / f"ended{trainer.world.rank}").write(self.state["events"].encode())
