"""A run's inputs are compared with each other before it starts."""

import json
import shutil

import numpy as np
import pytest

from tests.support.lab import write_tokens


@pytest.mark.parametrize("spelling", ["same", "dots", "glob", "link", "copy", "wider"])
def test_training_on_a_held_out_file_is_refused_however_it_is_spelled(lab, cli, spelling):
    trained = lab.folder / "tokens/b.npy"
    (lab.folder / "link.npy").symlink_to(trained)
    shutil.copy(trained, lab.folder / "copy.npy")
    np.save(lab.folder / "wider.npy", np.fromfile(trained, "uint16").astype("uint32"))
    paths = {"same": "tokens/b.npy", "dots": "tokens/../tokens/b.npy", "glob": "**/b.np?"}
    held_out = f"eval.sets.held.paths={lab.folder}/{paths.get(spelling, f'{spelling}.npy')}"
    dtype = ["eval.sets.held.dtype=uint32"] if spelling == "wider" else []

    for command in ("check", "train"):
        error = cli(command, *lab.arguments("run", held_out, *dtype), code=2).err
        assert f"{trained} is in data.paths, and in eval.sets.held too" in error
    assert not (lab.folder / "run").exists()


def test_a_file_that_only_begins_alike_or_is_never_read_may_be_held_out(lab, cli):
    tokens = write_tokens(lab.folder / "tokens/c.npy", 3000, seed=3)
    tokens[-1] += 1
    tokens.tofile(lab.folder / "held.npy")
    cli("check", *lab.arguments("run", f"eval.sets.held.paths={lab.folder}/held.npy"))

    sources = {name: {"paths": f"{lab.folder}/tokens/{name}.npy", "weight": w} for name, w in [("a", 1), ("b", 0)]}
    options = ("data.paths=[]", f"data.sources={sources}", f"eval.sets.held.paths={lab.folder}/tokens/b.npy")
    cli("check", *lab.arguments("run", *options))
    cli("check", *lab.arguments("run", *options, "data.stages=[{at: 999, weights: {b: 1}}]"), code=2)


def test_document_masking_refuses_two_separators(lab, cli):
    for name, eos_id in [("a", 256), ("b", 0)]:
        records = (json.dumps({"text": f"{name} tale number {number}"}) for number in range(60))
        (lab.folder / "tales.jsonl").write_text("\n".join(records))
        cli(
            "prepare", lab.folder / "tales.jsonl", "--tokenizer=bytes", f"--eos-id={eos_id}", "--out", lab.folder / name
        )
    a, b = (f"{lab.folder}/{name}/*.npy" for name in "ab")

    def check(*options, code):
        return cli("check", *lab.arguments("run", "data.document_masking=true", *options), code=code).err

    two_sources = ("data.paths=[]", f"data.sources={{a: {{paths: {a}}}, b: {{paths: {b}}}}}")
    for options in (two_sources, [f"data.paths=[{a}, {b}]"], [f"data.paths={a}", f"eval.sets.held.paths={b}"]):
        error = check(*options, code=2)
        assert "end with token 256 in" in error and "and 0 in" in error
    check(*two_sources, "data.document_masking=false", code=0)
    (lab.folder / "b/tokenizer.json").unlink()
    assert "set data.eos_token_id" in check(f"data.paths={b}", "data.tokenizer=bytes", code=2)
    check(f"data.paths={b}", "data.tokenizer=bytes", "data.eos_token_id=0", code=0)
