"""Models that transformers made and saved itself: each loads, computes and exports as it does there."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from olmo_train import Generator, ModelConfig, Trainer, UserError
from olmo_train.data.tokenizer import load_tokenizer
from olmo_train.inference.generator import load_model
from olmo_train.interop.hf.config import from_hf, to_hf
from olmo_train.interop.hf.engines import exported_family
from olmo_train.interop.hf.weights import HfWeights
from tests.support.lab import first_samples
from tests.support.layouts import LAYOUTS, T
from tests.support.ranks import on_ranks

SMALL = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"intermediate_size": 44, "vocab_size": 257, "max_position_embeddings": 64}
SMALL |= {"pad_token_id": None, "eos_token_id": None, "bos_token_id": None}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5}
MODELS = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2, sliding": ("qwen2", WINDOWS | {"max_window_layers": 0}),
    "qwen3": ("qwen3", {"head_dim": 12, "rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e6}}),
    "mistral": ("mistral", {"sliding_window": 5, "head_dim": 6}),
    "llama, wide heads": ("llama", {"head_dim": 16}),
    "olmo2, wide heads": ("olmo2", {"head_dim": 16}),
    "olmoe": ("olmoe", EXPERTS),
    "flex_olmo": ("flex_olmo", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"head_dim": 12, "moe_intermediate_size": 20, "mlp_only_layers": [0]}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 5}),
}
TOKENS = torch.randint(257, (3, 14), generator=torch.Generator().manual_seed(0))


def saved_by_transformers(name, folder):
    family, settings = MODELS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SMALL | settings))
    with torch.no_grad():
        for parameter in model.parameters():  # So that no gain is 1, and no bias or router 0.
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("name", MODELS)
def test_logits_gradients_greedy_text_and_the_export_equal_transformers(name, tmp_path, cli):
    theirs = saved_by_transformers(name, tmp_path / "theirs")
    ours = load_model(HfWeights(str(tmp_path / "theirs"))).requires_grad_()
    assert ours.config.n_parameters == theirs.num_parameters() == sum(p.numel() for p in ours.parameters())
    expected = theirs(TOKENS).logits
    torch.testing.assert_close(ours(TOKENS), expected, rtol=0, atol=1e-5)

    prompt = TOKENS[:1, :7]
    greedy = theirs.generate(prompt, max_new_tokens=6, do_sample=False)[0, 7:].tolist()
    generator = Generator(ours, load_tokenizer("bytes"))
    generator.stop_ids = []
    assert [token for _, token in generator.stream_tokens(prompt.tolist(), 6, temperature=0)] == greedy

    cli("export", tmp_path / "theirs", tmp_path / "out", "--dtype=fp32")
    stored = (load_file(tmp_path / folder / "model.safetensors") for folder in ("out", "theirs"))
    torch.testing.assert_close(*stored, rtol=0, atol=0)
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(again) is type(theirs)
    torch.testing.assert_close(again(TOKENS).logits, expected, rtol=0, atol=1e-6)

    # Saved as if they were weights, their gradients come back under our names.
    for logits in (ours(TOKENS), expected):
        F.cross_entropy(logits[:, :-1].flatten(0, 1), TOKENS[:, 1:].flatten()).backward()
    for parameter in theirs.parameters():
        parameter.data = parameter.grad
    theirs.save_pretrained(tmp_path / "gradients")
    gradients = dict(load_model(HfWeights(str(tmp_path / "gradients"))).named_parameters())
    torch.testing.assert_close({n: p.grad for n, p in ours.named_parameters()}, gradients, rtol=0, atol=1e-5)


def logits_and_first_loss(config):
    trainer = Trainer(config)
    with trainer._scorer.evaluating():
        logits = trainer._scorer.model(TOKENS)
    batch = first_samples(trainer, 2)
    return logits.tolist(), batch.tolist(), trainer.train_step().read()["loss"][0]


@pytest.mark.parametrize(("ranks", "layout"), [*LAYOUTS[:3], LAYOUTS[-1], (4, ("parallel.tensor=4",)), (4, (T,))])
def test_they_do_under_each_layout(lab, ranks, layout):
    lab.file.write_text("\n".join(line for line in lab.file.read_text().splitlines() if not line.startswith("model")))
    for name in ("qwen2", "qwen3_moe", "mixtral"):
        theirs = saved_by_transformers(name, lab.folder / name)
        config = lab.config(f"load_path={lab.folder / name}", "train.global_batch_size=2", *layout)
        for logits, batch, loss in on_ranks(ranks, logits_and_first_loss, config):
            logits, batch = torch.tensor(logits), torch.tensor(batch)
            torch.testing.assert_close(logits, theirs(TOKENS).logits, rtol=0, atol=1e-5)
            assert loss == pytest.approx(theirs(batch, labels=batch).loss.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("qwen2_moe", {}, "model_type qwen2_moe"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", WINDOWS | {"max_window_layers": 1}, "layer_types"),
        ("mistral", {"rope_scaling": {"type": "linear", "factor": 2}}, "RoPE scaling in sliding layers"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("qwen3_moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
    ],
)
def test_what_we_cannot_compute_is_refused_by_name(family, settings, named):
    with pytest.raises(UserError, match=named):
        from_hf(SMALL | settings | {"model_type": family}, "there")


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model.moe={score: sigmoid}", "model.moe.score: softmax"),
        ("model.moe={shared_d_ff: 8}", "model.moe.shared_d_ff: 0"),
        ("model.moe={bias_rate: 0}", "model.moe.bias_rate: null"),
        ("model.attention=[softmax_nope, softmax]", "model.attention: softmax"),
        ("model.qkv_bias=true", "model.qkv_bias: false"),
    ],
)
def test_check_says_beforehand_what_will_not_export(lab, cli, override, named):
    facts = json.loads(cli("check", *lab.arguments("run", override), "--offline", "--json").out)
    assert facts["exports_as"] is None and named in facts["warnings"][0]


def test_a_config_json_that_leaves_keys_out_means_what_it_does_to_transformers():
    for family in {family for family, _ in MODELS.values()}:
        sizes = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 32, "intermediate_size": 8}
        sparse = sizes | {"vocab_size": 9, "model_type": family}
        full = AutoConfig.for_model(**sparse).to_dict()
        ours, theirs = (to_hf(from_hf(config, "there"), None, "float32") for config in (sparse, full))
        assert ours == theirs, family


def test_a_key_that_no_familys_table_knows_is_never_dropped(monkeypatch):
    model, architecture = ModelConfig(32, 1, 4, 9), ModelConfig.architecture
    monkeypatch.setattr(ModelConfig, "architecture", lambda self: architecture(self) | {"new_key": self is model})
    with pytest.raises(UserError, match=r"expresses model\.new_key"):
        exported_family(model, None)
