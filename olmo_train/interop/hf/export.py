"""Writes a Hugging Face model folder."""

import math

import torch
from torch import Tensor

from olmo_train.base.console import say, warn
from olmo_train.base.errors import require
from olmo_train.checkpoint.state import Weights
from olmo_train.data.files.tokens import TOKENIZER_FILE
from olmo_train.data.tokenizer import Tokenizer
from olmo_train.data.tokenizer_extras import GENERATION_FILE, SETTINGS_FILE
from olmo_train.interop.hf.config import to_hf
from olmo_train.interop.hf.engines import (
    FP32_NOTE,
    engine_faults,
    exported_family,
    stores_tied_head,
)
from olmo_train.interop.hf.files import CONFIG_FILE, INDEX_FILE, SINGLE_FILE
from olmo_train.interop.hf.target import ExportTarget, Staging
from olmo_train.interop.hf.tensors import HEAD, output_biases, parameter_shapes, their_tensors
from olmo_train.interop.hf.tokenizer import (
    generation_config,
    token_ids,
    tokenizer_config,
    tokenizer_json,
)


def _shards(shapes: dict[str, tuple[int, ...]], max_values: int) -> dict[str, list[str]]:
    """Return the names of our tensors that go in each file."""
    shards: list[list[str]] = [[]]
    filled = 0
    for name, shape in shapes.items():
        size = math.prod(shape)
        if filled and filled + size > max_values:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size

    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    total = len(shards)
    numbered = enumerate(shards, 1)
    return {f"model-{number:05d}-of-{total:05d}.safetensors": names for number, names in numbered}


def _converted(
    weights: Weights,
    name: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    if name == "head.weight" and weights.model.tie_embeddings:
        [copy] = their_tensors(weights, "embedding.weight", shape, dtype).values()
        return {HEAD: copy}

    tensors = their_tensors(weights, name, shape, dtype)
    overflows = dtype == torch.float16 and any(tensor.isinf().any() for tensor in tensors.values())
    require(not overflows, f"{name} has values beyond the range of fp16; use --dtype bf16")
    return tensors


def _write_weights(
    weights: Weights,
    out: Staging,
    dtype: torch.dtype,
    shard_bytes: int,
    has_output_bias: bool,
) -> None:
    """Write one shard at a time, and an index if there are several."""
    model = weights.model
    shapes = parameter_shapes(model)
    if stores_tied_head(model):
        shapes["head.weight"] = shapes["embedding.weight"]
    zeros = output_biases(model) if has_output_bias else []
    shapes |= dict.fromkeys(zeros, (model.d_model,))

    shards = _shards(shapes, shard_bytes // dtype.itemsize)
    weight_map: dict[str, str] = {}
    for file, names in shards.items():
        tensors: dict[str, Tensor] = {}
        for name in names:
            if name in zeros:
                tensors[name] = torch.zeros(shapes[name], dtype=dtype)
            else:
                tensors |= _converted(weights, name, shapes[name], dtype)
        out.write_tensors(file, tensors)
        weight_map |= dict.fromkeys(tensors, file)

    if len(shards) > 1:
        size = sum(map(math.prod, shapes.values())) * dtype.itemsize
        out.write_json(INDEX_FILE, {"metadata": {"total_size": size}, "weight_map": weight_map})


def export(
    weights: Weights,
    target: ExportTarget,
    dtype: torch.dtype,
    shard_bytes: int,
    tokenizer: Tokenizer | None,
) -> None:
    """Write `weights` for transformers, and say which engines will not compute them rightly."""
    model = weights.model
    eos_id = tokenizer.eos_id if tokenizer else None
    dtype_name = str(dtype).removeprefix("torch.")
    config = to_hf(model, eos_id, dtype_name, exported_family(model, tokenizer))
    if tokenizer:
        config |= token_ids(tokenizer)

    with target.replacing() as out:
        _write_weights(weights, out, dtype, shard_bytes, config["attention_bias"])
        out.write_json(GENERATION_FILE, generation_config(tokenizer))
        if tokenizer:
            out.write(TOKENIZER_FILE, tokenizer_json(tokenizer).encode())
            out.write_json(SETTINGS_FILE, tokenizer_config(tokenizer, model.context))
        out.write_json(CONFIG_FILE, config)

    if not tokenizer:
        warn("this checkpoint has no tokenizer, so the export has none; --tokenizer adds one")
    for fault in engine_faults(model, tokenizer):
        if fault.is_silent:
            warn(str(fault))
        else:
            say(str(fault))
    if dtype == torch.float32:
        say(FP32_NOTE)
