"""OLMo-core's optimizer, parameter groups and scheduler as our `optim` section."""

from fnmatch import fnmatchcase
from typing import Any

from olmo_train.base.console import warn
from olmo_train.base.errors import require
from olmo_train.interop.olmo_core.config.model import BLOCK_NAMES, OUTER_NAMES, olmo_core_name
from olmo_train.interop.olmo_core.config.section import Section

_SCHEDULES = {
    "CosWithWarmup": "cosine",
    "HalfCosWithWarmup": "half_cosine",
    "LinearWithWarmup": "linear",
    "WSD": "wsd",
    "ConstantWithWarmup": "constant",
    "ConstantScheduler": "flat",
    "InvSqrtWithWarmup": "inverse_sqrt",
}


def _schedule(scheduler: Section | None, lr: float, totals: dict[str, int]) -> dict[str, Any]:
    """Return our schedule.

    `totals` is the run's length in steps and tokens, unless it is in epochs.
    """
    if not scheduler:
        return {"name": "constant", "warmup": 0}
    name = scheduler.of_class(_SCHEDULES)
    unit = scheduler.choice("units", "steps", {"steps": "steps", "tokens": "tokens"})
    if name == "flat":
        return {"name": "constant", "warmup": 0}
    length = scheduler.get("t_max", int) if name in ("cosine", "half_cosine", "linear") else None

    def span(amount: int) -> int | str:
        return f"{amount}T" if unit == "tokens" else amount

    def phase_length(key: str) -> int | str:
        """Return the length of the warm-up or the decay, from whichever of its keys is set."""
        amounts = [scheduler.get(key, int), scheduler.get(f"{key}_steps", int)]
        fraction = scheduler.get(f"{key}_fraction", float)
        for amount in amounts:
            if amount is not None:
                return span(amount)
        scheduler.require(fraction is not None, f"has no {key}")
        scheduler.require(
            length or totals,
            f"has a {key}_fraction of a run in epochs; give {key} instead",
        )
        return span(round((length or totals[unit]) * fraction))

    schedule = {
        "name": name,
        "warmup": phase_length("warmup"),
        "warmup_start": scheduler.get("warmup_min_lr", float, 0.0) / lr,
    }
    if name == "wsd":
        schedule["decay"] = phase_length("decay")
        schedule["final"] = scheduler.get("decay_min_lr", float, 0.0) / lr
    elif name == "inverse_sqrt":
        scheduler.require(
            scheduler.get("alpha_f", float, 0.1) == 0,
            "needs alpha_f: 0, as inverse_sqrt falls to 0",
        )
    elif name != "constant":
        schedule["final"] = scheduler.get("alpha_f", float, 0.1)
        schedule["length"] = length and span(length)
    return schedule


def _from_midpoint(lr: float, schedule: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    """Return a half cosine's highest rate, and its schedule relative to that.

    Their `lr` is the whole cosine's peak.
    """
    share = (1 + schedule["final"]) / 2
    return lr * share, schedule | {key: schedule[key] / share for key in ("warmup_start", "final")}


def _modules(model: dict[str, Any]) -> list[str]:
    """Return our names for the modules that have a weight in this model."""
    affine = model["norm_affine"]
    qk_affine = affine if model["qk_norm_affine"] is None else model["qk_norm_affine"]

    absent = set()
    if model["tie_embeddings"]:
        absent.add("head")
    if not (model["qk_norm"] and qk_affine):
        absent |= {"attention.q_norm", "attention.k_norm"}
    if not affine:
        absent |= {"norm", "attention_norm", "mlp_norm"}
    return [module for module in (*OUTER_NAMES, *BLOCK_NAMES) if module not in absent]


def _groups(
    rules: list[tuple[list[str], dict[str, Any]]],
    model: dict[str, Any],
) -> list[dict[str, Any]]:
    """Return our parameter groups.

    Each rule has globs over their names, and the settings for those.
    """
    groups = []
    unused = {pattern for patterns, _ in rules for pattern in patterns}
    for module in _modules(model):
        glob = f"{module}.weight" if module in OUTER_NAMES else f"blocks.*.{module}.weight"
        names = [glob.replace("*", str(layer)) for layer in range(model["n_layers"])]
        settings: dict[str, dict[str, Any]] = {name: {} for name in names}
        for name, own in settings.items():
            theirs = olmo_core_name(name)
            for patterns, given in reversed(rules):
                matching = {pattern for pattern in patterns if fnmatchcase(theirs, pattern)}
                if matching:
                    own |= given
                    unused -= matching

        # One glob serves if all layers agree.
        first, *others = settings.values()
        chosen = {glob: first} if all(other == first for other in others) else settings
        groups += [{"match": match} | own for match, own in chosen.items() if own]
    require(
        not unused,
        f"group_overrides or freeze_params: {', '.join(sorted(unused))} matches no parameter here",
    )
    return groups


def read_optim(
    module: Section,
    model: dict[str, Any],
    frozen: list[str],
    totals: dict[str, int],
) -> dict[str, Any]:
    optim = module.section("optim")
    scheduler = module.optional("scheduler")
    if optim.of_class({"AdamWConfig": False, "SkipStepAdamWConfig": True}):
        optim.choice("step_increment_bugfix", True, {True: None})
        optim.machinery += ["rolling_interval_length", "sigma_factor"]
        warn("SkipStepAdamW becomes AdamW, which skips no loss spike; guard.spike_factor skips by the gradient's norm")

    lr = optim.get("lr", float, 1e-3)
    optim.require(lr > 0, "needs an lr above 0")
    schedule = _schedule(scheduler, lr, totals)

    rules = [(frozen, {"frozen": True})]
    has_floor = schedule.get("warmup_start") or (schedule["name"] == "wsd" and schedule["final"])
    for index, values in enumerate(optim.get("group_overrides", list[Any], [])):
        group = Section(values, f"{optim.prefix}group_overrides.{index}.", optim.opened)
        options = group.section("opts")
        given = {
            "lr_scale": options.get("lr", float, lr) / lr,
            "weight_decay": options.get("weight_decay", float),
        }
        if given["lr_scale"] == 1:
            del given["lr_scale"]
        options.require(
            not (has_floor and "lr_scale" in given),
            "has an lr, which would scale the scheduler's minimum",
        )
        given = {key: value for key, value in given.items() if value is not None}
        rules.append((group.needed("params", list[str]), given))

    if schedule["name"] == "half_cosine":
        lr, schedule = _from_midpoint(lr, schedule)
    return {
        "lr": lr,
        "betas": optim.get("betas", list[float], [0.9, 0.999]),
        "eps": optim.get("eps", float, 1e-8),
        "weight_decay": optim.get("weight_decay", float, 0.01),
        "decay_embeddings": True,
        "decay_norms": True,
        "max_grad_norm": module.get("max_grad_norm", float),
        "groups": _groups(rules, model),
        "schedule": schedule,
    }
