import json
import pickle
import shutil
import tarfile

import numpy as np
import pytest
import torch
import yaml

from olmo_train import RunConfig, Trainer, UserError
from olmo_train.base.pieces import Piece
from olmo_train.interop.configs import read_config
from olmo_train.interop.olmo_core.dcp import DistributedCheckpoint
from olmo_train.interop.weights import use_weights
from olmo_train.plan.steps import Plan
from olmo_train.storage import locate
from tests.interop.test_olmo import RunsCode
from tests.support.lab import LOSS, NORM, RATE, Run, fit
from tests.support.layouts import C, P, T
from tests.support.ranks import ROOT, on_ranks

NAMES = ["olmo3", "llama-tied", "olmo2-tensor-parallel"]
ATTENTION = "model.block.sequence_mixer"


def unpack(name, folder):
    with tarfile.open(ROOT / f"tests/interop/recorded_olmo_core/{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def recorded(tmp_path):
    return unpack("olmo3", tmp_path)


def config_of(folder, *overrides):
    paths = [f"save_folder={folder}/ours", f"load_path={folder}/step5", f"dataset.paths=[{folder}/tokens.npy]"]
    return RunConfig.load(folder / "step5/config.json", [*paths, *overrides])


def assert_follows_olmo_core(folder):
    run, theirs = Run(folder / "ours"), [json.loads(line) for line in (folder / "metrics.jsonl").open()][5:]
    assert run.column("step") == [row["step"] for row in theirs] == list(range(6, 13))
    for key, their_key in [(LOSS, "train/CE loss"), (NORM, "optim/total grad norm")]:
        if their_key in theirs[0]:  # It measures the norm only to clip.
            np.testing.assert_allclose(run.column(key), [row[their_key] for row in theirs], rtol=2e-5, err_msg=key)
    scales = [row["optim/LR (group 0)"] / rate for row, rate in zip(theirs, run.column(RATE), strict=True)]
    np.testing.assert_allclose(scales, 0.2 if "tensor-parallel" in folder.name else 1)  # Its first group is slower.


@pytest.mark.parametrize("name", NAMES)
def test_a_run_goes_on_along_olmo_cores_own_curve(tmp_path, name):
    fit(config_of(folder := unpack(name, tmp_path / name)))
    assert_follows_olmo_core(folder)


@pytest.mark.parametrize(
    ("name", "ranks", "layout"),
    [
        ("olmo3", 2, ()),
        ("olmo2-tensor-parallel", 2, (T,)),
        ("olmo3", 2, (C,)),
        ("llama-tied", 2, (P,)),
        ("llama-tied", 8, (T, C, P)),
    ],
)
@pytest.mark.ci_only
def test_so_do_all_layouts(tmp_path, name, ranks, layout):
    folder = unpack(name, tmp_path / name)
    on_ranks(ranks, fit, config_of(folder, *layout))
    assert_follows_olmo_core(folder)


def test_the_imported_config_is_the_same_run_and_may_leave_its_model_to_load_path(recorded, cli, web):
    file, native = recorded / "step5/config.json", recorded / "native.yaml"
    tree = yaml.safe_load(cli("import-config", file).out)
    native.write_text(yaml.safe_dump(tree))
    assert RunConfig.load(native) == RunConfig.load(file)
    native.write_text(yaml.safe_dump(tree | {"model": None, "load_path": f"{web.url}/step5"}))
    cli("train", native, f"save_folder={recorded}/ours", f"data.paths={recorded}/tokens.npy")
    assert_follows_olmo_core(recorded)


def test_a_config_as_an_editor_or_an_earlier_version_saved_it(recorded):
    file = recorded / "step5/config.json"
    expected, model = config_of(recorded), use_weights(str(file.parent), lambda weights: weights.model)
    text = json.dumps(json.loads(file.read_text().replace("sequence_mixer", "attention")), indent="\t")
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert config_of(recorded) == expected and expected.model == model
    for path in (recorded, file.parent, file.parent / "model_and_optim"):
        assert use_weights(str(path), lambda weights: weights.model) == model


def test_a_named_mix_is_read_from_the_checkpoints_list_and_a_stage_goes_on_where_it_stood(recorded):
    file = recorded / "step5/config.json"
    tree = json.loads(file.read_text()) | {"load_path": "stage1"}
    tree["dataset"] |= {"paths": None, "mix": "OLMo-mix-0625"}
    file.write_text(json.dumps(tree))
    began, goes_on = read_config(file), read_config(file, ["load_path=step5"])
    assert (began["load_path"], began["load_progress"], began["data"]["paths"]) == ("stage1", False, ["tokens.npy"])
    assert began["load_data_position"] is False and RunConfig.from_dict(goes_on).load_progress
    (file.parent / "data_paths.txt").unlink()
    with pytest.raises(UserError, match=r"dataset\.mix needs .*data_paths\.txt"):
        read_config(file)


def test_the_data_position_needs_its_order_and_its_folder_is_never_written(recorded):
    with pytest.raises(UserError, match=r"needs data.order: olmo and data.seed: 8\. .*load_progress: false"):
        Trainer(config_of(recorded, "data.order=keyed", "data.seed=7"))
    trainer = Trainer(config_of(recorded, "data.order=keyed", "load_progress=false"))
    assert (trainer.progress.step, trainer.optimizer.n_updates) == (0, 6)  # Its save at step 0 counts as an update.
    with pytest.raises(UserError, match="holds OLMo-core's checkpoints"):
        Trainer(config_of(recorded, f"save_folder={recorded}"))


@pytest.mark.parametrize("name", [".metadata", "rank0.pt"])
def test_no_code_runs_from_a_checkpoint(recorded, name):
    [file], payload = (recorded / "step5").glob(f"*/{name}"), RunsCode(str(recorded / "ran"))
    file.write_bytes(pickle.dumps(payload)) if name == ".metadata" else torch.save(payload, file)
    with pytest.raises(UserError, match=f"cannot load .*{name}: it asks to run posix.mkdir"):
        Trainer(config_of(recorded))
    assert not (recorded / "ran").exists()


def test_nor_from_a_tensor(recorded):
    stored, name = DistributedCheckpoint(locate(recorded / "step5/model_and_optim")), "model.lm_head.norm.weight"
    torch.save(RunsCode(str(recorded / "ran")), file := recorded / "step5/model_and_optim/code.distcp")
    stored._chunks[name][0] = stored._chunks[name][0]._replace(file=file.name, start=0, length=file.stat().st_size)
    with pytest.raises(UserError, match=f"cannot load {name} from .*code.distcp"):
        stored.fill(name, Piece.whole(torch.empty(16)))
    assert not (recorded / "ran").exists()


@pytest.mark.parametrize("damage", ["a flipped bit", "cut short", "missing"])
def test_damage_names_the_file(recorded, damage):
    file = recorded / "step5/model_and_optim/__1_0.distcp"
    data = bytearray(file.read_bytes())
    data[data.index(b"PK\x07\x08", data.index(b"/data/0")) - 1] ^= 1  # the last byte of the first tensor
    file.write_bytes(data if damage == "a flipped bit" else data[:100]) if damage != "missing" else file.unlink()
    with pytest.raises(UserError, match=file.name):
        Trainer(config_of(recorded))


def test_an_export_has_the_first_loss_in_transformers(tmp_path, cli):
    import transformers

    folder = unpack("llama-tied", tmp_path)
    shutil.rmtree(folder / "step5/train")  # as published checkpoints often are
    cli("export", folder / "step5", folder / "hf")
    # OLMo-core's sixth batch is the second of its second epoch.
    order = np.random.Generator(np.random.PCG64(7 + 2)).permutation(35)[8:16]
    tokens = torch.from_numpy(np.fromfile(folder / "tokens.npy", np.uint8)[:560].reshape(35, 16)[order]).long()
    loss = transformers.AutoModelForCausalLM.from_pretrained(folder / "hf")(tokens, labels=tokens).loss
    assert loss.item() == pytest.approx(
        json.loads((folder / "metrics.jsonl").read_text().splitlines()[5])["train/CE loss"]
    )
    assert Trainer(config_of(folder)).progress.step == 0


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("model.name=normalized", "model.name"),
        ("model.block.name=peri_norm", "model.block.name"),
        ("model.block.layer_norm.bias=true", "layer_norm has a bias"),
        ("model.block.feed_forward.activation=gelu_tanh", "feed_forward.activation"),
        ("model.block.feed_forward.bias=null", r"feed_forward.bias: true \(OLMo-core's default"),
        ("model.block.feed_forward.hidden_size=48", "differ in d_ff"),
        ("model.embed_scale=4", "model.embed_scale"),
        ("model.new_idea=true", "unknown key model.new_idea"),
        (f"{ATTENTION}.attention_sinks=true", "attention_sinks"),
        (f"{ATTENTION}._CLASS_=olmo_core.nn.attention.GatedDeltaNetConfig", "GatedDeltaNetConfig"),
        (f"{ATTENTION}.rope.partial_rotary_factor=0.5", "partial_rotary_factor"),
        (f"{ATTENTION}.rope.scaling._CLASS_=PIRoPEScalingConfig", "rope.scaling"),
        ("model.n_layers=3", "sliding_window"),
        ("dataset._CLASS_=NumpyVSLDatasetConfig", "NumpyVSLDatasetConfig"),
        ("train_module.optim._CLASS_=LionConfig", "LionConfig"),
        ("train_module.optim.step_increment_bugfix=false", "step_increment_bugfix"),
        ("train_module.optim.group_overrides.0.opts.betas=[0,0]", "opts.betas"),
        ("train_module.scheduler._CLASS_=SequentialScheduler", "SequentialScheduler"),
        ("train_module.float8_config.ao_recipe=rowwise", "float8_config.ao_recipe"),
        ("train_module.float8_config.ao.cast_config_weight.scaling_type=disabled", "cast_config_weight"),
        ("dataset.max_target_sequence_length=24", "a multiple of sequence_length"),
        ("trainer.callbacks.mine._CLASS_=my.Callback", "callbacks.mine"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(recorded, override, named):
    with pytest.raises(UserError, match=named):
        config_of(recorded, override)


def test_label_mask_paths_are_our_label_masks(recorded):
    config = config_of(recorded, "dataset.label_mask_paths=[a.npy]")
    assert (config.data.label_masks, config.train.loss_divisor) == (["a.npy"], "targets")


@pytest.mark.parametrize(
    "dataset",
    [
        {"max_target_sequence_length": 32},
        {"_CLASS_": "NumpyPackedFSLDatasetConfig", "source_group_size": 8, "long_doc_strategy": "truncate"},
    ],
)
def test_a_dataset_whose_order_we_lack_trains_but_gives_no_position(recorded, dataset):
    file, state_file = recorded / "step5/config.json", recorded / "step5/train/rank0.pt"
    tree = json.loads(file.read_text())
    tree["dataset"] |= dataset
    file.write_text(json.dumps(tree))
    state = torch.load(state_file, weights_only=False)
    state["data_loader"]["max_target_sequence_length"] = dataset.get("max_target_sequence_length")
    torch.save(state, state_file)

    with pytest.raises(UserError, match="needs OLMo-core's own data loader"):
        Trainer(config_of(recorded, "data.order=olmo", "data.seed=8"))
    assert fit(config_of(recorded, "load_progress=false", "load_data_position=false", "train.stop_at=1"))["step"] == 1


def test_float8_with_one_scale_a_tensor_is_ours(recorded):
    given = "train_module.float8_config={enabled: %s, ao: {round_scales_to_power_of_2: true}}"
    assert [config_of(recorded, given % enabled).train.float8 for enabled in ("true", "false")] == [True, False]


def test_a_half_cosine_with_a_hard_stop_in_epochs(recorded):
    file = recorded / "step5/config.json"
    tree = json.loads(file.read_text())
    tree["train_module"]["optim"]["lr"] = 1e-2
    tree["train_module"]["scheduler"] = {"_CLASS_": "HalfCosWithWarmup", "warmup": 4, "warmup_min_lr": 1e-3}
    tree["trainer"] |= {"max_duration": {"value": 12, "unit": "steps"}, "hard_stop": {"value": 2, "unit": "epochs"}}
    file.write_text(json.dumps(tree))

    config = config_of(recorded)
    plan = Plan(config, epoch_size=4 * config.train.global_batch_size)
    assert (plan.last_step, plan.final_step) == (8, 12)
    # What OLMo-core 3.0's scheduler gives at these steps.
    theirs = {1: 0.002125, 4: 0.0055, 6: 0.0037779245543570965, 11: 0.001086466238185463, 12: 0.001}
    assert {step: plan.learning_rate(step) for step in theirs} == pytest.approx(theirs, rel=1e-12)
