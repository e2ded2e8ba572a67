"""The metrics of a mixture of experts, from one step's sums over the global batch."""

import numpy as np

from olmo_train.config.model_parts import MoeConfig
from olmo_train.metrics.history import Row

# Each layer has these, under `moe/layer<number>/`.
LAYER_METRICS = {
    "max_load": "The busiest expert's load, over the mean",
    "idle_experts": "Experts that got no token",
    "entropy": "The router's entropy (nats)",
}


def routing_metrics(moe: MoeConfig, numbers: dict[str, list[float]]) -> Row:
    counts = np.reshape(numbers["expert_counts"], (-1, moe.n_experts))  # (layers, experts)
    balance, z, entropy = np.reshape(numbers["router_means"], (-1, 3)).T  # each (layers,)
    row = {
        "train/BalanceLoss": moe.balance_loss * balance.mean(),
        "train/RouterZLoss": moe.router_z_loss * z.mean(),
    }

    max_load = counts.max(1) / counts.mean(1).clip(min=1e-9)
    idle_experts = (counts == 0).sum(1).tolist()
    by_layer = zip(max_load, idle_experts, entropy, strict=True)
    for layer, values in enumerate(by_layer, moe.dense_layers):
        for name, value in zip(LAYER_METRICS, values, strict=True):
            row[f"moe/layer{layer}/{name}"] = value
    return row
