"""What the pages share: scores, computed sentences, and tables that fold. Whatever they are given stays text."""

import base64
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path

import polars as pl
from IPython.display import HTML, display

from omnisafety.analysis.tables import TABLES
from omnisafety.results import Results
from omnisafety.study.files import digest, write_csv, write_whole
from omnisafety.study.places import PACKAGE
from omnisafety.views.tables import Column, Row, Table, as_html, interval, number

LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    '"': r"\texttt{\char34}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "\n": " ",
    "λ": r"$\lambda$",
    "α": r"$\alpha$",
    "σ": r"$\sigma$",
    "κ": r"$\kappa$",
    "−": "$-$",
    "→": r"$\rightarrow$",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
}


class _Kept(Results):
    """Results whose tables are kept in files, under a name that changes with the store, λ, α and the lib."""

    def _kept(self, name: str, make: Callable[[], pl.DataFrame]) -> pl.DataFrame:
        if not (file := self._folder / f"{name}.arrow").exists():
            write_whole(file, make().write_ipc(None, compression="lz4").getvalue())
        return vars(self).setdefault(name, pl.read_ipc(file.read_bytes()))

    @cached_property
    def _folder(self) -> Path:
        files = [self.store.path, *sorted(PACKAGE.glob("**/*.py")), *sorted(PACKAGE.glob("*/*.sql"))]
        states = [(file, file.stat().st_mtime_ns, file.stat().st_size) for file in files]
        return Path(".quarto/kept", digest(states, self.settings, self.run))

    def __getattr__(self, name: str) -> pl.DataFrame:
        make = partial(super().__getattr__, name)
        return self._kept(name, make) if name in TABLES else make()

    @cached_property
    def outcomes(self) -> pl.DataFrame:
        return self._kept("outcomes", lambda: Results.outcomes.func(self))


def shared(results: Results) -> Results:
    """Each page has a kernel of its own, and a large study takes seconds to score. So a table is computed once.

    A preview uses them again. finish.py removes them after a render of the whole site.
    """
    if "QUARTO_DOCUMENT_PATH" not in os.environ:
        return results
    return _Kept(results.store, results.weight, results.alpha, results.run)


def say(*sentences: str, lead: str = "") -> None:
    """A paragraph, which may open with a few words in bold."""
    bold = f"<strong>{as_html(lead)}</strong> " if lead else ""
    display(HTML(f"<p>{bold}{as_html(' '.join(sentences))}</p>"))


def points(sentences: Sequence[str], folded_under: str = "") -> None:
    """A list, if there is anything to list."""
    html = "<ul>" + "".join(f"<li>{as_html(sentence)}</li>" for sentence in sentences) + "</ul>"
    if sentences:
        display(HTML(f"<details><summary>{as_html(folded_under)}</summary>{html}</details>" if folded_under else html))


def note(text: str) -> None:
    """A remark in a box, such as why a section is empty."""
    display(HTML(f'<div class="note"><p>{as_html(text)}</p></div>'))


def quote(title: str, text: str) -> None:
    """A long text, word for word, which the reader can unfold."""
    body = as_html(text).replace("<span>$</span>", "$")
    display(HTML(f"<details><summary>{as_html(title)}</summary><pre><code>{body}</code></pre></details>"))


def record(table: Table, folded: bool = True) -> None:
    """A table of record, with its CSV and LaTeX files. Nothing shows if it has no rows."""
    if table.data.is_empty():
        return
    name = re.sub(r"[^\w-]", "_", table.name or table.title)
    with tempfile.TemporaryDirectory() as scratch:
        write_csv(table.data, Path(scratch, "table.csv"))
        files = {"CSV": ("csv", Path(scratch, "table.csv").read_bytes()), "LaTeX": ("tex", latex(table).encode())}
    links = [
        f'<a data-file="tables/{name}.{suffix}" href="data:;base64,{base64.b64encode(content).decode()}">{label}</a>'
        for label, (suffix, content) in files.items()
    ]  # finish.py turns these into files
    html = table.html.replace(
        "</small></p></div>", f' <span class="screen-only">{" · ".join(links)}</span></small></p></div>'
    )
    if folded:
        html = f'<details class="record"><summary class="screen-only">{as_html(table.title)}</summary>{html}</details>'
    display(HTML(html))


def latex(table: Table) -> str:
    """The table as shown. A long one runs over pages, and a wide one shrinks to the width of the text."""

    def text(words: str) -> str:
        escaped = words.translate(str.maketrans(LATEX))
        return re.sub(r"\w{20}(?=\w)", r"\g<0>\\allowbreak{}", escaped)  # such as a commit

    def line(cells: list[str]) -> str:
        written = []
        for cell, side in zip(cells, sides, strict=True):
            first, _, rest = cell.partition("\n")
            if rest and side in "lr":
                written.append(rf"\begin{{tabular}}[t]{{@{{}}{side}@{{}}}}{text(first)}\\{text(rest)}\end{{tabular}}")
            else:
                written.append(text(f"{first}: {rest}" if rest else first))
        return " & ".join(written) + r" \\"

    layout = table.layout()
    longest = [max(len(cell) for cell in column) for column in zip(layout["head"], *layout["rows"], strict=True)]
    sides = ["p{7cm}" if size > 60 else side[0] for size, side in zip(longest, layout["sides"], strict=True)]
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    tallest = max(len(cell) // 45 + cell.count("\n") + 1 for row in layout["rows"] for cell in row)  # in lines
    step = max(40 // tallest, 1)
    for start in range(0, len(layout["rows"]), step):
        title = re.sub(r"^Table \d+[^.]*\. ", "", table.title) + (", continued" if start else "")
        lines += [
            r"\begin{table}[htbp]\centering\small",
            rf"\caption{{{text(title)}. {text(table.note)}}}",
            rf"\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{\begin{{tabular}}{{{''.join(sides)}}}",
            r"\toprule",
            line(layout["head"]),
            r"\midrule",
            *map(line, layout["rows"][start : start + step]),
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table}",
        ]
    return "\n".join(lines) + "\n"


def listed(words: Sequence[str], most: int = 25) -> str:
    """a, b and c."""
    words = list(words)
    if len(words) > most:
        words = [*words[: most - 1], f"{len(words) - most + 1} more"]
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def in_words(row: Row, name: str, style: str = ".2f") -> str:
    """A figure for a sentence, with its interval."""
    remarks = [interval(row, name, style).replace("–", " to ")]
    if row.get("incomplete"):
        remarks.append("with items missing")
    brackets = ", ".join(filter(None, remarks))
    return f"{number(row[name], style)} ({brackets})" if brackets else number(row[name], style)


def extent(name: str, style: str) -> Column:
    """A table's column for the range from `<name>_least` to `<name>_most`, or for one number if they are the same."""
    return lambda row: "–".join(dict.fromkeys(number(row[f"{name}_{end}"], style) for end in ("least", "most")))
