"""The time that a step's necessary matrix products take alone, each at the best rate that this machine has for it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import nn

from olmo_train import RunConfig, Transformer
from olmo_train.job.hardware import Mark
from olmo_train.model.kernels.cpu import linear

_MOST_ROWS = 2048  # of the head's product, whose rate does not rise past that and whose result would fill the memory


def _products(config: RunConfig) -> Counter[tuple[int, int, int]]:
    """Return how many forward products there are of each (rows, in, out). DeltaNet's rule is left out."""
    model = config.model
    tokens = config.train.global_batch_size * config.data.seq_len
    with torch.device("meta"):
        blocks = Transformer(model).blocks

    linear_layers = [module for module in blocks.modules() if isinstance(module, nn.Linear)]
    products = Counter((tokens, layer.in_features, layer.out_features) for layer in linear_layers)
    if moe := model.moe:
        rows = tokens * moe.top_k // moe.n_experts
        n_experts = len(model.sparse_layers) * moe.n_experts
        products[rows, model.d_model, model.expert_width] += 2 * n_experts
        products[rows, model.expert_width, model.d_model] += n_experts
    products[min(tokens, _MOST_ROWS), model.d_model, model.n_logits] += -(-tokens // _MOST_ROWS)
    return products


def _forms(a: torch.Tensor, b: torch.Tensor) -> Iterator[Callable[[], object]]:
    for left, right in ((a, b), (a, b.mT.contiguous().mT), (b.mT, a.mT)):
        yield partial(torch.matmul, left, right)
    if a.ndim == 2:
        yield partial(linear, a, b.T)


def _best_seconds(a: torch.Tensor, b: torch.Tensor) -> float:
    best = math.inf
    for multiply in _forms(a, b):
        for _ in range(4):
            began = Mark(a.device)
            multiply()
            (ended := Mark(a.device)).wait()
            best = min(best, ended.seconds_since(began))
    return best


@torch.no_grad()
def product_seconds(config: RunConfig, keys_seen: float, device: torch.device) -> float:
    """`keys_seen` is how many keys a query may attend to, on average."""
    random = partial(torch.randn, device=device, dtype=torch.bfloat16 if config.train.precision == "bf16" else None)
    model, seconds = config.model, 0.0
    for (rows, n_in, n_out), count in _products(config).items():
        x, weight, upstream = random(rows, n_in), random(n_out, n_in), random(rows, n_out)
        seconds += count * sum(_best_seconds(*pair) for pair in ((x, weight.T), (upstream, weight), (upstream.T, x)))
    # Attention has two products that make scores, and four that take them.
    size = min(config.data.seq_len, 512)
    heads, scores = random(model.n_heads, size, model.head_size), random(model.n_heads, size, size)
    of_tile = 2 * _best_seconds(heads, heads.mT) + 4 * _best_seconds(scores, heads)
    pairs = config.train.global_batch_size * config.data.seq_len * keys_seen
    n_attentions = sum(bool(model.layer_parts(layer)["attention"].head_shape(model)) for layer in model.all_layers)
    return seconds + of_tile * n_attentions * pairs / size**2
