"""Gated attention, layers without RoPE, and Gated DeltaNet."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F

from olmo_train import Generator, ModelConfig, Transformer
from olmo_train.config.schema import convert
from olmo_train.data.tokenizer import load_tokenizer
from olmo_train.model.kernels.delta_rule import gated_delta_rule
from tests.parallel.test_layouts import assert_same_rows
from tests.support.layouts import C, P, T, slow
from tests.support.meddling import without_generating_code

HYBRID = "model={n_layers: 3, attention: [gated_deltanet, softmax_gated_nope], qkv_bias: true, qk_norm_per_head: true}"
MASKING = "data={document_masking: true, eos_token_id: 9}"


def model_with(**settings):
    sizes = {"d_model": 32, "n_layers": 4, "n_heads": 4, "d_ff": 44, "vocab_size": 257, "init": {"std": 0.15}}
    return Transformer(convert(ModelConfig, sizes | settings)).eval()


def plain_recurrence(q, k, v, log_decay, beta, restarts, state):
    outputs = []
    for t in range(q.shape[1]):
        state = state * (log_decay[:, t].exp() * ~restarts[:, t, None])[..., None, None]
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, dim=1), state


@pytest.mark.parametrize(("seq", "decay"), [(1, 1), (7, 1), (64, 0.01), (65, 0.1), (200, 0.02), (130, 30)])
def test_the_chunked_rule_and_its_gradients_equal_the_recurrence(seq, decay):
    torch.manual_seed(seq)
    q, k, v = torch.randn(2, seq, 3, 6), F.normalize(torch.randn(2, seq, 3, 6), dim=-1), torch.randn(2, seq, 3, 5)
    inputs = [q, k, v, -decay * torch.rand(2, seq, 3), 2 * torch.rand(2, seq, 3), torch.randn(2, 3, 6, 5)]
    restarts, results = torch.rand(2, seq) < 0.02, []
    restarts[0, 64:65] = True
    for rule, dtype in ((gated_delta_rule, torch.float32), (plain_recurrence, torch.float64)):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        out, state = rule(*leaves[:5], restarts, leaves[5])
        results.append([out, state, *torch.autograd.grad(out.sin().mean() + state.sin().mean(), leaves)])
    for got, wanted in zip(*results, strict=True):
        assert (got - wanted).norm() <= 5e-5 * wanted.norm() + 1e-9


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
def test_each_gradient_of_a_layer_in_bf16_is_near_that_in_fp32(compiled):
    torch.manual_seed(0)
    [block] = model_with(attention="gated_deltanet", d_model=128, n_heads=2, n_layers=1).blocks
    rounded = block.attention.bfloat16()
    precise = deepcopy(rounded).float()
    x, upstream = torch.randn(2, 2, 192, 128).bfloat16()
    documents = (torch.rand(2, 192) < 0.02).cumsum(dim=1)

    def results(layer, x):
        out = layer(x.requires_grad_(), documents=documents)
        return out, *torch.autograd.grad(out, [x, *layer.parameters()], upstream.to(out.dtype))

    ours = results(torch.compile(rounded, fullgraph=True) if compiled else rounded, x.clone())
    for got, wanted in zip(ours, results(precise, x.float()), strict=True):
        assert (got - wanted).norm() <= 0.02 * wanted.norm()


def test_a_document_is_computed_as_if_it_were_alone():
    model, lengths = model_with(attention=["gated_deltanet", "softmax_nope"]), [1, 2, 61, 70, 3, 20]
    tokens, documents = torch.randint(257, (1, 157)), torch.arange(6).repeat_interleave(torch.tensor(lengths))[None]
    alone = torch.cat([model(document) for document in tokens.split(lengths, dim=1)], dim=1)
    torch.testing.assert_close(model(tokens, documents=documents), alone, rtol=0, atol=1e-4)


@pytest.mark.parametrize("conv_size", [1, 4])
def test_the_cache_gives_the_text_of_the_whole_model_for_prompts_of_any_lengths(conv_size):
    model = model_with(attention=["gated_deltanet", "softmax_gated"], deltanet={"conv_size": conv_size}, moe={})
    generator, prompts = Generator(model, load_tokenizer("bytes")), [[5], [7, 8], list(range(70))]
    generator.stop_ids, texts = [], [list(prompt) for prompt in prompts]
    for row, token in generator.stream_tokens(prompts, 6, temperature=0):
        assert token == model(torch.tensor([texts[row]]))[0, -1].argmax()
        texts[row].append(token)


@pytest.mark.parametrize("layout", [(), (T,), (P, "train.activation_checkpointing=true")])
def test_a_hybrid_trains_and_resumes_the_same_under_each_layout(lab, layout):
    options = (HYBRID, MASKING, "optim={name: muon, lr: 3e-3, eps: 1e-4}", "train.duration=4", "log.layer_norms=true")
    lab.train("run", *options, *layout, "train.stop_at=2", ranks=2)
    assert_same_rows(lab.train("run", *options, *layout, ranks=2), lab.train("one", *options))


# Of these 3 key heads, two context ranks take 2 and 1; and one of 4 ranks takes none.
GROUPED = "model.deltanet={n_heads: 6, n_key_heads: 3, key_dim: 5, value_dim: 3, norm_eps: 1e-3}"
ONE_KEY_HEAD = "model.deltanet={n_heads: 4, n_key_heads: 1, key_dim: 5, value_dim: 3}"


@pytest.mark.parametrize(
    ("ranks", "layout", "options"),
    [
        (2, (C,), (GROUPED, MASKING)),
        (2, (T,), (ONE_KEY_HEAD,)),
        (4, ("parallel.context=4", "train.activation_checkpointing=true"), (GROUPED,)),
        (4, (T, C), ("model.deltanet={n_heads: 12, n_key_heads: 6, key_dim: 6}", MASKING)),
        pytest.param(4, (C, P), ("model.attention=gated_deltanet", MASKING), marks=slow),
        pytest.param(4, (T, C), (ONE_KEY_HEAD, MASKING), marks=slow),
    ],
)
def test_heads_and_positions_that_the_ranks_do_not_divide(lab, ranks, layout, options):
    """The 70 positions fill more than one chunk of the delta rule."""
    options = (HYBRID, *options, "data.seq_len=70", "train={duration: 3, global_batch_size: 3}")
    options += ("optim={lr: 3e-3, eps: 1e-4}", "log.layer_norms=true")
    assert_same_rows(lab.train("run", *options, *layout, ranks=ranks), lab.train("one", *options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("model.deltanet.n_key_heads=3",), "n_key_heads (3) must divide model.deltanet.n_heads (4)"),
        ((GROUPED, T), "one of parallel.tensor (2) and model.deltanet.n_key_heads (3) must divide the other"),
    ],
)
def test_heads_that_cannot_be_grouped_or_split_are_refused_by_name(lab, cli, options, message):
    arguments = lab.arguments("run", HYBRID, *options)
    assert message in cli("check", *arguments, "--offline", "--devices=2", code=2).err


@slow
def test_a_hybrid_compiles_to_whole_graphs_under_tensor_and_context_parallelism(lab):
    options = (HYBRID, ONE_KEY_HEAD, "model.n_layers=2", "train={duration: 2, global_batch_size: 2}")
    run = lab.train("run", *options, T, C, "train.compile=true", ranks=4, meddle=without_generating_code)
    assert_same_rows(run, lab.train("one", *options))


@slow
def test_a_hybrid_compiles_in_bf16(lab):
    options = (HYBRID, MASKING, "train={duration: 3, global_batch_size: 2}", "optim.lr=1e-4", "data.seq_len=80")
    compiled = lab.train("compiled", *options, "train={compile: true, precision: bf16}", meddle=without_generating_code)
    assert compiled.column("train/CrossEntropyLoss") == pytest.approx(
        lab.train("eager", *options).column("train/CrossEntropyLoss"), abs=0.03
    )
