import pytest
import safetensors.torch
import torch
import yaml

from olmo_train import RunConfig, Trainer, UserError
from olmo_train.base.pieces import Piece
from olmo_train.inference.generator import load_model
from olmo_train.interop.adapt import adapted
from olmo_train.interop.weights import use_weights
from tests.support.lab import Lab
from tests.support.layouts import ALL_KINDS, EACH_KIND
from tests.support.ranks import ROOT, on_ranks

RESIZE = ("load_resize_vocab=true", "load_progress=false")


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    lab, short = Lab(tmp_path_factory.mktemp("bases")), ("train.duration=2", "model.vocab_size=263")
    padded = ("model.tie_embeddings=true", "model.embedding_size=272")
    return {"plain": lab.train("plain", *short), "tied-padded": lab.train("padded", *short, *padded)}


def config_from(lab, source, *overrides):
    """The lab's config, with its model left to `load_path`."""
    tree = yaml.safe_load(lab.file.read_text())
    (file := lab.folder / "resize.yaml").write_text(yaml.safe_dump(tree | {"model": None}))
    return RunConfig.load(file, [f"save_folder={lab.run('new')}", f"load_path={source}", *overrides])


def loaded_pieces(config):
    from olmo_train.checkpoint.state import model_pieces

    trainer = Trainer(config)
    pieces = model_pieces(trainer.model) | trainer.optimizer.pieces()
    return {name: (piece.shape, piece.slices, piece.local.numpy()) for name, piece in pieces.items()}


def assert_resized(config, ranks, old, n_old_tokens):
    expected = dict(old)
    for name, table in old.items():
        if name.startswith(("embedding", "head")):
            start = table[:n_old_tokens].double().mean(dim=0).float() * name.endswith("weight")
            is_new = lambda row: n_old_tokens <= row < config.model.vocab_size or row >= len(table)  # noqa: B023, E731
            expected[name] = torch.stack([start if is_new(row) else table[row] for row in range(config.model.n_logits)])
    seen = set()
    for pieces in on_ranks(ranks, loaded_pieces, config):
        seen |= pieces.keys()
        for name, (shape, box, values) in pieces.items():
            assert shape == expected[name].shape and torch.equal(torch.from_numpy(values), expected[name][box]), name
    assert seen == expected.keys()


@pytest.mark.parametrize(("ranks", "layout"), [(2, ()), *EACH_KIND, ALL_KINDS])
@pytest.mark.parametrize(("base", "size", "rows"), [("plain", 600, 600), ("tied-padded", 275, 288)])
def test_old_rows_keep_their_moments_and_new_ones_start_from_the_mean(lab, bases, ranks, layout, base, size, rows):
    layout = [option for option in layout if "interleave" not in option]  # The model has two layers.
    config = config_from(lab, bases[base], *RESIZE, f"model.vocab_size={size}", *layout)
    assert config.model.n_logits == rows
    assert_resized(config, ranks, bases[base].tensors() | bases[base].tensors(kind="optim"), 263)


@pytest.mark.parametrize(("size", "rows"), [(270, 272), (263, 280), (258, 258), (258, 272), (265, 266)])
def test_padding_and_shrinking(lab, bases, size, rows):
    base = bases["tied-padded"]
    config = config_from(lab, base, *RESIZE, f"model.vocab_size={size}", f"model.embedding_size={rows}")
    assert_resized(config, 1, base.tensors() | base.tensors(kind="optim"), 263)


def test_a_hugging_face_model_keeps_its_logits_then_trains_and_resumes(lab, bases, cli):
    cli("export", bases["plain"], hf := lab.folder / "hf")
    config, tokens = config_from(lab, hf, *RESIZE, "model.vocab_size=270"), torch.arange(20)[None]
    old, new = use_weights(str(hf), lambda w: (load_model(w)(tokens), load_model(adapted(w, config))(tokens)))
    torch.testing.assert_close(new, torch.cat([old, old.mean(-1, keepdim=True).expand(-1, -1, 7)], -1))
    for steps in (1, 2):
        Trainer(config_from(lab, hf, *RESIZE, "model.vocab_size=270", f"train.stop_at={steps}")).fit()
    cli("export", lab.run("new"), hf, "--overwrite")
    assert lab.run("new").column("step") == [1, 2]
    assert safetensors.torch.load_file(hf / "model.safetensors")["lm_head.weight"].shape == (270, 32)


def test_olmos_checkpoint_grows_under_its_own_config():
    folder = ROOT / "tests/interop/recorded/gqa-linear"
    sizes = ["--model.vocab_size=300", "--model.embedding_size=320", "--load_resize_vocab"]
    config, state = RunConfig.load(folder / "olmo.yaml", sizes), folder / "step5-unsharded"
    old = torch.load(state / "model.pt", weights_only=True)["transformer.ff_out.weight"]
    weights, new = use_weights(str(state), lambda w: adapted(w, config)), torch.empty(320, old.shape[1])
    weights.fill("model", {"head.weight": Piece.whole(new)})
    n_old = weights.source.model.vocab_size
    assert torch.equal(new[:n_old], old[:n_old]) and weights.optimizer_updates == 5
    torch.testing.assert_close(new[n_old:], old[:n_old].mean(dim=0).expand(320 - n_old, -1))


def test_refusals_say_what_to_set(lab, bases):
    with pytest.raises(UserError, match=r"was 263 and is now 270.*load_resize_vocab: true"):
        Trainer(config_from(lab, bases["plain"], "model.vocab_size=270"))
    with pytest.raises(
        UserError, match=r"another model: model.d_ff was 44 and is now 48. To take .* load_partial: true$"
    ):
        Trainer(config_from(lab, bases["plain"], *RESIZE, "model.vocab_size=270", "model.d_ff=48"))
