import base64
import json
import os
import re
import shutil
import subprocess
from html import escape

import numpy as np
import pytest

from olmo_train.tools.report import read_run, thin
from olmo_train.tools.report.scaling import fit_scaling_law, frontier, interval
from tests.support.lab import LOSS, NORM, write_tokens
from tests.support.meddling import nan_in

NAME = '<script>document.title="ran"</script> $x_1$ &amp;'
PROBE = """<script>onload = () => document.body.append(
`drawn ${[...document.images].filter(image => image.naturalWidth).length} of ${document.images.length}, ` +
`fetched ${performance.getEntriesByType("resource").length}`)</script>"""


def charts(page):
    return [base64.b64decode(data).decode() for data in re.findall(r'base64,([^"]+)', page)]


def test_a_report_of_two_runs_opens_in_a_browser(lab, cli, s3, tmp_path):
    write_tokens(lab.folder / "held.npy", 30 * 32, seed=7)
    options = (f"run_name='{NAME}'", f"eval.sets.held.paths={lab.folder}/held.npy", "eval.every=4")
    lab.train("a", *options, "train.stop_at=2")
    first = lab.train("a", *options, meddle=nan_in(3, 6, 7, 8))
    second = lab.train(f"{s3.url}/b", "optim.lr=1e-3", "train.stop_at=7")
    cli("report", first, second, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    differing = page.partition("Config keys that differ")[2]
    assert "optim.lr" in differing and "model.d_model" not in differing
    assert all(f">{mark}<" in charts(page)[0] for mark in ("restart", "skip", "rollback"))
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    (tmp_path / "probed.html").write_text(page + PROBE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/profile"]
    shown = subprocess.run([*command, f"file://{tmp_path}/probed.html"], capture_output=True, text=True, timeout=120)
    assert "drawn 9 of 9, fetched 0" in shown.stdout and f"<h1>{escape(NAME, quote=False)} ·" in shown.stdout


@pytest.mark.ci_only
def test_a_million_steps_make_a_small_page_that_keeps_a_spike(cli, tmp_path):
    losses = 3 + np.random.default_rng(0).random(1_000_000).round(3)
    losses[777_777] = 41.5
    with (tmp_path / "metrics.jsonl").open("w") as file:
        file.writelines(f'{{"step": {n}, "{LOSS}": {loss}}}\n' for n, loss in enumerate(losses.tolist(), 1))
        file.write(json.dumps({"step": 1_000_001, LOSS: None}) + '\n{"step": 10')
    cli("report", tmp_path, "--out", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert len(page) < 2e6 and ">40<" in charts(page)[0]


def test_thinning_keeps_the_extremes_of_every_stretch():
    curve = np.stack([np.arange(100_000.0), np.zeros(100_000)], axis=1)
    curve[500::1000, 1], curve[501::1000, 1] = 9, -9
    assert len(kept := thin(curve)) <= 2002 and np.abs(kept[:, 1]).sum() == 9 * 200


def test_a_run_that_has_logged_nothing_yet(lab, cli):
    run = lab.train("run", "train.stop_at=0")
    cli("report", run, "--out", lab.folder / "report.html")
    assert read_run(str(run)).name == "config" and "not a run folder" in cli("report", "absent", "--out=x", code=2).err


def planted(compute):
    return 1.7 + 2.5 * (compute / 1e9) ** -0.2


def test_a_planted_law_is_recovered_and_its_intervals_are_honest():
    compute, ahead, chance = np.geomspace(1e9, 1e13, 6), np.array([1e14]), np.random.default_rng(0)
    best = fit_scaling_law(compute, planted(compute)).best
    assert np.concatenate(best[:3]) == pytest.approx([1.7, 2.5, 0.2], rel=3e-3)
    covered, widths = np.zeros(3), []
    for _ in range(40):
        refits = fit_scaling_law(compute, planted(compute) + chance.normal(0, 0.005, 6)).refits
        low, high = interval(np.stack([refits.floor, refits.exponent, refits.loss_at(ahead)[:, 0]], axis=1))
        covered += (low < [1.7, 0.2, *planted(ahead)]) & ([1.7, 0.2, *planted(ahead)] < high)
        widths.append(high[2] - low[2])
    assert covered.min() >= 35 and np.median(widths) < 0.1


def test_only_the_best_run_of_each_budget_is_fitted():
    compute, loss = np.array([100, 1, 1.02, 10, 30, 100]), np.array([2.0, 4.0, 3.9, 3.0, 3.1, 2.2])
    assert frontier(compute, loss).tolist() == [2, 3, 0]


def test_a_sweep_gets_a_table_a_chart_for_each_key_and_a_law(lab, cli):
    def write_run(name, *overrides, excess=0.0, step=None):
        config = lab.config("train.duration=1xC", *overrides, name=f"sweep/{name}")
        steps = step or -(-20 * config.model.n_parameters // 384)
        loss = planted(flops := steps * 384 * config.model.flops_per_token(32)) + excess
        rows = [{"step": n, "throughput/total_tokens": n * 384, LOSS: x} for n, x in ((1, 6), (steps, loss))]
        (lab.run(f"sweep/{name}").folder / "metrics.jsonl").write("".join(f"{json.dumps(r)}\n" for r in rows).encode())
        (lab.run(f"sweep/{name}").folder / "config.yaml").write(config.to_yaml().encode())
        return f"<td>{config.model.n_parameters:,}</td><td>{steps * 384:,}</td><td>{flops:.3g}</td><td>{loss:.5g}</td>"

    for width in (16, 32, 64, 128, 256):
        size = f"model={{d_model: {width}, d_ff: {2 * width}}}"
        write_run(f"{width}-slow", size, "optim.lr=1e-3", excess=0.2)
        last_row = write_run(f"{width}-fast", size)
    write_run("early", step=5, excess=-9)
    write_run("anneal", "load_path=base", "load_progress=false", excess=-1.5)
    write_run("diverged", excess=float("nan"))
    cli("report", *(lab.folder / "sweep").iterdir(), "--out", lab.folder / "report.html")
    page = (lab.folder / "report.html").read_text()
    assert last_row in page and "early (unfinished)" in page
    against = set(re.findall(r"<figcaption>Final loss against (.+?)<", page))
    assert against >= {"optim.lr", "compute"} and "save_folder" not in against
    assert "fitted to the 5 runs" in page
    assert float(re.search(r"the exponent is ([\d.]+)", page)[1]) == pytest.approx(0.2, rel=0.01)


def test_norms_and_routing_are_drawn_layer_by_layer(lab, cli):
    run = lab.train("run", "log.layer_norms=true", "model.moe={n_experts: 4, top_k: 2, d_ff: 16}", meddle=nan_in(12))
    curves = read_run(str(run)).curves
    layers = [curve[:11, 1] for key, curve in curves.items() if key.startswith("grad_norm/layer/")]
    assert len(layers) == 5 and np.linalg.norm(layers, axis=0) == pytest.approx(run.column(NORM)[:11], rel=1e-5)
    cli("report", run, "--out", lab.folder / "report.html")
    drawn = charts((lab.folder / "report.html").read_text().partition("Layer by layer")[2])
    assert len(drawn) == 7 and ">embedding<" in drawn[0] and ">mlp.router<" in drawn[1] and ">layer<" in drawn[6]


def test_runs_with_different_tokenizers_are_not_ranked_by_loss_per_token(lab, cli):
    chance = np.random.default_rng(0)
    words = ["".join(chance.choice(list("abcdefgh"), 6)) for _ in range(12)]
    (lab.folder / "a.txt").write_text(" ".join(chance.choice(words, 3000)))
    runs = []
    for name, flags in {"bytes": [], "bpe": ["--vocab-size=330"]}.items():
        cli("prepare", lab.folder / "a.txt", "--tokenizer", name, *flags, "--out", lab.folder / f"{name}-data")
        options = (f"run_name={name}", f"data.paths={lab.folder}/{name}-data/*.npy", "model.vocab_size=330")
        runs.append(lab.train(name, *options, f"eval.sets.held={{paths: {lab.folder}/a.txt, max_samples: 20}}"))

    def rankings():
        cli("report", *runs, "--out", lab.folder / "report.html")
        section = (lab.folder / "report.html").read_text().partition("<h2>Curves")[0]
        return [re.findall(r"<tr><th>(\w+)</th><td>", table) for table in section.split("<table>")[1:]]

    by_bytes, by_bpe = (run.rows[-1] for run in runs)
    assert by_bytes["eval/held/CrossEntropyLoss"] < by_bpe["eval/held/CrossEntropyLoss"]
    assert by_bytes["eval/held/BitsPerByte"] > by_bpe["eval/held/BitsPerByte"]
    assert rankings() == [["bpe", "bytes"]]

    rows = [{key: value for key, value in row.items() if not key.startswith("eval/")} for row in runs[0].rows]
    (runs[0].folder / "metrics.jsonl").write("".join(f"{json.dumps(row)}\n" for row in rows).encode())
    assert rankings() == [["bytes"], ["bpe"]]
