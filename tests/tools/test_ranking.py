"""The order of runs, and what the report shows of their evaluations, sources and events."""

import json
import re
from functools import partial

import pytest

from olmo_train.job.events import Event, EventLog
from olmo_train.tools.report import read_run
from olmo_train.tools.report.metric import best_of
from tests.support.lab import LOSS, write_tokens
from tests.support.meddling import after_step
from tests.tools.test_report import charts


def sets(web, code):
    """Two sets' metrics, from their bits per byte."""
    row = {}
    for label, bits in {"web": web, "code": code}.items():
        row |= {f"eval/{label}/{name}": bits * factor for name, factor in [("CrossEntropyLoss", 2), ("Perplexity", 9)]}
        row[f"eval/{label}/BitsPerByte"] = bits
    return row


@pytest.fixture
def write_run(lab):
    def write(name, metrics, *overrides, step=12):
        folder = lab.run(f"runs/{name}").folder
        row = {"step": step, "throughput/total_tokens": 384 * step, LOSS: 3.0} | metrics
        (folder / "metrics.jsonl").write(f"{json.dumps(row)}\n".encode())
        (folder / "config.yaml").write(lab.config(f"run_name={name}", *overrides).to_yaml().encode())

    return write


@pytest.fixture
def ranked(lab, cli):
    return lambda *options: json.loads(cli("report", lab.folder / "runs", "--json", *options).out)


def order(result):
    return [run["name"] for run in result["runs"]]


def test_the_default_is_the_mean_over_all_shared_sets(lab, write_run, ranked):
    write_run("web-only", sets(1.0, 3.0) | {"eval/own/BitsPerByte": 0.1, "eval/own/CrossEntropyLoss": 0.1})
    write_run("mixed", sets(1.25, 1.75), "optim.lr=0.1")
    write_run("early", sets(0.5, 0.5), "optim.lr=0.2", step=4)
    write_run("broken", sets(0.1, 0.1) | {"eval/code/BitsPerByte": None}, "optim.lr=0.3")

    result = ranked("--out", lab.folder / "page.html")
    values = {"mixed": 1.5, "web-only": 2.0, "early": 0.5, "broken": None}
    assert result["runs"] == [{"name": name, "metric": "eval/*/BitsPerByte", "value": x} for name, x in values.items()]

    page = (lab.folder / "page.html").read_text()
    assert "<td>1.5</td><td>1.25</td><td>1.75</td>" in page and "<th>on web</th><th>on code</th>" in page
    captions = [text for text in re.findall("<figcaption>(.*?)<", page) if "web" in text]
    assert captions == ["Held-out web: bits per byte"]


def test_a_set_whose_bytes_are_unknown_still_counts(write_run, ranked):
    write_run("a", sets(1.0, 1.0) | {"eval/ids/CrossEntropyLoss": 5.0})
    write_run("b", sets(1.25, 1.25) | {"eval/ids/CrossEntropyLoss": 1.0})
    assert ranked()["runs"][0] == {"name": "b", "metric": "eval/*/CrossEntropyLoss", "value": 2.0}


def test_any_key_or_glob_ranks_in_its_own_direction(lab, cli, write_run, ranked):
    for name, good in [("a", 0.25), ("b", 0.5)]:
        tasks = {"eval/x/acc": good, "eval/y/acc": good + 0.25, "eval/y/acc_stderr": 9 - 9 * good, "eval/z/oomph": good}
        write_run(name, sets(good, good) | tasks | {"throughput/tokens_per_second": 1 / good})

    assert order(ranked()) == order(ranked("--metric=throughput/tokens_per_second")) == ["a", "b"]
    assert ranked("--metric=eval/*/acc*")["runs"][0] == {"name": "b", "metric": "eval/*/acc*", "value": 0.625}
    assert order(ranked("--metric=eval/web/perplexity")) == ["a", "b"]
    assert "give --best" in cli("report", lab.folder / "runs", "--metric=eval/z/oomph").out
    assert order(ranked("--metric=eval/z/oomph", "--best=lowest")) == ["a", "b"]
    for metric, said in [("eval/*", "narrow the glob"), ("eval/x/ac", "did you mean eval/x/acc")]:
        assert said in cli("report", lab.folder / "runs", f"--metric={metric}", code=2).err


def test_a_name_says_which_value_is_best():
    lowest = """train/CrossEntropyLoss_max eval/acc/Perplexity eval/downstream_ce_loss/mmlu_acc_ce_loss time/steps
    eval/lm_eval/wikitext/word_perplexity eval/lm_eval/w/bits_per_byte eval/lm_eval/t/ter eval/lm_eval/t/brier_score
    optim/total_grad_norm throughput/seconds_per_step system/peak_memory_gb eval/pairs/Loss eval/own/error_rate"""
    highest = """eval/loss/acc_norm eval/downstream/piqa_len_norm eval/lm_eval/gsm8k/exact_match,strict-match
    eval/lm_eval/t/rouge1 eval/lm_eval/h/pass@1 eval/pairs/reward_margin throughput/device/mfu eval/short/accuracy
    throughput/device/tokens_per_second eval/lm_eval/t/f1"""
    assert {best_of(key) for key in lowest.split()} == {"lowest"}
    assert {best_of(key) for key in highest.split()} == {"highest"}


@pytest.mark.parametrize(("second", "is_within"), [((1.125, 1.25), True), ((1.5, 1.625), False)])
def test_it_says_when_the_best_two_are_within_the_spread_of_the_seeds(lab, cli, write_run, ranked, second, is_within):
    for lr, values in {0.1: (1.0, 1.25), 0.2: second, 0.3: (2.0, 4.0)}.items():
        for seed, value in enumerate(values):
            write_run(f"{lr}-{seed}", sets(value, value), f"optim.lr={lr}", f"seed={seed}")
    write_run("cut", sets(9, 9), "optim.lr=0.1", "seed=2", step=3)

    [ranking] = ranked()["rankings"]
    assert ranking["settings"][0] == {"name": "optim.lr=0.1", "mean": 1.125, "spread": 0.25, "values": [1.0, 1.25]}
    assert ranking["within_spread"] is is_within
    text = cli("report", lab.folder / "runs").out
    assert ("are within the spread" in text) is is_within and "2 of 3" in text


def test_runs_that_differ_only_in_speed_are_no_seeds_of_one_setting(write_run, ranked):
    for size in (2, 4):
        for seed in (0, 1):
            metrics = {"throughput/tokens_per_second": 10.0 * size + seed}
            write_run(f"{size}-{seed}", metrics, f"train.micro_batch_size={size}", f"seed={seed}")
    settings = ranked("--metric=*/tokens_per_second")["rankings"][0]["settings"]
    assert [(one["name"], one["mean"]) for one in settings] == [
        ("train.micro_batch_size=4", 40.5),
        ("train.micro_batch_size=2", 20.5),
    ]


def test_stored_results_join_the_logged_ones_unless_their_settings_differ(lab, cli):
    key = "eval/held/CrossEntropyLoss"
    for name, seed in [("held", 7), ("other", 8)]:
        write_tokens(lab.folder / f"{name}.npy", 8 * 32, seed=seed)
    run = lab.train("run", f"eval.sets.held.paths={lab.folder}/held.npy", "eval.every=6")
    logged = dict(zip([6, 12], run.column(key), strict=True))

    def scores(*options):
        return {row["step"]: row[key] for row in json.loads(cli("evaluate", run, "--all", "--json", *options).out)}

    def curve():
        return {round(tokens / 384): loss for tokens, loss in read_run(str(run)).curves[key]}

    stored = scores()
    assert list(stored) == [4, 8, 12] and curve() == logged | stored

    other = lab.folder / "other.yaml"
    other.write_text(lab.config(f"eval.sets.held.paths={lab.folder}/other.npy").to_yaml())
    on_other_text = scores("--config", other)
    assert curve() == on_other_text != stored
    assert json.loads(cli("report", run, "--json").out)["runs"][0]["value"] == on_other_text[12]


def fail(trainer):
    raise RuntimeError("<b>the card</b>")


@pytest.mark.ci_only
def test_the_page_opens_with_the_state_and_draws_events_ranks_sources_and_positions(lab, cli):
    write_tokens(lab.folder / "held.npy", 8 * 32, seed=7)
    sources = {name: {"paths": f"{lab.folder}/tokens/{name}.npy", "weight": 1} for name in "ab"}
    options = ["data.paths=[]", f"data.sources={json.dumps(sources)}", f"eval.sets.held.paths={lab.folder}/held.npy"]
    with pytest.raises(RuntimeError):
        lab.train("run", *options, meddle=partial(after_step, 6, fail))
    run = lab.train("run", *options)
    assert (run.rows[-1]["data/a/passes"], run.rows[-1]["data/b/passes"]) == (72 / 40, 72 / 30)

    cli("report", run, "--out", lab.folder / "page.html")
    page = (lab.folder / "page.html").read_text()
    opening = page.partition("<figure>")[0]
    assert "<td>finished" in opening and "RuntimeError: &lt;b&gt;the card" in opening and "<b>" not in page

    drawn = dict(zip(re.findall("<figcaption>(.*?)<", page), charts(page), strict=True))
    assert all(f">{label}<" in drawn["Loss"] for label in ("failure", "restart", "largest since the last logged step"))
    assert ">failure<" in drawn["Steps and events over time"] and ">ranks<" in drawn["Ranks over time"]
    assert all(">a<" in drawn[f"{title} by source: config"] for title in ("Loss", "Passes"))
    assert [title for title in drawn if "held" in title] == [
        "Held-out held: loss per token",
        "Held-out held: last loss by position",
    ]
    assert read_run(str(run)).by_position["held"][0] == (1, 7, run.rows[-1]["eval/held/LossByPosition/1-7"])


def add_row(lab, name, row):
    with (lab.folder / f"runs/{name}/metrics.jsonl").open("a") as file:
        print(json.dumps({"throughput/total_tokens": 384 * row["step"], LOSS: 3.0} | row), file=file)


def test_a_finished_runs_score_from_an_earlier_step_is_not_its_final_one(lab, cli, write_run, ranked):
    write_run("whole", sets(1.0, 1.0))
    write_run("stale", sets(0.5, 0.5), "optim.lr=0.1", step=4)
    add_row(lab, "stale", {"step": 12})

    runs = ranked()["rankings"][0]["runs"]
    assert [(run["name"], run["value_step"]) for run in runs] == [("whole", 12), ("stale", 4)]
    assert "at step" in cli("report", lab.folder / "runs").out


def test_among_unfinished_runs_those_scored_at_the_latest_step_compare(lab, write_run, ranked):
    write_run("crashed", sets(0.5, 0.5), "optim.lr=0.3", step=4)
    write_run("broken", sets(1, 1) | {"eval/code/BitsPerByte": None}, "optim.lr=0.4", step=10)
    for lr, value in {0.1: 2.0, 0.2: 1.0}.items():
        for seed in (0, 1):
            write_run(f"{lr}-{seed}", sets(value, value + seed), f"optim.lr={lr}", f"seed={seed}", step=8)
    add_row(lab, "0.1-0", {"step": 9})

    result = ranked()
    assert order(result) == ["0.2-0", "0.2-1", "0.1-0", "0.1-1", "crashed", "broken"]
    assert [one["values"] for one in result["rankings"][0]["settings"]] == [[1.0, 1.5], [2.0, 2.5]]


def test_a_run_in_epochs_that_failed_before_its_first_save_is_unfinished(lab, write_run, ranked):
    write_run("whole", {LOSS: 3.0})
    write_run("failed", {LOSS: 1.0}, "train.duration=2ep", step=3)
    log = EventLog(lab.run("runs/failed").folder, 1)
    log.record(Event("start", "started", 0, last_step=11))
    log.record(Event("failure", "failed", 3))
    assert order(ranked()) == ["whole", "failed"]


def test_a_winner_whose_other_seeds_diverged_is_named_as_such(write_run, ranked):
    for name, (lr, seed, value) in enumerate([(0.1, 0, 2.0), (0.1, 1, 2.1), (0.2, 0, 1.0), (0.2, 1, None)]):
        write_run(name, {LOSS: value}, f"optim.lr={lr}", f"seed={seed}")
    assert "leaves out 1 of its 2 seeds" in ranked()["rankings"][0]["notes"][-1]


def test_a_sweep_in_the_folder_of_an_earlier_run_is_not_hidden_by_it(lab, cli, write_run):
    write_run("mix", {LOSS: 2.0})
    write_run("mix/seed=1", {LOSS: 1.0}, "seed=1")
    assert order(json.loads(cli("report", lab.folder / "runs/mix", "--json").out)) == ["mix/seed=1", "mix"]
    assert "seed=1" in cli("status", lab.folder / "runs/mix").out
    assert json.loads(cli("status", lab.folder / "runs/mix", "--json").out)["step"] == 12
