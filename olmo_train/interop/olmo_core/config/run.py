"""A whole config.json of OLMo-core's as a native config that keeps its meaning."""

from typing import Any

from olmo_train.base.console import say, warn
from olmo_train.base.errors import require
from olmo_train.config.files import NATIVE_SECTIONS
from olmo_train.config.yaml_text import MAX_BYTES, merge
from olmo_train.interop.foreign import repetition_filter
from olmo_train.interop.olmo_core.config.model import read_model
from olmo_train.interop.olmo_core.config.optim import read_optim
from olmo_train.interop.olmo_core.config.section import Section
from olmo_train.storage import Location

_NATIVE_KEYS = (
    *NATIVE_SECTIONS,
    "data",
    "run_name",
    "seed",
    "save_folder",
    "plugins",
    "extra",
    "callbacks",
)
_CHANGE_THE_RUN = ("BatchSizeSchedulerCallback", "SequenceLengthSchedulerCallback")
# The datasets that are translated, each with whether its samples are packed documents.
PACKS_DOCUMENTS = {
    "NumpyFSLDatasetConfig": False,
    "NumpyDatasetConfig": False,
    "NumpyPackedFSLDatasetConfig": True,
}
_PRECISIONS = {None: "fp32", "float32": "fp32", "bfloat16": "bf16"}


def is_olmo_core_config(tree: dict[str, Any]) -> bool:
    return "train_module" in tree and isinstance(tree.get("trainer"), dict)


def with_native_top(tree: dict[str, Any]) -> dict[str, Any]:
    """Rename the file's top-level keys to ours, so that overrides of them have their usual meaning."""
    tree = dict(tree)
    if path := tree.pop("load_path", None):  # OLMo-core's scripts start a new stage from this one.
        stage = {"load_path": path, "load_trainer_state": tree.pop("load_trainer_state", False)}
        tree["trainer"] = stage | tree["trainer"]
    tree.pop("load_trainer_state", None)
    known = {"seed": tree.pop("init_seed", None), "save_folder": tree["trainer"].get("save_folder")}
    return {key: value for key, value in known.items() if value is not None} | tree


def _order(dataset: Section, seq_len: int, data_seed: int) -> dict[str, Any]:
    """Return the keys that give OLMo-core's order of samples, or ours where we cannot match it."""
    is_packed = dataset.of_class(PACKS_DOCUMENTS, default="NumpyDatasetConfig")
    dataset.choice("name", "fsl", {"fsl": None})  # Earlier versions have one class for all kinds.
    chunk_tokens = dataset.get("max_target_sequence_length", int, seq_len)
    is_whole = chunk_tokens > 0 and chunk_tokens % seq_len == 0
    dataset.require(
        is_whole,
        "needs a max_target_sequence_length that is a multiple of sequence_length",
    )

    if is_packed:
        dataset.machinery += ["source_group_size", "long_doc_strategy", "use_array_if_local"]
        warn(
            "OLMo-core packs whole documents into padded samples. olmo_train cuts the files every "
            f"{seq_len:,} tokens instead, so a document may span samples, and none is truncated"
        )
    elif chunk_tokens != seq_len:
        say(f"OLMo-core shuffles stretches of {chunk_tokens:,} tokens; olmo_train shuffles the single samples in them")
    else:
        # Its shuffle is OLMo's, but its epochs count from 1.
        return {"order": "olmo", "seed": data_seed + 1}
    return {"order": "keyed", "seed": data_seed}


def _data(top: Section, loader: Section, beside: Location, paths_given: bool) -> dict[str, Any]:
    dataset = top.section("dataset")
    dataset.of_class(PACKS_DOCUMENTS, default="NumpyDatasetConfig")
    dataset.refuse("source_mixture_config")
    seq_len = dataset.needed("sequence_length", int)
    dataset.require(seq_len > 0, "needs a sequence_length above 0")
    order = _order(dataset, seq_len, loader.needed("seed", int))

    paths = dataset.get("paths", list[str], [])
    by_rule = [key for key in ("mix", "source_permutation_seed") if dataset.raw(key) is not None]
    listed = beside / "data_paths.txt"
    if (dataset.get("expand_glob", bool, False) or by_rule) and not paths_given:
        if listed.exists():
            lines = listed.read_text(MAX_BYTES).splitlines()
            paths = [line.strip() for line in lines if line.strip()]
        else:
            require(
                not by_rule,
                f"dataset.{''.join(by_rule[:1])} needs the checkpoint's {listed}, or else data.paths",
            )

    masks = dataset.get("label_mask_paths", list[str]) or []
    # The list of paths then has an order that the masks lack.
    is_shuffled = "source_permutation_seed" in by_rule
    dataset.require(
        not (masks and is_shuffled),
        "has label_mask_paths with source_permutation_seed; set one to null",
    )

    tokenizer = dataset.section("tokenizer")
    vocab_size = tokenizer.needed("vocab_size", int)
    narrowest = next(f"uint{bits}" for bits in (8, 16, 32, 64) if vocab_size <= 1 << bits)
    rule = None
    if given := dataset.optional("instance_filter_config"):
        rule = repetition_filter(given)
    return {
        "paths": paths,
        "label_masks": masks,
        "dtype": dataset.get("dtype", str, narrowest),
        "seq_len": seq_len,
        "tokenizer": tokenizer.get("identifier", str),
        "eos_token_id": tokenizer.get("eos_token_id", int),
        "document_masking": dataset.get("generate_doc_lengths", bool, False),
        "repetition_filter": rule,
        **order,
    }


def _duration(duration: Section, batch_tokens: int) -> tuple[int | str, dict[str, int]]:
    """Return a duration as ours, and in steps and tokens where the config decides those."""
    value = duration.get("value", int, 1)
    unit = duration.choice("unit", "epochs", {name: name for name in ("steps", "tokens", "epochs")})
    if unit == "epochs":
        return f"{value}ep", {}
    if unit == "steps":
        return value, {"steps": value, "tokens": value * batch_tokens}
    steps = (value + batch_tokens - 1) // batch_tokens
    return f"{value}T", {"steps": steps, "tokens": value}


def _callbacks(trainer: Section) -> dict[str, Any]:
    """Return the `checkpoint` and `log` sections.

    Refuse any callback that may change the result.
    """
    callbacks = trainer.section("callbacks")
    checkpoint: dict[str, Any] = {}
    log = {"every": trainer.get("metrics_collect_interval", int, 5)}
    for name, values in callbacks.values.items():
        callback = Section(values, f"{callbacks.prefix}{name}.", [])
        package, _, kind = callback.get("_CLASS_", str, "").rpartition(".")
        if not callback.get("enabled", bool, True):
            callbacks.raw(name)
        elif kind == "CheckpointerCallback" and callbacks.raw(name):
            every = callback.get("save_interval", int)
            often = callback.get("ephemeral_save_interval", int)
            checkpoint = {"every": every, "keep": callback.get("max_checkpoints", int)}
            if often:
                checkpoint = {"every": often, "keep": 1, "permanent_every": every}
        elif kind == "WandBCallback" and callbacks.raw(name):
            keys = ("project", "entity", "group", "name", "tags")
            log["wandb"] = {key: callback.raw(key) for key in keys}
        else:
            only_watches = package.startswith("olmo_core.") and kind not in _CHANGE_THE_RUN
            callback.require(
                only_watches,
                f"({kind}) may change the result; to go without it, set it to null",
            )
            callbacks.machinery.append(name)
    return {"checkpoint": checkpoint, "log": log}


def _uses_float8(module: Section) -> bool:
    """Return whether float8 is on. Only OLMo-core's default, one scale a tensor, is accepted."""
    float8 = module.optional("float8_config", "float8")
    if float8 is None:
        return False
    if not float8.get("enabled", bool, True):
        float8.machinery += float8.values
        return False
    float8.refuse("ao_recipe", "ao_mx", "modules_to_ignore")
    float8.section("ao", "float8.ao")  # Any key of it but the machinery is refused.
    return True


def _train(module: Section, trainer: Section, batch_tokens: int, seq_len: int) -> dict[str, Any]:
    trainer.refuse("steps_to_skip")
    module.refuse("load_key_mapping")
    stop_at = None
    if stop := trainer.optional("hard_stop"):
        span, totals = _duration(stop, batch_tokens)
        stop_at = totals.get("steps", span)

    sharding = Section(module.raw("dp_config"), "train_module.dp_config.", [])
    precisions = [
        sharding.choice("param_dtype", None, _PRECISIONS),
        module.choice("autocast_precision", None, _PRECISIONS),
    ]
    train = {
        "stop_at": stop_at,
        "global_batch_size": batch_tokens // seq_len,
        "micro_batch_size": max(1, module.needed("rank_microbatch_size", int) // seq_len),
        "precision": "bf16" if "bf16" in precisions else "fp32",
        "activation_checkpointing": "auto" if module.raw("ac_config") is None else True,
        "z_loss": module.get("z_loss_multiplier", float, 0.0),
        "float8": _uses_float8(module),
    }
    strategy = sharding.choice("name", "fsdp", {name: name for name in ("fsdp", "hsdp", "ddp")})
    return {"train": train, "parallel": {"strategy": strategy}}


def translate(tree: dict[str, Any], beside: Location) -> dict[str, Any]:
    """Return an OLMo-core config as ours. `beside` is the file's folder.

    Native keys, which overrides may have added, go on top.
    """
    ours = {key: value for key, value in tree.items() if key in _NATIVE_KEYS or key.startswith("load_")}
    opened: list[Section] = []
    top = Section({key: value for key, value in tree.items() if key not in ours}, "", opened)
    model = top.section("model")
    module = top.section("train_module")
    trainer = top.section("trainer")
    loader = top.section("data_loader")
    module.of_class({"TransformerTrainModuleConfig": None}, default="TransformerTrainModuleConfig")
    loader.of_class({"NumpyDataLoaderConfig": None}, default="NumpyDataLoaderConfig")
    module.asked.append("max_sequence_length")
    trainer.asked.append("save_folder")

    start = {
        "load_path": trainer.get("load_path", str),
        "load_progress": trainer.get("load_trainer_state", bool, True),
        "load_optimizer": trainer.get("load_optim_state", bool, True),
    }
    if not start["load_progress"]:
        start["load_data_position"] = False  # There, a new stage starts its data anew.
    # How this run began does not say how to go on from a checkpoint that an override names.
    native: dict[str, Any] = {} if "load_path" in ours else start
    if model.raw("init_method") and not (native | ours)["load_path"]:
        model.choice("init_method", "normal", {"normal": None})

    paths_given = isinstance(ours.get("data"), dict) and "paths" in ours["data"]
    native |= {"model": read_model(top, model), "data": _data(top, loader, beside, paths_given)}
    batch_tokens = loader.needed("global_batch_size", int)
    seq_len = native["data"]["seq_len"]
    loader.require(
        batch_tokens > 0 and batch_tokens % seq_len == 0,
        "needs a global_batch_size of whole sequences",
    )

    native |= _train(module, trainer, batch_tokens, seq_len) | _callbacks(trainer)
    native["train"]["duration"], totals = _duration(trainer.section("max_duration"), batch_tokens)
    frozen = model.get("freeze_params", list[str], [])
    native["optim"] = read_optim(module, native["model"], frozen, totals)

    unread = [key for section in opened for key in section.dropped()]
    dropped = ", ".join(key for key in unread if not key.startswith("model."))
    say(f"This is an OLMo-core config. Dropped, as they concern only its machinery: {dropped or 'nothing'}")
    return merge(native, ours)
