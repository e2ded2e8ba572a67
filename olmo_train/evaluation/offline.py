"""The evaluators, on a stored model and outside a run."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, get_type_hints

import torch

from olmo_train.base.errors import require
from olmo_train.base.registry import import_plugins, known_names
from olmo_train.checkpoint.manifest import CONFIG_FILE
from olmo_train.checkpoint.reader import Checkpoint
from olmo_train.checkpoint.state import Weights
from olmo_train.config.files import parse_saved_config, with_free_values_typed
from olmo_train.config.loop import EvalConfig, TrainConfig
from olmo_train.config.schema import convert
from olmo_train.config.variables import require_values
from olmo_train.config.yaml_text import apply_override
from olmo_train.data.inputs import find_tokenizer, masking_eos_id
from olmo_train.data.tokenizer import with_extras_of
from olmo_train.evaluation.evaluators import evaluate, open_evaluators
from olmo_train.evaluation.scoring import Scorer
from olmo_train.interop.configs import RunConfig, read_config
from olmo_train.interop.weights import use_weights
from olmo_train.job.hardware import survey
from olmo_train.job.world import join_world
from olmo_train.parallel.build import build_model
from olmo_train.parallel.layout import Layout
from olmo_train.parallel.mesh import mesh_for
from olmo_train.plan.setup import uses_bf16

_BATCH_TOKENS = 8192


def _saved_tree(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the checkpoint's config without the training-only parts, which may be unknown here."""
    text = (checkpoint.read_file(CONFIG_FILE) or b"").decode()
    tree = parse_saved_config(text, str(checkpoint.folder / CONFIG_FILE))
    # Nothing that a checkpoint names is imported.
    for key in ("plugins", "callbacks", "optim", "load_path"):
        tree.pop(key, None)
    for key in ("loss", "objective"):
        tree["train"].pop(key, None)
    for source in (tree["data"].get("sources") or {}).values():
        if source.pop("plugin", None):
            source["paths"] = "unused"
    tree["data"]["tokenizer"] = None  # The checkpoint has its own copy.
    return tree


def _require_own_evaluators(tree: dict[str, Any], name: str) -> None:
    """Refuse a plug-in evaluator in the checkpoint's config that cannot be built here."""
    for label, entry in convert(EvalConfig, tree.get("eval") or {}, "eval").evaluators.items():
        require(
            entry["name"].lower() in known_names("evaluator"),
            f"{name} has the evaluator {entry['name']!r} from a plug-in, and a checkpoint never imports one. "
            "If you trust that code, pass it with --plugin; or choose others with --data, --task or --config",
        )
        require_values(entry, f"eval.evaluators.{label}")


def _config_for(
    weights: Weights,
    config_path: str | None,
    evaluators: dict[str, Any] | None,
    overrides: Sequence[str],
) -> RunConfig:
    if config_path:
        tree = read_config(config_path, overrides)
        overrides = ()
    elif isinstance(weights, Checkpoint):
        tree = _saved_tree(weights)
    else:
        # A foreign model brings no config of ours. The training-only values here are never read.
        tree = {
            "data": {"paths": "unused", "seq_len": min(weights.model.context, 2048)},
            "train": {"duration": 0, "global_batch_size": 1},
        }

    tree["model"] = asdict(weights.model)
    if evaluators:
        tree["eval"] = evaluators
    for override in overrides:
        tree = apply_override(tree, override)
    if overrides:
        tree = with_free_values_typed(tree, as_written=tree)

    import_plugins(convert(list[str], tree.get("plugins"), "plugins"))
    weights.require_plugins()
    if not config_path:
        _require_own_evaluators(tree, weights.name)
    return RunConfig.from_dict(tree | {"extra": weights.model.extra}, offline=True)


def _asked_device(config_path: str | None, overrides: Sequence[str]) -> str:
    """Return the `train.device` that the user gave, and not the one that the model trained on."""
    tree: dict[str, Any] = {}
    if config_path:
        tree = read_config(config_path, overrides)
    else:
        for override in overrides:
            tree = apply_override(tree, override)

    train = convert(dict[str, Any], tree.get("train"), "train")
    device_type = get_type_hints(TrainConfig)["device"]
    return convert(device_type, train.get("device", "auto"), "train.device")


def evaluate_checkpoint(
    path: str,
    config_path: str | None = None,
    evaluators: dict[str, Any] | None = None,
    overrides: Sequence[str] = (),
) -> dict[str, float]:
    """Return a stored model's metrics. `evaluators` is an `eval` section to use, if given."""
    world = join_world(device=_asked_device(config_path, overrides))

    def run(weights: Weights) -> dict[str, float]:
        on_first = world.hosts.on_first
        config = on_first(lambda: _config_for(weights, config_path, evaluators, overrides))
        tokenizer = on_first(lambda: with_extras_of(weights.tokenizer(), find_tokenizer(config.data, [])))
        opened = on_first(lambda: open_evaluators(config, tokenizer))
        require(
            opened,
            f"{weights.name} has no evaluators in its config; give --data, --task or --config",
        )
        config.load_plugins()

        bf16 = uses_bf16(config.train.precision, survey(world).native_bf16)
        # The run's own layout may not fit these ranks.
        mesh = mesh_for(Layout(world.size, world.size), world, config.parallel.timeout)
        dtype = torch.bfloat16 if bf16 else torch.float32
        split = build_model(config.model, weights.seed, mesh, dtype=dtype)
        world.hosts.on_each(lambda: weights.restore(split.model))

        batch_size = max(1, _BATCH_TOKENS // config.data.seq_len)
        eos_id = masking_eos_id(config.data, config.model.vocab_size, tokenizer)
        return evaluate(opened, Scorer(split, batch_size, eos_id))

    return use_weights(path, run, world.hosts)
