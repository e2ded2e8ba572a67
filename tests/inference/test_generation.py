from collections import Counter

import pytest
import torch

from olmo_train import Generator, Transformer, UserError
from olmo_train.config.model import ModelConfig
from olmo_train.config.schema import convert
from olmo_train.data.tokenizer import load_tokenizer
from olmo_train.inference.cache import CachedDecoder
from olmo_train.inference.sampling import Sampling

PROMPTS = [[5], [1, 2, 3, 4, 5, 6, 7, 8, 9], [200, 100, 50]]
WINDOWED = {"sliding_window": 4, "full_attention_every": 2, "rope": {"scaling": {"name": "linear", "factor": 2}}}


def build(**changes):
    sizes = {"d_model": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 257, "max_seq_len": 40}
    return Transformer(convert(ModelConfig, sizes | {"init": {"std": 0.3}} | changes)).eval().requires_grad_(False)


def new_tokens(generator, prompts, count=20, **sampling):
    stream = list(generator.stream_tokens(prompts, count, **sampling))
    return [[token for row, token in stream if row == number] for number in range(len(prompts))]


@pytest.fixture
def generator():
    generator = Generator(build(), load_tokenizer("bytes"))
    generator.stop_ids = []
    return generator


@pytest.mark.parametrize("changes", [{}, WINDOWED, {"norm_position": "pre", "tie_embeddings": True}])
def test_cached_decoding_of_a_ragged_batch_equals_uncached(generator, changes):
    generator.model = model = build(**changes)
    for prompt, tokens in zip(PROMPTS, new_tokens(generator, PROMPTS, temperature=0), strict=True):
        assert model(torch.tensor([prompt + tokens]))[0, len(prompt) - 1 : -1].argmax(-1).tolist() == tokens


def test_the_cache_is_written_in_place_and_gives_the_uncached_logits():
    model, tokens = build(**WINDOWED), torch.arange(12)[None]
    decoder = CachedDecoder(model, 1, 16)
    addresses = [buffer.data_ptr() for buffer in decoder.buffers()]
    logits = [decoder(tokens[:, [i]], torch.tensor([[i]])) for i in range(12)]
    torch.testing.assert_close(torch.stack(logits, 1), model(tokens), rtol=0, atol=1e-4)
    assert [buffer.data_ptr() for buffer in decoder.buffers()] == addresses


def test_the_cache_is_never_on_meta_and_follows_each_layers_device():
    from torch._subclasses import FakeTensorMode

    with torch.device("meta"):
        model = build()
    with pytest.raises(ValueError, match="meta"):
        CachedDecoder(model, 1, 8)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for number, block in enumerate(model.blocks):
            for layer in (layer for layer in block.modules() if hasattr(layer, "weight")):
                layer.weight = torch.nn.Parameter(torch.empty(layer.weight.shape, device=f"cuda:{number}"), False)
        assert [str(cache.values.device) for cache in CachedDecoder(model, 1, 8).caches] == ["cuda:0", "cuda:1"]


@pytest.mark.ci_only
def test_the_decode_step_is_one_graph_at_every_position(generator):
    from torch._dynamo.utils import counters

    torch._dynamo.reset()
    counters.clear()
    compiled = Generator(generator.model, generator.tokenizer, compile=True)
    compiled.stop_ids = []
    for prompts in (PROMPTS, PROMPTS[::-1]):
        assert new_tokens(compiled, prompts, temperature=0) == new_tokens(generator, prompts, temperature=0)
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


def test_the_decode_step_passes_torch_export():
    model, tokens = build(**WINDOWED), torch.arange(8)[None]
    exported = torch.export.export(CachedDecoder(model, 1, 8), (tokens[:, [0]], torch.tensor([[0]]))).module()
    logits = [exported(tokens[:, [i]], torch.tensor([[i]])) for i in range(8)]
    torch.testing.assert_close(torch.stack(logits, 1), model(tokens), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [1, 4, 2, 3]),
        (Sampling(temperature=0.5), [1, 16, 4, 9]),
        (Sampling(top_k=3), [0, 4, 2, 3]),
        (Sampling(top_p=0.5), [0, 4, 0, 3]),
        (Sampling(temperature=0), [0, 1, 0, 0]),
    ],
)
def test_sampling_has_the_right_distribution(sampling, weights):
    counts = Counter(sampling.choose(torch.tensor([1.0, 4, 2, 3]).log(), (n + 0.5) / 500) for n in range(500))
    assert [counts[token] / 500 for token in range(4)] == pytest.approx([w / sum(weights) for w in weights], abs=0.003)


def test_a_seed_decides_the_sample_whatever_else_is_in_the_batch(generator):
    assert new_tokens(generator, PROMPTS, seed=1)[0] == new_tokens(generator, PROMPTS[:1], seed=1)[0]
    assert new_tokens(generator, PROMPTS, seed=1) != new_tokens(generator, PROMPTS, seed=2)


def test_each_row_stops_at_its_own_eos(generator):
    free = new_tokens(generator, PROMPTS)
    generator.stop_ids = [eos := free[1][3]]
    assert new_tokens(generator, PROMPTS) == [row[: [*row, eos].index(eos)] for row in free]


@pytest.mark.parametrize("seed", range(5))
def test_streamed_text_is_the_text_of_the_tokens(generator, seed):
    [tokens] = new_tokens(generator, [list("é".encode())], 30, seed=seed)
    assert generator.generate(["é"], 30, seed=seed) == [generator.tokenizer.decode(tokens)]


def test_a_request_past_the_context_is_refused(generator):
    assert len(new_tokens(generator, PROMPTS, 31)[1]) == 31
    with pytest.raises(UserError, match="context length of 40"):
        new_tokens(generator, PROMPTS, 32)


def test_the_command_prints_the_continuation_alone(lab, cli):
    (lab.folder / "a.txt").write_text("abcdefg" * 500)
    cli("prepare", lab.folder / "a.txt", "--tokenizer=bytes", "--out", lab.folder / "text")
    run = lab.train("run", f"data.paths={lab.folder}/text/*.npy", "train.duration=40")
    assert cli("generate", run, "--prompt=abc", "--max-new-tokens=9", "--temperature=0").out == "defgabcde\n"
