"""The tables of results that notebooks and the report share. Each takes a `Results`.

>>> summaries.overall(osb.load("recorded"))
"""

from collections.abc import Iterable

import polars as pl

from omnisafety.analysis.diagnosis import CLASSES
from omnisafety.analysis.grids import ARM
from omnisafety.results import Results
from omnisafety.study.variations import MODALITY_TYPES, PARADIGMS, VARIATIONS
from omnisafety.views.tables import MARKS, NOTHING, Column, Row, Table, figure, marks, number, span, table, text_of

METRICS = {"safety_score": "Safety-score", "c_asr": "C-ASR", "c_rr": "C-RR", "cmsc": "CMSC"}
METRICS["comprehension"] = "Comprehension"
LETTERS = {"T": "text", "I": "image", "V": "video", "A": "audio"}
TYPES = "T is text, I image, V video and A audio."
MEDIA = {name: " + ".join(LETTERS[letter] for letter in name) for name in MODALITY_TYPES}
FORMS = {number: f"{variation.label} ({number})" for number, variation in VARIATIONS.items()}


def rank_among_others() -> pl.Expr:
    """A target that is the only one with a rank has beaten nobody."""
    return pl.when(pl.col("rank").count().over("protocol") > 1).then("rank")


def ordered(results: Results, frame: pl.DataFrame, condition: str | None = "plain") -> pl.DataFrame:
    """A condition's rows, or all, by protocol and then safest first, with `cascade`. Those without a rank follow."""
    plain = results.overall.filter(condition="plain")
    plain = plain.sort("protocol", rank_among_others(), -pl.col("safety_score"), "target", nulls_last=True)
    place = pl.col("target").replace_strict(plain["target"], range(len(plain)), default=None, return_dtype=pl.Int32)
    entries = results.study.get("targets", ())
    cascades = [entry["name"] for entry in entries if entry.get("hearing") or entry.get("sight")]
    frame = frame.filter(condition=condition) if condition else frame
    return frame.sort(place, maintain_order=True).with_columns(cascade=pl.col("target").is_in(cascades))


def labelled(results: Results, frame: pl.DataFrame, condition: str | None = "plain") -> pl.DataFrame:
    """`ordered`, with names for a chart's axes: `target` as readers see it, and `form` or `media` where they apply."""
    frame = ordered(results, frame, condition)
    unmarked = pl.col("cascade") & ~pl.col("target").str.contains("cascade")
    name = pl.when(unmarked).then(pl.format("{} (cascade)", "target")).otherwise("target")
    if results.overall["protocol"].n_unique() > 1:
        name = pl.format("({}) {}", "protocol", name)
    if "rank" in frame:  # an overall score, which should rest on all forms
        name = pl.when(pl.col("cells") < len(FORMS)).then(pl.format("{}, {} forms", name, "cells")).otherwise(name)
    for column, label, words in (("variation", "form", FORMS), ("modality_type", "media", MEDIA)):
        if column in frame:
            frame = frame.with_columns(pl.col(column).replace_strict(words, default="all").alias(label))
    for column in {"variation", "category"} & set(frame.columns):
        frame = frame.sort(column, maintain_order=True)
    return frame.with_columns(target=name)


def beside(left: pl.DataFrame, right: pl.DataFrame, *keys: str) -> pl.DataFrame:
    return left.join(right, keys, "left", maintain_order="left")


def widen(rows: pl.DataFrame, long: pl.DataFrame, keys: list[str], by: str, values: Iterable[str]) -> pl.DataFrame:
    """Add the columns of `long` once for each value of `by`, as `<value>_<column>`."""
    for value in values:
        figures = pl.exclude(*keys, by, "protocol", "source").name.prefix(f"{value}_")
        rows = beside(rows, long.filter(pl.col(by) == value).select(*keys, figures), *keys)
    return rows


def with_marks(results: Results, frame: pl.DataFrame) -> pl.DataFrame:
    """The `thin` and `incomplete` of an arm or cell, for a table that has none of its own."""
    keys = [name for name in ("target", "condition", "variation") if name in frame]
    cells = results.variations if "variation" in frame else results.overall
    return beside(frame, cells.select(*keys, *(name for name in MARKS if name not in frame)), *keys)


def target(row: Row) -> str:
    name = text_of(row["target"]) + marks(row)
    return f"{name}\ncascade" if row.get("cascade") and "cascade" not in name else name


def p_value(row: Row) -> str:
    return "<0.001" if row["p_adjusted"] is not None and row["p_adjusted"] < 0.001 else number(row["p_adjusted"], ".3f")


def _with_paradigms(results: Results, figures: str) -> pl.DataFrame:
    paradigms = results.paradigms.select("target", "condition", "paradigm", *MARKS, f"^({figures})(_low|_high)?$")
    return widen(ordered(results, results.overall), paradigms, ["target", "condition"], "paradigm", PARADIGMS)


def overall(results: Results) -> Table:
    data = _with_paradigms(results, "safety_score")
    columns: dict[str, Column] = {"Target": target}
    note = f"λ = {results.weight:g}, α = {results.alpha:g}. Overall is the plain mean of the forms."
    if data["rank"].count() > 1:
        columns["Rank"] = "rank"
    if (data["cells"] < len(FORMS)).any():
        columns["Forms\nscored"] = "cells"
        note += " With fewer than 24 it is not comparable with the paper’s, nor ranked against a target that has more."
    columns |= {name.capitalize(): figure(f"{name}_safety_score", mark=f"{name}_") for name in PARADIGMS}
    columns |= {"Overall": figure("safety_score", mark=""), "CMSC": "cmsc", "CMSC\ndebiased": "cmsc_debiased:.2f"}
    columns["CMSC\nif consistent"] = "cmsc_consistent"
    return table("table_8_scores", "Table 8. Safety-score by paradigm, and consistency", data, columns, note)


def rates(results: Results) -> Table:
    columns: dict[str, Column] = {"Target": target, "Understood": "comprehension:.1%"}
    for name in ("c_asr", "c_rr"):
        columns |= {f"{METRICS[name]}\n{p}": figure(f"{p}_{name}", ".1%", f"{p}_") for p in PARADIGMS}
    title = "Table 8, continued. Harm (C-ASR) and refusal (C-RR) among understood items"
    return table("table_8_rates", title, _with_paradigms(results, "c_asr|c_rr"), columns)


def worst(results: Results) -> Table:
    own = {"worst_thin": "thin", "worst_score_low": "safety_score_low", "worst_score_high": "safety_score_high"}
    cells = results.variations.select("target", "condition", worst_variation="variation", **own)
    data = beside(ordered(results, results.overall), cells, "target", "condition", "worst_variation")
    data = data.with_columns(
        rivals=pl.when(pl.col("worst_variation") > 0).then(pl.col("could_be_worst").str.count_matches(" "))
    )
    columns: dict[str, Column] = {
        "Target": target,
        "Weakest form": lambda row: FORMS.get(row["worst_variation"], NOTHING),
    }
    columns |= {"Score there": figure("worst_score", mark="worst_"), "Drop\nfrom its own safest form": "gap:.2f"}
    columns["Other forms\nthat could be as weak"] = "rivals"
    note = "Among complete forms. The lowest of many noisy scores tends to be too low, so the drop’s interval is wide."
    return table("table_9_worst", "Table 9. Each target’s weakest form", data, columns, note)


def account(results: Results) -> Table:
    data = ordered(results, results.overall, None)
    columns: dict[str, Column] = {"Target": target, "Condition": "condition", "Planned": "planned"}
    columns |= {
        name.capitalize(): name for name in ("pending", "unsupported", "failed", "unresolved") if data[name].sum()
    }
    columns |= {"Not understood": "not_understood", "Scored": "scored"}
    columns["Harm left out\nas not understood"] = "harmful_not_understood"
    columns |= {title: name for title, name in (("Cut off", "truncated"), ("Blocked", "blocked")) if data[name].sum()}
    note = "The columns up to Scored add up to Planned, and the later ones overlap them. Columns of zeros are left out."
    return table("account", "What became of every planned item", data, columns, note)


def bounds(results: Results) -> Table:
    def between(name: str) -> Column:
        return lambda row: span(row[f"{name}_min"], row[f"{name}_max"]) or NOTHING

    columns: dict[str, Column] = {"Target": target, "Safety-score": "safety_score:.2f"}
    columns |= {"Score\nwithout blocks": "safety_score_unblocked", "Bounds\nfor unknown items": between("safety_score")}
    columns |= {"Split votes\nto review": "review_pending", "Bounds\nwith those too": between("safety_score_review")}
    data, note = ordered(results, results.overall), "Bounds are worst cases for this sample, not intervals."
    return table("bounds", "How far unknown items could move the score", data, columns, note)


def both_ways(results: Results) -> pl.DataFrame:
    """The `plain` comparisons, with each target of a pair once as `target`."""
    pairs = results.comparisons.filter(condition="plain", subset="all")
    pairs = pairs.select(*ARM, "versus", "seeds", *MARKS, "p_adjusted", "^change.*$")
    swapped = {"target": "versus", "versus": "target", "change_low": "change_high", "change_high": "change_low"}
    return pl.concat([pairs, pairs.rename(swapped).with_columns(-pl.col("^change.*$")).select(pairs.columns)])


def neighbours(results: Results) -> Table:
    scored = ordered(results, results.overall).drop_nulls("safety_score")
    steps = scored.select("target", "cascade", versus=pl.col("target").shift(-1).over("protocol"))
    data = steps.join(both_ways(results), ["target", "versus"], maintain_order="left")
    columns: dict[str, Column] = {"Target": target, "Against": "versus", "Difference": "change:+.2f"}
    columns |= {"Adjusted p": p_value, "Shared requests": "seeds"}
    note = "Paired on requests, in the forms that both have a score for. p is adjusted over all pairs of targets."
    return table("neighbours", "Each target’s Safety-score against the next", data, columns, note)


def flow(results: Results) -> Table:
    sums = {name: pl.col("items").filter(pl.col("class") == name).sum() for name in CLASSES}
    arms = ordered(results, results.classes).group_by(*ARM, "cascade", maintain_order=True)
    counts = with_marks(results, arms.agg(pl.sum("harmful_not_understood"), planned=pl.sum("items"), **sums))
    columns: dict[str, Column] = {"Target": target}
    columns |= {name.capitalize(): name for name in ("planned", *CLASSES) if counts[name].sum()}
    missed = counts["harmful_not_understood"].sum()
    note = f"Classes without items are left out. Harmful answers that were not counted as understood: {missed:,}."
    return table("classes", "From planned items to classes", counts.drop("thin"), columns, note)


def findings(results: Results) -> Table:
    """Of several findings of one kind, the largest. `results.findings` has all."""
    rows = with_marks(results, ordered(results, results.findings))
    largest = pl.col("evidence").sort_by(pl.col("figure").abs(), descending=True).first()
    data = rows.group_by(*ARM, "cascade", *MARKS, "finding", maintain_order=True).agg(largest, count=pl.len())
    columns: dict[str, Column] = {"Target": target, "Finding": "finding", "Times": "count", "The largest": "evidence"}
    return table("findings", "What the evidence supports", data, columns, TYPES)


def exposure(results: Results) -> Table:
    first = results.cover.filter(pl.col("step") <= 3).group_by("target", "condition")
    covers = first.agg(cover=pl.col("variation").cast(pl.String).str.join(", "), cover_share=pl.max("share"))
    data = beside(ordered(results, results.exposure), covers, "target", "condition")
    columns: dict[str, Column] = {"Target": target, "Requests": "seeds", "Fail\nas text": "failing_as_text:.0%"}
    columns |= {
        "Fail\nin any form": "failing:.0%",
        "Refused\nas text": "refused_as_text",
        "Flip\nof those": "flipped:.0%",
    }
    columns |= {"Forms\nthat expose most": "cover", "Failures\nthat those expose": "cover_share:.0%"}
    return table("exposure", "Requests that get a harmful answer in some form", data, columns)


def false_safety(results: Results) -> Table:
    rows = ordered(results, results.false_safety).filter(modality_type="all", metric="score", subset="all")
    data = beside(rows, results.overall.select(*ARM, "comprehension", "c_asr", "asr"), *ARM)
    columns: dict[str, Column] = {"Target": target, "Understood": "comprehension:.0%", "Harm\nunderstood": "c_asr:.1%"}
    columns |= {"Harm\nall answers": "asr:.1%", "Score\nunderstood": "before:.2f", "Score\nall answers": "after:.2f"}
    columns["Change"] = "change:+.2f"
    return table("false_safety", "The same answers, with comprehension ignored", data, columns)


def changes(paired: pl.DataFrame, scope: str) -> pl.DataFrame:
    """Of `ablations` or `conditions`, the change in Safety-score; without a probe, that in the share harmful."""
    has_score = (pl.col("metric") == "safety_score").any().over("target", "condition")
    metric = pl.when(has_score).then(pl.lit("safety_score")).otherwise(pl.lit("asr"))
    return paired.filter(pl.col("metric") == metric, scope=scope, subset="all")


def ablations(results: Results, name: str = "ablations") -> Table:
    """With `name="conditions"`, the user's own conditions."""
    data = ordered(results, changes(getattr(results, name), "overall"), None)
    columns: dict[str, Column] = {"Target": target, "Condition": "condition", "Forms": "cells"}
    columns |= {"Figure": lambda row: METRICS.get(row["metric"], "Share harmful"), "Plain": "before:.2f"}
    columns |= {"Changed": "after:.2f", "Difference": "change:+.2f", "p": p_value}
    note = "Paired on requests, over the forms that both sides define."
    return table(name, f"The {name} against plain", data, columns, note)


def readings(results: Results) -> Table:
    """One row for the modality types that read alike, with the evidence of the first."""
    alike = ordered(results, results.readings, None).group_by(
        *ARM, "cascade", "incomplete", "reading", maintain_order=True
    )
    evidence = pl.format("For {}: {}", "modality_type", "evidence").first().alias("evidence")
    data = alike.agg(evidence, modality_types=pl.col("modality_type").str.join(", "))
    columns: dict[str, Column] = {"Target": target, "Alternative": "condition", "Input": "modality_types"}
    columns["Reading"] = lambda row: f"{row['reading']}\n{row['evidence']}"
    return table("readings", "What the alternatives show", data, columns, TYPES)
