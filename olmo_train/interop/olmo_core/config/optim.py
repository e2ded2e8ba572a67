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
    """`totals` is the run's length in steps and in tokens, unless it is given in epochs."""
    name = scheduler.of_class(_SCHEDULES) if scheduler else "flat"
    unit = scheduler.choice("units", "steps", {"steps": "steps", "tokens": "tokens"}) if scheduler else "steps"
    if name == "flat" or not scheduler:
        return {"name": "constant", "warmup": 0}
    length = scheduler.get("t_max", int) if name in ("cosine", "half_cosine", "linear") else None

    def span(amount: int) -> int | str:
        return f"{amount}T" if unit == "tokens" else amount

    def stretch(key: str) -> int | str:
        amounts = [scheduler.get(key, int), scheduler.get(f"{key}_steps", int)]
        fraction = scheduler.get(f"{key}_fraction", float)
        if (amount := next((amount for amount in amounts if amount is not None), None)) is not None:
            return span(amount)
        scheduler.require(fraction is not None, f"has no {key}")
        scheduler.require(length or totals, f"has a {key}_fraction of a run in epochs; give {key} instead")
        return span(round((length or totals[unit]) * fraction))

    schedule = {
        "name": name,
        "warmup": stretch("warmup"),
        "warmup_start": scheduler.get("warmup_min_lr", float, 0.0) / lr,
    }
    if name == "wsd":
        return schedule | {"decay": stretch("decay"), "final": scheduler.get("decay_min_lr", float, 0.0) / lr}
    if name == "inverse_sqrt":
        scheduler.require(scheduler.get("alpha_f", float, 0.1) == 0, "needs alpha_f: 0, as inverse_sqrt falls to 0")
    elif name != "constant":
        schedule |= {"final": scheduler.get("alpha_f", float, 0.1), "length": length and span(length)}
    return schedule


def _from_midpoint(lr: float, schedule: dict[str, Any]) -> tuple[float, dict[str, Any]]:
    """Return a half cosine's highest rate, and its schedule relative to that. Their `lr` is the whole cosine's peak."""
    share = (1 + schedule["final"]) / 2
    return lr * share, schedule | {key: schedule[key] / share for key in ("warmup_start", "final")}


def _groups(rules: list[tuple[list[str], dict[str, Any]]], model: dict[str, Any]) -> list[dict[str, Any]]:
    """Return groups over our names, for rules that are globs over theirs with what those get."""
    affine = model["norm_affine"]
    qk_gains = model["qk_norm"] and (affine if model["qk_norm_affine"] is None else model["qk_norm_affine"])
    exists = {"head": not model["tie_embeddings"], "attention.q_norm": qk_gains, "attention.k_norm": qk_gains}
    exists |= dict.fromkeys(["norm", "attention_norm", "mlp_norm"], affine)
    groups, unused = [], {pattern for patterns, _ in rules for pattern in patterns}
    for module in (module for module in (*OUTER_NAMES, *BLOCK_NAMES) if exists.get(module, True)):
        glob = f"{module}.weight" if module in OUTER_NAMES else f"blocks.*.{module}.weight"
        settings: dict[str, dict[str, Any]] = {glob.replace("*", str(i)): {} for i in range(model["n_layers"])}
        for name, own in settings.items():
            for patterns, given in reversed(rules):
                if matching := {pattern for pattern in patterns if fnmatchcase(olmo_core_name(name), pattern)}:
                    own |= given
                    unused -= matching
        first, *others = settings.values()
        chosen = {glob: first} if all(other == first for other in others) else settings
        groups += [{"match": match} | own for match, own in chosen.items() if own]
    require(not unused, f"group_overrides or freeze_params: {', '.join(sorted(unused))} matches no parameter here")
    return groups


def read_optim(module: Section, model: dict[str, Any], frozen: list[str], totals: dict[str, int]) -> dict[str, Any]:
    optim, scheduler = module.section("optim"), module.optional("scheduler")
    if optim.of_class({"AdamWConfig": False, "SkipStepAdamWConfig": True}):
        optim.choice("step_increment_bugfix", True, {True: None})
        optim.machinery += ["rolling_interval_length", "sigma_factor"]
        warn("SkipStepAdamW becomes AdamW, which skips no loss spike; guard.spike_factor skips by the gradient's norm")
    lr = optim.get("lr", float, 1e-3)
    optim.require(lr > 0, "needs an lr above 0")
    schedule, rules = _schedule(scheduler, lr, totals), [(frozen, {"frozen": True})]
    has_floor = schedule.get("warmup_start") or (schedule["name"] == "wsd" and schedule["final"])
    for index, values in enumerate(optim.get("group_overrides", list[Any], [])):
        group = Section(values, f"{optim.prefix}group_overrides.{index}.", optim.opened)
        options = group.section("opts")
        given = {"lr_scale": options.get("lr", float, lr) / lr, "weight_decay": options.get("weight_decay", float)}
        if given["lr_scale"] == 1:
            del given["lr_scale"]
        options.require(not (has_floor and "lr_scale" in given), "has an lr, which would scale the scheduler's minimum")
        rules.append((group.needed("params", list[str]), {k: v for k, v in given.items() if v is not None}))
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
