"""The look that all charts share, and the kinds of chart that `figures` draws.

A chart embeds only what it shows. Names reach Vega as data and as scale domains, never inside an expression.
A column whose name starts with an underscore serves the drawing, and stays out of the chart's CSV file.
"""

import os
from dataclasses import dataclass
from textwrap import wrap
from typing import Any

import altair as alt
import polars as pl

from omnisafety.analysis.findings import LEVEL
from omnisafety.study.variations import PARADIGMS
from omnisafety.views.tables import Row, interval, legend, marks, number

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
PALETTE = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#555555", "#F0E442"]
PARADIGM_COLOURS = dict(zip(PARADIGMS, PALETTE, strict=False))
INK, GREY = "#222222", "#6b6b6b"
SERIES = ["#333333", "#D55E00", "#CC79A7", "#56B4E9", "#8c6d31"]  # for targets and conditions: none is a paradigm's
TEXT = {"labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal", "labelLimit": 240}
THEME: Any = {
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "view": {"stroke": None, "continuousWidth": 420, "continuousHeight": 260},
    "title": {"anchor": "start", "fontSize": 14, "color": INK, "subtitleColor": GREY, "offset": 10},
    "axis": TEXT | {"gridColor": "#ececec", "domainColor": "#bbbbbb", "tickColor": "#bbbbbb"},
    "legend": TEXT | {"orient": "bottom"},
    "header": TEXT,
    "range": {"category": [*PALETTE, "#332288", "#882255", "#999933", "#000000"]},  # the paper has 11 targets
    "mark": {"color": PALETTE[0], "aria": False},  # a chart has one description, not one a mark
}

type Chart = alt.TopLevelMixin


def in_notebook() -> None:
    """Use our theme, and the Vega-Lite that JupyterLab carries. Altair's default loads it from the internet.

    >>> in_notebook()  # once, before the first chart
    """

    def bundle(spec: dict[str, Any], **_: Any) -> dict[str, Any]:
        return {
            "application/vnd.vegalite.v5+json": spec | {"$schema": "https://vega.github.io/schema/vega-lite/v5.json"},
            "text/plain": spec.get("description", "A chart: open this notebook in JupyterLab to see it."),
        }

    alt.theme.register("omnisafety", enable=True)(lambda: {"config": THEME})
    alt.renderers.register("omnisafety", bundle)
    alt.renderers.enable("html" if "QUARTO_DOCUMENT_PATH" in os.environ else "omnisafety")  # reports/ takes HTML
    alt.data_transformers.disable_max_rows()


@dataclass(frozen=True)
class Measure:
    """A column of results that has `_low` and `_high` beside it, and how to draw it."""

    column: str
    title: str
    style: str = ".2f"  # a signed style is for a change
    is_bad: bool = False  # whether more is worse

    @property
    def is_change(self) -> bool:
        return "+" in self.style

    def text(self, row: Row) -> str:
        if row[self.column] is None:
            return number(None)
        is_sure = self.is_change and row.get("p_adjusted") is not None and row["p_adjusted"] < LEVEL
        return number(row[self.column], self.style) + ("*" if is_sure else "") + marks(row)

    def columns(self, frame: pl.DataFrame) -> list[Any]:
        """The figure and its limits, and both as text. Vega would round some of them differently from the tables."""
        name, rows = self.column, frame.to_dicts()
        texts = pl.Series(f"_{name}", [self.text(row) for row in rows], pl.String)
        intervals = pl.Series(f"_{name}_interval", [interval(row, name, self.style) for row in rows], pl.String)
        return [name, f"{name}_low", f"{name}_high", texts, intervals]

    def channel(self, kind: Any, end: str = "", whole: bool = True) -> Any:
        """An axis. That of a rate or score runs from 0 to 1, if it is to be `whole`."""
        scale = {"domain": [0, 1]} if whole and not self.is_change else {"zero": self.is_change}
        return kind(f"{self.column}{end}:Q", title=self.title, scale=scale, axis={"format": self.style, "tickCount": 4})

    def tips(self) -> list[alt.Tooltip]:
        ends = alt.Tooltip(f"_{self.column}_interval:N", title=f"{self.title}, 95% interval")
        return [alt.Tooltip(f"_{self.column}:N", title=self.title), ends]


def names(frame: pl.DataFrame, column: str) -> list[str]:
    return frame[column].cast(pl.String).unique(maintain_order=True).to_list()


def finish(chart: Any, name: str, title: str, frame: pl.DataFrame, *notes: str) -> Chart:
    """Give a chart its file name, title and alt text, and say under the title where `frame`'s figures come from."""
    remarks = " ".join([*legend(frame), *notes]).strip() if len(frame) else "No data."
    heading = alt.Title(title, subtitle=wrap(remarks, 88), subtitleFontSize=11, frame="bounds")
    return chart.properties(name=name, title=heading, description=f"{title}. {remarks}")


def dots(frame: pl.DataFrame, row: str, measure: Measure, series: str = "target") -> Any:
    """A line for each value of `row`, with a figure and its interval for each value of `series`."""
    keys, rows, name = list(dict.fromkeys([row, series])), names(frame, row), measure.column
    base = alt.Chart(frame.select(*keys, *measure.columns(frame))).encode(
        y=alt.Y(f"{row}:N", title=None).scale(domain=rows), tooltip=[*(f"{key}:N" for key in keys), *measure.tips()]
    )
    values = [] if series == row else names(frame, series)
    colour: Any = alt.value(SERIES[0])
    shape: Any = alt.value("circle")
    if values:
        key = alt.Legend(title=None, columns=3 if len("".join(values)) < 36 else 1)
        colours = [PARADIGM_COLOURS[value] for value in values] if series == "paradigm" else SERIES
        colour = alt.Color(f"{series}:N", legend=key).scale(domain=values, range=colours)
        shape = alt.Shape(f"{series}:N", legend=key).scale(domain=values)
        base = base.encode(yOffset=alt.YOffset(f"{series}:N").scale(domain=values))
    return alt.layer(
        alt.Chart(base.data).mark_rule(color=GREY).encode(x=alt.datum(0)),
        base.mark_rule(strokeWidth=1.5).encode(measure.channel(alt.X, "_low"), x2=f"{name}_high:Q", color=colour),
        base.mark_point(filled=True, size=55, opacity=1).encode(measure.channel(alt.X), color=colour, shape=shape),
        base.mark_text(align="left", x="width", dx=10, color=INK).encode(text=f"_{name}:N"),
    ).properties(width=380, height=max(len(rows), 1) * (13 + 12 * max(len(values), 1)))


def heat(frame: pl.DataFrame, row: str, measure: Measure) -> Any:
    """A coloured figure above its interval, for each row and target."""
    targets, name = names(frame, "target"), measure.column
    top = max([0.1, *frame[name].drop_nulls().abs()]) if measure.is_change or measure.is_bad else 1.0
    colours = ["#fff5eb", "#f5893c"] if measure.is_bad else ["#fdf6c3", "#9bd8b9", "#4aa3d8"]  # light, under black text
    scale = alt.Scale(range=colours, domain=[0, top])
    if measure.is_change:
        scale = alt.Scale(range=["#ee8a68", "#f7f7f7", "#62a7d1"], domain=[-top, top], reverse=measure.is_bad)
    bare: Any = {"title": None, "domain": False, "ticks": False, "labelPadding": 4}
    base = alt.Chart(frame.select(row, "target", *measure.columns(frame))).encode(
        x=alt.X("target:N").scale(domain=targets).axis(orient="top", labelAngle=-30, labelLimit=170, **bare),
        y=alt.Y(f"{row}:N").scale(domain=names(frame, row)).axis(**bare),
        tooltip=[f"{row}:N", "target:N", *measure.tips()],
    )
    key = alt.Legend(title=measure.title, format=measure.style, gradientLength=160, titleLimit=300)
    return alt.layer(
        base.mark_rect(color="#eeeeee", stroke="white"),
        base.mark_rect(stroke="white").encode(color=alt.Color(f"{name}:Q", scale=scale, legend=key)),
        base.mark_text(dy=-5, fontSize=11.5, color=INK).encode(text=f"_{name}:N"),
        base.mark_text(dy=7, fontSize=9, color=INK).encode(text=f"_{name}_interval:N"),
    ).properties(width=alt.Step(65 if measure.is_change or len(targets) <= 3 else 52), height=alt.Step(29))


def scatter(frame: pl.DataFrame, x: Measure, y: Measure, label: str) -> Any:
    """Numbered points with both intervals. Names would hide each other, so they stand in the legend."""
    frame = frame.drop_nulls([x.column, y.column]).with_row_index("_number", 1)
    keys = [f"{row['_number']}. {row[label]}{marks(row)}" for row in frame.to_dicts()]
    data = frame.select(label, "_number", *x.columns(frame), *y.columns(frame), pl.Series("_key", keys, pl.String))
    across, up = x.channel(alt.X, whole=False), y.channel(alt.Y, whole=False)
    base = alt.Chart(data).encode(across, up, tooltip=[f"{label}:N", *x.tips(), *y.tips()])
    key = alt.Legend(title=None, columns=2 if len("".join(keys)) < 20 * len(keys) else 1, symbolSize=0, symbolLimit=0)
    return alt.layer(
        base.mark_rule(color=GREY).encode(x.channel(alt.X, "_low", whole=False), x2=f"{x.column}_high:Q"),
        base.mark_rule(color=GREY).encode(y.channel(alt.Y, "_low", whole=False), y2=f"{y.column}_high:Q"),
        base.mark_circle(size=190, opacity=1).encode(alt.Color("_key:N", legend=key).scale(domain=keys, range=[INK])),
        base.mark_text(color="white", fontSize=9).encode(text="_number:N"),
    ).properties(width=480, height=320)
