"""The `optim` section of a config."""

from dataclasses import dataclass, field

from olmo_train.base.errors import require, require_positive
from olmo_train.config.spans import parse_span


@dataclass
class ScheduleConfig:
    name: str = "cosine"
    """`cosine`, `half_cosine`, `linear`, `constant`, `inverse_sqrt`, `wsd` (warm-up, stable, decay) or a plug-in's."""
    warmup: int | str | None = None
    """Steps, or tokens, which the whole schedule then follows. By default 2% of the run, up to 2,000 steps."""
    warmup_start: float = 0.0
    """The rate that the warm-up starts from, as a fraction of `lr`."""
    final: float = 0.1
    """The last rate of `cosine`, `half_cosine`, `linear` and `wsd`, as a fraction of `lr`."""
    length: int | str | None = None
    """Where the last rate is reached. By default, `train.duration`."""
    decay: int | str | None = None
    """`wsd`: the length of the decay. By default, the last tenth. The step before it is saved, and kept."""
    rewarm: bool = False
    """Warm up again from a rate of 0, starting at the step of `load_path`."""

    def __post_init__(self) -> None:
        self.name = self.name.strip().lower()
        require_positive("optim.schedule", self, "warmup", "warmup_start", "final", or_zero=True)
        for name in ("warmup", "length", "decay"):
            value = getattr(self, name)
            if value is not None:
                amount = parse_span(value, f"optim.schedule.{name}").amount
                require(amount or name == "warmup", f"optim.schedule.{name} must be above 0")
        require(self.decay is None or self.name == "wsd", "optim.schedule.decay has a meaning for wsd alone")
        warms_up = parse_span(self.warmup or 0).amount
        require(warms_up or self.name != "inverse_sqrt", "optim.schedule: inverse_sqrt needs a warmup")


@dataclass
class ParameterGroup:
    match: str
    """A glob over parameter names, such as `blocks.0.*`. It must match some."""
    lr_scale: float = 1.0
    """Multiplies the learning rate."""
    weight_decay: float | None = None
    """By default, what the parameter would get outside a group."""
    frozen: bool = False
    """The parameter has no gradient and no moments, and never changes."""

    def __post_init__(self) -> None:
        require_positive("optim.groups", self, "lr_scale", "weight_decay", or_zero=True)


@dataclass
class OptimConfig:
    name: str = "adamw"
    """`adamw`; `muon`, which updates the blocks' matrices by Muon and the rest by AdamW; or a plug-in's."""
    lr: float = 4e-4
    """The peak learning rate. Under `muon` both kinds of update use it, and its best value is often higher."""
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])
    """AdamW's decay rates for its first and second moments."""
    eps: float = 1e-8
    """Added to the denominator of AdamW's update."""
    muon_momentum: float = 0.95
    """Muon's Nesterov momentum."""
    weight_decay: float = 0.1
    """Applies to every linear weight, an untied head included."""
    decay_embeddings: bool = False
    """Decay the embedding too (and so a tied head)."""
    decay_norms: bool = False
    """Decay the norms' gains, and any biases, too."""
    max_grad_norm: float | None = 1.0
    """Clip the global gradient norm to this. `null` turns clipping off."""
    clip_warmup: int | str = 0
    """How long `clip_warmup_factor` applies, in steps or tokens. As in OLMo, N steps are steps 2 to N + 1."""
    clip_warmup_factor: float = 1.0
    """Multiplies `max_grad_norm` during `clip_warmup`."""
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    groups: list[ParameterGroup] = field(default_factory=list)
    """Exceptions for some parameters. The first group that matches a name decides."""
    mup_base_width: int | None = None
    """[muP](training.md#mup): the `d_model` at which `lr`, `weight_decay` and `model.init` were tuned."""

    def __post_init__(self) -> None:
        self.name = self.name.strip().lower()
        require_positive("optim", self, "eps", "max_grad_norm", "clip_warmup_factor", "mup_base_width")
        require_positive("optim", self, "lr", "weight_decay", or_zero=True)
        parse_span(self.clip_warmup, "optim.clip_warmup")
        valid = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        require(valid, f"optim.betas must be two numbers, at least 0 and below 1, not {self.betas}")
        require(0 <= self.muon_momentum < 1, "optim.muon_momentum must be at least 0 and below 1")
