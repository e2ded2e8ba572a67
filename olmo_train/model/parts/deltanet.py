"""The facts of Gated DeltaNet, in model/deltanet.py."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from olmo_train.base.registry import register
from olmo_train.config.model import ModelConfig
from olmo_train.config.part import Activations, Computing, Cost, Degrees, Part
from olmo_train.model.parts.deltanet_shape import CHUNK, DeltaNetShape

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class DeltaNetPart(Part):
    is_native = True
    needs_pre_norm = True  # as in OLMo's hybrids
    has_window = False
    section = "deltanet"

    def build(self, model: ModelConfig, layer: int) -> "nn.Module":
        from olmo_train.model.deltanet import GatedDeltaNet

        return GatedDeltaNet(model, layer)

    def settled_keys(self, model: ModelConfig) -> dict[str, object]:
        return {f"deltanet.{key}": value for key, value in DeltaNetShape.of(model)._asdict().items()}

    def cost(self, model: ModelConfig, layer: int) -> Cost:
        heads, key_dim, value_dim = DeltaNetShape.of(model)
        qkv_width = heads * (2 * key_dim + value_dim)
        # Beside q, k and v: the gate and the output, and a step and a beta for each head.
        matrices = model.d_model * (qkv_width + 2 * heads * value_dim + 2 * heads)
        others = model.deltanet.conv_size * qkv_width + 2 * heads + value_dim
        return Cost(matrices + others, matrices)

    def mixing_flops(self, model: ModelConfig, keys: int) -> int:
        """A head's state is read twice, and written once."""
        heads, key_dim, value_dim = DeltaNetShape.of(model)
        return 18 * heads * key_dim * value_dim

    def activations(self, model: ModelConfig, layer: int, computing: Computing) -> Activations:
        heads, key_dim, value_dim = DeltaNetShape.of(model)
        projections = computing.value_bytes * heads * (2 * key_dim + 3 * value_dim)
        # The rule is recomputed. Its intermediates are fp32, and each chunk has its own states.
        of_head = 20 * (key_dim + value_dim) + 8 * CHUNK + 5 * key_dim * (key_dim + value_dim) // CHUNK
        tensor = computing.degrees.tensor
        return Activations(projections // tensor, passing=2 * heads * of_head // tensor)

    def layout_problem(self, model: ModelConfig, layer: int, degrees: Degrees) -> str | None:
        if degrees.context > 1:
            return f"parallel.context cannot split {self.name}, whose state goes through a sequence in order"
        heads = DeltaNetShape.of(model).n_heads
        if heads % degrees.tensor:
            return f"parallel.tensor ({degrees.tensor}) must divide model.deltanet.n_heads ({heads})"
        return None


register("attention", "gated_deltanet")(DeltaNetPart(kind="attention", name="gated_deltanet"))
