"""The facts of Gated DeltaNet, in model/deltanet.py."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from olmo_train.base.registry import register
from olmo_train.config.model import ModelConfig
from olmo_train.config.part import Activations, Computing, ContextTraffic, Cost, Degrees, Part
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
        shape = DeltaNetShape.of(model)
        # Beside q, k and v: the gate and the output, and a step and a beta for each head.
        matrices = model.d_model * (shape.qkv_width + 2 * shape.value_width + 2 * shape.n_heads)
        others = model.deltanet.conv_size * shape.qkv_width + 2 * shape.n_heads + shape.value_dim
        return Cost(matrices + others, matrices)

    def mixing_flops(self, model: ModelConfig, keys: int) -> int:
        """A head's state is read twice, and written once."""
        shape = DeltaNetShape.of(model)
        return 18 * shape.key_dim * shape.value_width

    def activations(self, model: ModelConfig, layer: int, computing: Computing) -> Activations:
        degrees = computing.degrees
        own = DeltaNetShape.of(model).on_a_tensor_rank(degrees.tensor)
        computed = own.filled_up(degrees.context)

        kept_values = computed.qkv_width + 2 * own.value_width  # with the gate, and the gated output
        if degrees.context > 1:  # and the output as it returns from the other ranks
            kept_values += computed.value_width

        # The rule is recomputed. Its intermediates are fp32, and each chunk has its own states.
        both_dims = own.key_dim + own.value_dim
        of_head = 4 * (20 * both_dims + 8 * CHUNK + 5 * own.key_dim * both_dims // CHUNK)
        alive_at_once = 0.35 if computing.compiled else 0.55  # fitted to traced peaks
        passing = int(alive_at_once * computed.n_heads * of_head)
        return Activations(computing.value_bytes * kept_values, passing)

    def head_shape(self, model: ModelConfig) -> None:
        """It uses no attention kernel."""

    def context_traffic(self, model: ModelConfig, degrees: Degrees) -> ContextTraffic:
        """The projections go to the rank that has their head, and its output comes back."""
        sent = DeltaNetShape.of(model).on_a_tensor_rank(degrees.tensor).filled_up(degrees.context)
        return ContextTraffic(exchanged=sent.qkv_width + 2 * sent.n_heads + sent.value_width)

    def layout_problem(self, model: ModelConfig, layer: int, degrees: Degrees) -> str | None:
        shape = DeltaNetShape.of(model)
        tensor = degrees.tensor
        if shape.n_heads % tensor:
            return f"parallel.tensor ({tensor}) must divide model.deltanet.n_heads ({shape.n_heads})"
        if shape.n_key_heads % tensor and tensor % shape.n_key_heads:
            key_heads = f"model.deltanet.n_key_heads ({shape.n_key_heads})"
            return f"one of parallel.tensor ({tensor}) and {key_heads} must divide the other"
        return None


register("attention", "gated_deltanet")(DeltaNetPart(kind="attention", name="gated_deltanet"))
