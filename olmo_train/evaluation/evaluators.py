"""Opens and runs the evaluators of a config."""

from typing import Protocol

from olmo_train.base.errors import UserError, require
from olmo_train.config import RunConfig
from olmo_train.data.tokenizer import Tokenizer
from olmo_train.evaluation.held_out import HeldOutLoss
from olmo_train.evaluation.plugins import PluginEvaluator
from olmo_train.evaluation.scoring import Scorer
from olmo_train.evaluation.tasks import ChoiceTask, DownstreamTask
from olmo_train.evaluation.uniform import UniformScorer


class Evaluator(Protocol):
    def run(self, scorer: Scorer) -> dict[str, float]: ...


def open_evaluator(
    kind: str, label: str, config: RunConfig, tokenizer: Tokenizer | None, from_head: bool = False
) -> Evaluator:
    if kind == "sets":
        return HeldOutLoss(label, config, tokenizer, from_head)
    if kind == "evaluators":
        return PluginEvaluator(label, config.eval.evaluators[label], config.model, tokenizer)

    if tokenizer is None or tokenizer.eos_id is None:
        raise UserError(f"eval.{kind} needs a tokenizer with an EOS; set data.tokenizer")
    fits = tokenizer.vocab_size <= config.model.n_logits
    require(fits, f"eval.{kind}: the tokenizer has {tokenizer.vocab_size} tokens, more than the model")
    if kind == "tasks":
        return ChoiceTask(label, config.eval.tasks[label], tokenizer, config.model.context)
    return DownstreamTask(label, tokenizer, config.model.context)


def check_evaluator(kind: str, label: str, config: RunConfig, tokenizer: Tokenizer | None) -> None:
    """Open an evaluator and, if it is a plug-in's, run it once without a model."""
    evaluator = open_evaluator(kind, label, config, tokenizer)
    if isinstance(evaluator, PluginEvaluator):
        evaluator.run(UniformScorer(config.model.vocab_size))


def evaluator_names(config: RunConfig) -> list[tuple[str, str]]:
    kinds = ("sets", "tasks", "downstream", "evaluators")
    return [(kind, label) for kind in kinds for label in getattr(config.eval, kind)]


def open_evaluators(config: RunConfig, tokenizer: Tokenizer | None, from_head: bool = False) -> list[Evaluator]:
    """Read and check their files, so that a bad one is found before the first step.

    `from_head` is for a run that began when `max_samples` meant the first samples, so that its curves do not jump.
    """
    return [open_evaluator(kind, label, config, tokenizer, from_head) for kind, label in evaluator_names(config)]


def evaluate(evaluators: list[Evaluator], scorer: Scorer) -> dict[str, float]:
    with scorer.evaluating():
        return {key: value for evaluator in evaluators for key, value in evaluator.run(scorer).items()}
