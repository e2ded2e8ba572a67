"""What a resume, a save and a rollback cost must not grow with the run's age."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from olmo_train.checkpoint.lease import take_lease
from olmo_train.metrics.history import History
from olmo_train.storage import LocalLocation, locate
from olmo_train.storage.s3 import S3Location
from tests.support.meddling import nan_in


@pytest.mark.ci_only
@pytest.mark.parametrize(("before", "after"), [("keep: null", "keep: null"), ("permanent_every: 1", "keep: 1")])
def test_requests_do_not_grow_with_the_checkpoints(lab, s3, before, after):
    options = ("train={duration: 200, global_batch_size: 1}", "model.n_layers=1", "log.every=50")
    seed = lab.train("seed", *options, "train.stop_at=60", "checkpoint.every=null")
    counts = []
    for name, n_checkpoints in [("young", 10), ("old", 60)]:
        run = lab.train(
            f"{s3.url}/{name}", *options, f"load_path={seed}", f"checkpoint={{{before}}}", "train.stop_at=61"
        )
        with ThreadPoolExecutor(8) as pool:
            earlier = [run.folder / f"step{60 - age}/manifest.json" for age in range(n_checkpoints)]
            list(pool.map(lambda file: file.write(b"{}"), earlier))
        requests = []
        s3.proxy.rule = lambda method, path, seen=requests: seen.append(path)
        lab.train(str(run), *options, f"checkpoint={{every: 1, {after}}}", "train.stop_at=63")
        counts.append(sum("lease" not in path and "STOP" not in path for path in requests))  # The clock asks for those.
        assert len(run.steps) >= n_checkpoints + 2
    assert counts[0] == counts[1]


@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_long_history_is_read_and_written_only_at_its_end(lab, s3, monkeypatch, store):
    run = lab.train(f"{s3.url}/run" if store == "s3" else "run", "train.stop_at=5")
    file, past = run.folder / "metrics.jsonl", (json.dumps({"step": 0, "x": "x" * 600}) + "\n").encode() * 10_000
    file.write(past + file.read())
    moved, read, call = [], LocalLocation.read, S3Location._call

    def counting_read(self, *arguments):
        data = read(self, *arguments)
        moved.append(len(data) * (self == file))
        return data

    def counting_call(self, operation, **arguments):
        response = call(self, operation, **arguments)
        moved.append((len(arguments.get("Body", b"")) + len(response.get("Body", b""))) * (self == file))
        return response

    with monkeypatch.context() as patch:
        patch.setattr(LocalLocation, "read", counting_read)
        patch.setattr(LocalLocation, "open", None)
        patch.setattr(S3Location, "_call", counting_call)
        lab.train(str(run), meddle=nan_in(9, 10, 11))
    assert 0 < sum(moved) < 300_000 < len(past) / 20
    assert file.read().startswith(past) and run.column("step")[10_000:] == list(range(1, 13))


@pytest.mark.parametrize("step", [0, 1, 700, 2999, 3000])
def test_lost_rows_are_dropped_across_many_blocks(tmp_path, step):
    lines = [json.dumps({"step": n, "x": "x" * (n % 300)}).encode() + b"\n" for n in range(1, 3001)]
    (tmp_path / "metrics.jsonl").write_bytes(b"".join(lines) + b'{"step": 30')
    history = History(take_lease(locate(tmp_path)), step)
    assert history.previous_row["step"] == 3000 and len(list(history.rows())) == step
    history.close()
    assert (tmp_path / "metrics.jsonl").read_bytes() == b"".join(lines[:step])
