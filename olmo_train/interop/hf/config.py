"""A model's config, to and from transformers' config.json."""

from dataclasses import replace
from typing import Any

from olmo_train.base.errors import UserError, require
from olmo_train.config.model import ModelConfig
from olmo_train.config.schema import convert
from olmo_train.interop.hf.config_keys import SAME, require_supported, unknown_keys
from olmo_train.interop.hf.families import COMMON_DEFAULTS, FAMILIES, Family, family_of, window_of
from olmo_train.interop.hf.rope import rope_from_hf, rope_to_hf, scaled_context


def _layer_types(slides: list[bool]) -> list[str]:
    return ["sliding_attention" if layer_slides else "full_attention" for layer_slides in slides]


def _windows_to_hf(model: ModelConfig, family: Family) -> dict[str, Any]:
    config: dict[str, Any] = {}
    if family.windows != "no layer":
        config["sliding_window"] = window_of(model)
    if family.windows == "any layers":
        slides = [model.slides(layer) for layer in range(model.n_layers)]
        config["layer_types"] = _layer_types(slides)
    if "use_sliding_window" in family.defaults:
        config["use_sliding_window"] = bool(window_of(model))
    return config


def _experts_to_hf(model: ModelConfig, family: Family) -> dict[str, Any]:
    moe = model.moe
    if not moe:
        return {}

    config: dict[str, Any] = {family.experts_key: moe.n_experts, "num_experts_per_tok": moe.top_k}
    # At an even load their balance loss is top_k, where ours is 1.
    config["router_aux_loss_coef"] = moe.balance_loss / moe.top_k
    if "norm_topk_prob" in family.defaults:
        config["norm_topk_prob"] = moe.renormalises
    if "mlp_only_layers" in family.defaults:
        config["mlp_only_layers"] = list(range(moe.dense_layers))
    if "moe_intermediate_size" in family.defaults:
        return config | {"moe_intermediate_size": model.expert_width}
    return config | {"intermediate_size": model.expert_width}


def to_hf(
    model: ModelConfig,
    eos_id: int | None,
    dtype: str,
    model_type: str | None = None,
) -> dict[str, Any]:
    """Return config.json, for the first family that fits unless `model_type` names another."""
    name = model_type or family_of(model)
    family = FAMILIES[name]

    config: dict[str, Any] = {
        "architectures": [f"{family.class_name}ForCausalLM"],
        "model_type": name,
    }
    config |= {theirs: getattr(model, ours) for ours, theirs in SAME.items()}
    config |= {
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_size,
        "intermediate_size": model.ff_width,
        "vocab_size": model.n_logits,
        "max_position_embeddings": model.context,
        "hidden_act": "silu",
        "attention_bias": model.qkv_bias and not family.fixed["qkv_bias"],
        # The classes' own defaults name other tokens, and a pad id stops that row's gradient.
        "eos_token_id": eos_id,
        "bos_token_id": None,
        "pad_token_id": None,
        "dtype": dtype,
        "torch_dtype": dtype,
    }
    if "clip_qkv" in family.defaults:
        config["clip_qkv"] = model.clip_qkv and float(model.clip_qkv)
    if "rms_norm_eps" in family.defaults:
        config["rms_norm_eps"] = model.norm_eps
    config |= _windows_to_hf(model, family)
    config |= _experts_to_hf(model, family)
    return config | rope_to_hf(model.rope, name)


def require_exportable(model: ModelConfig) -> None:
    """Refuse a model whose config.json would read back as a different model."""
    back = from_hf(to_hf(model, None, "float32"), "the export").architecture()
    lost = [f"model.{key}" for key, value in model.architecture().items() if back.get(key) != value]
    lost = [key for key in lost if key != "model.rope.layout"]  # The weights are reordered for it.
    require(not lost, f"no transformers model that we write expresses {', '.join(lost)}")


def from_hf(config: dict[str, Any], origin: str, notes: list[str] | None = None) -> ModelConfig:
    """Return the model that transformers builds from `config`, and add any warnings to `notes`."""
    try:
        return _from_hf(config, [] if notes is None else notes)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None


def _experts_from_hf(own: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Return our `moe` section. `own` is the part of `config` that its family reads."""
    dense = sorted(convert(list[int], own.get("mlp_only_layers") or [], "mlp_only_layers"))
    is_first = dense == list(range(len(dense)))
    require(is_first, f"mlp_only_layers: {dense} is not supported; dense layers must come first")

    top_k = convert(int, own["num_experts_per_tok"], "num_experts_per_tok")
    coefficient = convert(float, own["router_aux_loss_coef"] or 0, "router_aux_loss_coef")
    return {
        "n_experts": config.get("num_local_experts") or own["num_experts"],
        "top_k": top_k,
        "d_ff": own.get("moe_intermediate_size"),
        "dense_layers": len(dense),
        "renormalise": bool(own.get("norm_topk_prob", True)),
        # Rounded, so that an export's division is undone exactly.
        "balance_loss": float(f"{coefficient * top_k:.14g}"),
    }


def _sliding_layers(
    own: dict[str, Any],
    layer_types: Any,
    family: Family,
    n_layers: int,
) -> list[bool]:
    """Return whether each layer has a sliding window."""
    has_window = bool(own.get("sliding_window") and own.get("use_sliding_window", True))
    if not has_window or family.windows == "all layers":
        slides = [has_window] * n_layers
    elif layer_types:
        kinds = convert(list[str], layer_types, "layer_types")
        slides = [kind == "sliding_attention" for kind in kinds]
    elif "max_window_layers" in own:
        first = convert(int, own["max_window_layers"], "max_window_layers")
        slides = [layer >= first for layer in range(n_layers)]
    else:
        slides = [layer % 4 < 3 for layer in range(n_layers)]

    agrees = not layer_types or (layer_types == _layer_types(slides) and len(slides) == n_layers)
    require(
        agrees,
        f"layer_types: {layer_types} is not supported with this model's layers and sliding_window",
    )
    return slides


def _with_windows(model: ModelConfig, slides: list[bool], window: Any) -> ModelConfig:
    if not any(slides):
        return model
    model = replace(
        model,
        sliding_window=convert(int, window, "sliding_window"),
        full_attention_every=None if all(slides) else slides.index(False) + 1,
    )
    is_regular = slides == [model.slides(layer) for layer in range(model.n_layers)]
    require(is_regular, "layer_types must have full attention at every n-th layer, or at none")
    return model


def _from_hf(given: dict[str, Any], notes: list[str]) -> ModelConfig:
    name = str(given.get("model_type"))
    require(
        name in FAMILIES,
        f"model_type {name} is not supported; it must be one of {', '.join(FAMILIES)}",
    )
    require_supported(given, name)
    family = FAMILIES[name]
    if unknown := unknown_keys(given, name):
        notes.append(
            f"config.json has keys that {family.class_name} ignores, in transformers too: {', '.join(unknown)}"
        )

    config = COMMON_DEFAULTS | family.defaults | given
    own = {key: config[key] for key in family.defaults}
    tree = {ours: config[theirs] for ours, theirs in SAME.items() if config.get(theirs) is not None}
    tree |= {"norm_eps": own.get("rms_norm_eps"), "clip_qkv": own.get("clip_qkv")}
    tree |= {key: value for key, value in family.fixed.items() if not key.startswith("moe.")}
    if family.experts:
        tree["moe"] = _experts_from_hf(own, config)

    heads = config.get("num_attention_heads")
    head_dim = config.get("head_dim")
    d_model = config.get("hidden_size")
    if isinstance(heads, int) and isinstance(head_dim, int) and heads * head_dim != d_model:
        tree.setdefault("head_dim", head_dim)

    model: ModelConfig = convert(ModelConfig, tree, "model")
    require(head_dim in (None, model.head_size), f"head_dim: {head_dim} is not supported")

    slides = _sliding_layers(own, config.get("layer_types"), family, model.n_layers)
    model = _with_windows(model, slides, own.get("sliding_window"))
    model = replace(model, rope=rope_from_hf(config, family, any(slides), notes))
    if given.get("rope_theta") not in (None, model.rope.theta):
        notes.append(f"config.json gives two values of rope_theta; {model.rope.theta:g} is used, as in transformers 5")
    return replace(model, max_seq_len=scaled_context(model))
