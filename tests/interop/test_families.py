"""Models that transformers made and saved itself: each loads, computes and exports as it does there."""

import copy
import json

import pytest
import torch
from transformers import AutoConfig

from olmo_train import ModelConfig, Trainer, UserError
from olmo_train.interop.hf.config import from_hf, to_hf
from olmo_train.interop.hf.engines import exported_family
from tests.support.families import SMALL, TOKENS, assert_equals_transformers, save_random_model
from tests.support.lab import first_samples
from tests.support.layouts import ALL_KINDS, EACH_KIND
from tests.support.ranks import on_ranks

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
WINDOWS = {"use_sliding_window": True, "sliding_window": 5}
FULL, SLIDING = "full_attention", "sliding_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 300.0}
BASES = {FULL: {"rope_type": "linear", "factor": 3.0, "rope_theta": 700.0}}
BASES |= {SLIDING: {"rope_type": "default", "rope_theta": 30.0}}
OLMO3 = {"sliding_window": 5, "layer_types": [SLIDING, FULL, SLIDING], "rope_parameters": BASES}
GEMMA = OLMO3 | {"head_dim": 6, "query_pre_attn_scalar": 11, "rms_norm_eps": 1e-3}
GROUPS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "n_shared_experts": 2}
GROUPS |= {"moe_intermediate_size": 7, "first_k_dense_replace": 1, "routed_scaling_factor": 1.7}
DEEPSEEK = GROUPS | {"num_key_value_heads": 4, "kv_lora_rank": 9, "q_lora_rank": 11, "rms_norm_eps": 1e-3}
DEEPSEEK |= {"qk_nope_head_dim": 5, "qk_rope_head_dim": 6, "v_head_dim": 7}
DEEPSEEK_YARN = YARN | {"mscale": 1.3, "mscale_all_dim": 0.7}
PLAIN_QUERIES = {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "first_k_dense_replace": 0}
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
    "qwen2, later layers sliding": ("qwen2", WINDOWS | {"max_window_layers": 1}),
    "olmo3, a base for each kind of layer": ("olmo3", OLMO3),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "hidden_size": 34}),
    "smollm3, sliding": ("smollm3", WINDOWS | {"no_rope_layers": [0, 1, 0], "tie_word_embeddings": False}),
    "gemma3": ("gemma3_text", GEMMA),
    "gemma3, all sliding": ("gemma3_text", GEMMA | {"layer_types": None, "query_pre_attn_scalar": 6}),
    "gemma3, none sliding": ("gemma3_text", GEMMA | {"layer_types": [FULL] * 3, "hidden_activation": "silu"}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "deepseek_v3, yarn": ("deepseek_v3", DEEPSEEK | {"rope_parameters": DEEPSEEK_YARN, "n_shared_experts": 0}),
    "deepseek_v3, plain queries": ("deepseek_v3", DEEPSEEK | PLAIN_QUERIES),
    "deepseek_v3, dense": ("deepseek_v3", DEEPSEEK | {"first_k_dense_replace": 3, "tie_word_embeddings": True}),
    "glm4_moe": ("glm4_moe", GROUPS | {"head_dim": 22, "partial_rotary_factor": 0.3, "attention_bias": True}),
    "glm4_moe, norms": ("glm4_moe", GROUPS | {"use_qk_norm": True, "rope_parameters": YARN}),
}


def saved_by_transformers(name, folder):
    return save_random_model(*copy.deepcopy(MODELS[name]), folder)  # transformers changes the settings.


@pytest.mark.parametrize("name", MODELS)
def test_logits_gradients_greedy_text_and_the_export_equal_transformers(name, tmp_path, cli):
    assert_equals_transformers(*copy.deepcopy(MODELS[name]), tmp_path, cli)


def logits_and_first_loss(config):
    trainer = Trainer(config)
    with trainer._scorer.evaluating():
        logits = trainer._scorer.model(TOKENS)
    batch = first_samples(trainer, 2)
    return logits.tolist(), batch.tolist(), trainer.train_step().read()["loss"][0]


@pytest.mark.parametrize(("ranks", "layout"), [*EACH_KIND, ALL_KINDS, (4, ("parallel.tensor=4",))])
@pytest.mark.ci_only
def test_they_do_under_each_layout(lab, ranks, layout):
    lab.file.write_text("\n".join(line for line in lab.file.read_text().splitlines() if not line.startswith("model")))
    for name in ("qwen2", "qwen3_moe", "mixtral", "gemma3", "deepseek_v3, yarn"):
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
        ("qwen2", WINDOWS | {"layer_types": [SLIDING]}, "layer_types"),
        ("llama", {"rope_scaling": DEEPSEEK_YARN}, "mscale"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("smollm3", {"mlp_bias": True}, "mlp_bias"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3_text", {"attention_bias": True}, "attention_bias"),
        ("gemma3", {"text_config": SMALL, "quantization_config": {"bits": 4}}, "quantization_config"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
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
