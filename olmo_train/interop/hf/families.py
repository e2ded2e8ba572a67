"""The families of transformers' models that ours can be. Each is a row of one table."""

from typing import Any, Literal, NamedTuple

from olmo_train.base.errors import require
from olmo_train.config.model import ModelConfig


class Family(NamedTuple):
    class_name: str
    fixed: dict[str, Any]  # our keys for which its config has none
    # Every key that only some families read, and what differs from COMMON_DEFAULTS.
    defaults: dict[str, Any]
    windows: Literal["no layer", "all layers", "any layers"] = "no layer"
    # Its names for the MoE layer, and for an expert's gate, up and down matrices.
    experts: tuple[str, ...] = ()
    rope_by_layer_type: bool = False  # its sliding layers have RoPE settings of their own
    experts_key: str = "num_experts"


COMMON_DEFAULTS = {"max_position_embeddings": 2048, "rope_theta": 1e4}

_OLMO = {
    "norm": "rms",
    "norm_affine": True,
    "norm_position": "pre",
    "qk_norm": False,
    "qk_norm_per_head": False,
    "qkv_bias": False,
    "attention": "softmax",
    "logit_scale": 1.0,
}
_LLAMA = _OLMO | {"clip_qkv": None}
_OLMO2 = _LLAMA | {"norm_position": "post", "qk_norm": True}
_QWEN3 = _LLAMA | {"qk_norm": True, "qk_norm_per_head": True}

_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "rms_norm_eps": 1e-6,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_OLMOE = {"max_position_embeddings": 4096, "router_aux_loss_coef": 0.01, "norm_topk_prob": False}
_EXPERTS = ("mlp", "gate_proj", "up_proj", "down_proj")

# The first that fits a model is the one that it exports as.
FAMILIES = {
    "olmo2": Family("Olmo2", _OLMO2, {"rms_norm_eps": 1e-5}),
    "olmo3": Family(
        "Olmo3",
        _OLMO2,
        {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "sliding_window": 4096},
        "any layers",
        rope_by_layer_type=True,
    ),
    "llama": Family("Llama", _LLAMA, {"rms_norm_eps": 1e-6}),
    "olmo": Family(
        "Olmo",
        _OLMO | {"norm": "layer", "norm_affine": False, "norm_eps": 1e-5},
        {"clip_qkv": None},
    ),
    "mistral": Family(
        "Mistral",
        _LLAMA,
        _MISTRAL | {"rms_norm_eps": 1e-6, "sliding_window": 4096},
        "all layers",
    ),
    "qwen2": Family("Qwen2", _LLAMA | {"qkv_bias": True}, _QWEN, "any layers"),
    "qwen3": Family("Qwen3", _QWEN3, _QWEN | {"head_dim": 128}, "any layers"),
    "olmoe": Family(
        "Olmoe",
        _LLAMA | {"qk_norm": True, "head_dim": None, "moe.dense_layers": 0},
        _OLMOE | {"rms_norm_eps": 1e-5, "num_experts": 64, "num_experts_per_tok": 8},
        experts=_EXPERTS,
    ),
    "flex_olmo": Family(
        "FlexOlmo",
        _OLMO2 | {"moe.dense_layers": 0},
        _OLMOE | {"rms_norm_eps": 1e-6, "rope_theta": 5e5, "num_experts": 7, "num_experts_per_tok": 5},
        experts=_EXPERTS,
    ),
    "qwen3_moe": Family(
        "Qwen3Moe",
        _QWEN3,
        {
            **_QWEN,
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "router_aux_loss_coef": 0.001,
            "norm_topk_prob": False,
            "mlp_only_layers": [],
        },
        "all layers",
        _EXPERTS,
    ),
    "mixtral": Family(
        "Mixtral",
        _LLAMA | {"moe.dense_layers": 0, "moe.renormalise": True},
        {
            **_MISTRAL,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "sliding_window": None,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "router_aux_loss_coef": 0.001,
        },
        "all layers",
        ("block_sparse_moe", "w1", "w3", "w2"),
        experts_key="num_local_experts",
    ),
}


def window_of(model: ModelConfig) -> int | None:
    """Return the model's sliding window, if any layer uses it."""
    return model.sliding_window if any(map(model.slides, range(model.n_layers))) else None


def _misfits(model: ModelConfig, family: Family) -> list[str]:
    """Return the settings that `model` would need to be of this family."""
    ours = model.architecture()
    ours["moe.bias_rate"] = model.moe and model.moe.bias_rate
    ours["head_dim"] = None if model.q_width == model.d_model else model.head_size

    required = family.fixed | {"qk_norm_affine": family.fixed["qk_norm"]}
    if family.experts:
        required |= {"moe.shared_d_ff": 0, "moe.score": "softmax", "moe.bias_rate": None}
    needs = {key: value for key, value in required.items() if ours[key] != value}

    if window_of(model):
        if family.windows == "no layer":
            needs["sliding_window"] = None
        elif family.windows == "all layers" and not all(map(model.slides, range(model.n_layers))):
            needs["full_attention_every"] = None
        elif model.rope.scaling and not family.rope_by_layer_type:
            needs["rope.scaling"] = None  # It would scale the sliding layers too.
    return [f"model.{key}: {_as_yaml(value)}" for key, value in needs.items()]


def _as_yaml(value: object) -> str:
    return str(value).lower().replace("none", "null")


def family_of(model: ModelConfig) -> str:
    """Return the `model_type` that expresses `model`, or refuse it with what the nearest needs."""
    plugins = " and ".join(f"model.{kind}: {name}" for kind, name in model.plugin_parts)
    require(not plugins, f"no transformers model expresses {plugins}, from a plug-in")

    misfits = {}
    for name, family in FAMILIES.items():
        if bool(family.experts) == bool(model.moe):
            misfits[name] = _misfits(model, family)
    nearest = min(misfits, key=lambda name: len(misfits[name]))
    require(
        not misfits[nearest],
        f"no transformers model that we write expresses this architecture; the nearest, "
        f"{FAMILIES[nearest].class_name}, needs {', '.join(misfits[nearest])}",
    )
    return nearest
