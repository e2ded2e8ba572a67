"""float8, by torchao's emulation."""

from functools import partial

import numpy as np
import pytest
import torch

from olmo_train import Transformer
from olmo_train.model.float8 import convert_to_float8, float8_layers
from tests.support.lab import LOSS, assert_identical
from tests.support.layouts import P, T, slow
from tests.support.meddling import without_generating_code

FLOAT8 = ("train.float8=true", "model.d_ff=64")


def test_a_layer_rounds_its_inputs_to_float8_in_training_alone(lab):
    model = Transformer(lab.config("model.moe={n_experts: 16, dense_layers: 1}", *FLOAT8).model)
    convert_to_float8(model, torch.device("cpu"))
    assert [name for name in float8_layers(model) if ".mlp" in name] == [
        f"blocks.0.mlp.{n}" for n in ("gate", "up", "down")
    ]

    def rounded(tensor):
        scale = 2 ** (448 / tensor.abs().max()).log2().floor()
        return (tensor * scale).to(torch.float8_e4m3fn).float() / scale

    layer, x = model.blocks[0].mlp.up, torch.randn(5, 32)
    torch.testing.assert_close(layer(x), rounded(x) @ rounded(layer.weight).T)
    torch.testing.assert_close(layer.eval()(x), x @ layer.weight.T)


@slow
def test_the_curve_stays_within_a_hundredth_of_bf16s(lab, shared, cli):
    cli("prepare", shared / "text/shakespeare.txt", "--tokenizer=bytes", "--out", lab.folder / "text")
    options = (f"data={{paths: {lab.folder}/text/*.npy, dtype: null}}", "model={d_ff: 64, init: {std: 0.02}}")
    options += (
        "train={duration: 200, precision: bf16}",
        "optim={lr: 1e-3, schedule: {warmup: 20}}",
        "checkpoint.every=200",
    )
    plain, float8 = (np.array(lab.train(f"{on}", *options, f"train.float8={on}").column(LOSS)) for on in (False, True))
    print(f"largest difference: {np.abs(float8 / plain - 1).max():.2%}")
    assert 0 < np.abs(float8 / plain - 1).max() < 0.01


@slow
@pytest.mark.parametrize("layout", [(), (T,), (P,), (T, "train.compile=true")])
def test_it_composes_and_its_checkpoints_are_ordinary(lab, layout):
    options = (*FLOAT8, "train.duration=4", "optim.lr=1e-3")
    train = partial(lab.train, ranks=2, meddle=without_generating_code)
    whole = train("whole", *options, *layout)
    train("parts", *options, *layout, "train.stop_at=2")
    assert_identical(train("parts", *options, *layout), whole)
    plain = lab.train("plain", *options, "train.float8=false")
    first = [run.column(LOSS)[0] for run in (whole, lab.train("one", *options), plain)]
    assert abs(first[0] - first[1]) < 0.2 * abs(first[0] - first[2])
    assert whole.column(LOSS) == pytest.approx(plain.column(LOSS), rel=0.01)
    assert whole.tensors().keys() == plain.tensors().keys()
    assert len(lab.train("whole", *options, "train={float8: false, duration: 5}").rows) == 5


@pytest.mark.parametrize(
    ("card", "options", "named"),
    [
        ("a100-80gb", (), "float8 units"),
        ("mi250x", (), "float8 units"),
        ("h100", ("model.d_ff=8200",), "model.d_ff to be a multiple of 16"),
    ],
)
def test_it_is_refused_where_it_cannot_run(cli, card, options, named):
    check = ("check", "olmo2-1b", "train.float8=true", "--offline", "--devices=8")
    assert named in cli(*check, f"--card={card}", *options, code=2).err
    cli(*check, "--card=h100")
