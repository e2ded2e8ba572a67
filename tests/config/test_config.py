import subprocess
import sys
from dataclasses import replace

import pytest

from olmo_train import RunConfig, UserError
from olmo_train.base.errors import redact
from olmo_train.config import shipped_configs
from olmo_train.config.model import MODEL_LIMITS, chunk_tokens
from olmo_train.interop.configs import read_config
from tests.support.ranks import ROOT

CLEAN = """\
run_name: tiny
model:
  d_model: 64
  n_layers: 2
  n_heads: 4
  vocab_size: 257
data:
  paths: [tokens/*.npy]
  seq_len: 64
train:
  duration: 2000
  global_batch_size: 12
  precision: fp32
  compile: false
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "config.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return RunConfig.load(tmp_path / "config.yaml", overrides)

    return load


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "---\n# a comment\n\n" + CLEAN.replace("\n", "  \n\n").rstrip() + "\noptim:\n  # lr: 1",
        CLEAN.replace("fp32", "FP32").replace("false", "False"),
        CLEAN.replace("false", "no").replace("[tokens/*.npy]", "tokens/*.npy"),
        CLEAN.replace("2000", "2e3").replace("257", "'257'").replace(": 12", ": 12.0"),
        CLEAN.replace("2000", "2_000").replace(": 64", ": 064"),
    ],
)
def test_a_config_as_people_type_it_means_what_a_clean_one_means(load, typed):
    assert load(typed) == load(CLEAN)


@pytest.mark.parametrize("name", ["no", "1.10", "010", "2e3", "2026-01-01", "True", "é 模型", "sweep/a?lr=3e-4", "a@b"])
def test_a_run_name_stays_as_typed(load, name):
    for config in (load(CLEAN.replace("tiny", name)), load(CLEAN, f"run_name={name}")):
        assert (config.run_name, config.save_folder) == (name, f"runs/{name}")
        assert load(config.to_yaml()) == config


def test_a_tilde_is_the_home_folder(lab, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.folder))
    lab.train("unused", "save_folder=~/run", "data.paths=~/tokens/*.npy", "train.duration=1")
    assert lab.run("run").steps == [1]


def test_overrides(load):
    config = load(CLEAN, "optim.lr=1", "--optim.lr=2e-3", "--data.document-masking", "optim.betas=[0.8, 0.9]")
    assert (config.optim.lr, config.data.document_masking, config.optim.betas) == (2e-3, True, [0.8, 0.9])
    assert load(CLEAN, "data.paths.0=a,b.npy").data.paths == ["a,b.npy"]
    assert load(CLEAN, "model.d_ff=${model.d_model}", "checkpoint.keep=null").model.d_ff == 64


def test_extends_merges_in_order_and_is_relative_to_each_file(load, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/base.yaml").write_text(CLEAN)
    (tmp_path / "sub/a.yaml").write_text("extends: base.yaml\nseed: 1\nmodel: {n_layers: 3}")
    (tmp_path / "b.yaml").write_text("seed: 2")
    config = load("extends: [sub/a.yaml, b.yaml]\nmodel: {n_heads: 8}")
    assert (config.seed, config.model.n_layers, config.model.n_heads, config.model.d_model) == (2, 3, 8, 64)


def test_shipped_presets_and_mixes_extend_a_model_from_anywhere(load):
    for preset in (shipped_configs() / "hardware").iterdir():
        config = load(f"extends: [olmo2-7b.yaml, hardware/{preset.name}, ../data/mixes/web-code-math.yaml]")
        assert config.parallel.strategy == "hsdp" and list(config.data.sources) == ["web", "code", "math"]


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 4}]\n" for n in range(1, 30))


def doubled(reference, first="x" * (1 << 20)):
    return f"a0: {first}\n" + "".join(f"a{n + 1}: {reference.replace('KEY', f'a{n}') * 2}\n" for n in range(13))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("  n_layers", "\tn_layers"), "line 4: a tab"),
        (CLEAN.replace("  n_layers", "\xa0\xa0n_layers"), "line 4: a no-break space"),
        (CLEAN.replace("n_layers: ", "n_layers:\xa0"), "line 4: a no-break space"),
        (CLEAN + "  duration: 5", "line 15: duplicate key 'duration'"),
        (CLEAN.replace("n_layers", "n_layer"), "unknown key model.n_layer; did you mean model.n_layers"),
        (CLEAN + "lr: 1", "did you mean optim.lr"),
        (CLEAN.replace("  seq_len: 64\n", ""), "data.seq_len is missing"),
        (CLEAN.replace("n_layers: 2", "n_layers: 2.5"), "model.n_layers must be a whole number"),
        (CLEAN.replace("n_heads: 4", "n_heads: 5"), r"n_heads \(5\) must divide"),
        (CLEAN.replace("fp32", "fp16"), "must be auto or bf16 or fp32"),
        (CLEAN.replace("2000", "2T"), "not trillions"),
        (CLEAN + "optim: {lr: .nan}", "optim.lr must be a number"),
        (CLEAN + "seed: ${nothing}", "nothing"),
        (CLEAN + "seed: !!python/object/apply:os.getpid []", "tags are not supported"),
        (CLEAN + "extends: config.yaml", "circle"),
        (CLEAN + "extends: absent.yaml", "absent.yaml does not exist"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "is not a config"),
        ("a: " + "[" * 10_000, "deeper than the limit"),
        (BOMB, "more than the limit"),
        (BOMB.replace("*a", "'${a").replace(", ", "}', ").replace("x}'", "x"), "interpolations expand"),
        (doubled("${KEY}"), "limit of 64 MiB"),
        (doubled("${oc.select:KEY,none}"), "limit of 64 MiB"),
        (f"a: &a {'x' * (1 << 20)}\nb: [{'*a, ' * 100}]", "limit of 64 MiB"),
        ("#" * (5 << 20), "larger than the limit"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


def test_no_secret_reaches_the_saved_config_or_the_log(lab, web, capfd, monkeypatch):
    monkeypatch.setattr("cached_path.common.CACHE_DIRECTORY", lab.folder / "run/cache")
    url = web.url.replace("//", "//user:hunter2@hunter2@") + "/tokens/a.npy?hunter2"
    lab.train("run", f"data.paths={url}", "data.cache=true")
    assert list((lab.folder / "run/cache").iterdir())
    assert "tokens/a.npy" in (lab.folder / "run/config.yaml").read_text()
    assert not any(b"hunter2" in file.read_bytes() for file in (lab.folder / "run").rglob("*.*"))
    assert "hunter2" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://me:p@ss@host/a.npy", "https://host/a.npy"),
        ("https://me:p/a?s s#@host:80/v@1/a.npy", "https://host:80/v@1/a.npy"),
        ("https://TOKEN@host", "https://host"),
        ("https://host/a.npy?TOKEN", "https://host/a.npy"),
        ("HTTPS://host?mail=a@b", "HTTPS://host"),
        ("https://host/my data/a b.npy?k=it's&x=1: HTTP 404", "https://host/my data/a b.npy: HTTP 404"),
        ("['http://a:b@host/1?T', 'http://host/2?T']", "['http://host/1', 'http://host/2']"),
        ("Max retries exceeded with url: /a.npy?TOKEN (Caused by", "Max retries exceeded with url: /a.npy (Caused by"),
        ("s3://KEY:SEC/RET@bucket/a?X-Amz-Signature=1", "s3://bucket/a"),
        ("sweep/a?lr=3e-4", None),
        ("s3://bucket/sweep/a?lr=3e-4/part-?.npy", None),
        ("http://host:8080/v@1/a.npy", None),
        ("http://[::1]:8080: ask me@host. Is it there?", None),
    ],
)
def test_redaction_drops_the_secrets_of_urls_and_nothing_else(text, shown):
    assert redact(text) == (shown or text)


@pytest.mark.parametrize(
    "override",
    [
        f"seed=https://me:{'hunter2' * 20}@host",
        "data.paths=s3://KEY:hunter2/hunter2@bucket/a.npy",
        "data.paths=http://me:hunter2/x@127.0.0.1:9/a.npy",
        "data.paths=http://me:hunter2@x@127.0.0.1:9/a.npy?hunter2",
    ],
)
def test_no_secret_reaches_an_error(lab, cli, quick_retries, override):
    assert "hunter2" not in cli("train", *lab.arguments("run", override), code=2).err


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    "sizes",
    [
        *(f"model.{key}=1e9" for key in ("d_model", "d_ff", "vocab_size", "embedding_size", "max_seq_len")),
        "model.n_layers=1e6",
        "model.n_layers=1e4 model.d_model=1e5",
        "data.seq_len=1e9",
        "data.prefetch=1e6",
        "train.global_batch_size=1e9",
        "train.global_batch_size=1e6 data.seq_len=1e6",
        "guard.spike_window=1e9",
        "parallel.timeout=1e10",
    ],
)
def test_an_absurd_size_is_refused_with_its_limit(lab, cli, command, sizes):
    [line] = cli(command, *lab.arguments("run", *sizes.split()), code=2).err.splitlines()
    assert "above the limit of" in line and not (lab.folder / "run").exists()


def test_the_largest_vocabulary_has_a_chunk_size():
    assert chunk_tokens(MODEL_LIMITS["vocab_size"], "cpu") == 512


def test_a_run_made_in_python_saves_under_its_name(lab):
    tree = read_config(lab.file)
    del tree["save_folder"]
    new = RunConfig.from_dict(tree | {"run_name": "new"})
    assert new.save_folder == "runs/new"
    assert RunConfig(run_name="new", model=new.model, data=new.data, train=new.train).save_folder == "runs/new"


def test_the_config_reference_is_up_to_date():
    made = subprocess.run([sys.executable, ROOT / "scripts/config_reference.py"], capture_output=True, check=True)
    assert made.stdout == (ROOT / "docs/config.md").read_bytes(), "run `make docs`"


def test_a_replaced_config_shares_and_changes_nothing(lab):
    config = lab.config("extra={sizes: [1]}")
    before = config.to_dict()
    variant = replace(config, optim=replace(config.optim, mup_base_width=8), extra={"sizes": [2]})
    assert (variant.model.width_ratio, variant.model.extra) == (4, {"sizes": [2]})
    assert (config.model.width_ratio, config.model.extra) == (1, {"sizes": [1]})

    twin = replace(config)
    twin.extra["sizes"].append(3)
    twin.data.paths.append("more")
    twin.optim.schedule.final = 0.5
    twin.model.rope.theta = 1.0
    assert config.to_dict() == before
    assert twin.model.extra == {"sizes": [1, 3]}


@pytest.mark.parametrize("character", ["\\n", "\\r", "\\0", "\\u2028", "\\x85"])
@pytest.mark.parametrize(
    "override",
    ['run_name="aXb"', 'save_folder="aXb"', 'data.paths=["aXb"]', 'eval.sets={"aXb": {paths: [c]}}'],
)
def test_a_name_cannot_forge_a_line_of_the_log(lab, override, character):
    with pytest.raises(UserError, match="a line break or a NUL") as refusal:
        lab.config(override.replace("X", character))
    assert str(refusal.value).isprintable()
