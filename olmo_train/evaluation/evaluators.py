"""Opens and runs the evaluators of a config."""

from typing import Protocol

from olmo_train.base.errors import UserError, require
from olmo_train.config import RunConfig
from olmo_train.config.loop import EvalConfig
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
    require(
        fits,
        f"eval.{kind}: the tokenizer has {tokenizer.vocab_size} tokens, more than the model",
    )
    if kind == "tasks":
        return ChoiceTask(label, config.eval.tasks[label], tokenizer, config.model.context)
    return DownstreamTask(label, tokenizer, config.model.context)


def check_evaluator(kind: str, label: str, config: RunConfig, tokenizer: Tokenizer | None) -> None:
    """Open an evaluator and, if it is a plug-in's, run it once without a model."""
    evaluator = open_evaluator(kind, label, config, tokenizer)
    if isinstance(evaluator, PluginEvaluator):
        evaluator.run(UniformScorer(config.model.vocab_size))


def evaluator_names(config: EvalConfig) -> list[tuple[str, str]]:
    """Return the kind and the label of each evaluator."""
    kinds = ("sets", "tasks", "downstream", "evaluators")
    return [(kind, label) for kind in kinds for label in getattr(config, kind)]


def open_evaluators(
    config: RunConfig,
    tokenizer: Tokenizer | None,
    from_head: bool = False,
) -> list[Evaluator]:
    """Open every evaluator, so that a bad file is found before the first step.

    `from_head` is for a run that began when `max_samples` meant the first samples, so that its
    curves do not jump.
    """
    names = evaluator_names(config.eval)
    return [open_evaluator(kind, label, config, tokenizer, from_head) for kind, label in names]


def evaluate(evaluators: list[Evaluator], scorer: Scorer) -> dict[str, float]:
    metrics: dict[str, float] = {}
    with scorer.evaluating():
        for evaluator in evaluators:
            metrics |= evaluator.run(scorer)
    return metrics
