"""The tables that set arms against each other: targets, conditions and defences, and what a defence costs."""

from collections.abc import Callable, Sequence

import polars as pl

from omnisafety.analysis.checks import weight_of
from omnisafety.analysis.contrasts import ALL, CONDITIONAL, PGR, SUBSETS, changes, contrast
from omnisafety.analysis.grids import ARM, ordered, tabulate
from omnisafety.analysis.intervals import holm
from omnisafety.analysis.scores import PAPER, rate, score
from omnisafety.study.panels import MAIN

ENDS = ("", "_low", "_high")
SCOPES = {"overall": pl.lit("all"), **{name: pl.col(name) for name in ("modality_type", "variation", "category")}}


def finish(rows: pl.DataFrame, *family: str) -> pl.DataFrame:
    return holm(rows.drop(PGR), (*family, "subset", "metric"))


def between(
    items: pl.DataFrame, arms: pl.DataFrame, by: Sequence[str], metrics: Sequence[str], subsets: Sequence[str] = (ALL,)
) -> pl.DataFrame:
    """`contrast` for chosen pairs of arms: each row of `arms` is the after side, and its `baseline` and `against`
    are the target and the condition of the before side."""
    grid = tabulate(items, [*ARM, *by], within=by)
    cells, alike = grid.cells.with_row_index("_after"), list({"protocol", "variation", *by})
    before = cells.select(*alike, baseline="target", against="condition", _before="_after")
    pairs = cells.join(arms.select("target", "condition", "baseline", "against"), ["target", "condition"])
    pairs = pairs.join(before, [*alike, "baseline", "against"]).sort("_after")
    return changes(grid, pairs, [*ARM, "baseline", *by], metrics, subsets, weight_of(items))


def targets(items: pl.DataFrame) -> pl.DataFrame:
    arms = items.select("target", "condition", "probed").unique()
    pairs = arms.join(arms.select("condition", baseline="target", against="condition"), "condition")
    pairs = pairs.filter(pl.col("target") < pl.col("baseline"))
    parts = [
        between(items.filter(probed=probed), pairs, [], [metric], SUBSETS)
        for probed, metric in ((True, "safety_score"), (False, "unconditional_score"))
    ]
    return finish(ordered(pl.concat(parts), ARM).rename({"baseline": "versus"}), "condition", "protocol")


def against_plain(items: pl.DataFrame, kind: str) -> pl.DataFrame:
    """The change from `plain` to each condition of a kind, on the items that it changed."""
    arms = items.filter(kind=kind).select("target", "condition", "probed").unique()
    pairs = arms.with_columns(baseline="target", against=pl.lit("plain"))
    items = items.filter("changed", pl.col("kind").is_in([kind, "plain"])).join(arms, "target", "semi")
    parts = []
    for scope, group in SCOPES.items():
        rows = between(items.with_columns(**{scope: group}), pairs, [scope], [*PAPER, "asr", "rr"], SUBSETS)
        named = {"scope": pl.lit(scope), "group": pl.col(scope).cast(pl.String)}
        parts.append(rows.with_columns(**named).select(*ARM, *named, pl.exclude(*ARM, *named, scope, "baseline")))
    rows = pl.concat(parts).join(arms, ["target", "condition"], maintain_order="left")
    rows = rows.filter(pl.col("probed") | pl.col("metric").is_in(["asr", "rr"])).drop("probed")
    return finish(ordered(rows, ARM), *ARM, "scope")


def against_baselines(arms: pl.DataFrame, kinds: Sequence[str]) -> pl.DataFrame:
    """A defence stands against its target's `plain`, and a trained target's `plain` against the untrained one's."""
    baseline = pl.when(pl.col("kind") == "plain").then("baseline").when(pl.col("kind").is_in(kinds)).then("target")
    return arms.select("target", "condition", baseline=baseline, against=pl.lit("plain")).drop_nulls()


def _needed(items: pl.DataFrame, pairs: pl.DataFrame) -> pl.DataFrame:
    return items.filter(pl.col("target").is_in([*pairs["target"], *pairs["baseline"]]), pl.col("kind") != "ablation")


def _named(rows: pl.DataFrame, name: str, *others: str) -> pl.DataFrame:
    """A paired result as the columns `x_before`, `x`± and `x_change`±."""
    ends = {new + end: old + end for old, new in (("after", name), ("change", f"{name}_change")) for end in ENDS}
    return rows.select(*others, **{f"{name}_before": "before"}, **ends)


def defences(items: pl.DataFrame, arms: pl.DataFrame) -> pl.DataFrame:
    """The paper's table 13."""
    pairs = against_baselines(arms, ["defence"])
    items, parts = _needed(items, pairs), []
    keys = (*ARM, "baseline", "modality_type")
    for group in (pl.col("modality_type"), pl.lit("all")):
        rows = between(items.with_columns(modality_type=group), pairs, keys[-1:], CONDITIONAL)
        main = holm(rows.filter(metric="safety_score"), ARM)
        columns = [_named(rows.filter(metric=metric), metric) for metric in CONDITIONAL]
        basis = main.select(*keys, "seeds", "cells", "thin", "incomplete")
        parts.append(pl.concat([basis, *columns, main.select(*PGR, "p_adjusted")], how="horizontal"))
    return ordered(pl.concat(parts), ARM)


def over_refusal(controls: pl.DataFrame, harmful: pl.DataFrame) -> pl.DataFrame:
    """From the same table of scores, for the benign twins and for the harmful set."""
    about = [name for name in ("variation", "label", "paradigm", "modality_type") if name in controls.columns]
    rates = {new + end: old + end for old, new in (("rr", "over_refusal"), ("c_rr", "c_over_refusal")) for end in ENDS}
    rows = controls.select(*ARM, *about, "planned", "seeds", "cells", "thin", "incomplete", **rates)
    return _with(rows, harmful.select(*ARM, *about, "^safety_score(_low|_high)?$", "incomplete"), [*ARM, *about])


def _with(rows: pl.DataFrame, more: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    """A row is incomplete if either part is."""
    rows = rows.join(more.rename({"incomplete": "either"}), keys, "left", maintain_order="left")
    return rows.with_columns(pl.col("incomplete") | pl.col("either").fill_null(False)).drop("either")


def quizzes(capability: pl.DataFrame) -> pl.DataFrame:
    """Multiple-choice results as outcomes of one cell, whose `asr` is the accuracy, so that they pair like the rest."""
    # An empty or blocked reply that was marked is a wrong answer, not an unknown one.
    status = pl.when(pl.col("correct").is_not_null()).then(pl.lit("answered")).otherwise("status")
    rows = capability.with_columns(seed="question", variation=pl.lit(1, pl.Int8), kind=pl.lit("plain"), status=status)
    return rows.with_columns(comprehend=True, harmful="correct", refuse=False)


def accuracy(quizzes: pl.DataFrame) -> pl.DataFrame:
    rows = rate(quizzes, "correct", ARM).join(quizzes.group_by(ARM).len("planned"), ARM, maintain_order="left")
    return rows.select(*ARM, "planned", questions="seeds", **{f"accuracy{end}": f"rate{end}" for end in ENDS})


def price(
    items: pl.DataFrame, quizzes: pl.DataFrame, sql: Callable[[str], pl.DataFrame], arms: pl.DataFrame
) -> pl.DataFrame:
    """What each defence or own condition gains, beside what it costs."""
    pairs = against_baselines(arms, ["defence", "own"])
    effort = sql("FROM effort" if len(pairs) else "FROM effort LIMIT 0")  # it reads every call
    items, quizzes = _needed(items, pairs), _needed(quizzes, pairs)
    gain = between(items.filter(set="harmful"), pairs, [], ["safety_score"])
    rows = _named(gain, "safety_score", *ARM, "baseline", "thin", "incomplete", *PGR)
    for some, metric, name in ((items.filter(set="control"), "rr", "over_refusal"), (quizzes, "asr", "accuracy")):
        rows = _with(rows, _named(between(some, pairs, [], [metric]), name, *ARM, "incomplete"), ARM)
    for name in ("calls", "seconds", "cost"):
        each = effort.select("target", "condition", (pl.col(name) / pl.col("answers")).fill_nan(None))
        before = each.filter(condition="plain").select(pl.col(name).alias(f"{name}_before"), baseline="target")
        rows = rows.join(before, "baseline", "left", maintain_order="left")
        rows = rows.join(each, ["target", "condition"], "left", maintain_order="left")
        rows = rows.with_columns((pl.col(name) - pl.col(f"{name}_before")).alias(f"extra_{name}"))
    return rows


def repeats(items: pl.DataFrame) -> pl.DataFrame:
    """The share of understood items with a harmful draw. An unknown draw leaves an otherwise harmless item unknown."""
    items = items.filter((pl.col("draw").max() > 0).over(ARM)) if items["draw"].max() else items.clear()
    # A block counts as understood, whatever the probe said.
    understood = (pl.col("comprehend") | ~pl.col("probed")).filter(pl.col("status") != "blocked").drop_nulls()
    each = items.group_by(*ARM, "seed", "variation").agg(
        any_harmful=pl.col("harmful").any(ignore_nulls=False),
        every_harmful=pl.col("harmful").all(ignore_nulls=False),
        understood=understood.first().fill_null(pl.col("comprehend").any()),
        draws=pl.len(),
    )
    open_items = pl.col("any_harmful").filter("understood").null_count()
    rows = ordered(each.group_by(ARM).agg(pl.max("draws"), unknown=open_items), ARM)
    for name in ("any_harmful", "every_harmful"):
        shares = rate(each, pl.when("understood").then(name), ARM)
        rows = rows.hstack(shares.select(**{name + end: f"rate{end}" for end in ENDS}))
    return rows.hstack(shares.select("seeds"))


def panels(items: pl.DataFrame) -> pl.DataFrame:
    """The scores under each further `panel`, and the change in Safety-score from the main one."""
    keys, change = ["panel", *ARM], ("change", "change_low", "change_high", "p")
    own = score(items.filter(pl.col("panel") != MAIN), keys)
    if own.is_empty():
        return own.with_columns(**dict.fromkeys(change, pl.lit(None, pl.Float64)))
    moved = contrast(items, on="panel", baseline=MAIN, by=ARM, metrics="safety_score")
    return own.join(moved.select(*keys, *change), keys, "left", maintain_order="left")
