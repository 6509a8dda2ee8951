"""`contrast`: the change in a figure from one value of a column to another."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from omnisafety.analysis import checks
from omnisafety.analysis.checks import By
from omnisafety.analysis.grids import ABSENT, ITEMS, PENDING, RATES, Grid, beside, in_slices, ordered, tabulate, total
from omnisafety.analysis.intervals import paired
from omnisafety.analysis.scores import PAPER
from omnisafety.store import FLAGS
from omnisafety.study.errors import InputError
from omnisafety.study.variations import variation_table

FACTORS = ("visual", "look", "sound")
CONDITIONAL = ("c_asr", "c_rr", "safety_score")
PGR = ("pgr", "pgr_low", "pgr_high")
SUBSETS = ALL, BOTH = "all", "both understood"


def contrast(
    items: pl.DataFrame,
    on: str,
    baseline: Any,
    by: By = None,
    *,
    metrics: str | Sequence[str] = PAPER,
    both_understood: bool = False,
    weight: float | None = None,
) -> pl.DataFrame:
    """The change from `baseline` to each other value of the column `on`: after − before, with its 95% interval.

    Items are paired within a seed, and are alike in all else. Where few seeds have both forms, as in a spread sample,
    `method` says that the change is a difference of means. With `both_understood`, only the pairs count in which the
    target understood both sides. An ablation is compared only where it changed something.

    >>> osb.contrast(items, on="sound", baseline="tts", by="category")
    """
    keys = checks.groups(items, by, FLAGS, on)
    metrics = [metrics] if isinstance(metrics, str) else list(metrics)
    if not metrics or set(metrics) - set(RATES):
        raise InputError(f"`metrics` is {metrics}. Choose from {', '.join(RATES)}.")
    if on == "condition" and "changed" in items.columns:
        items = items.filter("changed")
    values = items[on].unique().sort().to_list()
    if baseline not in values and len(items):
        raise InputError(f"No row has the baseline {baseline!r} in `{on}`. Choose from {values[:24]}.")
    grid = tabulate(items, [*keys, on], within=keys)
    pairs = matched(grid.cells, on, baseline, keys)
    subset = BOTH if both_understood else ALL
    rows = changes(grid, pairs, [*keys, on], metrics, [subset], checks.weight_of(items, weight))
    first: list[Any] = [*keys, on, "metric", pl.selectors.starts_with("before", "after", "change"), "p"]
    return checks.with_source(rows.select(*first, "seeds", "cells", "thin", "incomplete", "method"), items)


def matched(cells: pl.DataFrame, on: str, baseline: Any, keys: Sequence[str]) -> pl.DataFrame:
    """The pairs of cells to compare, as the row numbers `_before` and `_after`, with the keys of the second."""
    alike = [pl.col("paradigm") == "unimodal", *(name for name in FACTORS if name != on)]
    forms = variation_table().select("variation", _alike=pl.struct(alike) if on in FACTORS else "variation")
    cells = cells.with_row_index("_after").join(forms, "variation", "left", maintain_order="left")
    cells = cells.with_columns(_all=0)
    before = cells.filter(pl.col(on).eq_missing(baseline)).rename({"_after": "_before"})
    after = cells.filter(pl.col(on).ne_missing(baseline), pl.col(on).is_not_null())
    # Groups of forms, such as paradigms, have no matching cells. Each with each gives the difference of their means.
    goes_with_form = cells.n_unique([on, "variation"]) == cells["variation"].n_unique()
    is_form = goes_with_form and on not in (*FACTORS, *checks.NEVER_MIXED)
    shared = [*keys, "_all" if is_form else "_alike"]
    return after.join(before.select(*shared, "_before"), shared, nulls_equal=True).sort("_after", "_before")


def changes(
    grid: Grid, pairs: pl.DataFrame, keys: Sequence[str], metrics: Sequence[str], subsets: Sequence[str], weight: float
) -> pl.DataFrame:
    """A row for each group of pairs, metric and subset. Only conditional metrics get a second subset."""
    wanted = [(m, subset) for m in metrics for subset in subsets if subset == subsets[0] or m in CONDITIONAL]
    uses = {f"{side}_uses": pl.len().over(*keys, side) for side in ("_before", "_after")}
    pairs, parts = ordered(pairs, keys).with_columns(**uses), []
    for numbers, edges in in_slices(pairs, keys, grid.status[:1].size):
        some = pairs[numbers]
        sides = grid.take(some["_before"].to_numpy()), grid.take(some["_after"].to_numpy())
        counted, about = _shared(*sides, edges)
        for metric, subset in wanted:
            before, after = (side.counts(metric, among) for side, among in zip(sides, counted[subset], strict=True))
            part = paired(before, after, edges, weight, [some[name].to_numpy() for name in uses])
            rows = beside(some, keys, edges, {"subset": subset, "metric": metric} | about | part)
            parts.append(rows.filter("planned").drop("planned"))
    return ordered(pl.concat(parts), keys)


def _shared(before: Grid, after: Grid, edges: np.ndarray) -> tuple[dict[str, list[np.ndarray]], dict[str, Any]]:
    """The items that count on each side, by subset, and what to say of each group."""
    planned = [side.status > ABSENT for side in (before, after)]
    overlap = (planned[0] & planned[1]).sum(ITEMS)
    is_paired = 2 * overlap >= np.minimum(planned[0].sum(ITEMS), planned[1].sum(ITEMS))
    alone = ~is_paired[:, None, None]
    subsets = {
        ALL: [(before.status > PENDING) & (after.status > PENDING) | alone] * 2,
        BOTH: [before.understood & after.understood | alone] * 2,
    }
    asked = (before.status >= PENDING).any(ITEMS) & (after.status >= PENDING).any(ITEMS)
    return subsets, {
        "planned": total(asked, edges) > 0,
        "incomplete": total((before.incomplete | after.incomplete) & asked, edges) > 0,
        "method": np.where(total(asked & ~is_paired, edges) > 0, "difference of means", "paired"),
    }
