"""One run's charts by layer: the norms of `log.layer_norms`, and the experts' routing."""

import math
import re
from functools import partial
from typing import Any

import numpy as np

from olmo_train.metrics.routing import LAYER_METRICS
from olmo_train.tools.report.charts import (
    add_legend,
    against_tokens,
    figure,
    line_style,
    log_scale,
    short,
    thin,
)
from olmo_train.tools.report.runs import NORMS, Run

_POINTS = 400


def _draw_norms(axes: Any, curves: dict[str, np.ndarray]) -> None:
    """Draw a line for each name. Blocks, whose names are numbers, are coloured by their depth."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.ticker import MaxNLocator

    blocks = [int(name) for name in curves if name.isdecimal()]
    depth = ScalarMappable(Normalize(-0.5, max(blocks, default=0) + 0.5), "viridis")
    handles: list[tuple[Any, ...]] = []
    for name, curve in curves.items():
        points = thin(curve, _POINTS)
        marker = "." if len(points) < 3 else ""
        plot = partial(axes.plot, *points.T, lw=1, marker=marker)
        if name.isdecimal():
            plot(color=depth.to_rgba(np.array(int(name))))
        else:
            style = line_style(len(handles))
            if blocks:  # These colours stand out from those of the blocks.
                style = {"color": ("C3", "C1", "C6", "C5")[len(handles) % 4], "ls": "--"}
            handles.append((*plot(**style), short(name)))
    if blocks:
        axes.figure.colorbar(
            depth,
            ax=axes,
            label="block",
            ticks=MaxNLocator(integer=True, min_n_ticks=1),
        )
    if any((curve[:, 1] > 0).any() for curve in curves.values()):
        log_scale(axes)
    against_tokens(axes)
    add_legend(axes, handles, outside=not blocks)


def _colour_limits(metric: str, largest: float) -> tuple[float, float]:
    """Return the ends of the colour scale. It never shrinks to fit, so a healthy run looks flat."""
    if metric == "max_load":
        return 1, max(2, largest)
    if metric == "idle_experts":
        return 0, max(1, largest)
    return 0, largest or 1


def _draw_routing(axes: Any, run: Run, metric: str) -> None:
    """Draw a heat map of one routing metric. Each column shows the worst of its steps."""
    from matplotlib.ticker import MaxNLocator

    keys = {}  # by layer
    for key in run.curves:
        if match := re.fullmatch(rf"moe/layer(\d+)/{metric}", key):
            keys[int(match[1])] = key

    length = min(len(run.curves[key]) for key in keys.values())
    values = np.stack([run.curves[keys[layer]][:length, 1] for layer in sorted(keys)])
    firsts = range(0, length, math.ceil(length / _POINTS))
    worse_of = np.fmin if metric == "entropy" else np.fmax
    values = worse_of.reduceat(values, firsts, axis=1)

    # Logged steps are not evenly spaced: each column ends at its last one.
    tokens = run.curves[keys[min(keys)]][:length, 0]
    left_edge = max(0, 2 * tokens[0] - tokens[1]) if length > 1 else 0
    edges = [left_edge, *np.maximum.reduceat(tokens, firsts)]
    layers = np.arange(len(keys) + 1) + min(keys) - 0.5

    low, high = _colour_limits(metric, np.nanmax(values, initial=0))
    colours = "viridis_r" if metric == "entropy" else "viridis"  # Bright is always bad.
    mesh = axes.pcolormesh(
        edges,
        layers,
        values,
        vmin=low,
        vmax=high,
        cmap=colours,
        rasterized=True,
    )
    axes.figure.colorbar(mesh, ticks=MaxNLocator(5, integer=metric == "idle_experts"))
    against_tokens(axes)
    axes.grid(False)
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_ylabel("layer")


def layer_charts(run: Run) -> list[str]:
    charts = []
    name = short(run.name)
    for kind, title in NORMS.items():
        for grouping, words in {"layer": "by layer", "part": "by part, over all blocks"}.items():
            prefix = f"{kind}/{grouping}/"
            keys = [key for key in run.curves if key.startswith(prefix)]
            if keys:
                curves = {key.removeprefix(prefix): run.curves[key] for key in keys}
                draw = partial(_draw_norms, curves=curves)
                charts.append(figure(f"{title} {words}: {name}", draw))
    if any(key.startswith("moe/layer") for key in run.curves):
        for metric, title in LAYER_METRICS.items():
            draw = partial(_draw_routing, run=run, metric=metric)
            charts.append(figure(f"{title}: {name}", draw))
    return charts
