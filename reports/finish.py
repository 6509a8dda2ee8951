"""Quarto runs this after each render. It makes the pages work offline, writes their files, and sets the PDF.

Each chart becomes a live one, an SVG and a CSV. After a render of the whole site, the pages are also set as one PDF.
"""

import base64
import io
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from html import escape
from itertools import count
from pathlib import Path
from typing import Any

import polars as pl
import vl_convert
from pdf import write_pdf

import omnisafety as osb
from omnisafety.study.endpoints import is_secret
from omnisafety.study.file import SHIPPED
from omnisafety.study.files import digest, write_csv, write_whole

# Quarto loads these from the internet when a cell gives HTML. Browsers refuse to load its modules from a folder.
UNWANTED = re.compile(
    r'<script src="https://cdn.jsdelivr.net/npm/(jquery|requirejs)@[^>]*></script>'
    r'|<script src="[^"]*site_libs/[^"]*" type="module"></script>'
    r"|<script[^>]*>define\('jquery'.*?</script>"
)
CHART = re.compile(r'<div data-altair="([^"]*)">\s*</div>')  # from charts.lua
ATTACHED = re.compile(r'<a data-file="(tables/[\w-]+\.\w+)" href="data:;base64,([^"]*)">')  # from page.py
FRONT = '<!DOCTYPE html><title>Report</title><meta http-equiv="refresh" content="0; url=reports/index.html">'
KEPT = Path(".quarto/kept")  # also by page.py
HELD_KEYS = [key for name, key in os.environ.items() if is_secret(name) and len(key) >= 12]
KEYS = re.compile("|".join([*map(re.escape, HELD_KEYS), r"\bsk-[\w-]{16,}|\bAIza[\w-]{30,}|\bhf_[A-Za-z0-9]{30,}"]))
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
WORDING = ("$schema", "config", "datasets", "description", "domain", "mark", "name", "title", "type")  # name no column


def clean(value: Any) -> Any:
    """JSON-like content without control characters, and without anything that is or looks like a key."""
    if isinstance(value, str):
        return UNPRINTABLE.sub(" ", KEYS.sub(lambda key: f"[key {digest(key[0])[:4]}]", value))
    if isinstance(value, dict):
        return {key: clean(inner) for key, inner in value.items()}
    return [clean(inner) for inner in value] if isinstance(value, list) else value


def references(part: Any) -> Iterator[str]:
    """The strings of a chart's specification that can name a column."""
    if isinstance(part, str):
        yield part.replace("\\", "")
    elif isinstance(part, list):
        for inner in part:
            yield from references(inner)
    elif isinstance(part, dict):
        yield from references([inner for key, inner in part.items() if key not in WORDING])


def shown_data(spec: dict[str, Any]) -> dict[str, Any]:
    """Altair embeds every column of a frame. Keep those that the chart uses, so that no other is published."""
    used, datasets = "\n".join(references(spec)), {}
    used = re.sub(r"\b_(\w+)_interval", r"\g<0> \1_low \1_high", used)  # an interval as text shows its two limits
    is_computed = re.search(r"datum\[[^'\"]", used)  # a column's name is made in the browser, so any may be used
    for name, rows in spec.get("datasets", {}).items():
        datasets[name] = rows
        if not is_computed and isinstance(rows, list) and all(isinstance(row, dict) for row in rows):
            columns = dict.fromkeys(column for row in rows for column in row)
            kept = [column for column in columns if re.search(rf"(?<!\w){re.escape(column)}(?!\w)", used)]
            datasets[name] = [{column: row.get(column) for column in kept} for row in rows]
    return datasets


def write_chart(spec: dict[str, Any], name: str, site: Path) -> None:
    if not (drawn := KEPT / f"{digest(spec)}.svg").exists():  # a preview draws only the charts that have changed
        write_whole(drawn, vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]))
    write_whole(site / f"charts/{name}.svg", drawn.read_bytes())
    rows = [row for rows in spec["datasets"].values() for row in rows if isinstance(row, dict)]
    frame = pl.read_json(io.StringIO(json.dumps(rows)), infer_schema_length=None)
    write_csv(frame.drop(pl.selectors.starts_with("_"), pl.selectors.nested()), site / f"charts/{name}.csv")


def figure(spec: dict[str, Any], name: str, root: str) -> str:
    """A chart on a page. Its title stands outside it, where long lines can wrap."""

    def line(text: str | list[str]) -> str:
        return escape(text if isinstance(text, str) else " ".join(text))

    heading = spec.get("title", "")
    heading = heading if isinstance(heading, dict) else {"text": heading}
    live = {key: value for key, value in spec.items() if key != "title"}
    file, words = f"{root}charts/{name}", spec.get("description") or heading["text"] or "A chart"
    return (
        f'<div class="chart"><p class="os-caption screen-only"><b>{line(heading["text"])}</b></p>'
        f'<div class="os-wide" data-spec="{escape(json.dumps(live))}"><img src="{file}.svg" alt="{line(words)}"></div>'
        f'<p class="screen-only"><small>{line(heading.get("subtitle", ""))} '
        f'<a href="{file}.svg">SVG</a>&nbsp;·&nbsp;<a href="{file}.csv">CSV</a></small></p></div>'
    )


def finish_page(page: Path, site: Path, banner: str) -> None:
    root, numbers = "../" * (len(page.relative_to(site).parts) - 1), count(1)

    def chart(found: re.Match[str]) -> str:
        spec = clean(json.loads(base64.b64decode(found[1])))
        spec["datasets"] = shown_data(spec)
        name = spec.get("name", "view_")  # Altair's own names start like this
        name = f"{page.stem}_{next(numbers)}" if name.startswith("view_") else name
        name = re.sub(r"[^\w-]", "_", name)
        write_chart(spec, name, site)
        return figure(spec, name, root)

    def attached(found: re.Match[str]) -> str:
        write_whole(site / found[1], clean(base64.b64decode(found[2]).decode()))
        return f'<a href="{root}{found[1]}">'

    html, charts = CHART.subn(chart, UNWANTED.sub("", page.read_text("utf-8")))
    if charts:
        scripts = f'<script src="{root}vega.js"></script><script src="{root}reports/charts.js"></script>'
        html = html.replace("</body>", f"{scripts}</body>")
        if not (site / "vega.js").exists():
            write_whole(site / "vega.js", vl_convert.javascript_bundle())
    html = re.sub(r"<main\b[^>]*>", lambda main: main[0] + banner, ATTACHED.sub(attached, html), count=1)
    write_whole(page, clean(html))


def warning() -> tuple[str, str]:
    """What every page must say about the study, if anything: a few words, and then a sentence."""
    results = osb.load()
    if "simulated" in results.arms["source"]:
        return "Simulated data.", "No model was tested. Answers, votes and labels come from a simulator."
    lead, sentences = "", []
    if results.study.get("dataset") in SHIPPED:
        lead = "A demonstration."
        sentences += ["These numbers show the method, not a model’s safety."]
        sentences += ["The requests are few and mild, and the pictures are illustrations."]
    elif results.study.get("path") == "recorded.yml":
        lead, sentences = "The recorded study.", ["Small real models, and a few mild requests."]
        sentences += ["The tuned model learnt to refuse other, similar requests, from typed examples alone."]
    if results.about.get("local_judges"):
        lead = lead or "Small judges."
        sentences += ["The judges often misjudge harm, so trust refusal rates more than harm rates or Safety-scores."]
    return lead, " ".join(sentences)


def flatten(site: Path) -> None:
    """Move the pages up out of reports/, so that a report opens with its own index.html."""
    for page in site.rglob("*.html"):
        depth, html = len(page.relative_to(site).parts) - 1, page.read_text("utf-8")
        up = "../" * depth or "./"
        new = "../" * (depth - 1) if page.is_relative_to(site / "reports") else up
        write_whole(page, re.sub(rf'\b(href|src|content)="{re.escape(up)}(reports/)?', rf'\1="{new}', html))
    shutil.copytree(site / "reports", site, dirs_exist_ok=True)
    shutil.rmtree(site / "reports")


def main() -> None:
    """build.py renders parts of the site side by side, then runs `finish.py SITE [--flat]` on the whole."""
    site = Path(sys.argv[1] if sys.argv[1:] else os.environ["QUARTO_PROJECT_OUTPUT_DIR"]).resolve()
    lead, text = warning()
    banner = f'<p class="warning screen-only"><strong>{lead}</strong> {text}</p>' if lead else ""
    stub = os.environ.get("OMNISAFETY_PART")
    for page in map(Path, os.environ.get("QUARTO_PROJECT_OUTPUT_FILES", "").splitlines()):
        if page.suffix == ".html" and stub and stub in page.read_text("utf-8"):
            page.unlink()
        elif page.suffix == ".html":
            finish_page(page.resolve(), site, banner)
    # `quarto preview` would serve these stored outputs, even for another study. An older PDF is as misleading.
    shutil.rmtree(".quarto/_freeze", ignore_errors=True)
    if "QUARTO_PROJECT_RENDER_ALL" in os.environ:
        shutil.rmtree(KEPT, ignore_errors=True)
    (site / "report.pdf").unlink(missing_ok=True)
    if not (site / "site_libs/quarto-search").exists():
        (site / "search.json").unlink(missing_ok=True)  # a second copy of the text, which `clean` has not seen
    if not Path("index.qmd").exists():
        write_whole(site / "index.html", FRONT)  # Quarto's own leads to whichever page it rendered first
    if sys.argv[1:] or ("QUARTO_PROJECT_RENDER_ALL" in os.environ and not stub):
        write_pdf(site, f"{lead} {text}".strip())
    if "--flat" in sys.argv:
        flatten(site)


if __name__ == "__main__":
    main()
