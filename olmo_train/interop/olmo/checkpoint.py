"""Reads OLMo's `stepN-unsharded` folders, a few rows at a time, and runs no code from them."""

import base64
import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from olmo_train.base.errors import require
from olmo_train.base.pieces import Piece
from olmo_train.checkpoint.progress import Progress
from olmo_train.checkpoint.state import Weights
from olmo_train.config.model import ModelConfig
from olmo_train.config.schema import convert
from olmo_train.config.yaml_text import MAX_BYTES, parse_yaml
from olmo_train.data.tokenizer import Tokenizer
from olmo_train.interop.olmo.config import translate_model
from olmo_train.interop.pickles import read_plain, reading, unpickle
from olmo_train.storage import MissingError, fetch, locate

UNSHARDED = re.compile(r"step(\d+)-unsharded")
_WRAPPERS = re.compile(r"(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod|\bmodule)\.")
_NAMES = {
    "embedding": "wte",
    "norm": "ln_f",
    "head": "ff_out",
    **dict.fromkeys(["attention.q", "attention.k", "attention.v"], "att_proj"),
    "attention.out": "attn_out",
    "attention.q_norm": "q_norm",
    "attention.k_norm": "k_norm",
    "attention_norm": "attn_norm",
    **dict.fromkeys(["mlp.up", "mlp.gate"], "ff_proj"),
    "mlp.down": "ff_out",
    "mlp_norm": "ff_norm",
}


def _map_tensors(file: Path) -> dict[str, Any]:
    return torch.load(file, map_location="cpu", mmap=True, weights_only=True)


def _read_safetensors(file: Path) -> dict[str, Any]:
    """Read OLMo's nested state from safetensors. Tensors stay on disk until they are sliced.

    Each key is a pickled (path, whether the value is pickled too).
    """
    tree: dict[str, Any] = {}
    handle = safe_open(file, "pt")
    for key in handle.keys():  # noqa: SIM118 (not a dict)
        (*parents, leaf), is_pickled = unpickle(base64.urlsafe_b64decode(key))
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        if is_pickled:
            node[leaf] = unpickle(handle.get_tensor(key).numpy().tobytes())
        elif handle.get_slice(key).get_shape():
            node[leaf] = handle.get_slice(key)
        else:  # A scalar cannot be sliced.
            node[leaf] = handle.get_tensor(key)
    return tree


def _shape_of(tensor: Any) -> tuple[int, ...]:
    """Return the shape of a tensor or of a safetensors slice, and () for None."""
    if tensor is None:
        return ()
    return tuple(tensor.shape if torch.is_tensor(tensor) else tensor.get_shape())


class OlmoCheckpoint(Weights):
    def __init__(self, path: str) -> None:
        self.name = path.rstrip("/")
        file = f"{self.name}/config.yaml"
        config = parse_yaml(locate(fetch(file)).read_text(MAX_BYTES), file)
        require(isinstance(config, dict) and "model" in config, f"{file} is not an OLMo config")
        self.model = convert(ModelConfig, translate_model(config["model"]), "model")
        self.optimizer = (config.get("optimizer") or {}).get("name", "lionw")
        self._group_size = int(config["model"].get("block_group_size", 1))

    def _load(self, stem: str, read_pt: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        try:
            file = fetch(f"{self.name}/{stem}.pt")
            read = read_pt
        except MissingError as missing:
            try:
                file = fetch(f"{self.name}/{stem}.safetensors")
                read = _read_safetensors
            except MissingError:
                raise missing from None
        with reading(f"{stem} from {self.name}"):
            return read(file)

    def _plain_name(self, name: str) -> str:
        def ungroup(match: re.Match[str]) -> str:
            return f"blocks.{int(match[1]) * self._group_size + int(match[2])}"

        return re.sub(r"block_groups\.(\d+)\.(\d+)", ungroup, _WRAPPERS.sub("", name))

    @cached_property
    def _weights(self) -> dict[str, Any]:
        saved = self._load("model", _map_tensors)
        return {self._plain_name(name): tensor for name, tensor in saved.items()}

    @cached_property
    def _moments(self) -> dict[str, dict[str, Any]]:
        saved = self._load("optim", _map_tensors)

        # The state is keyed either by a parameter's name or by its number.
        names = {}
        for group in saved["param_groups"]:
            group_names = group.get("param_names", group["params"])
            for key, name in zip(group["params"], group_names, strict=True):
                if isinstance(key, int):
                    names[key] = name

        states = saved.get("state", {})
        return {self._plain_name(str(names.get(key, key))): state for key, state in states.items()}

    @property
    def optimizer_updates(self) -> int:  # type: ignore[override]
        return int(next((state["step"] for state in self._moments.values() if "step" in state), 0))

    def progress(self, epoch_size: int) -> Progress:
        saved = self._load("train", read_plain)
        for key in ("global_step", "global_train_tokens_seen", "global_train_examples_seen_this_epoch"):
            require(isinstance(saved.get(key), int), f"{self.name}/train.pt has no {key}")
        position = (saved.get("epoch") or 0) * epoch_size
        position += saved["global_train_examples_seen_this_epoch"]
        return Progress(saved["global_step"], saved["global_train_tokens_seen"], position)

    def fill(self, kind: str, targets: dict[str, Piece]) -> None:
        for name, target in targets.items():
            self._fill_one(kind, name, target)

    def _fill_one(self, kind: str, name: str, target: Piece) -> None:
        match = re.fullmatch(r"(blocks\.\d+\.)?(.+)\.weight\.?(.*)", name)
        assert match, name
        block = match[1] or ""
        layer = match[2]
        moment = match[3]
        theirs = f"transformer.{block}{_NAMES[layer]}.weight"

        if kind == "model":
            tensor = self._weights.get(theirs)
        elif self.optimizer_updates:
            tensor = self._moments.get(theirs, {}).get(moment)
        else:  # Before the first step there is no state.
            target.local.zero_()
            return

        # The fused projections are [q; k; v] and [up; gate].
        d = self.model.d_model
        kv = self.model.kv_heads * self.model.head_size
        ff = self.model.ff_width
        first = {"attention.k": d, "attention.v": d + kv, "mlp.gate": ff}.get(layer, 0)
        first += target.offsets[0]
        n_rows = {"att_proj": d + 2 * kv, "ff_proj": 2 * ff}.get(_NAMES[layer], target.shape[0])

        expected = (n_rows, *target.shape[1:])
        require(
            _shape_of(tensor) == expected,
            f"{self.name} has no {theirs} {moment} of shape {expected}",
        )
        if tensor is not None and target.local.numel():
            target.local.copy_(tensor[first : first + len(target.local), *target.slices[1:]])

    def tokenizer(self) -> Tokenizer | None:
        return None
