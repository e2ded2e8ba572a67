"""Draws charts as self-contained figures: the shared parts, and the charts that overlay runs."""

import base64
import io
import math
from html import escape
from typing import Any, cast

import numpy as np

from olmo_train.metrics.ledger import ACTIVITIES
from olmo_train.tools.report.runs import EVENTS, GRAD_NORM, PEAKS, Run

MAX_POINTS = 2000
_MAX_EVENT_MARKS = 300
_SETTINGS = {
    # A run's name is text, even with a $ in it. The browser sets it, so any script will do.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def thin(curve: np.ndarray, limit: int = MAX_POINTS) -> np.ndarray:
    """Keep the lowest and the highest point of each stretch, so that no spike is lost."""
    curve = curve[np.isfinite(curve[:, 1])]
    if len(curve) <= limit:
        return curve
    kept = {0, len(curve) - 1}
    for stretch in np.array_split(np.arange(len(curve)), limit // 2):
        kept |= {stretch[curve[stretch, 1].argmin()], stretch[curve[stretch, 1].argmax()]}
    return curve[sorted(kept)]


def figure(title: str, draw: Any, height: float = 3.2) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    svg = io.BytesIO()
    with rc_context(cast(Any, _SETTINGS)):
        canvas = Figure(figsize=(6.4, height), layout="constrained")
        draw(canvas.subplots())
        canvas.savefig(svg, format="svg", metadata={"Date": None, "Creator": None, "Type": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    caption = escape(title)
    image = f'<img alt="{caption}" src="{source}">'
    return f"<figure><figcaption>{caption}</figcaption>{image}</figure>"


def short(name: str) -> str:
    if len(name) > 40:
        name = f"{name[:18]}…{name[-21:]}"
    return "".join(filter(str.isprintable, name))


def line_style(index: int) -> dict[str, str]:
    return {"color": f"C{index % 10}", "ls": ("-", "--", ":", "-.")[index // 10 % 4]}


def add_legend(axes: Any, handles: list[tuple[Any, ...]], outside: bool = False) -> None:
    """Add a legend of (artist, label) pairs. A long one goes beside the chart, to hide nothing."""
    if len(handles) > 20:
        handles = [*handles[:19], (*axes.plot([], [], " "), f"and {len(handles) - 19} more")]
    beside = {"loc": "upper left", "bbox_to_anchor": (1, 1), "fontsize": 7, "labelspacing": 0.35}
    if handles:
        place = beside if outside or len(handles) > 6 else {"fontsize": 8}
        axes.legend(*zip(*handles, strict=True), frameon=False, **place)


def log_scale(axes: Any) -> None:
    from matplotlib.ticker import LogLocator

    axes.set_yscale("log", nonpositive="mask")
    low, high = axes.get_ylim()
    axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")


def against_tokens(axes: Any) -> None:
    from matplotlib.ticker import EngFormatter, MaxNLocator

    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set_xlabel("tokens")
    axes.grid(alpha=0.25)


def _draw_events(axes: Any, run: Run, colour: str) -> dict[str, Any]:
    """Mark a run's config changes, restarts, skips and rollbacks. Return the artists by label."""
    artists = {}
    for tokens in {change.tokens for change in run.changes}:
        artists["config change"] = axes.axvline(tokens, color=colour, lw=0.8, ls="--")

    for row, (counter, (name, marker)) in enumerate(EVENTS.items()):
        at = run.events.get(counter)
        if not at:
            continue
        at = at[:: math.ceil(len(at) / _MAX_EVENT_MARKS)]
        heights = [0.03 + 0.05 * row] * len(at)
        [artists[name]] = axes.plot(
            at,
            heights,
            color=colour,
            marker=marker,
            ls="",
            mfc="none",
            transform=axes.get_xaxis_transform(),
        )
    return artists


def draw_curves(axes: Any, runs: list[Run], key: str) -> None:
    handles = {}  # by the run's index, or -1 for what all runs share, and the label
    for index, run in enumerate(runs):
        curve = thin(run.curves.get(key, np.empty((0, 2))))
        style = line_style(index)
        marker = "." if len(curve) < 30 else ""
        [line] = axes.plot(*curve.T, lw=1.1, marker=marker, **style)
        handles[index, short(run.name)] = line

        peaks = run.curves.get(PEAKS.get(key, ""))
        if peaks is not None:
            axes.plot(*thin(peaks).T, color=style["color"], lw=0.6, alpha=0.35)
        for label, artist in _draw_events(axes, run, style["color"]).items():
            handles[-1, label] = artist

    values = np.concatenate([run.values_with_peaks(key) for run in runs])
    if key == GRAD_NORM and (values > 0).any() and np.nanmax(values) > 20 * np.nanmedian(values):
        log_scale(axes)
    against_tokens(axes)
    add_legend(axes, [(handle, name) for (_, name), handle in handles.items()])


def draw_time(axes: Any, runs: list[Run]) -> None:
    left = np.zeros(len(runs))
    for activity in ACTIVITIES:
        seconds = np.array([run.last.get(f"time/{activity}") or 0 for run in runs])
        axes.barh(range(len(runs)), seconds / 60, left=left / 60, label=activity, height=0.6)
        left += seconds
    axes.set_yticks(range(len(runs)), [short(run.name) for run in runs])
    axes.set(xlabel="minutes", ylim=(len(runs), -1))
    axes.legend(ncols=4, fontsize=8, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))
