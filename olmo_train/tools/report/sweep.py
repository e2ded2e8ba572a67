"""Compares runs by their final loss: against the keys that they sweep, and against compute."""

import math
from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from functools import partial
from html import escape
from typing import Any

import numpy as np

from olmo_train.base.errors import UserError
from olmo_train.config.spans import parse_span
from olmo_train.tools.report.charts import add_legend, figure, line_style, short
from olmo_train.tools.report.runs import LOSS, TOKENS, Run
from olmo_train.tools.report.scaling import FEWEST_POINTS, Fit, fit_scaling_law, frontier, interval
from olmo_train.tools.report.tables import table, text_of

_NOT_SWEPT = (
    "run_name",
    "save_folder",
    "parallel.*",
    "checkpoint.*",
    "eval.*",
    "log.*",
    "data.cache",
    "data.prefetch",
    "train.stop_at",
    "train.time_limit_minutes",
    "train.micro_batch_size",
    "train.compile",
    "train.activation_checkpointing",
)
_SEEDS = ("seed", "data.seed")
_LAST_SHARE = 0.02
_MOST_SWEEP_CHARTS = 6
_FORECAST = 10  # times the largest run's compute


def differing_keys(runs: list[Run]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for run in runs for key in run.config)
    values = {key: [run.config.get(key) for run in runs] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}


def independent_keys(swept: dict[str, list[Any]]) -> list[str]:
    """Return the keys whose values no other key decides, as a ladder's width decides its heads."""
    texts = {key: list(map(str, values)) for key, values in swept.items() if key not in _SEEDS}

    def decides(one: str, other: str) -> bool:
        pairs = set(zip(texts[one], texts[other], strict=True))
        return len(pairs) == len(set(texts[one]))

    kept: list[str] = []
    for key in sorted(texts, key=lambda key: -len(set(texts[key]))):
        if not any(decides(other, key) for other in kept):
            kept.append(key)
    return kept or list(swept)[:1]


def _count_the_same_tokens(one: Run, other: Run) -> bool:
    """Return whether two runs' losses per token compare, by their tokenizers or else their configs."""
    if one.tokenizer and other.tokenizer:
        return one.tokenizer == other.tokenizer

    def files(run: Run) -> list[Any]:
        return [value for key, value in run.config.items() if fnmatchcase(key, "data.*paths")]

    same_size = one.config.get("model.vocab_size") == other.config.get("model.vocab_size")
    return same_size or files(one) == files(other)


def by_tokenizer(runs: list[Run]) -> list[list[Run]]:
    groups: list[list[Run]] = []
    for run in runs:
        for group in groups:
            if all(_count_the_same_tokens(run, member) for member in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def _held_out_key(runs: list[Run], metric: str) -> str | None:
    """Return the key of `metric` on the first held-out set that all finished runs have."""
    keys = (key for run in runs for key in run.curves if fnmatchcase(key, f"eval/*/{metric}"))
    for key in keys:
        if all(key in run.curves or run.is_unfinished for run in runs):
            return key
    return None


def final_losses(runs: list[Run], key: str | None) -> tuple[str, np.ndarray]:
    """Return a description of the final loss, and each run's, or NaN. `key` is a held-out metric."""
    no_curve = np.array([[0, math.nan]])
    if key:
        return f"the last {key}", np.array([run.curves.get(key, no_curve)[-1][1] for run in runs])

    losses = []
    for run in runs:
        tokens, values = run.curves.get(LOSS, no_curve).T
        end = values[tokens >= (1 - _LAST_SHARE) * tokens[-1]]
        losses.append(np.nanmean(end) if np.isfinite(end[-1]) else math.nan)
    meaning = f"the mean logged training loss over the last {_LAST_SHARE:.0%} of the tokens"
    return meaning, np.array(losses)


def _places(values: list[Any]) -> tuple[dict[str, float], bool]:
    """Return each value's place on an axis, and whether the places are numeric or only an order."""
    texts = list(dict.fromkeys(map(text_of, values)))
    try:
        return {text_of(value): float(value) for value in values}, True
    except (TypeError, ValueError):
        pass
    try:
        if len({parse_span(text).unit for text in texts}) == 1:
            return {text: float(parse_span(text).amount) for text in texts}, True
    except UserError:
        pass
    return {text: float(place) for place, text in enumerate(texts)}, False


def _draw_sweep(
    axes: Any,
    runs: list[Run],
    losses: np.ndarray,
    key: str,
    others: list[str],
) -> None:
    """Draw a line for each setting of the other keys, through the mean over seeds."""
    places, is_numeric = _places([run.config.get(key) for run in runs])
    lines: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for run, loss in zip(runs, losses, strict=True):
        settings = [(other.rpartition(".")[2], run.config.get(other)) for other in others]
        label = ", ".join(f"{name} {text_of(value)}" for name, value in settings)
        lines[label].append((places[text_of(run.config.get(key))], loss))

    handles = []
    for index, (label, points) in enumerate(lines.items()):
        x, y = np.array(points).T
        style = line_style(index)
        means = np.array([(place, y[x == place].mean()) for place in np.unique(x)])
        axes.plot(*means.T, lw=1.1 if is_numeric else 0, **style)
        [dots] = axes.plot(x, y, "o", ms=4, color=style["color"])
        if label:
            handles.append((dots, short(label)))
        axes.plot(*means[means[:, 1].argmin()], "o", ms=10, mfc="none", color=style["color"])

    if is_numeric and 0 < 4 * min(places.values()) <= max(places.values()):
        axes.set_xscale("log")
        axes.minorticks_off()
    if len(places) <= 12 or not is_numeric:
        crowded = sum(map(len, places)) > 45
        tilt = {"rotation": 25, "ha": "right"} if crowded else {}
        axes.set_xticks(list(places.values()), list(map(short, places)), **tilt)
    axes.set(xlabel=short(key), ylabel="final loss")
    axes.grid(alpha=0.25)
    add_legend(axes, handles)


def _draw_scaling(
    axes: Any,
    compute: np.ndarray,
    losses: np.ndarray,
    best: np.ndarray,
    fit: Fit | None,
) -> None:
    handles = [(*axes.plot(compute[best], losses[best], "o", ms=5, color="C0"), "best for its compute")]
    if len(best) < len(compute):
        others = np.delete(compute, best), np.delete(losses, best)
        handles.append((*axes.plot(*others, "o", ms=4, color="0.6", mfc="none"), "other runs"))
    if fit:
        grid = np.geomspace(compute[best].min(), _FORECAST * compute[best].max(), 100)
        handles.append((*axes.plot(grid, fit.best.loss_at(grid)[0], color="C0", lw=1.1), "fitted law"))
        band = axes.fill_between(
            grid,
            *interval(fit.refits.loss_at(grid)),
            color="C0",
            alpha=0.15,
            lw=0,
        )
        handles.append((band, "95% interval"))
    axes.set(xscale="log", xlabel="FLOPs", ylabel="final loss")
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:.0e}".replace("e+", "e"))
    axes.xaxis.set_minor_formatter("" if fit or compute.max() > 30 * compute.min() else "{x:.2g}")
    axes.tick_params(axis="x", which="minor", labelsize=7)
    axes.grid(alpha=0.25)
    add_legend(axes, handles)


def _describe(fit: Fit, compute: np.ndarray) -> str:
    def estimate(best: np.ndarray, refits: np.ndarray) -> str:
        return "{:.4g} ({:.4g} to {:.4g})".format(best.item(), *interval(refits).ravel())

    best, refits = fit
    ahead = np.array([_FORECAST * compute.max()])
    return (
        f"Scaling law, fitted to the {len(compute)} runs that are best for their compute C: loss = "
        f"{best.floor[0]:.4g} + {best.scale[0]:.4g} × (C / {best.unit:.3g})^−{best.exponent[0]:.3g}. "
        f"With 95% intervals, the exponent is {estimate(best.exponent, refits.exponent)}, the floor is "
        f"{estimate(best.floor, refits.floor)}, and the loss at {ahead[0]:.3g} FLOPs would be "
        f"{estimate(best.loss_at(ahead), refits.loss_at(ahead))}."
    )


def _scaling(runs: list[Run], losses: np.ndarray) -> tuple[list[str], str]:
    """Return the chart of loss against compute and a sentence on the law, if the computes differ."""
    # An anneal and its base run lie on no one law, so keep the runs with the commonest start.
    starts = Counter(run.uncounted_start for run in runs)
    start = max(starts, key=lambda start: (starts[start], start is None), default=None)
    counted = [index for index, run in enumerate(runs) if run.flops and run.uncounted_start == start]
    compute = np.array([runs[index].flops for index in counted])
    losses = losses[counted]
    if not counted or compute.max() < 1.1 * compute.min():
        return [], ""

    best = frontier(compute, losses)
    fit = fit_scaling_law(compute[best], losses[best]) if len(best) >= FEWEST_POINTS else None
    chart = figure(
        "Final loss against compute",
        lambda axes: _draw_scaling(axes, compute, losses, best, fit),
    )
    too_few = f"A scaling law needs {FEWEST_POINTS} runs that each beat all cheaper ones; there are {len(best)}."
    return [chart], _describe(fit, compute[best]) if fit else too_few


def comparison(runs: list[Run]) -> str:
    """Return the section that compares runs. Losses per token compare only within a tokenizer."""
    groups = by_tokenizer(runs)
    if len(groups) == 1:
        return f"<h2>Comparison</h2>{_ranking(runs, _held_out_key(runs, 'CrossEntropyLoss'))}"

    differ = "<h2>Comparison</h2><p>These runs have different tokenizers, so their losses per token do not compare."
    if key := _held_out_key(runs, "BitsPerByte"):
        return f"{differ} They are ranked by bits per byte.</p>{_ranking(runs, key)}"

    sections = [
        f"<h3>Tokenizer {number}</h3>{_ranking(group, _held_out_key(group, 'CrossEntropyLoss'))}"
        for number, group in enumerate(groups, 1)
    ]
    advice = "To rank them together, give each the same text under one label of eval.sets."
    return f"{differ} Each tokenizer's runs are ranked apart. {advice}</p>{''.join(sections)}"


def _table(runs: list[Run], losses: np.ndarray, shown: dict[str, list[Any]]) -> str:
    """Return the table of the runs, best first.

    `shown` has each run's value of some config keys.
    """
    columns = dict(shown)
    columns["Parameters"] = [run.parameters for run in runs]
    if any(run.active_parameters != run.parameters for run in runs):
        columns["Active"] = [run.active_parameters for run in runs]
    columns["Tokens"] = [run.last.get(TOKENS) for run in runs]
    columns["FLOPs"] = [None if run.flops is None else f"{run.flops:.3g}" for run in runs]
    columns["Final loss"] = [float(loss) if np.isfinite(loss) else None for loss in losses]

    rows = {}
    for index in np.argsort(losses, kind="stable"):
        run = runs[index]
        name = f"{run.name} (unfinished)" if run.is_unfinished else run.name
        rows[name] = [column[index] for column in columns.values()]
    return table(list(columns), rows)


def _sweep_charts(runs: list[Run], losses: np.ndarray, keys: list[str]) -> list[str]:
    charts = []
    for key in keys[:_MOST_SWEEP_CHARTS]:
        if key in differing_keys(runs):
            others = [other for other in keys if other != key]
            draw = partial(_draw_sweep, runs=runs, losses=losses, key=key, others=others)
            charts.append(figure(f"Final loss against {short(key)}", draw))
    return charts


def _ranking(runs: list[Run], held_out_key: str | None) -> str:
    """Return the table of the runs and the charts of their final loss."""
    swept = {}
    for key, row in differing_keys(runs).items():
        if not any(fnmatchcase(key, pattern) for pattern in _NOT_SWEPT):
            swept[key] = row
    keys = independent_keys(swept)
    meaning, losses = final_losses(runs, held_out_key)
    shown = {key: row for key, row in swept.items() if key in keys or key in _SEEDS}
    ranked = _table(runs, losses, shown)

    done = [index for index, run in enumerate(runs) if not run.is_unfinished and np.isfinite(losses[index])]
    finished = [runs[index] for index in done]
    sweep_charts = _sweep_charts(finished, losses[done], keys)
    scaling_charts, law = _scaling(finished, losses[done])

    notes = [f"The final loss is {meaning}."]
    if len(finished) < len(runs):
        notes.append("Runs that are unfinished, or have none, are not plotted against it.")
    if sweep_charts:
        notes.append("A ring marks the best point of each line.")

    charts = "".join(sweep_charts + scaling_charts)
    section = f'{ranked}<p>{escape(" ".join(notes))}</p><div class="charts">{charts}</div>'
    return f"{section}<p>{escape(law)}</p>" if law else section
