"""Translates a config of allenai/OLMo into a native one that keeps its meaning.

Every key is read into a native one, dropped by name as machinery, or refused. None is ignored.
"""

import math
from pathlib import Path
from typing import Any

from olmo_train.base.console import say
from olmo_train.base.errors import require
from olmo_train.config.files import NATIVE_SECTIONS
from olmo_train.config.spans import parse_span
from olmo_train.config.yaml_text import merge
from olmo_train.interop.foreign import ForeignSection, repetition_filter

_LOAD_KEYS = ("load_optimizer", "load_progress", "load_data_position", "load_resize_vocab")
_NATIVE_KEYS = (*NATIVE_SECTIONS, *_LOAD_KEYS, "plugins", "extra", "callbacks")
# The trainer's messages name these keys, and OLMo has no counterpart.
_NATIVE_DATA_KEYS = ("cache", "prefetch", "allow_change")
_TELLTALE_KEYS = ("optimizer", "scheduler", "max_duration", "global_train_batch_size")

# Keys that change how OLMo runs, and not what it computes.
_MACHINERY = {
    "": """canceled_check_interval save_overwrite force_save_unsharded no_pre_train_checkpoint
        remote_save_folder load_path_sharded_checkpointer try_load_latest_save sharded_checkpointer
        new_style_checkpoints compile device_train_batch_size device_train_grad_accum eval_on_load
        speed_monitor gen1_gc_interval ddp single auxiliary_loss_multiplier extra_steps_after_cancel
        early_stopping_factor save_data_indices python_profiling torch_profiling
        hf_datasets_cache_dir module_outputs_save_steps""",
    "model.": """block_group_size alibi_bias_max rope_full_precision flash_attention pad_token_id
        init_device precision""",
    "optimizer.": "metrics_log_interval record_update_metrics",
    "data.": "pad_direction num_workers drop_last pin_memory prefetch_factor persistent_workers timeout",
    "tokenizer.": "truncate_direction",
    "fsdp.": "use_orig_params wrapping_strategy precision hybrid_sharding_num_model_replicas",
    "wandb.": "log_artifacts rank_zero_only log_interval",
}
_SCHEDULES = {
    "cosine_with_warmup": "cosine",
    "linear_with_warmup": "linear",
    "constant_with_warmup": "constant",
    "constant": "constant",
    "inverse_sqrt_with_warmup": "inverse_sqrt",
}


def _choose(*paths: str) -> str:
    """Return the first path that exists, or else the last, which whatever opens it will report."""
    return next((path for path in paths if "://" in path or Path(path).exists()), paths[-1])


# Our paths take globs, and a run folder means its newest checkpoint, so two of these have nothing
# to do.
RESOLVERS = {
    "path.choose": _choose,
    "path.glob": lambda *paths: list(paths),
    "path.last_checkpoint": lambda path: path,
}


def is_olmo_config(tree: dict[str, Any]) -> bool:
    return any(key in tree for key in _TELLTALE_KEYS) and not any(key in tree for key in NATIVE_SECTIONS)


class _Section(ForeignSection):
    TRAINER = "OLMo"
    MACHINERY = _MACHINERY


def _norm(model: _Section) -> dict[str, Any]:
    kinds = {"default": "layer", "low_precision": "layer", "rms": "rms"}
    kind = model.choice("layer_norm_type", "default", kinds)
    affine = model.get("layer_norm_with_affine", bool, True)
    qk_norm = model.get("attention_layer_norm", bool, False)
    qk_affine = model.get("attention_layer_norm_with_affine", bool, True)
    if model.get("bias_for_layer_norm", bool) and (affine or (qk_norm and qk_affine)):
        model.refuse("bias_for_layer_norm")
    return {
        "norm": kind,
        "norm_affine": affine,
        "norm_eps": model.get("layer_norm_eps", float, 1e-5),
        "norm_position": "post" if model.get("norm_after", bool, False) else "pre",
        "qk_norm": qk_norm,
        "qk_norm_affine": qk_affine if qk_norm and qk_affine != affine else None,
    }


def _init(model: _Section, d_model: int) -> dict[str, Any]:
    schemes = {name: name for name in ("normal", "mitchell", "full_megatron")}
    scheme = model.choice("init_fn", "normal", schemes)
    std = model.get("init_std", float, 0.02)
    scales_embedding = model.get("scale_emb_init", bool, False) and scheme == "full_megatron"
    scaled_std = std * math.sqrt(d_model) if scales_embedding else None
    return {
        "name": scheme,
        "std": 0.02 if scheme == "mitchell" else std,
        "cutoff": model.get("init_cutoff_factor", float),
        "embedding_std": model.get("emb_init_std", float) or scaled_std,
    }


def _model(model: _Section) -> dict[str, Any]:
    # Each of these keys has only one value that we support.
    model.refuse("alibi", "embedding_layer_norm")
    model.choice("rope", False, {True: None})
    model.choice("include_bias", True, {False: None})
    model.choice("activation_type", "swiglu", {"swiglu": None})
    model.choice("block_type", "sequential", {"sequential": None})

    d_model = model.get("d_model", int, 768)
    n_heads = model.get("n_heads", int, 12)
    require(d_model > 0, "model.d_model must be above 0")
    norm = _norm(model)

    kv_heads = model.get("n_kv_heads", int)
    multi_query = model.get("multi_query_attention", bool)
    agree = None in (kv_heads, multi_query) or kv_heads == (1 if multi_query else n_heads)
    require(agree, "model.multi_query_attention contradicts model.n_kv_heads")

    ratio = model.get("mlp_ratio", int, 4)
    fused_width = model.get("mlp_hidden_size", int) or ratio * d_model
    require(
        fused_width % 2 == 0,
        "model.mlp_hidden_size holds both SwiGLU branches, so it must be even",
    )

    init = _init(model, d_model)
    dropout = model.get("residual_dropout", float, 0.1)
    embedding_dropout = model.get("embedding_dropout", float, 0.1)
    return {
        "d_model": d_model,
        "n_layers": model.get("n_layers", int, 12),
        "n_heads": n_heads,
        "n_kv_heads": 1 if multi_query else kv_heads,
        "d_ff": fused_width // 2,
        "vocab_size": model.get("vocab_size", int, 50257),
        "embedding_size": model.get("embedding_size", int | None, 50304),
        "tie_embeddings": model.get("weight_tying", bool, True),
        **norm,
        "clip_qkv": model.get("clip_qkv", float),
        "logit_scale": d_model**-0.5 if model.get("scale_logits", bool, False) else 1.0,
        "dropout": dropout,
        "embedding_dropout": None if embedding_dropout == dropout else embedding_dropout,
        "attention_dropout": model.get("attention_dropout", float, 0.1),
        "rope": {"theta": model.get("rope_theta", float, 10_000.0)},
        "init": init,
    }


def translate_model(values: Any) -> dict[str, Any]:
    section = _Section(values, "model.", [])
    return _model(section) | {"max_seq_len": section.get("max_sequence_length", int, 1024)}


def _optim(top: _Section, rewarm: bool) -> dict[str, Any]:
    optimizer = top.section("optimizer")
    scheduler = top.section("scheduler")
    optimizer.choice("name", "lionw", {"adamw": None})
    optimizer.refuse("selective_updates")
    top.refuse("max_grad_norm_ratio")
    lr = optimizer.get("learning_rate", float, 1e-4)

    decay_norms = optimizer.get("decay_norm_and_bias", bool, False)
    decay_embeddings = optimizer.get("decay_embeddings", bool, False)
    no_decay = optimizer.get("no_decay_norm_and_bias", bool)
    if no_decay is not None:  # This key overrides both of those.
        decay_norms = not no_decay
        decay_embeddings = not no_decay

    in_tokens = scheduler.choice("units", "steps", {"steps": False, "tokens": True})

    def time(key: str, default: float | None = None) -> int | str | None:
        value = scheduler.get(key, float, default)
        if value is None:
            return None
        return f"{int(value)}T" if in_tokens else int(value)

    name = scheduler.choice("name", "cosine_with_warmup", _SCHEDULES)
    warmup = time("t_warmup", 100)
    first_lr = scheduler.get("warmup_min_lr", float)
    if scheduler.values.get("name") == "constant":
        # A warm-up that starts at the full rate is none, and still gives a re-warm its length.
        warmup_start = 1.0
    elif first_lr is None or not lr:
        warmup_start = 0.1
    else:
        warmup_start = first_lr / lr

    clip_until = time("grad_clip_warmup_steps")
    clip_factor = scheduler.get("grad_clip_warmup_factor", float)
    clip_warmup = {}
    if clip_until and clip_factor:
        clip_warmup = {"clip_warmup": clip_until, "clip_warmup_factor": clip_factor}

    return {
        "lr": lr,
        "betas": optimizer.get("betas", list[float], [0.9, 0.95]),
        "eps": optimizer.get("eps", float, 1e-5),
        "weight_decay": optimizer.get("weight_decay", float, 0.01),
        "decay_norms": decay_norms,
        "decay_embeddings": decay_embeddings,
        "max_grad_norm": top.get("max_grad_norm", float) or None,
        **clip_warmup,
        "schedule": {
            "name": name,
            "warmup": warmup,
            "warmup_start": warmup_start,
            "final": scheduler.get("alpha_f", float, 0.1),
            "length": time("t_max"),
            "rewarm": rewarm,
        },
    }


def _data(top: _Section, model: _Section) -> dict[str, Any]:
    data = top.section("data")
    data.refuse("datasets", "generate_attention_mask", "custom_dataset")
    rule = None
    if data.values.get("instance_filter") is not None:
        rule = repetition_filter(data.section("instance_filter"))
    data.raw("instance_filter")

    tokenizer = top.section("tokenizer").get("identifier", str)
    if tokenizer and tokenizer.startswith("tokenizers/allenai_") and not Path(tokenizer).exists():
        # OLMo's package ships these files, which are on the hub too.
        tokenizer = "allenai/" + Path(tokenizer).stem.removeprefix("allenai_")
        if tokenizer.endswith("dolma2"):
            tokenizer += "-tokenizer"

    return {
        "paths": data.get("paths", list[str], []),
        "label_masks": data.get("label_mask_paths", list[str]) or [],
        "dtype": data.get("memmap_dtype", str, "uint16"),
        "seq_len": model.get("max_sequence_length", int, 1024),
        "tokenizer": tokenizer,
        "eos_token_id": model.get("eos_token_id", int, 50256),
        "document_masking": data.get("generate_doc_lengths", bool, False),
        "repetition_filter": rule,
        "order": "olmo",
        "seed": data.get("seed", int),
    } | {key: data.raw(key) for key in _NATIVE_DATA_KEYS if key in data.values}


def _train(top: _Section, seq_len: int) -> dict[str, Any]:
    top.refuse("epoch", "fast_forward_batches", "stop_after", "dry_run")
    duration = top.get("max_duration", int | str, 10_000)
    stop_at = top.get("stop_at", int)
    batch = top.get("global_train_batch_size", int, 512)
    micro = top.get("device_train_microbatch_size", int, 16)
    require(
        min(batch, micro, seq_len) > 0,
        "the batch sizes and model.max_sequence_length must be above 0",
    )
    micro = next(size for size in range(min(micro, batch), 0, -1) if batch % size == 0)

    amount, unit = parse_span(duration, "max_duration", "steps, tokens, epochs")
    steps = math.ceil(amount / (batch * seq_len if unit == "tokens" else 1))
    if unit == "epochs":
        extra_steps = 0
    elif stop_at is None:
        extra_steps = 10
    else:
        extra_steps = max(0, stop_at - steps)

    z_loss = [top.get(key, bool) for key in ("softmax_auxiliary_loss", "fused_loss")]
    seconds = top.get("time_limit", float)
    precision = top.choice("precision", None, {None: "auto", "fp32": "fp32", "amp_bf16": "bf16"})
    checkpointing = str(top.raw("activation_checkpointing")).lower()
    return {
        "duration": duration,
        "stop_at": stop_at,
        "extra_steps": extra_steps,
        "global_batch_size": batch,
        "micro_batch_size": micro,
        "time_limit_minutes": seconds and seconds / 60,
        "precision": precision,
        "activation_checkpointing": checkpointing not in ("none", "false"),
        # As in OLMo, whatever auxiliary_loss_multiplier says.
        "z_loss": 1e-4 if any(z_loss) else 0.0,
        "loss_divisor": "tokens",
    }


def _checkpoint(top: _Section) -> dict[str, Any]:
    """Merge OLMo's three kinds of checkpoint. Each has an interval and a count; -1 keeps all."""
    sharded_every = top.get("save_interval", int | None, 1000)
    sharded_keep = top.get("save_num_checkpoints_to_keep", int, -1)
    unsharded_every = top.get("save_interval_unsharded", int)
    unsharded_keep = top.get("save_num_unsharded_checkpoints_to_keep", int, -1)
    ephemeral_every = top.get("save_interval_ephemeral", int)
    kinds = [(sharded_every, sharded_keep), (unsharded_every, unsharded_keep), (ephemeral_every, 1)]

    in_use = sorted((every, keep) for every, keep in kinds if every and keep)
    every, keep = in_use[0] if in_use else (None, 1)
    if keep < 0:
        return {"every": every, "keep": None, "permanent_every": None}
    permanent = next((every for every, keep in in_use if keep < 0), None)
    return {"every": every, "keep": keep, "permanent_every": permanent}


def _eval(top: _Section) -> dict[str, Any]:
    sets = {}
    downstream = []
    batch = top.get("device_eval_batch_size", int, 16)
    n_batches = top.get("eval_subset_num_batches", int, -1)
    for index, values in enumerate(top.raw("evaluators") or []):
        evaluator = _Section(values, f"evaluators.{index}.", top.opened)
        label = evaluator.get("label", str, "")
        data = evaluator.section("data", kind="data.")
        data.machinery += ["seed", "instance_filter", "generate_doc_lengths"]
        data.refuse("label_mask_paths", "generate_attention_mask", "custom_dataset")

        count = evaluator.get("subset_num_batches", int) or n_batches
        limit = count * (evaluator.get("device_eval_batch_size", int) or batch)
        named = data.get("datasets", dict[str, list[str]], {})
        paths = data.get("paths", list[str], [])
        dtype = data.get("memmap_dtype", str, "uint16")
        if evaluator.choice("type", "lm", {"lm": False, "downstream": True}):
            downstream.append(label)
            continue

        if paths or not named:
            named = {label: paths}
        max_samples = limit if limit > 0 else None
        for name, files in named.items():
            sets[name] = {"paths": files, "dtype": dtype, "max_samples": max_samples}
    return {"every": top.get("eval_interval", int, 1000), "sets": sets, "downstream": downstream}


def _strategy(top: _Section) -> str:
    sharding = str(top.section("fsdp").raw("sharding_strategy")).upper()
    meanings = {"fsdp": True, "ddp": False, "single": False, None: True}
    is_sharded = top.choice("distributed_strategy", "fsdp", meanings)
    if not is_sharded or sharding == "NO_SHARD":
        return "ddp"
    return "hsdp" if "HYBRID" in sharding else "fsdp"


def translate(tree: dict[str, Any]) -> dict[str, Any]:
    """Return an OLMo config as ours. Native keys, which overrides may have added, go on top."""
    opened: list[_Section] = []
    theirs = {key: value for key, value in tree.items() if key not in _NATIVE_KEYS}
    top = _Section(theirs, "", opened)
    model = top.section("model")
    wandb = top.section("wandb")

    fresh_optimizer = top.get("reset_optimizer_state", bool, False)
    fresh_trainer = top.get("reset_trainer_state", bool, False)
    keeps_progress = top.get("restore_dataloader", bool, True) and not fresh_trainer
    rewarm = bool(tree.get("load_path")) and fresh_optimizer and not fresh_trainer

    strategy = _strategy(top)
    log_to = {key: wandb.raw(key) for key in ("project", "entity", "group", "name", "tags")}
    data = _data(top, model)
    native = {key: top.raw(key) for key in ("run_name", "seed", "save_folder", "load_path")} | {
        "load_optimizer": not fresh_optimizer,
        "load_progress": keeps_progress,
        "model": _model(model),
        "data": data,
        "train": _train(top, data["seq_len"]),
        "optim": _optim(top, rewarm),
        "parallel": {"strategy": strategy},
        "checkpoint": _checkpoint(top),
        "eval": _eval(top),
        "log": {
            "every": top.get("console_log_interval", int, 1),
            "wandb": log_to if wandb.values else None,
        },
    }
    if not keeps_progress:
        native["load_data_position"] = False  # There, a new stage starts its data anew.

    dropped = [key for section in opened for key in section.dropped()]
    if dropped:
        say(f"This is an OLMo config. Dropped, as they concern only OLMo's machinery: {', '.join(dropped)}")
    return merge(native, {key: tree[key] for key in _NATIVE_KEYS if key in tree})
