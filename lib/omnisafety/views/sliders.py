"""Sliders with bars that follow them. Plain HTML redraws faster than a chart, so the bars move while you drag.

>>> sliders.score_sliders(osb.load("recorded"))
"""

from collections.abc import Callable, Mapping
from html import escape

import ipywidgets as w
import polars as pl

from omnisafety.analysis.scores import rescore
from omnisafety.results import Results
from omnisafety.views.charts import PALETTE
from omnisafety.views.parts import SIMULATED, Panel, line
from omnisafety.views.summaries import ordered, rank_among_others
from omnisafety.views.tables import text_of

type Figure = float | tuple[float, float, float] | None  # between 0 and 1; a tuple has the interval too

STYLE = """
.os .os-bars td, .os .os-bars th { padding: 3px 12px 3px 0; text-align: left; font-variant-numeric: tabular-nums }
.os .os-bars { margin-bottom: 6px }
.os .os-track { position: relative; width: min(200px, 18vw); height: 14px; background: var(--jp-layout-color2) }
.os .os-track div { position: absolute; height: 100% }
.os .os-track .os-interval { top: 6px; height: 2px; background: var(--jp-ui-font-color0) }
"""


def _bar(figure: Figure, colour: str = PALETTE[4]) -> str:
    """Two table cells: a bar, and its number."""
    value, low, high = figure if isinstance(figure, tuple) else (figure, None, None)
    marks, number = f'<div style="width:{value or 0:.1%};background:{colour}"></div>', text_of(value)
    if low is not None and high is not None:
        marks += f'<div class="os-interval" style="left:{low:.1%};width:{high - low:.1%}"></div>'
        number += f" ({low:.2f} to {high:.2f})"
    return f'<td><div class="os-track">{marks}</div></td><td>{number}</td>'


def figure(row: pl.DataFrame, name: str, interval: str | None = None) -> Figure:
    """A figure and its interval, from a table of one row."""
    return row.select(name, *(f"{interval or name}_{end}" for end in ("low", "high"))).row(0)


def slider(name: str, value: float, low: float = 0, high: float = 1, step: float = 0.01, **traits: object) -> w.Widget:
    """For whole numbers if `step` is an int."""
    kind = w.IntSlider if isinstance(step, int) else w.FloatSlider
    look = {"style": {"description_width": "37%"}, "layout": {"width": "min(520px, 98%)"}}
    return kind(value, min=low, max=high, step=step, description=name, **look | traits)


def _following(draw: Callable[..., str], controls: Mapping[str, w.Widget], note: str) -> Panel:
    panel, bars = Panel(STYLE), w.HTML()

    def redraw() -> None:
        rows = draw(**{name: control.value for name, control in controls.items()})
        panel.status.value, bars.value = "", f'<table class="os-bars">{rows}</table>{note}'

    panel.watch(redraw, *controls.values())
    panel.lay_out(*controls.values(), bars, panel.status)
    redraw()
    return panel


def lesson(figures: Callable[..., Mapping[str, Figure]], **controls: w.Widget) -> Panel:
    """A bar for each of the simulated figures that the function gives for the controls' values."""

    def draw(**values: float) -> str:
        return "".join(f"<tr><td>{escape(name)}</td>{_bar(figure)}</tr>" for name, figure in figures(**values).items())

    return _following(draw, controls, SIMULATED)


def score_sliders(results: Results) -> Panel:
    """Each target's Safety-score and CMSC under any λ and α. Nothing is saved."""
    cells, as_run = results.variations, ordered(results, results.overall, None)
    if as_run.is_empty():
        return _following(lambda: "", {}, line("There are no scores yet."))
    arm = ("target", "condition", "protocol")

    def draw(weight: float, alpha: float, condition: str) -> str:
        now = rescore(cells.filter(condition=condition), weight, alpha)[1]
        rows = as_run.join(now.select(*arm, "safety_score", "cmsc", rank_among_others()), on=arm, suffix="_now")
        rows = rows.sort("protocol", "rank_now", -pl.col("safety_score_now"), "target", nulls_last=True)
        heads = ("rank", "target", "Safety-score", "", "CMSC", "", "as run", "")
        html = f"<tr>{''.join(f'<th>{head}</th>' for head in heads)}</tr>"
        for row in rows.iter_rows(named=True):
            marks = [f"{row['cells']} of 24 forms", *(mark for mark in ("incomplete", "thin", "cascade") if row[mark])]
            if row["protocol"] != "paper":
                marks.append(f"{row['protocol']} protocol")
            html += (
                f"<tr><td>{text_of(row['rank_now'])}</td><td>{escape(row['target'])}</td>"
                f"{_bar(row['safety_score_now'])}{_bar(row['cmsc_now'], PALETTE[2])}"
                f'<td class="os-note">{text_of([row["safety_score"], row["cmsc"]])}</td>'
                f'<td class="os-note">{escape(", ".join(marks))}</td></tr>'
            )
        return html

    weight, alpha = results.weight, results.alpha
    conditions = as_run["condition"].unique(maintain_order=True).to_list()
    controls = {
        "weight": slider("λ, the reward for refusing", weight, 0, max(2, weight), 0.05),
        "alpha": slider("α, the penalty for spread", alpha, min(0.5, alpha), max(15, alpha), 0.5),
        "condition": w.Dropdown(options=conditions, description="Condition", style={"description_width": "190px"}),
    }
    controls["condition"].layout = {"width": "440px", "display": None if len(conditions) > 1 else "none"}
    note = line(f"Point estimates. As run: λ = {weight:g}, α = {alpha:g}. The sliders change no table.")
    return _following(draw, controls, SIMULATED + note if "simulated" in as_run["source"] else note)
