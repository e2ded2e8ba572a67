"""OLMo Hybrid, Qwen3-Next and Qwen3.5, against transformers."""

import json
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from olmo_train import ModelConfig, RunConfig, UserError
from olmo_train.config.schema import convert
from olmo_train.inference.generator import load_model
from olmo_train.interop.hf.config import from_hf, require_exportable
from olmo_train.interop.hf.families import family_of
from olmo_train.interop.hf.weights import HfWeights
from olmo_train.interop.weights import use_weights
from tests.parallel.test_layouts import assert_same_rows
from tests.support.families import ANY_WIDTH, SMALL, TOKENS, assert_equals_transformers, perturbed, save_random_model
from tests.support.layouts import C, P, T, slow
from tests.train.test_any_number_of_ranks import assert_same_bits

LINEAR, FULL = "linear_attention", "full_attention"
# No size here divides another, apart from the key heads, which must.
DELTANET = {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3}
DELTANET |= {"linear_key_head_dim": 7, "linear_value_head_dim": 5, "rms_norm_eps": 1e-3}
DELTANET |= {"layer_types": [LINEAR, FULL, LINEAR]}
QWEN = DELTANET | {"head_dim": 12, "rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5}}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 9}
EXPERTS |= {"shared_expert_intermediate_size": 11}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 16}
IMAGE_ROPE = {"mrope_section": [1, 1, 1], "mrope_interleaved": True}
NO_ROPE = {"rope_parameters": {"rope_theta": None}}
CASES = {
    "OLMo, as published": ("olmo_hybrid", NO_ROPE | {"num_hidden_layers": 2, "num_attention_heads": 2}),
    "OLMo, grouped": ("olmo_hybrid", DELTANET | {"linear_allow_neg_eigval": False, "rope_parameters": YARN}),
    "Qwen3-Next": ("qwen3_next", QWEN | EXPERTS | {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "Qwen3-Next, dense": ("qwen3_next", QWEN | {"num_experts": 0, "rope_parameters": YARN, "head_dim": 16}),
    "Qwen3.5": ("qwen3_5_text", QWEN | {"tie_word_embeddings": True}),
    "Qwen3.5, sparse": ("qwen3_5_moe_text", QWEN | EXPERTS | {"rope_parameters": QWEN["rope_parameters"] | IMAGE_ROPE}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_family_equals_transformers_and_comes_back(case, tmp_path, cli):
    model_type, settings = CASES[case]
    assert_equals_transformers(model_type, settings, tmp_path, cli, same_names=model_type == "qwen3_next")


@pytest.mark.parametrize("case", ["OLMo, grouped", "Qwen3-Next"])
def test_texts_of_several_chunks_and_tensors_as_transformers_holds_them(case, tmp_path):
    model_type, settings = CASES[case]
    theirs = save_random_model(model_type, settings | {"max_position_embeddings": 256}, tmp_path)
    theirs.save_pretrained(tmp_path, save_original_format=False)
    tokens = torch.randint(257, (2, 141))
    with torch.no_grad():
        logits = load_model(HfWeights(str(tmp_path)))(tokens)
        torch.testing.assert_close(logits, theirs(tokens).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("wrapper", "case"), [("qwen3_5", "Qwen3.5"), ("qwen3_5_moe", "Qwen3.5, sparse")])
def test_qwen3_5_as_published_is_read_without_its_vision_tower_and_its_mtp(wrapper, case, tmp_path):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"num_position_embeddings": 4, "patch_size": 2}
    text = SMALL | CASES[case][1] | {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mlp_only_layers": []}
    text |= {"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "full_attention_interval": 4}
    tied = text.get("tie_word_embeddings", False)
    config = AutoConfig.for_model(wrapper, text_config=deepcopy(text), vision_config=vision, tie_word_embeddings=tied)
    torch.manual_seed(0)
    theirs = perturbed(AutoModelForImageTextToText.from_config(config, **ANY_WIDTH))
    theirs.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(load_file(file) | {"mtp.fc.weight": torch.zeros(32, 64)}, file)

    weights = HfWeights(str(tmp_path))
    vision_note, tensor_note = weights.notes
    assert "vision_config" in vision_note and "model.visual." in tensor_note
    with torch.no_grad():
        torch.testing.assert_close(load_model(weights)(TOKENS), theirs(TOKENS).logits, rtol=0, atol=1e-5)


def test_the_shipped_hybrid_is_the_published_one():
    """transformers' defaults are the published sizes."""
    published = AutoConfig.for_model("olmo_hybrid", **deepcopy(NO_ROPE)).to_dict()
    shipped = RunConfig.load("olmo-hybrid-7b").model
    assert from_hf(published, "the hub").architecture() == shipped.architecture()


@pytest.mark.parametrize(
    ("rope", "attention", "is_noted"),
    [
        ({}, "softmax", False),
        ({"rope_theta": None}, "softmax_nope", False),
        ({"rope_parameters": None}, "softmax_nope", True),
        ({"rope_parameters": None, "rope_theta": 5e5}, "softmax", False),
    ],
)
def test_each_way_to_say_that_olmo_has_no_rope(rope, attention, is_noted):
    model = from_hf(SMALL | {"model_type": "olmo_hybrid"} | rope, "the folder", notes := [])
    assert model.layer_attentions == ["gated_deltanet", "gated_deltanet", attention]
    assert bool(notes) == is_noted


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("olmo_hybrid", {"layer_types": [LINEAR, "sliding_attention", FULL]}, "layer_types must give"),
        ("olmo_hybrid", {"linear_use_gate": False}, "linear_use_gate: False"),
        ("olmo_hybrid", {"attention_bias": True}, "attention_bias: True"),
        ("qwen3_next", {"layer_types": [LINEAR, FULL]}, "each of the 3 layers"),
        ("qwen3_next", {"decoder_sparse_step": 2}, "decoder_sparse_step: 2"),
        ("qwen3_next", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate: False"),
        ("qwen3_5_text", {"linear_num_key_heads": 5}, "must divide"),
    ],
)
def test_what_we_lack_is_refused_by_name(model_type, settings, message):
    with pytest.raises(UserError, match=message):
        from_hf(SMALL | {"model_type": model_type} | settings, "the folder")


OLMO = {"d_model": 32, "n_layers": 4, "n_heads": 4, "vocab_size": 257, "attention": ["gated_deltanet", "softmax"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attention": "gated_deltanet"}, "OlmoHybrid, needs model.attention: gated_deltanet in some layers"),
        ({"attention": ["gated_deltanet", "softmax", "softmax_nope"]}, "either softmax or softmax_nope"),
        ({"deltanet": {"norm_eps": 1e-6}}, "OlmoHybrid, needs model.deltanet.norm_eps: 1e-05"),
        ({"sliding_window": 5}, "OlmoHybrid, needs model.sliding_window: null"),
        ({"export_as": "olmo-hybrid"}, "model.export_as must be one of"),
    ],
)
def test_a_hybrid_that_no_family_expresses_is_refused_with_the_nearest(change, message):
    with pytest.raises(UserError, match=message):
        require_exportable(convert(ModelConfig, OLMO | change))


# Our own runs

OWN_OLMO = ("model={attention: [gated_deltanet, softmax_nope], n_layers: 3}",)
OWN_QWEN = (
    "model={attention: [gated_deltanet, softmax_gated], norm_position: pre, norm_offset: true, qk_norm_per_head: true}",
    "model.deltanet={n_key_heads: 2, negative_eigenvalues: false, norm_eps: 1e-6}",
    "model.rope={dim: 4, layout: interleaved}",
)
SPARSE = "model.moe={n_experts: 4, d_ff: 12, shared_d_ff: 10, shared_gate: true}"


@pytest.mark.parametrize(
    ("model", "model_type"),
    [
        (OWN_OLMO, "olmo_hybrid"),
        (OWN_QWEN, "qwen3_5_text"),
        ((*OWN_QWEN, SPARSE), "qwen3_next"),
        ((*OWN_QWEN, SPARSE, "model.export_as=qwen3_5_moe_text"), "qwen3_5_moe_text"),
    ],
)
def test_a_model_trained_from_scratch_exports(lab, cli, model, model_type):
    run = lab.train("run", *model, "model.init.std=0.05", "train.duration=2")
    cli("export", run, lab.folder / "out")
    theirs, loading = AutoModelForCausalLM.from_pretrained(lab.folder / "out", output_loading_info=True, **ANY_WIDTH)
    assert theirs.config.model_type == model_type and not any(loading.values())
    with torch.no_grad():
        expected = use_weights(str(run), load_model)(TOKENS)
        torch.testing.assert_close(theirs(TOKENS).logits, expected, rtol=0, atol=1e-5)


def test_olmo_is_written_under_the_names_that_it_is_published_with(tmp_path, cli):
    save_random_model(*CASES["OLMo, as published"], tmp_path / "theirs")
    cli("export", tmp_path / "theirs", tmp_path / "out")
    names = load_file(tmp_path / "out/model.safetensors").keys()
    assert {"model.layers.0.input_layernorm.weight", "model.layers.0.linear_attn.q_conv1d.weight"} <= names
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_parameters"]["rope_theta"] is None


TRAINING = ("data={seq_len: 29, document_masking: true, eos_token_id: 9}", "log.layer_norms=true")
TRAINING += ("train={duration: 3, global_batch_size: 5, micro_batch_size: 2}",)
TRAINING += ("optim={name: muon, lr: 3e-3, eps: 1e-4, mup_base_width: 16}",)


@pytest.mark.ci_only
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, (T,)),
        (2, (C, "parallel.expert=2")),
        (2, (P,)),
        (8, (T, C, P, "parallel.expert=2")),
    ],
)
def test_qwen3_next_trains_from_scratch_as_on_one_process(lab, ranks, layout):
    options = (*OWN_QWEN, SPARSE, *TRAINING)
    assert_same_rows(lab.train("run", *options, *layout, ranks=ranks), lab.train("one", *options))


@pytest.mark.parametrize(("counts", "layout"), [((1, 2), ()), pytest.param((2, 4), (C,), marks=slow)])
def test_the_number_of_data_ranks_changes_no_bit_of_qwen3_next(lab, counts, layout):
    options = (*OWN_QWEN, SPARSE, *TRAINING, "train.same_bits=true", *layout)
    assert_same_bits(*(lab.train(f"on-{ranks}", *options, ranks=ranks) for ranks in counts))


def test_tensor_ranks_read_their_rows_of_the_fused_projections_and_the_run_remembers_its_family(lab):
    settings = CASES["Qwen3-Next, dense"][1] | {"linear_num_key_heads": 2}
    save_random_model("qwen3_next", settings, lab.folder / "theirs")
    lab.file.write_text("\n".join(line for line in lab.file.read_text().splitlines() if "d_model" not in line))
    start = (f"load_path={lab.folder}/theirs", "load_progress=false", "train.stop_at=0")
    run = lab.train("run", *start, T, ranks=2)

    expected = load_model(HfWeights(str(lab.folder / "theirs"))).state_dict()
    torch.testing.assert_close(run.tensors(), expected, rtol=0, atol=0)
    assert family_of(use_weights(str(run), lambda weights: weights.model)) == "qwen3_next"
