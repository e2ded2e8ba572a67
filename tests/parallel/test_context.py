"""What context parallelism is for: a rank's activations fall in proportion, and nothing grows with seq × seq."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from olmo_train import Trainer
from olmo_train.config.part import Degrees
from olmo_train.model import masks
from tests.parallel.test_layouts import assert_same_rows
from tests.support.lab import write_tokens
from tests.support.ranks import on_ranks

LENGTH = 4608


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live, self.most_elements = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and (storage := tensor.untyped_storage())._cdata not in self.live:
                self.live[storage._cdata] = storage.nbytes()
                self.most_elements = max(self.most_elements, storage.nbytes() // tensor.element_size())
                weakref.finalize(storage, self.live.pop, storage._cdata)
        return result


def measure_a_step(config):
    """Return the bytes held between the forward and the backward pass, the largest tensor, the loss and the norm."""
    trainer, held = Trainer(config), []
    trainer.model.norm.register_forward_hook(lambda *_: held.append(sum(allocations.live.values())))
    with Allocations() as allocations:
        numbers = trainer.train_step().read()
    return held[0], allocations.most_elements, [*numbers["loss"], *numbers["grad_norm"]]


@pytest.mark.ci_only
def test_activations_fall_in_proportion_and_no_mask_covers_all_pairs(lab):
    assert LENGTH > masks.MAX_DENSE_POSITIONS
    write_tokens(lab.folder / "tokens/long.npy", LENGTH)
    options = (f"data={{seq_len: {LENGTH}, document_masking: true, eos_token_id: 9}}", "train.global_batch_size=1")
    options += ("model={n_layers: 4, n_heads: 2, sliding_window: 700, full_attention_every: 2}",)
    measured = {
        ranks: on_ranks(ranks, measure_a_step, lab.config(*options, f"parallel.context={ranks}")) for ranks in (1, 2, 4)
    }
    held = {ranks: max(held for held, _, _ in by_rank) for ranks, by_rank in measured.items()}
    print(held)
    assert held[4] == pytest.approx(held[2] / 2, rel=0.1) and held[2] < 0.55 * held[1]
    for by_rank in measured.values():
        assert max(elements for _, elements, _ in by_rank) <= masks.BAND_POSITIONS * LENGTH
        assert by_rank[0][2] == pytest.approx(measured[1][0][2], rel=1e-5)


def collectives_of_a_step(config):
    with Collectives() as seen:
        Trainer(config).train_step()
    return seen.names


class Collectives(TorchDispatchMode):
    """Notes the names of those that the model's own code calls."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "_c10d_functional":
            self.names.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


MASKING = "data={document_masking: true, eos_token_id: 9}"
WINDOW = "model={sliding_window: 7, full_attention_every: 2}"
GATHER, EXCHANGE = "all_gather_into_tensor", "all_to_all_single"


@pytest.mark.parametrize(
    ("ranks", "options", "ways"),
    [
        (2, ("model.n_kv_heads=4", MASKING, WINDOW), {EXCHANGE}),
        (2, ("model.n_kv_heads=2",), {GATHER}),  # The bytes are equal.
        (2, ("model={attention: [latent, softmax], rope: {dim: 4}}", MASKING), {EXCHANGE, GATHER}),
        (4, ("model={n_heads: 8, n_kv_heads: 4}", "train.activation_checkpointing=true"), {EXCHANGE}),
        pytest.param(4, ("model={n_heads: 6, n_kv_heads: 6, head_dim: 8}",), {GATHER}, marks=pytest.mark.ci_only),
    ],
)
def test_attention_takes_the_cheaper_way_that_the_heads_allow_and_follows_one_process(lab, ranks, options, ways):
    options += ("data.seq_len=29", "train={duration: 3, global_batch_size: 3}", "optim={lr: 3e-3, eps: 1e-4}")
    layout = f"parallel.context={ranks}"
    assert_same_rows(lab.train("run", *options, layout, ranks=ranks), lab.train("one", *options))

    config = lab.config(*options, layout, name="watched")
    assert on_ranks(ranks, collectives_of_a_step, config)[0] & {GATHER, EXCHANGE} == ways
    planned = [part.context_traffic(config.model, Degrees(context=ranks)) for part in config.model.parts_in_use()]
    assert any(one.exchanged for one in planned) == (EXCHANGE in ways)
    assert any(one.gathered for one in planned) == (GATHER in ways)
