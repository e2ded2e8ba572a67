"""Puts the report's page together."""

from functools import partial
from html import escape

import numpy as np

from olmo_train.metrics.ledger import ACTIVITIES
from olmo_train.tools.report.charts import draw_curves, draw_time, figure
from olmo_train.tools.report.layers import layer_charts
from olmo_train.tools.report.runs import CHARTS, EVENTS, LOSS, TOKENS, Run
from olmo_train.tools.report.sweep import comparison, differing_keys
from olmo_train.tools.report.tables import table

_FEW_RUNS = 3  # With more, the title counts them and each one's layers are folded away.
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 76rem; padding: 0 1rem; color: #222 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(30rem, 100%), 1fr)); gap: 1rem }
figure { margin: 0 } figcaption { font-weight: 600 } img { width: 100% }
.table { overflow-x: auto } table { border-collapse: collapse } h1 { overflow-wrap: anywhere }
th, td { padding: .2rem 1.2rem .2rem 0; text-align: left; max-width: 32rem; overflow-wrap: break-word }
tr { border-bottom: 1px solid #ddd } summary { cursor: pointer; margin: .6rem 0 }
"""


def _grid(charts: list[str]) -> str:
    return f'<div class="charts">{"".join(charts)}</div>'


def _list_changes(runs: list[Run]) -> str:
    lines = []
    for run in runs:
        lines += [f"{run.name}, after step {change.step:,}: {change}" for change in run.changes]
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return f"<h2>Config changes during the run</h2><ul>{items}</ul>" if lines else ""


def _layers(runs: list[Run]) -> str:
    tag = "<details open>" if len(runs) <= _FEW_RUNS else "<details>"
    sections = []
    for run in runs:
        charts = layer_charts(run)
        if charts:
            sections.append(f"{tag}<summary>{escape(run.name)}</summary>{_grid(charts)}</details>")
    return f"<h2>Layer by layer</h2>{''.join(sections)}" if sections else ""


def _summary(runs: list[Run], curves: dict[str, str]) -> str:
    labels = {"step": "Step", TOKENS: "Tokens"} | curves
    labels |= {key: f"{name.capitalize()}s" for key, (name, _) in EVENTS.items()}
    labels |= {f"time/{activity}": f"Time in {activity} (s)" for activity in ACTIVITIES}
    rows = {label: [run.last.get(key) for run in runs] for key, label in labels.items()}
    losses = [run.values_with_peaks(LOSS) for run in runs]
    rows["Highest loss"] = [float(np.nanmax(loss)) if np.isfinite(loss).any() else None for loss in losses]
    if len(runs) == 1:  # Several have these in their comparison.
        rows |= {"Parameters": [runs[0].parameters], "FLOPs": [runs[0].flops]}
    return f"<h2>Summary</h2>{table([run.name for run in runs], rows)}"


def _config(runs: list[Run]) -> str:
    names = [run.name for run in runs]
    if len(runs) > 1:
        return f"<h2>Config keys that differ</h2>{table(names, differing_keys(runs))}"
    rows = {key: [value] for key, value in runs[0].config.items()}
    return f"<details open><summary>Config</summary>{table(names, rows)}</details>"


def _tell_apart(runs: list[Run]) -> None:
    """Rename runs that share a name: by their folders if those differ, or else by number."""
    if len({run.name for run in runs}) == len(runs):
        return

    paths = [str(run.config.get("save_folder") or "") for run in runs]
    folders = [path.rstrip("/").rpartition("/")[2] for path in paths]
    folders_differ = len(set(folders) - {""}) == len(runs)
    for number, (run, folder) in enumerate(zip(runs, folders, strict=True), 1):
        run.name = folder if folders_differ else f"{run.name} ({number})"


def render(runs: list[Run]) -> str:
    _tell_apart(runs)
    curves = CHARTS | {key: key for run in runs for key in run.curves if key.startswith("eval/")}
    charts = []
    for key, caption in curves.items():
        charts.append(figure(caption, partial(draw_curves, runs=runs, key=key)))
    height = max(3.2, 1 + len(runs) / 6)
    charts.append(figure("Where the time went", partial(draw_time, runs=runs), height))

    title = f"{len(runs)} runs"
    if len(runs) <= _FEW_RUNS:
        title = escape(" · ".join(run.name for run in runs))

    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>',
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">',
        f"<style>{_STYLE}</style><h1>{title}</h1>",
    ]
    if len(runs) > 1:
        parts += [comparison(runs), "<h2>Curves</h2>"]
    parts += [_grid(charts), _layers(runs), _summary(runs, curves)]
    parts += [_list_changes(runs), _config(runs), "</html>\n"]
    return "".join(parts)
