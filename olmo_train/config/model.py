"""The `model` section of a config. The defaults describe OLMo-2."""

import math
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal

from olmo_train.base.errors import require, require_at_most, require_positive
from olmo_train.base.registry import is_built_in
from olmo_train.config.model_parts import DELTANET, MAX_HEAD_SIZE, DeltaNetConfig, InitConfig, MoeConfig, RopeConfig
from olmo_train.config.parameter_counts import count_built_in, count_with_plugins

DEFAULT_CONTEXT = 4096
# Far above any model that has been trained: they catch a slip before it fills the memory or hangs.
MODEL_LIMITS = {
    "d_model": 1 << 18,
    "d_ff": 1 << 24,
    "head_dim": MAX_HEAD_SIZE,
    "n_layers": 1 << 14,
    "vocab_size": 1 << 26,
    "embedding_size": 1 << 26,
    "max_seq_len": 1 << 26,
    "sliding_window": 1 << 62,
}
MAX_PARAMETERS = 10**14


def chunk_tokens(n_logits: int, device_type: str) -> int:
    """Tokens whose logits exist at once.

    A CPU wants a chunk near its cache. A GPU wants few chunks, as each rereads the weight's gradient.
    """
    budget = 1 << 29 if device_type == "cuda" else 1 << 23
    return max(512, 1 << max(1, budget // n_logits).bit_length() - 1)


if TYPE_CHECKING:  # as it is read
    HeadDim = int
else:  # as it is written
    HeadDim = int | None


class _DefaultHeadDim(int):
    """A head size that was not given. `replace` and `asdict` read it as null, so it follows a new width."""

    def __deepcopy__(self, _: object) -> None:
        return None


class _HeadDim:
    """Lets the key `head_dim` be null, while the attribute is always a number."""

    def __get__(self, config: "ModelConfig | None", _: type) -> Any:
        return config and (vars(config)["head_dim"] or _DefaultHeadDim(config.d_model // config.n_heads))

    def __set__(self, config: "ModelConfig", value: int | None) -> None:
        vars(config)["head_dim"] = None if isinstance(value, _DefaultHeadDim) else value


@dataclass
class ModelConfig:
    d_model: int
    """The width of the residual stream."""
    n_layers: int
    """The number of blocks."""
    n_heads: int
    """Query heads."""
    vocab_size: int
    """Token ids must be below this."""
    n_kv_heads: int | None = None
    """Key and value heads. By default, `n_heads`."""
    d_ff: int | None = None
    """The width of one SwiGLU branch. By default 8/3 of `d_model`, rounded up to a multiple of 64."""
    embedding_size: int | None = None
    """Rows of the embedding and the head, padding included. Padding takes part in the softmax."""
    max_seq_len: int | None = None
    """The context length. By default, `data.seq_len`."""
    tie_embeddings: bool = False
    """The head reuses the embedding."""
    norm: Literal["rms", "layer"] = "rms"
    """RMSNorm or LayerNorm. Neither has a bias."""
    norm_affine: bool = True
    """Norms have a learned gain."""
    norm_eps: float = 1e-6
    """Added to the variance."""
    norm_position: Literal["pre", "post"] = "post"
    """On each branch's input (OLMo-1, Llama) or on its output (OLMo-2)."""
    qk_norm: bool = True
    """Normalise queries and keys, over the whole projection."""
    qk_norm_affine: bool | None = None
    """By default, `norm_affine`."""
    clip_qkv: float | None = None
    """Clamp queries, keys and values to this magnitude."""
    logit_scale: float = 1.0
    """Multiplies the logits."""
    sliding_window: int | None = None
    """Sliding layers see this many tokens, their own included."""
    full_attention_every: int | None = 4
    """With a sliding window, every n-th layer still sees everything. With `null`, none does."""
    dropout: float = 0.0
    """On each branch's output, and on the embedding."""
    embedding_dropout: float | None = None
    """Overrides `dropout` for the embedding."""
    attention_dropout: float = 0.0
    """On the attention weights."""
    rope: RopeConfig = field(default_factory=RopeConfig)
    init: InitConfig = field(default_factory=InitConfig)
    head_dim: HeadDim = _HeadDim()  # type: ignore[assignment]
    """The size of an attention head. By default, `d_model` over `n_heads`."""
    qkv_bias: bool = False
    """Queries, keys and values have a bias, as in Qwen2."""
    qk_norm_per_head: bool = False
    """`qk_norm` is over each head, with one gain for all heads, as in Qwen3."""
    mlp: str = "swiglu"
    """Or a name that a [plug-in](plugins.md) registers."""
    attention: str | list[str] = "softmax"
    """A [built-in](training.md#blocks) or a plug-in's name, or a list of names that repeats over the layers."""
    deltanet: DeltaNetConfig = field(default_factory=DeltaNetConfig)
    moe: MoeConfig | None = None
    """Makes the MLPs [mixtures of experts](experts.md)."""

    def __post_init__(self) -> None:
        pattern = [name.strip().lower() for name in self.attention_pattern]
        self.mlp, self.attention = self.mlp.strip().lower(), pattern[0] if len(set(pattern)) == 1 else pattern
        self.extra: dict[str, Any] = {}  # The run's `extra`, for a plug-in's modules to read.
        self.width_ratio = 1.0  # `d_model` over the run's `optim.mup_base_width`
        sizes = ("d_model", "n_layers", "n_heads", "vocab_size", "n_kv_heads", "d_ff", "max_seq_len")
        require_positive("model", self, *sizes, "sliding_window", "full_attention_every")
        require_positive("model", self, "norm_eps", "clip_qkv", "logit_scale", "embedding_size")
        require_at_most("model", SimpleNamespace(**vars(self)), MODEL_LIMITS)
        for name in ("dropout", "embedding_dropout", "attention_dropout"):
            require(0 <= (getattr(self, name) or 0) < 1, f"model.{name} must be at least 0 and below 1")
        given_head_dim = vars(self)["head_dim"]
        require(given_head_dim is None or given_head_dim > 0, f"model.head_dim must be above 0, not {given_head_dim}")
        require(
            given_head_dim or self.d_model % self.n_heads == 0,
            f"model.n_heads ({self.n_heads}) must divide model.d_model ({self.d_model})",
        )
        require(
            self.n_heads % self.kv_heads == 0,
            f"model.n_kv_heads ({self.n_kv_heads}) must divide model.n_heads ({self.n_heads})",
        )
        source = "model.head_dim" if given_head_dim else "model.d_model / model.n_heads"
        require(self.head_dim % 2 == 0, f"RoPE needs an even {source}, not {self.head_dim}")
        require(self.n_logits >= self.vocab_size, "model.embedding_size must be at least model.vocab_size")
        self._check_parts()
        require(
            (size := sum(count_built_in(self)) + self.end_parameters) <= MAX_PARAMETERS,
            f"the model has {size:,} parameters, above the limit of {MAX_PARAMETERS:,}",
        )

    def _check_parts(self) -> None:
        pattern = self.attention_pattern
        require(0 < len(pattern) <= self.n_layers, f"model.attention must list 1 to {self.n_layers} names, one a layer")
        require(self.qk_norm or not self.qk_norm_per_head, "model.qk_norm_per_head needs model.qk_norm: true")
        can_zero = self.init.zero_outputs is not True or (self.norm_position == "post" and self.norm_affine)
        require(can_zero, "model.init.zero_outputs needs model.norm_position: post and model.norm_affine: true")
        is_used = self.full_attention_every or not (self.sliding_window and self.rope.scaling)
        require(is_used, "model.rope.scaling is for layers with full attention; set model.sliding_window: null")
        is_used = DELTANET in pattern or self.deltanet == DeltaNetConfig()
        require(is_used, f"model.deltanet has no meaning without {DELTANET} in model.attention")
        if self.moe:
            require(self.sparse_layers, f"model.moe.dense_layers must be below model.n_layers ({self.n_layers})")
            is_used = self.mlp == "swiglu" or self.moe.dense_layers
            require(is_used, f"experts are SwiGLUs, so model.mlp: {self.mlp} needs model.moe.dense_layers")

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def head_size(self) -> int:
        """`head_dim`, with its default filled in."""
        return int(self.head_dim or self.d_model // self.n_heads)

    @property
    def ff_width(self) -> int:
        return self.d_ff or -(-8 * self.d_model // (3 * 64)) * 64

    @property
    def n_logits(self) -> int:
        return self.embedding_size or self.vocab_size

    @property
    def context(self) -> int:
        return self.max_seq_len or DEFAULT_CONTEXT

    @property
    def qk_gains(self) -> bool:
        return self.qk_norm and (self.norm_affine if self.qk_norm_affine is None else self.qk_norm_affine)

    @property
    def q_width(self) -> int:
        return self.n_heads * self.head_dim

    @property
    def expert_width(self) -> int:
        return self.moe.d_ff or self.ff_width if self.moe else 0

    @property
    def deltanet_shape(self) -> tuple[int, int, int]:
        """The heads, and the size of a key and of a value."""
        heads = self.deltanet.n_heads or self.n_heads
        key_dim = self.deltanet.key_dim or max(1, 3 * self.d_model // (4 * heads))
        return heads, key_dim, self.deltanet.value_dim or 2 * key_dim

    @property
    def attention_pattern(self) -> list[str]:
        return [self.attention] if isinstance(self.attention, str) else self.attention

    @property
    def sparse_layers(self) -> range:
        return range(self.moe.dense_layers if self.moe else self.n_layers, self.n_layers)

    def part_name(self, kind: str, layer: int) -> str:
        """Return the registered name of a layer's attention or MLP. Experts count as `swiglu`."""
        if kind == "attention":
            return self.attention_pattern[layer % len(self.attention_pattern)]
        return "swiglu" if layer in self.sparse_layers else self.mlp

    def is_plugin(self, kind: str, layer: int) -> bool:
        return kind in ("attention", "mlp") and not is_built_in(kind, self.part_name(kind, layer))

    def chosen_parts(self) -> list[tuple[str, str, str]]:
        """Return the key, the kind and the name of each part that this config chooses by name."""
        attentions = [("model.attention", "attention", name) for name in dict.fromkeys(self.attention_pattern)]
        return [("model.mlp", "mlp", self.mlp), *attentions]

    @property
    def plugin_parts(self) -> list[tuple[str, str]]:
        """The kind and the name of each module that comes from a plug-in."""
        parts = [*(("attention", name) for name in dict.fromkeys(self.attention_pattern)), ("mlp", self.mlp)]
        return [part for part in parts if not is_built_in(*part)]

    @property
    def plugin_kinds(self) -> list[str]:
        return list(dict.fromkeys(kind for kind, _ in self.plugin_parts))

    def norms_first(self, layer: int) -> bool:
        """OLMo's hybrids put the norms before the branches in a DeltaNet's block, whatever the others do."""
        return self.norm_position == "pre" or self.part_name("attention", layer) == DELTANET

    def slides(self, layer: int) -> bool:
        is_full = self.full_attention_every and (layer + 1) % self.full_attention_every == 0
        return self.sliding_window is not None and not is_full and self.part_name("attention", layer) != DELTANET

    @property
    def expert_parameters(self) -> int:
        """Of all the routed experts of one layer."""
        return 3 * self.moe.n_experts * self.d_model * self.expert_width if self.moe else 0

    def layer_parameters(self) -> list[int]:
        return count_with_plugins(self) if self.plugin_parts else count_built_in(self)

    @property
    def unused_expert_parameters(self) -> int:
        """Of the experts of one layer that a token does not go to."""
        return self.expert_parameters * (self.moe.n_experts - self.moe.top_k) // self.moe.n_experts if self.moe else 0

    @property
    def block_parameters(self) -> int:
        """Those that a token uses in a block, on average."""
        return (self.active_parameters - self.end_parameters) // self.n_layers

    @property
    def block_gains(self) -> int:
        """The parameters of an ordinary block that are not in a matrix."""
        return 2 * self.d_model * self.norm_affine + (self.q_width + self.kv_heads * self.head_dim) * self.qk_gains

    @property
    def end_parameters(self) -> int:
        """Of the embedding, the last norm and the head."""
        return self.n_logits * self.d_model * (2 - self.tie_embeddings) + self.d_model * self.norm_affine

    @property
    def n_parameters(self) -> int:
        return sum(self.layer_parameters()) + self.end_parameters

    @property
    def active_parameters(self) -> int:
        """Those that one token uses."""
        return self.n_parameters - len(self.sparse_layers) * self.unused_expert_parameters

    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, counted as in the PaLM paper: attention is not halved for its mask."""
        weights = self.active_parameters - self.end_parameters + self.n_logits * self.d_model
        return 6 * weights + self.mixing_flops(seq_len)

    def mixing_flops(self, keys: int) -> int:
        """Return a token's work in all layers that involves no weight, where full attention sees this many keys."""

        def of_layer(layer: int) -> int:
            if self.part_name("attention", layer) == DELTANET:  # Its state is read twice, and written once.
                return 18 * math.prod(self.deltanet_shape)
            return 12 * self.q_width * (min(keys, self.sliding_window or 0) if self.slides(layer) else keys)

        return sum(map(of_layer, range(self.n_layers)))

    def architecture(self) -> dict[str, object]:
        """Return the keys that give a set of weights its meaning, with the defaults filled in."""
        sizes = ("d_model", "n_layers", "n_heads", "tie_embeddings", "mlp", "attention", "qkv_bias", "qk_norm_per_head")
        norms = ("norm", "norm_affine", "norm_eps", "norm_position", "qk_norm", "clip_qkv", "logit_scale")
        keys = {name: getattr(self, name) for name in (*sizes, *norms)} | {
            "n_kv_heads": self.kv_heads,
            "head_dim": int(self.head_dim),
            "embedding_size": self.n_logits,
            "qk_norm_affine": self.qk_gains,
            "rope.layout": self.rope.layout,
        }
        if self.sparse_layers.start:
            keys["d_ff"] = self.ff_width
        if DELTANET in self.attention_pattern:
            shape = dict(zip(("n_heads", "key_dim", "value_dim"), self.deltanet_shape, strict=True))
            keys |= {f"deltanet.{name}": value for name, value in (vars(self.deltanet) | shape).items()}
        if moe := self.moe:
            routing = ("n_experts", "top_k", "shared_d_ff", "dense_layers", "score")
            keys |= {f"moe.{name}": getattr(moe, name) for name in routing}
            keys |= {"moe.d_ff": self.expert_width, "moe.renormalise": moe.renormalises}
            keys["moe.bias_rate being set"] = moe.bias_rate is not None
        return keys

    def context_settings(self) -> dict[str, object]:
        """Return the keys of RoPE and the window. A new run may change these, to extend the context."""
        return {
            "rope.theta": self.rope.theta,
            "rope.scaling": self.rope.scaling,
            "sliding_window": self.sliding_window,
            "full_attention_every": self.sliding_window and self.full_attention_every,
        }

    reach = context_settings  # its name in release 0.1
