"""A plug-in as a data source."""

import json
import subprocess
import sys

import numpy as np
import pytest

from olmo_train import RunConfig, Trainer, UserError
from olmo_train.data.inputs import open_stream
from olmo_train.data.plugin_source import probe_indices
from tests.support.lab import LOSS, Run, assert_close, assert_identical, contents, fit, write_tokens
from tests.support.layouts import EACH_KIND
from tests.support.ranks import ROOT, on_ranks
from tests.support.samples import in_order, trained_on

SOURCES = (f"plugins={ROOT}/tests/support/plugins/sources.py", "data.paths=[]")


def alone(entry):
    return (*SOURCES, f"data.sources.mine.plugin={{{entry}}}")


def indices(batches):
    return [sample[0] for sample in in_order(batches)]


def test_the_example_runs_on_two_ranks_and_resumes_exactly(lab, cli):
    example = ROOT / "examples/sums.yaml"
    options = [f"data.sources.text.paths={lab.folder}/tokens/*.npy", "data.dtype=uint16", "data.tokenizer=bytes"]
    options += ["train.duration=12", "log.every=4"]
    for name, stop in [("whole", 12), ("parts", 4), ("parts", 12)]:
        more = [f"save_folder={lab.folder}/{name}", f"train.stop_at={stop}"]
        on_ranks(2, fit, RunConfig.load(example, options + more))
    assert_identical(Run(lab.folder / "parts"), Run(lab.folder / "whole"))

    inspect = ("inspect", example, *options, f"save_folder={lab.folder}/whole", "--step=3")
    sums = [sample for sample in json.loads(cli(*inspect, "--json").out) if sample["source"] == "sums"]
    assert len(sums) == 3
    for sample in sums:
        question, answer = sample["text"].splitlines()[0].split("=")
        assert sum(map(int, question.split("+"))) == int(answer)
        assert bytes(sample["targets"]).decode().startswith(f"{answer}\n")
    scored = cli(*inspect, f"--checkpoint={lab.folder}/whole").out
    assert f"source sums, plug-in sums, index {sums[0]['index']}" in scored


def as_files_and_as_a_plugin(lab):
    """Returns two configs of the same mix, with masks, documents and a sample for the repetition filter."""
    tokens = write_tokens(lab.folder / "mine.npy", 20 * 32, seed=3)
    tokens[64:96] = 9
    tokens.tofile(lab.folder / "mine.npy")
    (np.random.default_rng(0).random(len(tokens)) < 0.7).tofile(lab.folder / "flags")

    mix = (*SOURCES, f"data.sources.text.paths={lab.folder}/tokens/*.npy", "train.duration=8")
    mix += ("data.document_masking=true", "data.eos_token_id=3", "data.repetition_filter={max_count: 16}")
    files = f"data.sources.mine={{paths: {lab.folder}/mine.npy, label_masks: {lab.folder}/flags}}"
    plugin = f"data.sources.mine.plugin={{name: from_file, path: {lab.folder}/mine.npy, mask: {lab.folder}/flags}}"
    return (*mix, files), (*mix, plugin)


def test_a_plugin_that_gives_a_files_samples_trains_as_that_file_does(lab):
    files, plugin = as_files_and_as_a_plugin(lab)
    run = lab.train("plugin", *plugin, ranks=2)
    assert_identical(run, lab.train("files", *files, ranks=2))
    assert sum(run.column("train/masked_samples")) >= 1


@pytest.mark.ci_only
@pytest.mark.parametrize(("ranks", "layout"), EACH_KIND)
def test_every_layout_trains_on_the_same_samples(lab, ranks, layout):
    files, plugin = as_files_and_as_a_plugin(lab)
    steady = "optim.eps=1e-4"  # Or Adam turns the rounding of a gradient near zero into a whole update.
    split = lab.train("split", *plugin, steady, *layout, ranks=ranks)
    assert_close(split, lab.train("files", *files, steady), tolerance=1e-6)


def test_no_sample_repeats_over_a_changed_mix_and_a_new_stage(lab, cli):
    first = (*alone("name: numbered"), "data.sources.mine.weight=1")
    before = trained_on(lab, "run", *first, "train.stop_at=4")
    assert {sample[1:] for sample in in_order(before)} == {(5,) * 30 + (256,)}

    text = f"data.sources.text={{paths: {lab.folder}/tokens/*.npy, weight: 1}}"
    renamed = (*SOURCES, text, "data.sources.other={plugin: {name: numbered}, weight: 1}")
    mixed = trained_on(lab, "run", *renamed, "train.stop_at=8")
    lab.train("run", *SOURCES, text)
    stage = (f"load_path={lab.run('run')}", "load_progress=false", "train.duration=10")
    after = trained_on(lab, "stage", *first, *stage)

    seen = indices(before) + [sample[0] for sample in in_order(mixed) if sample[1:3] == (5, 5)] + indices(after)
    assert len(seen) == len(set(seen)) == 48 + 24 + 120
    assert indices(trained_on(lab, "anew", *first, *stage, "load_data_position=false"))[:48] == indices(before)

    # The config no longer has the source that step 2 read.
    shown = json.loads(cli("inspect", *lab.arguments("run", *SOURCES, text), "--step=2", "--json").out)
    assert [tuple(sample["tokens"]) for sample in shown] == before[2]

    for change in ("data.seq_len=16", "data.sources.mine.plugin.size=250"):
        with pytest.raises(UserError, match=r"source mine has been trained on, with 200 samples.*data.allow_change"):
            Trainer(lab.config(*first, *stage, change, name="other"))
    Trainer(lab.config(*first, *stage, "data.sources.mine.plugin.fill=6", name="other"))


def test_a_resume_notices_other_options_samples_or_code(lab):
    original = (ROOT / "examples/sums.py").read_text()

    def options(code, *more):
        file = lab.folder / f"sums_{abs(hash(code))}.py"
        file.write_text(code)
        return (f"plugins={file}", "data.paths=[]", "data.sources.mine.plugin={name: sums, digits: 3}", *more)

    whole = lab.train("whole", *options(original))
    lab.train("run", *options(original), "train.stop_at=4")
    refactored = original.replace("10**digits", "pow(10, digits)")
    for changed, message in [
        (options(original, "data.sources.mine.plugin.digits=4"), "source mine .*digits was 3 and is now 4"),
        (options(original.replace("a + b}", "a - b}")), "sample 0 of source mine .*is not what it was"),
        (options(original.replace("1_000_000", "999")), "source mine .*had 1,000,000 samples and now has 999"),
        (options(refactored), "the code of source mine .*has changed"),
    ]:
        with pytest.raises(UserError, match=f"{message}.*data.allow_change: true"):
            Trainer(lab.config(*changed))

    commented = original.replace("class Sums:", 'class Sums:\n    """Adds."""  # or so\n')
    lab.train("run", *options(commented), "train.stop_at=8")
    assert_identical(lab.train("run", *options(refactored, "data.allow_change=true")), whole)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("short", r"shape \(32,\) of data.seq_len, not \(31,\)"),
        ("batched", r"not \(1, 32\)"),
        ("floats", "whole numbers, not float64"),
        ("text", "not a str"),
        ("dict", "not a dict"),
        ("nothing", "not a NoneType"),
        ("large", "the id 257 at position 31 is outside the vocabulary"),
        ("negative", "the id -100 at position 0"),
        ("labels", "the label mask must hold only true and false"),
        ("short_mask", r"the label mask must have the shape \(32,\)"),
        ("swapped", "whole numbers, not bool"),
        ("raises", r"failed at .*sources.py:\d+: ZeroDivisionError"),
        ("unseeded", "differed when it was made again"),
        ("stateful", "differed when it was made again"),
        ("unseeded_constructor", "differed when it was made again"),
    ],
)
def test_a_wrong_sample_is_refused_by_source_and_index(lab, mistake, message):
    only = "null" if mistake == "stateful" else 99
    index = 0 if mistake == "stateful" else 99
    with pytest.raises(UserError, match=f"sample {index} of source mine .*{message}"):
        open_stream(lab.config(*alone(f"name: mistaken, mistake: {mistake}, only: {only}")))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("name: mistaken, mistake: global_numpy", "source mine .*global generator of numpy.random"),
        ("name: mistaken, mistake: global_torch", "source mine .*global generator of torch"),
        ("name: iterable", "source mine .*needs a method __len__"),
        ("name: numbered, size: 0", "source mine .*must have from 1 to"),
        (f"name: numbered, size: {sys.maxsize}", "source mine .*must have from 1 to"),
        ("name: numbered, sise: 3", "source mine .*unexpected keyword argument 'sise'"),
        ("name: numbered, seq_len: 3", "data.sources.mine.plugin gets its seq_len from data.seq_len"),
        ("name: numbred", "data.sources.mine.plugin.name must be .*numbered"),
        ("size: 3", "data.sources.mine.plugin needs a name"),
    ],
)
def test_a_wrong_source_is_refused_by_name(lab, entry, message):
    with pytest.raises(UserError, match=message):
        open_stream(lab.config(*alone(entry)))


@pytest.mark.parametrize("key", ["paths=a.npy", "dtype=uint16", "label_masks=a.npy"])
def test_the_keys_of_token_files_are_refused_beside_a_plugin(lab, key):
    with pytest.raises(UserError, match=f"data.sources.mine.*{key.partition('=')[0]}"):
        lab.config(*alone("name: numbered"), f"data.sources.mine.{key}")


def test_samples_that_differ_between_ranks_are_refused(lab):
    with pytest.raises(UserError, match=r"sample 0 of source mine .*differs between the ranks"):
        lab.train("run", *alone("name: mistaken, mistake: by_rank"), ranks=2)


def test_check_calls_the_source_and_a_run_checks_every_sample(lab, cli):
    assert (
        "sample 0 of source mine"
        in cli("check", *lab.arguments("run", *alone("name: mistaken, mistake: short")), code=2).err
    )
    facts = json.loads(cli("check", *lab.arguments("run", *alone("name: numbered, size: 72")), "--json").out)
    assert facts["passes"] == {"mine": 2}

    unprobed = max(set(range(100)) - set(probe_indices(100)))
    with pytest.raises(UserError, match=f"sample {unprobed} of source mine .*outside the vocabulary"):
        lab.train("run", *alone(f"name: mistaken, mistake: large, only: {unprobed}"))


def test_a_checkpoint_holds_no_secret_and_evaluates_without_the_plugin(lab, monkeypatch):
    monkeypatch.setenv("SOURCE_TOKEN", "hunter2-hunter2")
    options = (*alone(f"name: from_file, path: {lab.folder}/tokens/a.npy"), "train.duration=4")
    options += (
        "data.sources.mine.plugin.token=${oc.env:SOURCE_TOKEN}",
        f"eval.sets.held.paths={lab.folder}/tokens/b.npy",
    )
    lab.train("run", *options, "train.stop_at=2")
    monkeypatch.setenv("SOURCE_TOKEN", "hunter2-renewed")
    run = lab.train("run", *options)
    assert "hunter2" not in repr(contents(run.folder)) and len(run.column(LOSS)) == 4

    command = [sys.executable, "-m", "olmo_train", "evaluate", str(run), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    key = "eval/held/CrossEntropyLoss"
    assert json.loads(done.stdout)[key] == pytest.approx(run.rows[-1][key], rel=1e-5)
