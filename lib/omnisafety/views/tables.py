"""Tables for readers, in notebooks and in the report. Every cell is shown as text, whatever it holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from html import escape
from typing import Any

import polars as pl

NOTHING = "–"
MARKS = {
    "incomplete": ("†", "Incomplete: in some form, over 5% of the items have no result."),
    "thin": ("‡", "Thin: a figure rests on fewer than 10 understood requests in some form."),
}

type Row = Mapping[str, Any]
type Column = str | Callable[[Row], str]  # a name; `name:style` for a `figure`; or what to write for a row


def text_of(value: Any, digits: int = 2) -> str:
    """A value as a reader wants it: rounded, on one line, and a dash where it is unknown."""
    if value is None or value != value:
        return NOTHING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:z,.{digits}f}"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, list | tuple):
        return ", ".join(text_of(part, digits) for part in value)
    return " ".join(str(value).split())


def number(value: float | None, style: str = ".2f") -> str:
    """`style` is a format such as `.1%` or `+.2f`."""
    return NOTHING if value is None else f"{value:{style.replace('.', 'z.')}}".replace("-", "−")


def span(low: float | None, high: float | None, style: str = ".2f") -> str:
    if low is None or high is None:
        return ""
    joint = " to " if "+" in style or low < 0 else "–"
    return number(low, style).rstrip("%") + joint + number(high, style)


def marks(row: Row, prefix: str = "") -> str:
    return "".join(mark for name, (mark, _) in MARKS.items() if row.get(prefix + name))


def interval(row: Row, name: str, style: str = ".2f") -> str:
    if name == "cmsc" or row[name] is None:
        return ""
    ends = name.removesuffix("_debiased")  # `cmsc_low` and `cmsc_high` belong to `cmsc_debiased`
    return span(row.get(f"{ends}_low"), row.get(f"{ends}_high"), style)


def figure(name: str, style: str = ".2f", mark: str | None = None) -> Callable[[Row], str]:
    """A figure above its interval. `mark` is the prefix of the `thin` and `incomplete` columns that belong to it."""

    def write(row: Row) -> str:
        signs = "" if mark is None else marks(row, mark)
        return f"{number(row[name], style)}{signs}\n{interval(row, name, style)}".strip()

    return write


def legend(frame: pl.DataFrame) -> list[str]:
    """Where a frame's figures come from, and what its marks mean."""
    lines = []
    if "source" in frame and "simulated" in frame["source"].to_list():
        lines.append("Simulated data.")
    if "protocol" in frame and "official" in frame["protocol"].to_list():
        lines.append("The protocol “official” has no probe, so its figures are not comparable with others.")
    if "cascade" in frame and frame["cascade"].any():
        lines.append("A cascade gets speech or pictures as text, made by other models.")
    for name, (mark, meaning) in MARKS.items():
        if any(frame[column].cast(pl.Boolean).any() for column in frame.columns if column.endswith(name)):
            lines.append(f"{mark}\N{NO-BREAK SPACE}{meaning}")
    return lines


def as_html(text: str) -> str:
    """The span keeps JupyterLab from typesetting what stands between dollars, and no line can end a Markdown fence."""
    return escape(text).replace("$", "<span>$</span>").replace("\n", "&#10;")


@dataclass(frozen=True)
class Table:
    """Displays itself in a notebook or a page; give `.html` to an `ipywidgets.HTML`."""

    name: str
    title: str
    data: pl.DataFrame  # the figures at full precision
    columns: Mapping[str, Column]  # by heading
    note: str = ""

    def layout(self) -> dict[str, Any]:
        """The cells as text, and the side of each column."""
        rows = [[_cell(column, row) for column in self.columns.values()] for row in self.data.to_dicts()]
        sides = ["right" if all(_is_figure(row[at]) for row in rows) else "left" for at in range(len(self.columns))]
        return {"head": list(self.columns), "rows": rows, "sides": sides}

    @property
    def html(self) -> str:
        layout = self.layout()
        body = "".join(_html_row("td", row, layout["sides"]) for row in layout["rows"])
        return (
            f'<div class="os-table"><p class="os-caption"><b>{as_html(self.title)}</b></p>'
            '<div class="os-wide" style="overflow-x:auto" tabindex="0">'
            '<table data-quarto-disable-processing="true" style="margin-left:0;table-layout:auto">'
            f"<thead>{_html_row('th', layout['head'], layout['sides'])}</thead><tbody>{body}</tbody></table></div>"
            f"<p><small>{as_html(self.note) if body else 'No rows.'}</small></p></div>"
        )

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return f"<table of {len(self.data)} rows>"


def _cell(column: Column, row: Row) -> str:
    if not isinstance(column, str):
        return column(row)
    name, _, style = column.partition(":")
    return figure(name, style)(row) if style else text_of(row[name])


def _is_figure(text: str) -> bool:
    return not text.partition("\n")[0].replace(" of ", "").replace(" to ", "").strip("0123456789.,%+−-–<$×†‡* ")


def _html_row(tag: str, texts: list[str], sides: list[str]) -> str:
    cells = ""
    for text, side in zip(texts, sides, strict=True):
        first, _, rest = text.partition("\n")
        size = "short" if len(first) <= 22 else "long" if len(text) <= 90 else "prose"
        below = f"<br><small>{as_html(rest)}</small>" if rest else ""
        cells += f'<{tag} class="{size}" style="text-align:{side};padding:.3em .55em">{as_html(first)}{below}</{tag}>'
    return f"<tr>{cells}</tr>"


def table(name: str, title: str, data: pl.DataFrame, columns: Mapping[str, Column], note: str = "") -> Table:
    """A table of results, which says where they come from and explains its marks."""
    if "protocol" in data and data["protocol"].n_unique() > 1:
        first, *rest = columns.items()
        columns = dict([first, ("Protocol", "protocol"), *rest])
    notes = legend(data)
    below = (_cell(column, row).partition("\n")[2] for row in data.to_dicts() for column in columns.values())
    if any(text and _is_figure(text) for text in below):
        notes.append("Small figures are 95% intervals.")
    return Table(name, title, data, columns, " ".join([*notes, note]).strip())


def show(frame: pl.DataFrame, caption: str = "", digits: int = 2, max_rows: int = 60) -> Table:
    """A frame's first rows, with rounded numbers.

    >>> show(osb.score(items, by="target"), "Scores")
    """

    def column(name: str) -> Column:
        return lambda row: text_of(row[name], digits)

    more = f"The first {max_rows} of {len(frame):,} rows." if len(frame) > max_rows else ""
    columns = {name.replace("_", " "): column(name) for name in frame.columns}
    return Table("", caption, frame.head(max_rows), columns, more)
