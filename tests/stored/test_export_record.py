"""An export's record of version 1. The folder holds the export of `stage`, whose run was then in another place."""

import hashlib
import json
import shutil

import pytest

from olmo_train.checkpoint.manifest import read_manifest
from olmo_train.storage import locate
from tests.support.ranks import ROOT


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """The record knows its run by a digest of the path, so that one field is made for the run's place here."""
    folder = shutil.copytree(ROOT / "tests/stored/v3", tmp_path / "v3").resolve()
    monkeypatch.chdir(folder)
    manifest = read_manifest(locate(folder / "stage/step2"))
    facts = [str(folder / "stage"), manifest.seed, manifest.progress.origin, manifest.model.n_parameters]

    file = folder / "export/olmo_train_export.json"
    record = json.loads(file.read_text())
    file.write_text(json.dumps(record | {"run": hashlib.sha256(json.dumps(facts).encode()).hexdigest()}))
    return folder


def test_its_run_replaces_it_without_a_flag(cli, stored):
    weights = stored / "export/model.safetensors"
    in_bf16 = weights.read_bytes()
    cli("export", "stage", "export", "--dtype=fp32")
    assert len(weights.read_bytes()) > len(in_bf16)


def test_a_file_that_has_changed_since_is_not_replaced(cli, stored):
    (stored / "export/config.json").write_text("{}")
    assert "files that export did not write so (config.json)" in cli("export", "stage", "export", code=2).err
