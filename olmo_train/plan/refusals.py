"""What a card's kernels or a layout cannot do. A run is refused for it, and the planner leaves it out."""

from importlib.util import find_spec

from olmo_train.base.errors import UserError
from olmo_train.config import RunConfig
from olmo_train.config.model import ModelConfig
from olmo_train.job.cards import Machine
from olmo_train.plan.estimate import Setup
from olmo_train.plan.parameters import require_masked_attention


def check_packing(config: RunConfig, machine: Machine) -> None:
    """Refuse a run on `prepare --chat` output that could not keep its conversations apart."""
    require_masked_attention(config.model, "training on packed conversations")
    compiled = machine.has_compiler and config.train.compile is not False
    if machine.device_type == "cuda" and (problem := flex_problem(config, 1, compiled, packed=True)):
        raise UserError(problem)


def flex_problem(
    config: RunConfig, context: int, compiled: bool, packed: bool = False, frozen: ModelConfig | None = None
) -> str | None:
    """Return a message if the run needs the flex kernel on a GPU, and that cannot do what the config asks."""
    model = frozen or config.model
    has_dropout = model.attention_dropout and not frozen
    slides = any(map(model.slides, range(model.n_layers))) and (model.sliding_window or 0) < config.data.seq_len
    uses_flex = config.data.document_masking or packed or slides or context > 1
    has_wide_heads = all(min(shape.key_dim, shape.value_dim) >= 16 for shape in model.head_shapes())
    if not uses_flex or (compiled and not has_dropout and has_wide_heads):
        return None
    return (
        "on a GPU, document masking, packed conversations, sliding windows and parallel.context use the flex kernel, "
        "which needs train.compile, no model.attention_dropout, and heads of at least 16"
    )


def float8_problem(config: RunConfig, machine: Machine, tensor: int) -> str | None:
    if not config.train.float8:
        return None
    if not machine.float8:
        return "train.float8 needs a card with float8 units, from NVIDIA's sm89 (H100) or AMD's gfx942 (MI300X) on"
    if not find_spec("torchao"):
        return "train.float8 needs torchao: install olmo_train's `float8` extra"
    model = config.model
    widths: dict[str, float] = {"d_model": model.d_model}
    if machine.device_type == "cuda":  # Its kernels would refuse what tensor parallelism leaves of a layer.
        widths["n_heads × head_dim"] = model.q_width / tensor
        widths["n_kv_heads × head_dim"] = model.kv_width_on(tensor)
        for shape in model.head_shapes():  # Latent attention's are not those above.
            widths[f"n_heads × {shape.key_dim} for the queries"] = model.n_heads * shape.key_dim / tensor
            widths[f"n_heads × {shape.value_dim} for the output"] = model.n_heads * shape.value_dim / tensor
        widths["d_ff"] = model.ff_width / tensor if model.sparse_layers.start else 0
        widths["moe.shared_d_ff"] = model.moe.shared_d_ff / tensor if model.moe else 0
    odd = [key for key, width in widths.items() if width % 16]
    return f"train.float8 needs each rank's part of model.{odd[0]} to be a multiple of 16" if odd else None


def frozen_stage_problem(model: ModelConfig, setup: Setup) -> str | None:
    frozen = setup.counts.frozen_layers
    for stage, layers in enumerate(setup.layout.stage_layers(model) if setup.layout.stages > 1 else []):
        if layers and frozen.issuperset(layers):
            if model.lora:
                return f"model.lora leaves pipeline stage {stage} nothing to train; use a smaller parallel.pipeline"
            return f"optim.groups freezes all the layers of pipeline stage {stage}; use a smaller parallel.pipeline"
    return None
