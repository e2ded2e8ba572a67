import random
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

from olmo_train import Generator, UserError
from olmo_train.data.files.tokens import open_token_files
from olmo_train.data.tokenizer import load_tokenizer, train_bpe
from olmo_train.storage import DeniedError, MissingError, StorageError, fetch, locate, remote
from olmo_train.storage.hub import NotCachedError, hub_file, is_hub_id
from tests.support.lab import assert_identical, write_tokens

REPO = "datasets/owner/corpus"


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(content)


@pytest.mark.parametrize(
    ("revision", "typed"),
    [("main", ""), ("v1.0", "@v1.0"), ("refs/convert/parquet", "@refs/convert/parquet"), ("a/b", "@a%2Fb")],
)
def test_a_dataset_is_listed_and_read_at_its_revision(hub, revision, typed):
    names = ["a.txt", "b #é%20@.txt", "c.md", "d/e f/g.txt", "d/h.txt"]
    fill(hub.folder(REPO, "other"), {"other.txt": b""})
    fill(hub.folder(REPO, revision), {name: name.encode() for name in names})
    root = locate(f"hf://{REPO}{typed}")
    assert root.children() == {"a.txt": False, "b #é%20@.txt": False, "c.md": False, "d": True}
    assert [file.read().decode() for file in (root / "**/*.txt").glob()] == names[:2] + names[3:]
    assert [str(file) for file in (root / "?.txt").glob()] == [f"{root.url}/a.txt"]
    assert (root / "d/h.txt").parent.parent == root and (root / "absent").children() == {}
    assert not root.exists() and not (root / "d").exists()
    assert fetch(root / "c.md").read_bytes() == b"c.md"


@pytest.mark.parametrize(
    ("url", "message"),
    [
        (f"hf://{REPO}@v9/*.txt", "has no revision v9"),
        (f"hf://{REPO}-absent/*.txt", "check the dataset's name"),
        ("hf://datasets/corpus", "is not of the form"),
        ("hf://owner/model", "name a model or a tokenizer as"),
        (f"hf://{REPO}/a.txt?token=hunter2", "no file matches"),
    ],
)
def test_a_wrong_dataset_is_not_an_empty_one(hub, url, message):
    hub.folder(REPO)
    with pytest.raises(UserError, match=message) as caught:
        locate(url).glob()
    assert not isinstance(caught.value, MissingError) and "hunter2" not in str(caught.value)


def test_the_token_goes_to_the_hub_alone(hub, monkeypatch):
    fill(hub.folder(REPO), {"a": b"abc"})
    file, hub.token = locate(f"hf://{REPO}/a"), "hf_testing"
    with pytest.raises(DeniedError, match="HF_TOKEN"):
        file.read()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert file.read(1, 2) == b"bc" and file.parent.children() == {"a": False} and hub.tokens_at_cdn == {None}
    with pytest.raises(StorageError, match="cannot write"):
        file.write(b"")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StorageError, match="HF_HUB_OFFLINE"):
        file.read()


def test_a_dataset_is_prepared_and_trained_on_as_a_local_folder_is(hub, lab, cli):
    folder = hub.folder(REPO, "v1")
    fill(folder, {f"text/{number}.jsonl": b'{"text": "line %d"}\n' % number for number in range(3)})
    for name, source in [("local", folder), ("hub", f"hf://{REPO}@v1")]:
        cli("prepare", f"{source}/text", "--tokenizer=bytes", "--out", lab.folder / name)
    ours, expected = ([file.read_bytes() for file in sorted(lab.folder.glob(f"{n}/*.npy"))] for n in ("hub", "local"))
    assert ours == expected != []
    fill(folder, {file.name: file.read_bytes() for file in lab.folder.glob("tokens/*")})
    run = lab.train("from-hub", f"data.paths=hf://{REPO}@v1/*.npy", "train.duration=2")
    assert_identical(run, lab.train("from-disk", "train.duration=2"))


def test_what_is_a_hub_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "lr@2").mkdir()
    assert all(map(is_hub_id, ["gpt2@main", "allenai/OLMo-2@stage1-step1000-tokens5B", "a/b@refs/pr/1", "a/b@v1.0"]))
    assert not any(map(is_hub_id, ["runs/a@2", "lr@2/step4", "a/b@", "a/b/c@1", "a@1/tokenizer.json", "a/b@1@2"]))


def test_a_model_and_its_tokenizer_come_from_their_revision(hub, lab, cli, monkeypatch):
    run = lab.train("run", "data.tokenizer=bytes", "train.duration=2", "checkpoint={every: 1, keep: null}")
    cli("export", f"{run}/step1", hub.folder("owner/model", "refs/pr/1"))
    cli("export", f"{run}/step2", hub.folder("owner/model"))
    other = train_bpe(["aaaa"], 258)
    (hub.folder("owner/model", "bpe") / "tokenizer.json").write_text(other.text)
    with pytest.raises(StorageError, match="owner/model has no revision step9"):
        Generator.load("owner/model@step9")
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        for step, name in enumerate(["owner/model@refs/pr/1", "owner/model"], 1):
            assert torch.equal(Generator.load(name).model.head.weight, run.tensors(step)["head.weight"])
        assert load_tokenizer("owner/model@bpe") == other
    with pytest.raises(NotCachedError):
        hub_file("owner/model@step9", "config.json")


def test_a_token_file_costs_the_hub_one_request_until_its_address_expires(hub):
    tokens = [write_tokens(hub.folder(REPO) / f"{number:02}.npy", 2000, seed=number) for number in range(12)]
    files = open_token_files([f"hf://{REPO}/*.npy"], "uint16", 257)
    assert hub.n_counted <= 12 + 1  # One asks whether the pattern is itself a name.

    for signature, n_requests in [(hub.signature, 0), ("second", 12)]:
        hub.signature = signature
        hub.n_counted = 0
        for file, expected in zip(files, tokens, strict=True):
            for offset in (5, 1500):
                assert file.read(offset, 32, 257).tolist() == expected[offset : offset + 32].tolist()
        assert hub.n_counted == n_requests


def test_the_end_of_the_hubs_window_is_waited_for(hub, monkeypatch):
    def sleep(seconds):
        if seconds >= 240:
            hub.n_counted = 0

    monkeypatch.setattr(remote.RETRYING, "sleep", sleep)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    fill(hub.folder(REPO), {name: name.encode() for name in "abcde"})
    fill(hub.folder("owner/model"), {"config.json": b"{}"})
    hub.quota = 2
    assert [locate(f"hf://{REPO}/{name}").read() for name in "abcde"] == [b"a", b"b", b"c", b"d", b"e"]
    hub.n_counted = hub.quota
    assert hub_file("owner/model", "config.json").read_bytes() == b"{}"


@pytest.mark.parametrize("fate", [None, "ignore range"])
def test_a_file_that_the_hub_does_not_serve_whole_is_downloaded(hub, fate):
    content = random.Random(fate).randbytes(9 << 20)
    fill(hub.folder(REPO), {"large": content})
    hub.largest_reply = len(content) if fate else len(content) - 1
    hub.cdn.rule = lambda method, path: fate
    assert fetch(f"hf://{REPO}/large").read_bytes() == content


@pytest.mark.parametrize("gated", [False, True])
def test_a_gated_or_private_model_says_to_log_in(hub, cli, gated):
    hub.folder("owner/model")
    hub.token = "hf_testing"
    hub.gated = gated
    error = cli("generate", "owner/model", "--prompt", "a", code=2).err
    assert "hf auth login" in error and ("ask for access" in error) == gated
