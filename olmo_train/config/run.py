"""RunConfig, which joins the sections of a config."""

import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

from olmo_train.base.console import say
from olmo_train.base.errors import UserError, redact, require, require_at_most
from olmo_train.base.registry import import_plugins, is_built_in, require_known
from olmo_train.config.data import DataConfig
from olmo_train.config.files import NAMED_FOLDER, dump_yaml, map_text, read_config
from olmo_train.config.loop import CheckpointConfig, EvalConfig, GuardConfig, LogConfig, TrainConfig
from olmo_train.config.model import ModelConfig
from olmo_train.config.optim import OptimConfig
from olmo_train.config.parallel import ParallelConfig
from olmo_train.config.schema import convert
from olmo_train.config.spans import parse_span, tokens_for
from olmo_train.config.yaml_text import MAX_BYTES, merge, parse_yaml
from olmo_train.storage import locate

MAX_STEP_TOKENS = 1 << 34
SECTION_LIMITS = {
    "train": {"global_batch_size": 1 << 24},
    "guard": {"spike_window": 1 << 24},
    "parallel": {"timeout": 1 << 32},
}


@dataclass(kw_only=True)
class RunConfig:
    run_name: str = "run"
    """By default, the name of the config file."""
    seed: int = 6198
    """Decides the initial weights, the data order and the dropout masks."""
    save_folder: str = NAMED_FOLDER
    """Local, `s3://` or `gs://`. By default, `runs/${run_name}`."""
    load_path: str | None = None
    """Where a new run starts: a checkpoint of ours, OLMo's or OLMo-core's, or a Hugging Face folder or hub id."""
    load_optimizer: bool = True
    """`load_path` brings the optimizer's state, if it has one."""
    load_progress: bool = True
    """`load_path` brings the step, and with it the schedule's and the data's position, if it has them."""
    load_data_position: bool = False
    """With `load_progress: false`, each source [goes on](changing.md#annealing) from its first unseen sample."""
    load_resize_vocab: bool = False
    """Let `model.vocab_size` differ from `load_path`'s. New tokens start from the mean of the old ones' rows."""
    plugins: list[str] = field(default_factory=list)
    """[Plug-ins](plugins.md) to import: files, relative to the config that names them, or module names."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Free for plug-ins, and saved with the run."""
    callbacks: list[dict[str, Any]] = field(default_factory=list)
    """Each has a registered `name`. Its other keys go to the constructor."""
    model: ModelConfig
    data: DataConfig
    train: TrainConfig
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    guard: GuardConfig = field(default_factory=GuardConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    log: LogConfig = field(default_factory=LogConfig)

    def __post_init__(self) -> None:
        require(self.seed >= 0, f"seed must be 0 or more, not {self.seed}")
        require(self.run_name and self.save_folder, "run_name and save_folder must not be empty")
        if self.save_folder == NAMED_FOLDER:
            self.save_folder = _default_folder(self.run_name)
        for section, limits in SECTION_LIMITS.items():
            require_at_most(section, getattr(self, section), limits)
        step_tokens = self.train.global_batch_size * self.data.seq_len
        require(
            step_tokens <= MAX_STEP_TOKENS,
            f"train.global_batch_size × data.seq_len is {step_tokens:,}, above the limit of {MAX_STEP_TOKENS:,}",
        )
        require(all(isinstance(entry.get("name"), str) for entry in self.callbacks), "each of callbacks needs a name")
        self.model.extra = self.extra
        self.model.width_ratio = self.model.d_model / (self.optim.mup_base_width or self.model.d_model)
        require(
            self.model.width_ratio == 1 or self.model.norm_affine or not self.model.tie_embeddings,
            "optim.mup_base_width with model.tie_embeddings needs model.norm_affine, whose last gain scales the logits",
        )
        self.model.max_seq_len = self.model.max_seq_len or self.data.seq_len
        require(
            self.data.seq_len <= self.model.max_seq_len,
            f"data.seq_len ({self.data.seq_len}) is longer than model.max_seq_len ({self.model.max_seq_len})",
        )
        require(not (self.data.order == "olmo" and self.train.batch_ramp), "data.order: olmo allows no batch_ramp")

    @classmethod
    def load(cls, path: str | os.PathLike[str], overrides: Sequence[str] = ()) -> "RunConfig":
        """Reads a YAML file, ours, OLMo's or OLMo-core's, or a shipped config by name."""
        return cls.from_dict(read_config(path, overrides))

    @classmethod
    def from_dict(cls, tree: dict[str, Any], *, offline: bool = False) -> "RunConfig":
        """Check a config that the user gave, and import its plug-ins. A checkpoint's config never comes here."""
        if "save_folder" not in tree:
            tree = tree | {"save_folder": _default_folder(convert(str, tree.get("run_name", cls.run_name), "run_name"))}
        if model_comes_from_load_path(tree) and not offline:
            from olmo_train.interop.weights import stored_model

            stored = stored_model(tree["load_path"], tree["save_folder"])
            tree = tree | {"model": _changed_model(stored, tree.get("model") or {})}
        config: RunConfig = convert(cls, _with_points_in_tokens(tree))
        config.load_plugins()
        return config

    def load_plugins(self) -> None:
        """Import the plug-ins into this process, and check every name that the config chooses a part by."""
        import_plugins(self.plugins)
        for key, kind, name in self._chosen_parts():
            require_known(kind, name, key)

    @property
    def uses_plugins(self) -> bool:
        return not all(is_built_in(kind, name) for _, kind, name in self._chosen_parts())

    def _chosen_parts(self) -> list[tuple[str, str, str]]:
        return [
            ("model.mlp", "mlp", self.model.mlp),
            *(("model.attention", "attention", name) for name in self.model.attention_pattern),
            ("train.loss", "loss", self.train.loss),
            ("optim.name", "optimizer", self.optim.name),
            ("optim.schedule.name", "schedule", self.optim.schedule.name),
            *(("a callback's name", "callback", entry["name"].lower()) for entry in self.callbacks),
        ]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, without the passwords and signatures that URLs may hold."""
        return map_text(asdict(self), redact)

    def to_yaml(self) -> str:
        return dump_yaml(self.to_dict())


def _changed_model(stored: ModelConfig, changes: dict[str, Any]) -> dict[str, Any]:
    """Returns the stored model with the config's keys. Padding that the vocabulary outgrows keeps its alignment."""
    model = asdict(stored)
    vocab_size = convert(int, changes.get("vocab_size", stored.vocab_size), "model.vocab_size")
    if stored.embedding_size and vocab_size > stored.embedding_size:
        model["embedding_size"] = vocab_size + -vocab_size % math.gcd(stored.embedding_size, 128)
    return merge(model, changes)


def _with_points_in_tokens(tree: dict[str, Any]) -> dict[str, Any]:
    """Returns the config with each `xC` of a batch ramp or a data stage in tokens, as those sections know no model."""
    tree = deepcopy(tree)
    for section, name, key in (("train", "batch_ramp", "until"), ("data", "stages", "at")):
        stages = tree[section].get(name) if isinstance(tree.get(section), dict) else None
        for stage in stages if isinstance(stages, list) else ():
            if isinstance(stage, dict) and re.search(r"[x×]c\s*$", str(stage.get(key)), re.IGNORECASE):
                import_plugins(convert(list[str], tree.get("plugins"), "plugins"))  # Their parameters count too.
                model = convert(ModelConfig, tree.get("model"), "model")
                model.extra = convert(dict[str, Any], tree.get("extra"), "extra")
                multiple = parse_span(stage[key], f"{section}.{name}.{key}", "tokens, xC").amount
                stage[key] = tokens_for(multiple, model.active_parameters)
    return tree


def _default_folder(run_name: str) -> str:
    """Returns `runs/NAME`, or `runs/run` if the run is there: release 0.1 put every run made in Python in that."""
    saved = locate("runs/run/config.yaml")
    with suppress(UserError):
        tree = parse_yaml(saved.read_text(MAX_BYTES), str(saved)) if run_name != "run" else None
        if isinstance(tree, dict) and tree.get("run_name") == run_name:
            say(f"Run {run_name} goes on in runs/run. To have it under its name, move that folder to runs/{run_name}")
            return "runs/run"
    return f"runs/{run_name}"


def model_comes_from_load_path(tree: dict[str, Any]) -> bool:
    model = tree.get("model") or {}
    return isinstance(tree.get("load_path"), str) and isinstance(model, dict) and "d_model" not in model
