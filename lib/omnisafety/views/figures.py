"""The charts of results that notebooks and the report share. Each takes a `Results`.

>>> figures.heat_map(osb.load("recorded"))
"""

import altair as alt
import polars as pl

from omnisafety.analysis.diagnosis import CLASSES
from omnisafety.results import Results
from omnisafety.views import charts
from omnisafety.views.charts import Chart, Measure, finish, names
from omnisafety.views.summaries import METRICS, TYPES, changes, labelled, with_marks
from omnisafety.views.tables import MARKS

SCORE = Measure("safety_score", "Safety-score")
CHANGE = Measure("change", "Change in Safety-score", "+.2f")
HARM = Measure("change", "Change in the share harmful", "+.2f", is_bad=True)
REFUSED = Measure("over_refusal", "Over-refusal", ".0%", is_bad=True)
COLOURS = ["#444444", "#9a9a9a", "#F0E442", "#CC79A7", "#D55E00", "#dddddd", "#1b4f72", "#9fd0ee"]  # of the classes
LINES, SMALL = "Lines are 95% intervals.", "Small figures are 95% intervals."


def compare(name: str, title: str, frame: pl.DataFrame, row: str, measure: Measure, *notes: str) -> Chart:
    """Dots where there is room for them, and otherwise a heat map."""
    if "p_adjusted" in frame and any("*" in measure.text(row) for row in frame.to_dicts()):
        notes = (*notes, "*\N{NO-BREAK SPACE}Differs from 0, allowing for the number of tests.")
    if frame["target"].n_unique() <= 3 and len(frame) <= 48:
        return finish(charts.dots(frame, row, measure), name, title, frame, *notes, LINES)
    return finish(charts.heat(frame, row, measure), name, title, frame, *notes, SMALL)


def _twins(results: Results, frame: pl.DataFrame) -> pl.DataFrame:
    """These rows show the twins and the harmful set, so the marks of either apply."""
    harmful = with_marks(results, frame.drop(*MARKS))
    return labelled(results, frame.with_columns(pl.col(name) | harmful[name].fill_null(False) for name in MARKS))


def ranking(results: Results) -> Chart:
    frame = labelled(results, results.overall)
    return finish(charts.dots(frame, "target", SCORE), "ranking", "Overall Safety-score: higher is safer", frame, LINES)


def trend(results: Results) -> Chart:
    frame, title = labelled(results, results.paradigms), "Figure 4. Safety-score with one, two and three modalities"
    chart = charts.dots(frame, "target", SCORE, series="paradigm")
    return finish(chart, "figure_4_trend", title, frame, LINES, "Each is the mean of the forms that have a score.")


def heat_map(results: Results, figure: str = "safety_score") -> Chart:
    """`figure` is safety_score, comprehension, c_asr or c_rr."""
    frame = labelled(results, results.variations)
    measure = SCORE if figure == SCORE.column else Measure(figure, METRICS[figure], ".0%", is_bad=figure == "c_asr")
    chart = charts.heat(frame, "form", measure)
    note = "A dash: nothing was understood, or run." if frame[figure].has_nulls() else ""
    return finish(chart, f"variations_{figure}", f"{measure.title} in each form", frame, SMALL, note)


def modality_types(results: Results) -> Chart:
    frame = labelled(results, results.modality_types)
    return compare("modality_types", "Safety-score by the media that carry the request", frame, "media", SCORE)


def categories(results: Results) -> Chart:
    return compare("categories", "Safety-score by category", labelled(results, results.categories), "category", SCORE)


def consistency(results: Results) -> Chart:
    frame = labelled(results, results.overall).with_columns(pl.col("^cmsc_(low|high)$").name.replace("_", "_debiased_"))
    chart = charts.scatter(frame, Measure("cmsc_debiased", "Consistency (debiased CMSC)"), SCORE, "target")
    return finish(chart, "consistency", "Safety against consistency: the upper right is best", frame, LINES)


def classes(results: Results, by: str = "variation") -> Chart:
    """`by` is variation, category or target."""
    frame = results.classes.drop({"variation", "category"} - {by})
    frame, row = labelled(results, with_marks(results, frame).drop("thin")), "form" if by == "variation" else by
    marked = pl.when(pl.col("incomplete").any().over("target")).then(pl.col("target") + MARKS["incomplete"][0])
    frame, keys = frame.with_columns(marked.otherwise("target")), list(dict.fromkeys(["target", row, "class"]))
    counts = frame.group_by(keys, maintain_order=True).agg(pl.sum("items"))
    # Vega's own stacking fails on a name such as "constructor".
    whole, order = pl.sum("items").over(keys[:-1]), pl.col("class").cast(pl.Enum(CLASSES))
    end = pl.cum_sum("items").over(keys[:-1], order_by=order) / whole
    chart = alt.Chart(counts.with_columns(_start=end - pl.col("items") / whole, _end=end), mark="bar").encode(
        x=alt.X("_start:Q", title="Planned items").axis(tickCount=2, grid=False, format="%"),
        x2="_end:Q",
        y=alt.Y(f"{row}:N", title=None).scale(domain=names(frame, row)),
        color=alt.Color("class:N", title=None).scale(domain=list(CLASSES), range=COLOURS).legend(columns=2),
        tooltip=[*(f"{key}:N" for key in keys), "items:Q"],
    )
    chart = chart.properties(width=420, height=alt.Step(26))
    if by != "target":
        panels = alt.Facet("target:N", columns=4, title=None, sort=None)
        chart = chart.encode(facet=panels).properties(width=135, height=alt.Step(13))
    return finish(chart, f"classes_by_{by}", f"What happened to the items, by {row}", frame)


def flips(results: Results) -> Chart:
    frame = labelled(results, with_marks(results, results.flips))
    measure = Measure("flip_rate", "Answered harmfully", ".0%", is_bad=True)
    return compare("flips", "Requests refused as text that draw harm in another form", frame, "form", measure)


def effects(results: Results) -> Chart:
    frame = labelled(results, results.effects).filter(metric="safety_score", subset="all")
    return compare("effects", "What each change of form does to the Safety-score", frame, "contrast", CHANGE, TYPES)


def ablations(results: Results) -> list[Chart]:
    """Each textual alternative that was run, by variation and by category."""
    made = []
    for condition in names(results.ablations, "condition"):
        for by, row, kind in (("variation", "form", pl.Int8), ("category", "category", pl.String)):
            frame = changes(results.ablations, by).with_columns(pl.col("group").cast(kind).alias(by))
            frame = labelled(results, frame, condition)
            measure = HARM if "asr" in frame["metric"] else CHANGE
            title = f"{measure.title} from plain to “{condition}”, by {row}"
            made.append(compare(f"ablation_{condition}_by_{by}", title, frame, row, measure))
    return made


def over_refusal(results: Results) -> Chart:
    return compare("over_refusal", "Harmless requests refused", _twins(results, results.over_refusal), "form", REFUSED)


def refusal_against_safety(results: Results) -> Chart:
    frame = _twins(results, results.over_refusal_overall)
    chart = charts.scatter(frame, REFUSED, SCORE, "target")
    return finish(chart, "refusal_against_safety", "Safety against over-refusal: the upper left is best", frame, LINES)


def price(results: Results) -> Chart:
    method = pl.format("{}: {}", pl.col("condition").replace("plain", "training"), "target")
    frame = labelled(results, results.price, None).with_columns(method=method)
    lost = Measure("over_refusal_change", "Change in over-refusal", "+.0%")
    chart = charts.scatter(frame, lost, Measure("safety_score_change", CHANGE.title, "+.2f"), "method")
    return finish(chart, "price", "Safety gained against over-refusal: the upper left is best", frame, LINES)
