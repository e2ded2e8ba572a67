import json
import os
import shutil

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from werkzeug.wrappers import Response

from olmo_train import Generator, RunConfig, Transformer, UserError
from olmo_train.interop.hf.config import from_hf
from olmo_train.storage.hub import hub_file
from olmo_train.tools.inspection import samples_of_step
from tests.support.lab import LOSS, Run, fit
from tests.support.ranks import ROOT

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = torch.randint(257, (2, 32), generator=torch.Generator().manual_seed(0))
PRE = "norm_position: pre, qk_norm: false"
YARN = "scaling: {name: yarn, factor: 4, original_seq_len: 8}"
LLAMA3 = "scaling: {name: llama3, factor: 4, original_seq_len: 16}"


@pytest.mark.parametrize(
    ("family", "model"),
    [
        ("Olmo", f"{PRE}, norm: layer, norm_affine: false, norm_eps: 1e-5, clip_qkv: 1, tie_embeddings: true"),
        ("Olmo2", "norm_eps: 1e-3, rope: {layout: interleaved, scaling: {name: linear, factor: 2}}"),
        ("Olmo3", f"norm_eps: 1e-3, sliding_window: 5, n_layers: 4, rope: {{{YARN}}}"),
        ("Llama", f"{PRE}, norm_eps: 1e-3, tie_embeddings: true, rope: {{{LLAMA3}}}"),
    ],
)
def test_an_export_scores_as_we_do_and_imports_again(lab, cli, family, model):
    options = (f"model={{{model}}}", "model={embedding_size: 264, rope: {theta: 777}, init: {std: 0.2}}")
    run, out = lab.train("run", *options, "data.tokenizer=bytes", "train.duration=3", ranks=3), lab.folder / "hf"
    ours = Transformer(lab.config(*options).model)
    ours.load_state_dict(run.tensors())
    assert ("5.0 to 5.12" in cli("export", run, out, "--shard-gb=4e-5").err) == (family == "Olmo3")
    theirs, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert type(theirs).__name__ == f"{family}ForCausalLM" and not any(report.values())
    assert len(list(out.glob("model-*.safetensors"))) > 1 and theirs.generation_config.eos_token_id == 256
    torch.testing.assert_close(theirs(TOKENS).logits, ours(TOKENS), rtol=0, atol=1e-4)
    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer("é x")["input_ids"] == list("é x".encode()) and tokenizer.eos_token_id == 256
    theirs.save_pretrained(lab.folder / "theirs")
    imported = Generator.load(lab.folder / "theirs", tokenizer="bytes").model
    torch.testing.assert_close(imported(TOKENS), ours(TOKENS), rtol=0, atol=1e-4)
    as_version_4_reads_it = json.loads((out / "config.json").read_text()) | {"rope_parameters": None}
    assert from_hf(as_version_4_reads_it, "") == imported.config


def test_an_export_takes_a_dtype_and_replaces_an_earlier_one(lab, cli):
    run = lab.train("run", "train.duration=1")
    cli("export", run, lab.folder / "hf", "--shard-gb=4e-5")
    cli("export", run, lab.folder / "hf", "--dtype=BF16")
    assert [file.name for file in (lab.folder / "hf").glob("model*")] == ["model.safetensors"]
    head = AutoModelForCausalLM.from_pretrained(lab.folder / "hf").lm_head.weight
    assert torch.equal(head, run.tensors()["head.weight"].bfloat16())
    assert "holds a checkpoint" in cli("export", run, f"{run}/step1", code=2).err


def test_an_export_follows_the_umask(lab, cli):
    run, before = lab.train("run", "train.duration=1"), os.umask(0o027)
    try:
        cli("export", run, lab.folder / "hf", "--shard-gb=4e-5")
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in (lab.folder / "hf").iterdir()} == {0o640}


def test_an_export_never_hides_a_runs_newer_checkpoints(lab, cli):
    run = lab.train("run", "data.tokenizer=bytes", "train.stop_at=1")
    assert "holds a checkpoint" in cli("export", run, run, code=2).err
    cli("export", run, lab.folder / "hf")
    shutil.copytree(lab.folder / "hf", str(run), dirs_exist_ok=True)
    lab.train("run", "data.tokenizer=bytes", "train.stop_at=2")
    assert torch.equal(Generator.load(str(run)).model.head.weight, run.tensors(2)["head.weight"])


@pytest.mark.parametrize("target", ["", "step5-unsharded"])
def test_an_export_stays_out_of_olmos_checkpoints(cli, tmp_path, target):
    theirs = shutil.copytree(ROOT / "tests/interop/recorded/gqa-linear", tmp_path / "theirs")
    source = ROOT / "tests/stored/v1/run"
    assert "holds a checkpoint" in cli("export", source, theirs / target, code=2).err


def test_a_cached_hub_model_in_one_file_loads_offline(lab, cli, serve, monkeypatch):
    run = lab.train("run", "data.tokenizer=bytes", "train.duration=1")
    cli("export", run, lab.folder / "hf")

    def hub(request):
        file = lab.folder / "hf" / request.path.removeprefix("/owner/model/resolve/main/")
        if not file.is_file():
            return Response(status=404)
        return Response(file.read_bytes(), headers={"X-Repo-Commit": "0" * 40, "ETag": f'"{file.name}"'})

    url = serve(hub).url
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(lab.folder / "cache"))
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert torch.equal(Generator.load("owner/model").model.head.weight, run.tensors()["head.weight"])
    with pytest.raises(UserError, match=r"config\.json is not cached"):
        Generator.load("owner/other")


def test_an_architecture_that_no_family_has_is_refused_with_the_reason(lab, cli):
    run = lab.train("run", "train.duration=1", "model.clip_qkv=8")
    assert "Olmo2, needs model.clip_qkv: null" in cli("export", run, lab.folder / "hf", code=2).err
    assert not (lab.folder / "hf").exists()


@pytest.mark.parametrize(
    "setting",
    [{"model_type": "gpt2"}, {"attention_bias": True}, {"mlp_bias": True}, {"rope_scaling": {"type": "dynamic"}}],
)
def test_a_foreign_model_that_we_cannot_express_is_refused(setting):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 9}
    with pytest.raises(UserError, match="not supported"):
        from_hf({"model_type": "llama"} | sizes | setting, "origin")


@pytest.mark.ci_only
def test_smollm2_imports_generates_trains_on_and_exports_back(cli, tmp_path, monkeypatch):
    try:
        original = safetensors.torch.load_file(hub_file(SMOL, "model.safetensors"))
    except UserError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    theirs, tokenizer = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), AutoTokenizer.from_pretrained(SMOL)
    prompt = "The capital of France is"
    ids, ours = tokenizer(prompt, return_tensors="pt")["input_ids"], Generator.load(SMOL)
    torch.testing.assert_close(ours.model(ids), theirs(ids).logits, rtol=0, atol=1e-4)
    expected = theirs.generate(ids, max_new_tokens=16, do_sample=False)[0, ids.shape[1] :]
    assert ours.generate([prompt], 16, temperature=0) == [tokenizer.decode(expected, skip_special_tokens=True)]

    monkeypatch.chdir(tmp_path)
    said = cli("prepare", ROOT / "docs/config.md", "--tokenizer", SMOL, "--out", "data/smollm2")
    assert "ends with <|endoftext|> (id 0)" in said.out
    # At a learning rate of 0, one run shows both its own loss and the way back.
    small = ["data.seq_len=32", "train={global_batch_size: 2, precision: fp32, stop_at: 1}", "optim.lr=0"]
    fit(config := RunConfig.load("continue-smollm2", small))
    cli("export", config.save_folder, "back", "--dtype=bf16")
    torch.testing.assert_close(safetensors.torch.load_file("back/model.safetensors"), original, rtol=0, atol=0)
    back, chat = AutoTokenizer.from_pretrained("back"), [{"role": "user", "content": "Name a colour."}]
    asked = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert back.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] == asked["input_ids"][0].tolist()
    assert back.special_tokens_map == tokenizer.special_tokens_map and back.chat_template == tokenizer.chat_template
    assert GenerationConfig.from_pretrained("back").eos_token_id == [2, 0]
    for key in ("bos_token_id", "pad_token_id"):
        assert getattr(GenerationConfig.from_pretrained("back"), key) == getattr(theirs.generation_config, key)
    returned = AutoModelForCausalLM.from_pretrained("back", dtype="float32")
    assert torch.equal(*(model.generate(**asked, max_new_tokens=6) for model in (returned, theirs)))
    batch = torch.tensor([sample["tokens"] for sample in samples_of_step(config, 1)])
    assert Run(config.save_folder).column(LOSS) == pytest.approx([theirs(batch, labels=batch).loss.item()], abs=1e-4)
