"""Finds, on a login node, what would stop a run: all the problems at once."""

import math
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, TypeVar

from olmo_train.base.errors import UserError, require
from olmo_train.checkpoint.conditions import Conditions, changes_of_bits
from olmo_train.checkpoint.progress import Progress
from olmo_train.checkpoint.run_folder import probe_folder
from olmo_train.config.lora import without_lora
from olmo_train.config.spans import parse_span
from olmo_train.data.files.tokens import expand, open_token_file
from olmo_train.data.stream import Stream
from olmo_train.data.tokenizer import Tokenizer
from olmo_train.interop.configs import RunConfig, model_comes_from_load_path
from olmo_train.interop.hf.engines import engine_faults, exported_family
from olmo_train.job.cards import CARDS, DEFAULT_CARD, Card, Machine, card_name
from olmo_train.plan import estimate, setup
from olmo_train.plan.padding import padding_notes
from olmo_train.plan.parameters import count_parameters
from olmo_train.plan.recorded import choose_recorded_setup, conditions_of, recorded_conditions
from olmo_train.plan.refusals import check_packing
from olmo_train.plan.speed import StepTimer
from olmo_train.plan.steps import Plan
from olmo_train.plan.traffic import traffic_estimate
from olmo_train.plan.workload import NEXT_TOKEN, workload_of
from olmo_train.storage import LocalLocation, Location, locate
from olmo_train.storage.location import RangeIgnoredError
from olmo_train.tools.planner import rank_plans
from olmo_train.train.callbacks import Callbacks

T = TypeVar("T")
_WINDOWS_A_FILE = 4
_WINDOW_TOKENS = 1 << 15
_WORTH_ADVISING = 0.05  # of a step's time
# Lets the other sections be judged when the model is in a `load_path` that may not be opened.
_STAND_IN_MODEL = {"d_model": 2, "n_layers": 1, "n_heads": 1, "vocab_size": 1}


@dataclass
class Cluster:
    card: str | None = None
    devices: int = 1
    devices_per_node: int = 8
    mfu: float | None = None  # It decides the times in the model's place.
    own_rates: Card | None = None  # in place of the table's; `card` may then be any name

    @property
    def rates(self) -> Card:
        return self.own_rates or CARDS[self.card or ""]

    @property
    def machine(self) -> Machine:
        """The machine to check against. With no card, it refuses only what any machine would."""
        node_size = min(self.devices, self.devices_per_node)
        if self.card is None:
            return Machine(self.devices, node_size, "cpu", math.inf)

        # `train` knows only the table's rates, so `auto` goes by those here too.
        known = self.card if self.card in CARDS else DEFAULT_CARD
        return Machine(self.devices, node_size, "cuda", self.rates.memory_bytes, float8=self.rates.float8, card=known)


class Preflight:
    """Runs every check when it is made, and leaves the results in `facts` and `problems`."""

    def __init__(
        self,
        tree: dict[str, Any],
        cluster: Cluster,
        offline: bool,
        plan_layouts: bool = False,
    ) -> None:
        knows_model = not (offline and model_comes_from_load_path(tree))
        require(
            knows_model or not cluster.card,
            "--card needs the model in load_path, which --offline does not open",
        )
        if not knows_model:
            tree = tree | {"model": _STAND_IN_MODEL}
        config = RunConfig.from_dict(tree, offline=offline)

        self.config = config
        self.cluster = cluster
        self.problems: list[str] = []
        self.facts: dict[str, Any] = {
            "run_name": config.run_name,
            "parameters": config.model.n_parameters if knows_model else None,
            "active_parameters": config.model.active_parameters if knows_model else None,
            "steps": None,
            "tokens": None,
        }
        if cluster.card:
            self.facts["card"] = cluster.card
        self.ignored_load_keys: list[str] = []
        self._start_progress: Progress | None = None
        self._recorded: Conditions | None = None
        self._resumes = False
        self._tokenizer: Tokenizer | None = None

        stream = None if offline else self._open_everything()
        self._workload = self._attempt(lambda: workload_of(config, stream, offline)) or NEXT_TOKEN
        for name in self._workload.unopened:
            require(not cluster.card, f"--card needs the objective's {name}, which --offline does not open")
        self._check_schedule(stream, knows_model)
        if stream:
            self.facts["passes"] = stream.passes(self.facts["tokens"] // config.data.seq_len)
        if stream and stream.read_options.has_chats:
            self._attempt(lambda: check_packing(config, cluster.machine))

        # A model that is refused already would fail the trial for the same reason.
        counts = None
        if config.uses_plugins and knows_model:
            counts = self._attempt(lambda: count_parameters(config))
        if counts:
            self._try_plugins(packed=bool(stream and stream.read_options.has_chats))
        else:
            self._attempt(lambda: Callbacks(config.callbacks))
        if knows_model:
            self._check_export()
            self._attempt(self._plan_layouts if plan_layouts else self._set_up)

    def _check_schedule(self, stream: Stream | None, knows_model: bool) -> None:
        """Work out the run's length, storage and learning rates, as far as their units are known."""
        config = self.config
        plan = Plan(config, stream.epoch_size if stream else 1, self._start_progress)
        unknown_units = []
        if not stream:
            unknown_units.append("epochs")
        if not knows_model:
            unknown_units.append("xC")

        if parse_span(config.train.duration).unit not in unknown_units:
            self.facts |= {"steps": plan.steps, "tokens": plan.tokens_after(plan.steps)}
            if knows_model:
                self._attempt(lambda: self._storage(plan))

        schedule = config.optim.schedule
        spans = (
            config.train.duration,
            schedule.warmup,
            schedule.length,
            schedule.decay,
            config.optim.clip_warmup,
        )
        if all(parse_span(span or 0).unit not in unknown_units for span in spans):
            self.facts["learning_rates"] = self._learning_rates(plan)

    def _learning_rates(self, plan: Plan) -> dict[int, float]:
        """Return the rate at the first step, where the schedule turns, and at each quarter."""
        first = self._start_progress.step + 1 if self._start_progress else 1
        quarters = [plan.steps * quarter // 4 for quarter in (1, 2, 3, 4)]
        steps = sorted({first, plan.warmup_step, plan.decay_step or first, *quarters})
        return {step: plan.learning_rate(step) for step in steps if first <= step <= plan.steps}

    def _attempt(self, check: Callable[[], T]) -> T | None:
        """Return what a check returns, or record its problem and return None."""
        try:
            return check()
        except UserError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))
            return None

    def _try_plugins(self, packed: bool) -> None:
        # It loads torch, as any plug-in already has.
        from olmo_train.train.start.plugin_check import plugin_problems

        found = plugin_problems(self.config, packed=packed)
        self.problems += [problem for problem in found if problem not in self.problems]

    def _open_everything(self) -> Stream | None:
        # These load torch, which `--offline` has no need to wait for.
        from olmo_train.data import inputs
        from olmo_train.evaluation import evaluators
        from olmo_train.interop.weights import use_weights
        from olmo_train.job.world import Hosts
        from olmo_train.metrics import sinks
        from olmo_train.train.start.finder import StartFinder
        from olmo_train.train.start.frozen import check_objective

        config = self.config
        for source in config.data.named_sources.values():
            self._sample_files(source.paths, source.dtype or config.data.dtype)
        stream = self._attempt(lambda: inputs.open_stream(config))
        files = stream.files if stream else []
        tokenizer = self._attempt(lambda: inputs.find_tokenizer(config.data, files))
        self._attempt(self._probe)

        start = None
        if stream:
            start = self._attempt(lambda: StartFinder(config, stream, tokenizer, Hosts()).start())
        if start:
            self.facts["start"] = {"from": start.description, "step": start.progress.step}
            self.facts["changes"] = [asdict(change) for change in start.changes]
            self.facts["warnings"] = list(start.warnings)
            if deletion_warning := locate(config.save_folder).deletion_warning():
                self.facts["warnings"].append(deletion_warning)
            if start.refusal:
                self.problems.append(start.refusal)
            self._attempt(partial(check_objective, config, start))
            tokenizer = start.tokenizer
            self.ignored_load_keys = start.ignored_load_keys
            self._start_progress = start.progress
            self._recorded = self._attempt(lambda: recorded_conditions(config))
            self._resumes = start.manifest is not None
        elif not stream and config.load_path:
            load_path = config.load_path
            self._attempt(lambda: use_weights(load_path, lambda weights: weights.model))
        self._tokenizer = tokenizer

        self._attempt(lambda: inputs.masking_eos_id(config.data, config.model.vocab_size, tokenizer))
        for kind, label in evaluators.evaluator_names(config.eval):
            self._attempt(partial(evaluators.check_evaluator, kind, label, config, tokenizer))
        self._attempt(lambda: sinks.check_tensorboard(config.log))
        if config.log.wandb and not sinks.wandb_has_key():
            self.problems.append("W&B has no key: set WANDB_API_KEY, run `wandb login`, or set WANDB_MODE=offline")
        return stream

    def _sample_files(self, paths: list[str], dtype: str | None) -> None:
        files = []
        for path in paths:
            files += self._attempt(partial(expand, [path])) or []
        checks = [partial(self._sample, file, dtype) for file in files]
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(self._attempt, checks))

    def _sample(self, location: Location, dtype: str | None) -> None:
        """Read the start and the end of a file, and a few places between."""
        vocab_size = self.config.model.vocab_size
        file = open_token_file(location, dtype, vocab_size)
        count = min(file.n_tokens, _WINDOW_TOKENS)
        if not count:
            return

        rng = random.Random(file.n_tokens)
        last = file.n_tokens - count
        between = [rng.randint(0, last) for _ in range(_WINDOWS_A_FILE - 2)]
        for offset in sorted({0, last, *between}):
            try:
                file.read(offset, count, vocab_size)
            except RangeIgnoredError:
                if not self.config.data.cache:  # With it, the run downloads whole files.
                    raise
                return

    def _probe(self) -> None:
        """Check that `save_folder` can be written, and remove any folder that this creates."""
        run = locate(self.config.save_folder)
        made = []
        if isinstance(run, LocalLocation):
            made = [path for path in (run.path, *run.path.parents) if not path.exists()]
        probe_folder(run)
        for folder in made:
            locate(folder).remove_if_empty()

    def _storage(self, plan: Plan) -> None:
        policy = self.config.checkpoint
        last = plan.last_step
        permanent = last // policy.permanent_every if policy.permanent_every else 0
        if plan.decay_step is not None and plan.decay_step < last:
            permanent += 1
        saves = math.ceil(last / policy.every) if policy.every else 1
        if policy.keep and (policy.every_minutes or saves > policy.keep):
            saves = policy.keep + 1  # The oldest goes only when the next is complete.
        if policy.recovery_seconds is not None:
            saves += 1
        counts = count_parameters(self.config)
        size = counts.weight_bytes(self.config.model) + 4 * counts.moments
        self.facts |= {"checkpoint_bytes": size, "storage_bytes": size * (saves + permanent)}

    def _check_export(self) -> None:
        model = without_lora(self.config.model)  # An export merges the adapters.
        try:
            self.facts["exports_as"] = exported_family(model, self._tokenizer)
            self.facts["engines"] = [str(fault) for fault in engine_faults(model, self._tokenizer)]
        except UserError as error:
            self.facts["exports_as"] = None
            self.facts.setdefault("warnings", []).append(f"this model will not export: {error}")

    def _plan_layouts(self) -> None:
        """Rank the layouts that fit, in place of checking the config's own, which need not."""
        cluster = self.cluster
        plans = rank_plans(self.config, cluster.machine, cluster.rates, self._workload)
        self.facts["plans"] = [
            {"overrides": plan.overrides, "memory_bytes": plan.memory_bytes, **self._speed(plan.setup)}
            for plan in plans
        ]
        require(
            self.facts["plans"],
            f"no layout of this run fits {cluster.devices} × {cluster.card}; try more devices",
        )

    def _speed(self, chosen: estimate.Setup) -> dict[str, float]:
        cluster = self.cluster
        timer = StepTimer(self.config, cluster.rates, cluster.machine.node_size)
        speed = timer.speed(chosen, self.facts["tokens"], cluster.mfu)
        return {name: value for name, value in speed._asdict().items() if value is not None}

    def _advise_by_own_rates(self, chosen: estimate.Setup) -> None:
        """Name the overrides that `auto` would choose if `train` knew these rates, where they save much."""
        cluster = self.cluster
        best = setup.fastest_choice(self.config, cluster.machine, chosen, cluster.rates)
        timer = StepTimer(self.config, cluster.rates, cluster.machine.node_size)
        saved = 1 - timer.step_seconds(best) / timer.step_seconds(chosen)
        if saved < _WORTH_ADVISING:
            return

        overrides = [f"train.micro_batch_size={best.micro_batch_size}"]
        overrides.append(f"train.activation_checkpointing={str(best.recomputing).lower()}")
        if best.shards != chosen.shards:
            overrides.append(f"parallel.shard_size={best.shards}")
        if best.reshard != chosen.reshard:
            overrides.append(f"parallel.reshard={str(best.reshard).lower()}")
        self.facts["faster"] = {"overrides": overrides, "time_saved": saved}

    def _note_changed_bits(self, chosen: estimate.Setup) -> None:
        """List the change that `train` would announce. A login node's device, torch and threads say nothing of it."""
        recorded = self._recorded
        if not (recorded and self._resumes and self._start_progress):
            return

        card = self.cluster.card
        is_other_card = card in CARDS and card_name(recorded.device) != card
        device = card if card and is_other_card else recorded.device
        now = conditions_of(chosen, device, recorded.torch, threads=None, deterministic=None)
        self.facts["changes"] += [asdict(change) for change in changes_of_bits([recorded], now, self._start_progress)]

    def _set_up(self) -> None:
        """Make the choices that `train` would make, by the same code."""
        config = self.config
        cluster = self.cluster
        machine = self.cluster.machine
        chosen = choose_recorded_setup(config, machine, self.facts["tokens"] or 0, self._recorded, self._workload)
        self._note_changed_bits(chosen)
        self.facts["padding"] = list(padding_notes(config.train, chosen))
        if cluster.card is None:
            return
        parts = estimate.memory_estimate(config, chosen)
        self.facts |= {
            "layout": str(chosen.layout),
            "shard_size": chosen.shards,
            "reshard": chosen.reshard,
            "activation_checkpointing": chosen.recomputing,
            "micro_batch_size": chosen.micro_batch_size,
            "memory_bytes": sum(parts.values()),
            "memory_parts": parts,
            "traffic_bytes": traffic_estimate(config, chosen, machine.node_size),
        }
        self.facts |= self._speed(chosen)
        if cluster.own_rates and not self._recorded:
            self._advise_by_own_rates(chosen)
        if problem := setup.memory_problem(config, machine, chosen):
            self.problems.append(problem)
