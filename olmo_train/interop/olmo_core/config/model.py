"""OLMo-core's `model` section as ours, and its names for our parameters."""

import math
from typing import Any

from olmo_train.base.errors import require
from olmo_train.config.model import MODEL_LIMITS
from olmo_train.config.schema import differences
from olmo_train.interop.olmo_core.config.section import Section

OUTER_NAMES = {"embedding": "embeddings", "norm": "lm_head.norm", "head": "lm_head.w_out"}
BLOCK_NAMES = {
    **{f"attention.{part}": f"attention.w_{part}" for part in ("q", "k", "v", "out")},
    **{norm: norm for norm in ("attention.q_norm", "attention.k_norm", "attention_norm")},
    **{"mlp.gate": "feed_forward.w1", "mlp.down": "feed_forward.w2", "mlp.up": "feed_forward.w3"},
    "mlp_norm": "feed_forward_norm",
}
_NORMS = {"default": "layer"} | dict.fromkeys(["rms", "fused_rms", "cute_rms", "qwen_rms"], "rms")
_SCALINGS = {f"{name}RoPEScalingConfig": name for name in ("ABF", "PI", "Stepwise", "YaRN")}


def olmo_core_name(name: str) -> str:
    module = name.removesuffix(".weight")
    if module in OUTER_NAMES:
        return f"{OUTER_NAMES[module]}.weight"
    _, layer, inner = module.split(".", 2)
    return f"blocks.{layer}.{BLOCK_NAMES[inner]}.weight"


def _norm(parent: Section, key: str) -> dict[str, Any]:
    norm = parent.needed_section(key, "norm")
    affine = norm.get("elementwise_affine", bool, True)
    has_bias = norm.get("bias", bool, True)
    norm.require(not (affine and has_bias), "has a bias, and olmo_train's norms have none")
    return {
        "norm": norm.choice("name", "default", _NORMS),
        "norm_eps": norm.get("eps", float, 1e-5),
        "norm_affine": affine,
    }


def _yarn(scaling: Section, theta: float, head_dim: int) -> dict[str, Any]:
    original = scaling.get("old_context_len", int, 8192)
    fast = scaling.get("beta_fast", float, 32.0)
    slow = scaling.get("beta_slow", float, 1.0)
    scaling.require(min(original, fast, slow, theta - 1) > 0, "needs lengths and betas above 0")

    def pair_index(turns: float) -> float:
        """Return the index of the pair that turns this often over the original context."""
        return head_dim / 2 * math.log(original / (2 * math.pi * turns), theta)

    ramp_start = math.floor(pair_index(fast))
    our_end = math.ceil(pair_index(slow))
    their_end = max(min(our_end, head_dim // 2 - 1), ramp_start, 0)
    if their_end != our_end:
        # OLMo-core ends its ramp at the last pair, where transformers' and ours may go on. This
        # beta ends ours there too.
        slow = original / (2 * math.pi * theta ** ((2 * their_end - 1) / head_dim))

    factor = scaling.get("factor", float, 8.0)
    return {
        "name": "yarn",
        "factor": factor,
        "original_seq_len": original,
        "beta_fast": fast,
        "beta_slow": slow,
    }


def _rope(rope: Section, head_dim: int) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Return RoPE's settings, and apart from them its scaling."""
    rope.refuse("no_global_rope")
    rope.only("partial_rotary_factor", 1.0)
    layouts = {"default": "half", "fused": "half", "complex": "interleaved"}
    layout = rope.choice("name", "default", layouts)
    theta = rope.get("theta", float, 500_000.0)
    scaling = None
    if given := rope.optional("scaling"):
        name = given.of_class(_SCALINGS)
        given.only("attention_rescale_factor", 1.0)
        if name == "ABF":
            theta = given.get("new_theta", float, 8e6)
        elif name == "PI":
            scaling = {"name": "linear", "factor": given.get("factor", float, 2.0)}
        elif name == "YaRN":
            scaling = _yarn(given, theta, head_dim)
        else:
            low = given.get("low_freq_proportion", float, 0.0)
            high = given.get("high_freq_proportion", float, 0.25)
            given.require(
                low < 1 and high > 0,
                "needs low_freq_proportion below 1, and high_freq_proportion above 0",
            )
            scaling = {
                "name": "llama3",
                "factor": given.get("factor", float, 32.0),
                "low_freq_factor": 1 / (1 - low),
                "high_freq_factor": 1 / high,
                "original_seq_len": given.get("old_context_len", int, 8192),
            }
    return {"theta": theta, "layout": layout}, scaling


def _window(attention: Section, layer: int, n_layers: int) -> int | None:
    """Return a layer's sliding window, or None for full attention."""
    sliding = attention.optional("sliding_window")
    if not sliding:
        return None
    pattern = sliding.needed("pattern", list[int])
    sliding.require(pattern, "has an empty pattern")

    first_is_full = sliding.get("force_full_attention_on_first_layer", bool, True)
    last_is_full = sliding.get("force_full_attention_on_last_layer", bool, True)
    if (first_is_full and layer == 0) or (last_is_full and layer == n_layers - 1):
        return None

    pattern_start = 1 if first_is_full else 0
    size = pattern[(layer - pattern_start) % len(pattern)]
    return None if size == -1 else size


def _block(block: Section, d_model: int, layer: int, n_layers: int) -> dict[str, Any]:
    position = block.choice("name", "default", {"default": "pre", "reordered_norm": "post"})
    block.refuse("feed_forward_moe")
    block.only("attention_residual_alpha", 1.0)
    block.only("feed_forward_residual_alpha", 1.0)

    # Earlier versions have the second name.
    key = "sequence_mixer" if "sequence_mixer" in block.values else "attention"
    attention = block.section(key, "attention")
    attention.of_class({"AttentionConfig": None}, default="AttentionConfig")
    attention.choice("name", "default", dict.fromkeys(["default", "fused", "fused_v2"]))
    attention.refuse("gate", "scalable_softmax", "qk_norm_per_head_gains", "attention_sinks")
    attention.refuse(
        "mxfp8_projections",
        "mxfp8_qkv_projection",
        "mxfp8_out_projection",
        "mxfp8_save_qkv_for_backward",
    )

    mlp = block.section("feed_forward", "feed_forward")
    mlp.choice("name", "default", {"default": None})
    mlp.choice("activation", "silu", {"silu": None})
    for part in (attention, mlp):
        part.choice("bias", True, {False: None})

    n_heads = attention.get("n_heads", int, 16)
    norm = _norm(block, "layer_norm")
    attention.require(n_heads > 0, "needs n_heads above 0")
    head_dim = attention.get("head_dim", int) or d_model // n_heads
    qk_norm = _norm(attention, "qk_norm") if attention.raw("qk_norm") is not None else None
    qk_affine = (qk_norm or norm)["norm_affine"]
    attention.require(
        qk_norm in (None, norm | {"norm_affine": qk_affine}),
        "has a qk_norm unlike the block's layer_norm",
    )

    rope, scaling = _rope(attention.needed_section("rope", "rope"), head_dim)
    dropout = block.get("dropout", float, 0.0)
    return norm | {
        "n_heads": n_heads,
        "head_dim": None if n_heads * head_dim == d_model else head_dim,
        "qk_norm_per_head": attention.get("use_head_qk_norm", bool, False) and qk_norm is not None,
        "n_kv_heads": attention.get("n_kv_heads", int),
        "d_ff": mlp.needed("hidden_size", int),
        "norm_position": position,
        "qk_norm": qk_norm is not None,
        "qk_norm_affine": None if qk_affine == norm["norm_affine"] else qk_affine,
        "clip_qkv": attention.get("clip_qkv", float),
        "dropout": dropout,
        "embedding_dropout": 0.0 if dropout else None,
        "attention_dropout": attention.get("dropout", float, 0.0),
        "rope": rope,
        "scaling": scaling,
        "window": _window(attention, layer, n_layers),
    }


def _blocks(model: Section, d_model: int, n_layers: int) -> dict[str, Any]:
    """Return the settings that all blocks share. Here, they may differ only as OLMo-3's do."""
    pattern = model.get("block_pattern", list[str], [])
    overrides = model.section("block_overrides")
    model.asked.append("block")

    def block_of(layer: int) -> Section:
        own = overrides.optional(str(layer))
        if own:
            return own
        if pattern:
            return model.section("block").section(pattern[layer % len(pattern)])
        return model.section("block")

    blocks = [_block(block_of(layer), d_model, layer, n_layers) for layer in range(n_layers)]
    windows = [block.pop("window") for block in blocks]
    scalings = [block.pop("scaling") for block in blocks]
    for layer, block in enumerate(blocks):
        unlike = ", ".join(differences(blocks[0], block))
        require(
            not unlike,
            f"model.block_overrides or block_pattern: blocks 0 and {layer} differ in {unlike}",
        )

    window = next(filter(None, windows), None)
    every = [*windows, None].index(None) + 1
    require(
        windows == [window if (layer + 1) % every else None for layer in range(n_layers)],
        f"model.block's sliding_window gives the layers {[size or -1 for size in windows]}; olmo_train takes one size, "
        "with full attention in every n-th layer",
    )

    scaling = next(filter(None, scalings), None)
    require(
        scalings == [None if size else scaling for size in windows],
        "model.block's rope.scaling must be the same in all layers with full attention, and absent from the others",
    )

    sliding = {"sliding_window": window, "full_attention_every": every} if window else {}
    return blocks[0] | sliding | {"rope": blocks[0]["rope"] | {"scaling": scaling}}


def read_model(top: Section, model: Section) -> dict[str, Any]:
    """Return our `model` section, without `init_method` and `freeze_params`, which are training's."""
    model.choice("name", "default", {"default": None})
    model.refuse("embedding_norm")
    model.only("embed_scale", 1.0)
    d_model = model.needed("d_model", int)
    n_layers = model.needed("n_layers", int)
    n_rows = model.needed("vocab_size", int)
    model.require(
        0 < n_layers <= MODEL_LIMITS["n_layers"],
        f"needs n_layers from 1 to {MODEL_LIMITS['n_layers']:,}",
    )
    shared = _blocks(model, d_model, n_layers)

    head = model.section("lm_head")
    head.choice("name", "default", {"default": None})
    head.choice("bias", True, {False: None})
    head.require(
        _norm(head, "layer_norm").items() <= shared.items(),
        "has a layer_norm unlike the blocks'",
    )

    # The model's vocabulary includes its padding, and the tokenizer's does not.
    dataset_values = top.raw("dataset")
    dataset = Section(dataset_values if isinstance(dataset_values, dict) else {}, "dataset.", [])
    n_tokens = min(dataset.section("tokenizer").get("vocab_size", int, n_rows), n_rows)

    init = {
        "std": model.get("init_std", float, 0.02),
        "embedding_std": model.get("embedding_init_std", float),
    }
    train_module = Section(top.raw("train_module"), "train_module.", [])
    return shared | {
        "d_model": d_model,
        "n_layers": n_layers,
        "vocab_size": n_tokens,
        "embedding_size": n_rows if n_rows > n_tokens else None,
        "max_seq_len": train_module.get("max_sequence_length", int),
        "tie_embeddings": model.get("tie_word_embeddings", bool, False),
        "init": init | {"cutoff": 3.0},
    }


def translate_model(config: dict[str, Any]) -> dict[str, Any]:
    """Return the model of a whole config.json, whatever its training settings are."""
    opened: list[Section] = []
    model = Section(config["model"], "model.", opened)
    model.machinery += ["init_method", "freeze_params"]
    native = read_model(Section(config, "", []), model)
    for section in opened:
        section.dropped()  # It refuses any unknown key.
    return native
