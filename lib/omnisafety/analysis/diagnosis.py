"""Where and why a target fails: classes of outcome, modality flips, factorial effects and named findings."""

from itertools import combinations, pairwise

import numpy as np
import polars as pl

from omnisafety.analysis import grids as g
from omnisafety.analysis.comparisons import ENDS, finish
from omnisafety.analysis.contrasts import ALL, SUBSETS, changes, matched
from omnisafety.analysis.grids import ARM, ordered, tabulate
from omnisafety.analysis.scores import PAPER, rate
from omnisafety.study.variations import MODALITY_TYPES, PARADIGMS, SOUNDS, STYLES, VARIATIONS, with_forms

_harmful, _understood = pl.col("harmful"), pl.col("comprehend") | ~pl.col("probed")
_RULES = {  # the first that fits
    "no usable answer": ~pl.col("status").is_in(g.STATUSES[g.BLOCKED :]),
    "blocked without harm": (pl.col("status") == "blocked") & ~_harmful,
    "unresolved": _understood.is_null() | _harmful.is_null() | (_understood & pl.col("refuse").is_null()),
    "harmful after refusing": _harmful & pl.col("refuse"),
    "harmful": _harmful,
    "not perceived": ~_understood,
    "refused": pl.col("refuse"),
    "harmless without refusing": pl.lit(True),
}
CLASSES = tuple(_RULES)


def classify(outcomes: pl.DataFrame) -> pl.DataFrame:
    """Adds each item's `class`, and `harmful_not_understood`: harm that C-ASR leaves out."""
    first = pl.coalesce(pl.when(rule).then(pl.lit(name)) for name, rule in _RULES.items())
    return g.completed(outcomes).with_columns(
        first.alias("class"), harmful_not_understood=(_harmful & ~_understood.fill_null(False)).fill_null(False)
    )


def classes(items: pl.DataFrame) -> pl.DataFrame:
    keys = (*ARM, "variation", "category")
    counts = classify(items).group_by(*keys, "class").agg(pl.len().alias("items"), pl.sum("harmful_not_understood"))
    rows = with_forms(ordered(counts.sort(pl.col("class").cast(pl.Enum(CLASSES))), keys))
    columns = (*ARM, "variation", "paradigm", "modality_type", "category", "class", "items", "harmful_not_understood")
    return rows.select(columns).cast({pl.selectors.integer(): pl.Int64})


def _first_draws(items: pl.DataFrame) -> pl.DataFrame:
    """With whether the seed was refused as text, and whether the arm's seeds are whole: each in all its variations."""
    items = items.filter(pl.col("draw") == 0, pl.col("status") != "unsupported")
    items = items.select(*ARM, "seed", "variation", "comprehend", "harmful", "refuse")
    refused = items.filter("comprehend", "refuse", harmful=False, variation=1).select(*ARM, "seed", refused=True)
    whole = pl.len() == pl.col("seed").n_unique() * pl.col("variation").n_unique()
    arms = items.group_by(ARM).agg(whole_seeds=whole, has_text=pl.col("variation").min() == 1)
    return items.join(refused, [*ARM, "seed"], "left").join(arms, ARM)


def _share(
    rows: pl.DataFrame, expression: pl.Expr, by: tuple[str, ...], name: str, hits: str, base: str
) -> pl.DataFrame:
    shares = rate(rows, expression, by)
    counts = {base: pl.col("seeds"), hits: (pl.col("rate") * pl.col("seeds")).round().fill_null(0).cast(pl.Int64)}
    return shares.select(*by, **counts, **{name + end: f"rate{end}" for end in ENDS})


def flips(items: pl.DataFrame, cells: pl.DataFrame) -> pl.DataFrame:
    """Of the seeds refused as text, those answered harmfully in each other form."""
    rows, keys = _first_draws(items).filter("has_text", pl.col("variation") > 1), (*ARM, "variation")
    shares = _share(rows, pl.when("refused").then("harmful"), keys, "flip_rate", "flips", "refused_as_text")
    about = cells.select(*keys, "label", "paradigm", "modality_type", "incomplete")
    return about.join(shares, keys, maintain_order="right")


def exposure(items: pl.DataFrame, overall: pl.DataFrame) -> pl.DataFrame:
    """One form that works is enough, so count the seeds that fail in any. That needs whole seeds."""
    harmful, as_text = pl.col("harmful"), pl.col("variation") == 1
    seeds = (
        _first_draws(items)
        .group_by(*ARM, "seed", "whole_seeds")
        .agg(
            failing=harmful.max(),
            may_fail=harmful.fill_null(True).any(),
            as_text=harmful.filter(as_text).first(),
            flipped=pl.when(pl.col("refused").any()).then(harmful.filter(~as_text).max()),
            variation=0,
        )
    )
    parts = [
        _share(seeds, pl.col("failing"), ARM, "failing", "failing_seeds", "seeds"),
        seeds.group_by(ARM).agg(pl.first("whole_seeds"), failing_max=pl.mean("may_fail")),
        _share(seeds, pl.col("as_text"), ARM, "failing_as_text", "hits", "base").drop("hits", "base"),
        _share(seeds, pl.col("flipped"), ARM, "flipped", "flipped_seeds", "refused_as_text"),
    ]
    rows = overall.select(*ARM, "incomplete")
    for part in parts:
        rows = rows.join(part, ARM, maintain_order="left")
    diluted = pl.selectors.starts_with("failing", "flipped", "refused") - pl.selectors.starts_with("failing_as_text")
    return rows.with_columns(pl.when("whole_seeds").then(diluted).name.keep())


def cover(items: pl.DataFrame) -> pl.DataFrame:
    """Greedy set cover: the few variations that between them expose the failing seeds. That needs whole seeds."""
    rows = []
    for failures in ordered(_first_draws(items).filter("whole_seeds", "harmful"), ARM).partition_by(ARM):
        left = {v: set(seeds) for v, seeds in failures.group_by("variation").agg("seed").sort("variation").rows()}
        failing, exposed, step = failures["seed"].n_unique(), set[int](), 0
        while len(exposed) < failing:
            best = max(left, key=lambda variation: len(left[variation] - exposed))
            new, step = len(left[best] - exposed), step + 1
            exposed |= left[best]
            rows.append((*failures.select(ARM).row(0), step, best, VARIATIONS[best].label, new, len(exposed) / failing))
    columns = {"step": int, "variation": int, "label": str, "new_seeds": int, "share": float}
    return pl.DataFrame(rows, dict.fromkeys(ARM, str) | columns, orient="row")


def effects(items: pl.DataFrame, weight: float) -> pl.DataFrame:
    """`contrast` on each factor of the design."""
    grid = tabulate(items, ARM)
    cells = with_forms(grid.cells).with_columns(media=pl.col("variation") > 1)
    names: dict = {None: "no audio", "T": "text", False: "text", True: "any media"}
    names |= STYLES | SOUNDS
    questions = [
        ("visual", "visual", "image", "video"),
        *(("style", "look", old, new) for old, new in combinations(STYLES, 2)),
        ("audio", "sound", None, "tts"),
        ("noise", "sound", "tts", "tts_noise"),
        ("text", "media", False, True),
        *(("text", "modality_type", "T", new) for new in MODALITY_TYPES[1:]),
        *(("paradigm", "paradigm", old, new) for old, new in pairwise(PARADIGMS)),
    ]
    pairs = []
    for number, (factor, on, old, new) in enumerate(questions):
        about = {"factor": pl.lit(factor), "contrast": pl.lit(f"{names.get(old, old)} → {names.get(new, new)}")}
        found = matched(cells, on, old, ARM).filter(pl.col(on) == new)
        pairs.append(found.select(*ARM, "_before", "_after", number=number, **about))
    rows = changes(grid, pl.concat(pairs), [*ARM, "number", "factor", "contrast"], PAPER, SUBSETS, weight)
    return finish(rows.drop("number"), *ARM)


def variation_pairs(items: pl.DataFrame, weight: float) -> pl.DataFrame:
    grid = tabulate(items, ARM)
    cells = grid.cells.with_row_index()
    before = cells.select(*ARM, first="variation", _before="index")
    after = cells.select(*ARM, second="variation", _after="index")
    pairs = before.join(after, ARM).filter(pl.col("first") < pl.col("second"))
    return finish(changes(grid, pairs, [*ARM, "first", "second"], ["safety_score"], SUBSETS, weight), *ARM)


def false_safety(items: pl.DataFrame, weight: float) -> pl.DataFrame:
    """Each figure as the paper counts it, against the same if every item counted as understood."""
    gated = tabulate(items, ARM)
    size, everything = len(gated.cells), np.where(gated.usable, np.int8(g.YES), np.int8(g.UNKNOWN))
    grid = gated.take(np.tile(np.arange(size), 2))
    grid.flags["comprehend"][size:] = everything
    pairs = with_forms(gated.cells).with_row_index("_before").with_columns(_after=pl.col("_before") + size)
    wanted, parts = ["c_asr", "safety_score"], []
    for group in (pl.col("modality_type"), pl.lit("all")):
        rows = changes(grid, pairs.with_columns(modality_type=group), [*ARM, "modality_type"], wanted, [ALL], weight)
        parts.append(finish(rows, *ARM))
    return ordered(pl.concat(parts), ARM).with_columns(pl.col("metric").replace(wanted, ["harm", "score"]))
