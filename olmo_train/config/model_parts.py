"""The sections inside `model`."""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

from olmo_train.base.errors import require, require_at_most, require_positive

# The marks of a model's keys that are not architecture. A marked section passes its mark on to its keys.
TRAINING_ONLY = {"mark": "it steers training, and means nothing to stored weights"}
INPUT_LIMIT = {"mark": "it only limits what may be fed in"}
CONTEXT = {"mark": "a resume keeps it, but a new run from load_path may change it"}

# Far above any model that has been trained: they catch a slip before it fills the memory or hangs.
MAX_HEAD_SIZE = 1 << 13
MAX_EXPERTS = 1 << 13
# What each kind of RoPE scaling reads. The first two are required.
SCALING_KEYS = {
    "none": [],
    "linear": ["factor"],
    "llama3": ["factor", "original_seq_len", "low_freq_factor", "high_freq_factor"],
    "yarn": ["factor", "original_seq_len", "beta_slow", "beta_fast", "attention_factor"],
}


def keys_marked(section: Any, mark: dict[str, str] | None, prefix: str = "") -> dict[str, object]:
    """Return the values of the keys in `section` that have this mark, or no mark, by their dotted names."""
    keys: dict[str, object] = {}
    for key in fields(section):
        value = getattr(section, key.name)
        own_mark = dict(key.metadata) or None
        if is_dataclass(value) and own_mark is None:
            keys |= keys_marked(value, mark, f"{prefix}{key.name}.")
        elif own_mark == mark:
            keys[prefix + key.name] = value
    return keys


@dataclass
class RopeScaling:
    name: Literal["none", "linear", "llama3", "yarn"]
    """How positions are stretched to reach a longer context."""
    factor: float | None = None
    """How much longer the context is."""
    original_seq_len: int | None = None
    """llama3 and yarn: the context of the first training."""
    low_freq_factor: float = 1.0
    """llama3: frequencies with fewer turns than this in the original context are stretched fully."""
    high_freq_factor: float = 4.0
    """llama3: frequencies with more turns than this are left alone."""
    beta_slow: float = 1.0
    """yarn: as `low_freq_factor`."""
    beta_fast: float = 32.0
    """yarn: as `high_freq_factor`."""
    attention_factor: float | None = None
    """yarn: scales queries and keys. By default, 1 + 0.1 ln(factor)."""

    def __post_init__(self) -> None:
        key = "model.rope.scaling"
        require_positive(key, self, *vars(self))
        takes = SCALING_KEYS[self.name]
        for name in takes[:2]:
            require(getattr(self, name), f"{key}.{name} is needed for {self.name} scaling")
        # `none` may keep the rest, so that one override turns scaling off.
        for name in vars(self).keys() - {"name", *takes} if takes else ():
            unset = getattr(self, name) == getattr(RopeScaling, name)
            require(unset, f"{key}.{name} has no meaning for {self.name} scaling")
        require(self.low_freq_factor < self.high_freq_factor, f"{key}: low_freq_factor must be the lower")


@dataclass
class RopeConfig:
    theta: float = field(default=500_000.0, metadata=CONTEXT)
    """The base of the frequencies."""
    layout: Literal["half", "interleaved"] = "half"
    """Pairs element i with i + head_dim / 2, or with its neighbour."""
    scaling: RopeScaling | None = field(default=None, metadata=CONTEXT)
    """Applies to the layers with full attention."""

    def __post_init__(self) -> None:
        require(self.theta > 1, f"model.rope.theta must be above 1, not {self.theta}")
        if self.scaling and self.scaling.name == "none":
            self.scaling = None


@dataclass
class InitConfig:
    name: Literal["normal", "mitchell", "full_megatron"] = "normal"
    """The [scheme](training.md#the-model) that gives each weight's standard deviation."""
    std: float = 0.02
    """The standard deviation for `normal` and `full_megatron`."""
    cutoff: float | None = None
    """Truncation, in standard deviations. By default none for `normal`, and 3 for the others."""
    embedding_std: float | None = None
    """Overrides the scheme for the embedding."""
    zero_outputs: bool | Literal["auto"] = False
    """The gain of a norm that ends a branch [starts at 0](fast.md). `auto` allows a model that has no such gain."""

    def __post_init__(self) -> None:
        require_positive("model.init", self, "std", "embedding_std")
        require(self.cutoff is None or self.cutoff >= 0.5, "model.init.cutoff must be at least 0.5")
        require(self.name != "mitchell" or self.std == 0.02, "model.init.std has no meaning for mitchell")


@dataclass
class MoeConfig:
    n_experts: int = 8
    """Experts in a layer. At most 8,192."""
    top_k: int = 2
    """Experts that each token goes to."""
    d_ff: int | None = None
    """The width of one expert. By default, `model.d_ff`."""
    shared_d_ff: int = 0
    """The width of an expert that every token goes to as well. Several shared ones equal one of their summed width."""
    dense_layers: int = 0
    """This many first layers keep an ordinary MLP."""
    score: Literal["softmax", "sigmoid"] = "softmax"
    """Turns the router's logits into scores."""
    renormalise: bool | None = None
    """Scale the chosen scores to sum to 1. By default unless `top_k` is 1, where the router would not learn."""
    balance_loss: float = field(default=0.01, metadata=TRAINING_ONLY)
    """The weight of each sequence's [balance loss](experts.md#balancing)."""
    router_z_loss: float = field(default=0.001, metadata=TRAINING_ONLY)
    """The weight of logsumexp(the router's logits)²."""
    bias_rate: float | None = field(default=None, metadata=TRAINING_ONLY)
    """Choose experts with a bias, which moves by this much a step towards an even load. 0 holds it still."""

    def __post_init__(self) -> None:
        require_positive("model.moe", self, "n_experts", "top_k", "d_ff")
        weights = ("balance_loss", "router_z_loss", "bias_rate")
        require_positive("model.moe", self, "shared_d_ff", "dense_layers", *weights, or_zero=True)
        require_at_most("model.moe", self, {"n_experts": MAX_EXPERTS, "d_ff": 1 << 24, "shared_d_ff": 1 << 24})
        require(self.top_k <= self.n_experts, f"model.moe.top_k ({self.top_k}) is above n_experts ({self.n_experts})")

    @property
    def renormalises(self) -> bool:
        return self.top_k > 1 if self.renormalise is None else self.renormalise


@dataclass
class DeltaNetConfig:
    n_heads: int | None = None
    """Gated DeltaNet's heads. By default, `model.n_heads`."""
    key_dim: int | None = None
    """The size of a head's queries and keys. By default, 3/4 of `d_model` over the heads. At most 8,192."""
    value_dim: int | None = None
    """The size of a head's values. By default, twice `key_dim`. At most 8,192."""
    conv_size: int = 4
    """The positions that the convolution over queries, keys and values sees."""
    negative_eigenvalues: bool = True
    """A write's strength goes up to 2 and not 1, so that it can flip the sign of what is stored."""

    def __post_init__(self) -> None:
        require_positive("model.deltanet", self, "n_heads", "key_dim", "value_dim", "conv_size")
        limits = {"n_heads": 1 << 16, "key_dim": MAX_HEAD_SIZE, "value_dim": MAX_HEAD_SIZE, "conv_size": 64}
        require_at_most("model.deltanet", self, limits)
