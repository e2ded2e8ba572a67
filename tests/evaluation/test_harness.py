import json
import random
from contextlib import contextmanager
from functools import partial
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch

from olmo_train import Trainer, Transformer, UserError
from olmo_train.config.lm_eval import LmEvalConfig
from olmo_train.data.tokenizer import load_tokenizer
from olmo_train.evaluation.completions import Prompt, Rules, complete
from olmo_train.evaluation.continuations import as_trees, score_trees
from olmo_train.evaluation.harness.trust import BY_THE_USER, Trust
from olmo_train.evaluation.likelihoods import Request
from olmo_train.inference.sampling import Sampling
from olmo_train.inference.split import LayerCaches
from olmo_train.train.agenda import Agenda
from tests.support.chats import write_chat_tokenizer
from tests.support.harness_tasks import ALL, WORDS, questions, write_choice_task, write_task, write_tasks
from tests.support.lab import assert_identical
from tests.support.layouts import EACH_KIND, PAIRS
from tests.support.ranks import ROOT, on_ranks

PLUGIN_FILES = [ROOT / f"tests/support/plugins/{name}.py" for name in ("whole_parts", "ideas", "own_cache")]
PLUGINS = f"plugins=[{', '.join(map(str, PLUGIN_FILES))}]"
HYBRID = "model.attention=[gated_deltanet, softmax]"
LATENT = ("model.attention=latent", "model.n_kv_heads=null")
BYTES = load_tokenizer("bytes")
slow = pytest.mark.ci_only


def harness_scores(row):
    return {key: value for key, value in row.items() if key.startswith("eval/lm_eval/")}


def scores_of_the_hf_backend(export, tasks, **options):
    import lm_eval.tasks
    from lm_eval.models.huggingface import HFLM

    model = HFLM(str(export), device="cpu", dtype="float32")
    manager = lm_eval.tasks.TaskManager(include_path=tasks, include_defaults=False)
    scores = {}
    for name in ALL.strip("[]").split(", "):
        found = lm_eval.simple_evaluate(model, tasks=[name], task_manager=manager, num_fewshot=2, **options)
        for key, value in found["results"][name].items():
            if key.endswith(",none") and value != "N/A":
                scores[f"eval/lm_eval/{name}/{key.removesuffix(',none')}"] = value
    return scores


@slow
@pytest.mark.parametrize(
    ("bos", "chat", "context"),
    [(False, True, 600), (True, False, 64)],
    ids=["chat", "bos and a short context"],
)
def test_scores_equal_those_of_the_hf_backend_on_our_export(lab, cli, monkeypatch, bos, chat, context):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip, for seconds.
    tasks = write_tasks(lab.folder / "tasks")
    tokenizer = write_chat_tokenizer(lab.folder / "tokenizer", markers=["<s>"])
    (lab.folder / "a.txt").write_text(" ".join(random.Random(0).choices(WORDS[:6], k=900)))
    flags = ["--bos"] if bos else []
    cli("prepare", lab.folder / "a.txt", "--tokenizer", tokenizer, "--out", lab.folder / "text", *flags)

    settings = f"eval.lm_eval={{tasks: {ALL}, include_path: {tasks}, num_fewshot: 2, apply_chat_template: {chat}}}"
    options = (f"data.paths={lab.folder}/text/*.npy", "model.vocab_size=260", f"model.max_seq_len={context}")
    run = lab.train("run", *options, "eval.lm_eval.system_instruction=Answer.", settings, ranks=2)
    cli("export", run, lab.folder / "hf", "--dtype=fp32")

    theirs = scores_of_the_hf_backend(lab.folder / "hf", tasks, apply_chat_template=chat, system_instruction="Answer.")
    assert theirs["eval/lm_eval/writing/length"] > 1
    expected = pytest.approx(theirs, rel=1e-4)
    assert harness_scores(run.rows[-1]) == expected
    assert json.loads(cli("evaluate", run, settings, "--json").out) == expected
    unrecorded = ("eval.lm_eval.system_instruction=Answer.", "train.precision=fp32")  # `auto` is bf16 on some CPUs.
    from_the_export = cli("evaluate", lab.folder / "hf", settings, *unrecorded, "--json")
    assert json.loads(from_the_export.out) == expected


def random_requests(context_length):
    """Contexts of many lengths, each with a few continuations, up to the model's whole context."""
    chance = random.Random(1)
    requests = []
    for length in [1, 2, 5, 5, 6, 11, 20, context_length - 7, context_length - 1]:
        context = chance.choices(range(256), k=length)
        for _ in range(chance.randint(2, 4)):
            n_scored = chance.randint(1, min(8, context_length + 1 - length))
            requests.append(Request(np.array(context + chance.choices(range(256), k=n_scored)), n_scored))
    examples = chance.choices(range(256), k=context_length - 10)
    for _ in range(20):  # Questions with answers of one token, after the same examples.
        question = chance.choices(range(256), k=chance.randint(1, 9))
        requests += [Request(np.array([*examples, *question, answer]), 1) for answer in (65, 66)]
    chance.shuffle(requests)
    return requests


def prompts():
    chance = random.Random(2)
    lengths_and_limits = [(1, 6), (4, 6), (9, 6), (9, 6), (20, 6), (3, 2), (30, 2)]
    return [
        Prompt(np.array(chance.choices(range(256), k=length)), Rules(Sampling(temperature=0), limit, ()))
        for length, limit in lengths_and_limits
    ]


def score_and_complete(config, requests):
    trainer = Trainer(config)
    scorer = trainer._scorer
    tokens_read = []
    if scorer.world.size == 1:
        trainer.model.embedding.register_forward_pre_hook(lambda _, inputs: tokens_read.append(inputs[0].numel()))
    with scorer.evaluating():
        scores = score_trees(scorer, as_trees(requests), batch_tokens=48)
        n_read = sum(tokens_read)
        written = complete(scorer, prompts(), trainer._starts.start().tokenizer, batch_tokens=48)
        return scores, written, LayerCaches(scorer.split).can_branch, n_read


@torch.no_grad()
def by_plain_passes(config, requests):
    """Each request and each new token by one pass over its whole text, with no cache and no padding."""
    model = Transformer(config.model, config.seed).eval()

    def greedy(tokens, most):
        new = []
        while len(new) < most and new[-1:] != [256]:
            new.append(model(torch.tensor([[*tokens, *new]]))[0, -1].argmax().item())
        return new

    likely = requests[0].tokens[:1].tolist()
    requests += [Request(np.array(likely + greedy(likely, length)), length) for length in (1, 3)]
    scores = []
    for tokens, n_scored in requests:
        logprobs = model(torch.tensor(tokens[None, :-1]))[0, -n_scored:].log_softmax(-1)
        targets = torch.tensor(tokens[-n_scored:])
        total = logprobs.gather(1, targets[:, None]).sum().item()
        scores.append((pytest.approx(total, abs=2e-4), bool((logprobs.argmax(-1) == targets).all())))
    return scores, [greedy(prompt.tokens.tolist(), prompt.rules.max_new_tokens) for prompt in prompts()]


@pytest.mark.parametrize(
    ("ranks", "options", "shares"),
    [
        pytest.param(1, ("model.sliding_window=4", "model.max_seq_len=600"), True, id="window"),
        pytest.param(2, (HYBRID,), True, id="hybrid"),
        pytest.param(2, LATENT, True, id="latent", marks=slow),
        pytest.param(2, (*LATENT, "parallel.tensor=2"), True, id="latent-tensor", marks=slow),
        pytest.param(2, (HYBRID, "parallel.tensor=2"), True, id="hybrid-tensor", marks=slow),
        pytest.param(2, (HYBRID, "parallel.pipeline=2"), True, id="hybrid-pipeline", marks=slow),
        pytest.param(2, ("model.moe={n_experts: 4, d_ff: 12}", "parallel.expert=2"), True, id="experts", marks=slow),
        pytest.param(2, (PLUGINS, "model.block=cached_carrier", "parallel.pipeline=2"), True, id="plug-in"),
        pytest.param(2, (PLUGINS, "model.attention=counting"), False, id="own-cache", marks=slow),
        pytest.param(2, (PLUGINS, "model.attention=counting", "parallel.tensor=2"), False, id="own-tensor", marks=slow),
        pytest.param(2, (PLUGINS, "model.attention=[running_mean, softmax]"), False, id="uncached"),
        *(pytest.param(*layout.values, True, id=layout.id, marks=layout.marks) for layout in EACH_KIND + PAIRS[:2]),
    ],
)
def test_shared_contexts_and_generation_equal_plain_passes(lab, ranks, options, shares):
    config = lab.config("data.tokenizer=bytes", *options)
    requests = random_requests(config.model.context)
    scores, written = by_plain_passes(config, requests)
    assert scores[-1][1] and not scores[0][1]

    for found_scores, found_written, can_branch, n_read in on_ranks(ranks, score_and_complete, config, requests):
        assert [tuple(score) for score in found_scores] == scores
        assert found_written == written
        assert can_branch == shares
        assert n_read < 0.2 * sum(len(request.tokens) for request in requests)


def test_evaluating_in_the_loop_changes_no_bit_of_training(lab):
    tasks = write_tasks(lab.folder / "tasks")
    options = ("data.tokenizer=bytes", "model.dropout=0.1", "train.duration=4")
    settings = f"eval={{every: 2, lm_eval: {{tasks: [weighted, writing], include_path: {tasks}, num_fewshot: 1}}}}"
    assert_identical(lab.train("with", *options, settings), lab.train("without", *options))

    # Each evaluation asks the same questions, and leaves the process's random numbers alone.
    trainer = Trainer(lab.config(*options, settings))
    states = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert trainer.evaluate() == trainer.evaluate()
    assert states == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())


def test_a_task_that_fails_on_rank_0_is_an_error_on_every_rank(lab):

    tasks = write_tasks(lab.folder / "tasks")
    write_choice_task(tasks, "failing", "process_results: !function functions.written\n")
    with pytest.raises(UserError, match="has failing: AttributeError"):
        settings = f"eval.lm_eval={{tasks: [failing], include_path: {tasks}}}"
        lab.train("run", "data.tokenizer=bytes", "train.duration=1", settings, ranks=2)
    assert lab.run("run").steps == [1]


@contextmanager
def stopping_at_the_third_batch(trainer):
    calls = count(1)
    requests = Agenda.stop_requests

    def stop_requests(agenda, only_signals=False):
        found = requests(agenda, only_signals)
        return [only_signals and trainer.world.rank == 1 and next(calls) == 3, *found[1:]]

    with patch.object(Agenda, "stop_requests", stop_requests):
        yield


@slow
def test_a_stop_within_a_task_leaves_it_to_the_next_job(lab):
    tasks = write_tasks(lab.folder / "tasks")
    options = ("data.tokenizer=bytes", "train.duration=1", f"eval.lm_eval={{tasks: [writing], include_path: {tasks}}}")
    run = lab.train("run", *options, ranks=2, meddle=stopping_at_the_third_batch)
    assert run.steps == [1] and not run.column("eval/lm_eval/writing/length")
    assert lab.train("run", *options, ranks=2).column("eval/lm_eval/writing/length")


def test_a_task_that_makes_its_data_gets_the_tokenizer_and_the_metadata(lab, cli):
    tasks = lab.folder / "tasks"
    write_choice_task(tasks, "made", "custom_dataset: !function maker.make\n")
    (tasks / "maker.py").write_text(
        "import datasets, transformers\n"
        "def make(tokenizer, copies, **_):\n"
        "    assert transformers.AutoTokenizer.from_pretrained(tokenizer).encode('é') == [195, 169]\n"
        "    items = [{'q': 'a', 'choices': ['b', 'b'], 'label': n} for n in [1] + [0] * copies]\n"
        "    return {'test': datasets.Dataset.from_list(items)}\n"
    )
    settings = f"eval.lm_eval={{tasks: [made], include_path: {tasks}}}"
    run = lab.train("run", "data.tokenizer=bytes", "train.duration=1", settings, "eval.lm_eval.metadata.copies=3")
    assert run.rows[-1]["eval/lm_eval/made/acc"] == 0.75
    assert "give eval.lm_eval.metadata.copies yourself" in cli("evaluate", run, settings, code=2).err


def test_check_finds_a_task_that_cannot_be_loaded_or_run(lab, cli):
    tasks = lab.folder / "tasks"
    write_choice_task(tasks, "good")
    write_choice_task(tasks, "no_data")
    (tasks / "no_data.jsonl").unlink()
    write_choice_task(tasks, "typo", doc_to_text="{{question}}")
    write_choice_task(tasks, "unsafe", unsafe_code=True)
    write_choice_task(tasks, "late")
    items = [*questions(20), {"q": "a", "choices": ["b" * 40, "c"], "label": 0}]
    (tasks / "late.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    writing = partial(write_task, tasks, items=questions(), doc_to_text="q", doc_to_target="q")
    writing(name="beams", generation_kwargs={"num_beams": 4, "max_gen_toks": 4})
    writing(name="long", generation_kwargs={"until": ["."]})
    causes = {
        "no_data": "no_data.jsonl",
        "typo": "'question' is undefined",
        "unsafe": "confirm_run_unsafe_code",
        "late": "41 tokens",
        "beams": "num_beams",
        "long": "max_gen_toks is 256",
    }

    def check(names, *overrides, command="check", code=2):
        settings = f"eval.lm_eval={{tasks: [{names}], include_path: {tasks}}}"
        result = cli(command, *lab.arguments("run", "data.tokenizer=bytes", settings, *overrides), code=code)
        return " ".join((result.out + result.err).split())

    check("good", code=0)
    found = check(", ".join(causes))
    assert all(f"has {name}:" in found and cause in found for name, cause in causes.items()), found
    assert "no chat template" in check("good", "eval.lm_eval.apply_chat_template=true")
    assert "is not a folder" in check("good", "eval.lm_eval.include_path=nowhere")
    assert "max_gen_toks" in check("long", command="train") and not lab.run("run").steps


@slow
def test_names_globs_files_and_groups_are_found_beside_the_built_in_tasks(lab, cli):
    tasks = lab.folder / "tasks"
    write_choice_task(tasks, "mine_a")
    write_choice_task(tasks, "mine_b", doc_to_text="q")
    group = "group: ours\ntask: [mine_a, mine_b]\naggregate_metric_list: [{metric: acc}]\n"
    (tasks / "ours.yaml").write_text(group)
    run = lab.train("run", "data.tokenizer=bytes", "train.duration=1")

    def evaluate(names, *overrides, code=0):
        return cli("evaluate", run, "--lm-eval", names, *overrides, "--json", code=code)

    folder = f"eval.lm_eval.include_path={tasks}"
    grouped = json.loads(evaluate("ours", folder).out)
    members = json.loads(evaluate("mine_*", folder).out)
    mean = (members["eval/lm_eval/mine_a/acc"] + members["eval/lm_eval/mine_b/acc"]) / 2
    assert grouped.items() > members.items() and grouped["eval/lm_eval/ours/acc"] == pytest.approx(mean)
    assert json.loads(evaluate(f"{tasks}/mine_a.yaml,mine_b", folder).out) == members
    assert "did you mean gsm8k?" in evaluate("GSM8K", folder, code=2).err

    # Named only by a checkpoint, it is refused before it is loaded, which would fetch code.
    from olmo_train.evaluation.harness.tasks import load_tasks

    with pytest.raises(UserError, match="humaneval runs the model's output"):
        load_tasks("humaneval", LmEvalConfig(include_path=str(tasks)), BYTES, Trust(names=False, folder=True))


def test_a_built_in_task_that_a_checkpoint_names_gives_no_generated_text_to_its_own_code(lab, monkeypatch):
    from lm_eval.tasks import TaskManager

    from olmo_train.evaluation.harness import tasks

    as_built_in = TaskManager(include_path=write_tasks(lab.folder / "tasks"), include_defaults=False)
    monkeypatch.setattr(tasks, "_with_built_in_tasks", lambda *_: as_built_in)
    by_a_checkpoint = Trust(names=False, folder=True)
    assert list(tasks.load_tasks("weighted", LmEvalConfig(), BYTES, by_a_checkpoint)["tasks"]) == ["weighted"]
    assert list(tasks.load_tasks("writing", LmEvalConfig(), BYTES, BY_THE_USER)["tasks"]) == ["writing"]
    with pytest.raises(UserError, match="writing gives the model's output to its own Python code"):
        tasks.load_tasks("writing", LmEvalConfig(), BYTES, by_a_checkpoint)


def test_a_checkpoints_config_runs_no_code(lab, cli):
    tasks = lab.folder / "tasks"
    marker = lab.folder / "ran"
    write_choice_task(tasks)
    options = ("data.tokenizer=bytes", "train.duration=1", "eval.lm_eval.confirm_run_unsafe_code=true")
    run = lab.train("run", *options, f"eval.lm_eval={{tasks: [choice], include_path: {tasks}}}")
    by_file = lab.train(
        "by_file", *options, f"eval.lm_eval.tasks=[{tasks}/choice.yaml]", f"eval.lm_eval.include_path={tasks}"
    )
    for checkpoint in (run, by_file):  # A task that is only data is scored.
        assert json.loads(cli("evaluate", checkpoint, "--json").out) == harness_scores(checkpoint.rows[-1])

    (tasks / "code.py").write_text(f"open({str(marker)!r}, 'w').close()\ndef same(dataset): return dataset\n")
    (tasks / "base").write_text("process_docs: !function code.same\n")
    template = "{{ cycler.__init__.__globals__.os.mknod('" + str(marker) + "') }}"
    for fields in [
        {"include": "base"},
        {"doc_to_text": template},
        {"dataset_path": str(tasks / "code.py")},
        {"metric_list": [{"metric": str(tasks / "code.py")}]},
        {"unsafe_code": True},
        {"code": "process_docs: !function code.same\n"},
    ]:
        write_choice_task(tasks, **fields)
        for checkpoint, *overrides in [(run,), (by_file, "--all"), (run, "eval.lm_eval.tasks=[choice]")]:
            error = cli("evaluate", checkpoint, *overrides, code=2).err
            assert "never runs code" in error or "SecurityError" in error, error
            assert not marker.exists()

    cli("evaluate", run, f"eval.lm_eval.include_path={tasks}")
    assert marker.exists()
