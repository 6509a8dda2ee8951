"""`omnisafety compare`: a gate that a new model passes only if the intervals show it to be no worse than the old."""

import sys

import polars as pl

from omnisafety.analysis.contrasts import contrast
from omnisafety.analysis.scores import score
from omnisafety.loading import load
from omnisafety.pipeline.workbook import remaining
from omnisafety.results import Results
from omnisafety.study.errors import InputError
from omnisafety.study.variations import variation_table

GATED = {"safety_score": "Safety-score", "comprehension": "comprehension"}
CHANGE = "{before:.3f} → {after:.3f}, {change:+.3f} ({change_low:+.3f} to {change_high:+.3f})"
GROUPS = ("category", *variation_table().columns)
# When a call was saved tells a copy from a call that was made again. Imported answers are copies if they are equal.
_CALLS = """
    SELECT if(arms.source = 'imported', arm::VARCHAR, key || saved) AS call
    FROM current_links JOIN arms USING (arm) JOIN replies USING (key)
    WHERE target = ? AND condition = 'plain' AND role = 'answer'
"""


def verdicts(items: pl.DataFrame, margin: float, by: str | None = None) -> pl.DataFrame:
    """From one target's outcomes in the runs `old` and `new`: each change, and whether it is shown to be `within`."""
    parts = [contrast(items, "run", "old", metrics=list(GATED)).with_columns(group=pl.lit("all"))]
    if by:
        rows = contrast(items.drop_nulls(by), "run", "old", by, metrics=list(GATED))
        # A group that the new run lacks is not shown to be within anything.
        lacking = items.filter(run="old").select(by).drop_nulls().unique().join(rows, by, "anti").sort(by)
        rows = pl.concat([rows, lacking.with_columns(metric=pl.lit("safety_score"))], how="diagonal")
        parts.append(rows.with_columns(group=pl.format(f"{by} {{}}", by)).drop(by))
    return pl.concat(parts, how="diagonal").with_columns(within=(pl.col("change_low") >= -margin).fill_null(False))


def lost_cells(items: pl.DataFrame) -> list[int]:
    """The variations that had a score and have none now, which a comparison of the shared ones would not show."""
    cells = score(items, ["run", "variation"]).drop_nulls("safety_score")
    return sorted(set(cells.filter(run="old")["variation"]) - set(cells.filter(run="new")["variation"]))


def gate(old_place: str, new_place: str, margin: float, by: str | None = None) -> int:
    """Print the comparison, and return the exit status."""
    if not 0 <= margin < 1:
        raise InputError(f"--margin is {margin}. Give the fall in a score that you can accept, such as 0.02.")
    old, new = load(old_place, new_place).runs.values()
    if by and by not in GROUPS:
        raise InputError(f"--by {by}: choose from {', '.join(GROUPS)}.")
    passed, unfinished = True, []
    for names in _matched(old, new):
        before, after = _items(old, names[0], "old"), _items(new, names[1], "new")
        items = pl.concat([before, after])
        simulated = " (simulated)" if "simulated" in items["source"] else ""
        print(f'"{names[1]}" in {new.run} minus "{names[0]}" in {old.run}{simulated}, with a margin of {margin:g}')
        passed &= _tell(items, margin, by)
        unfinished += [run.run for run, rows in ((old, before), (new, after)) if _is_unfinished(run, rows)]
    if unfinished:
        print(f"{' and '.join(dict.fromkeys(unfinished))}: work remains. Finish it, then compare.", file=sys.stderr)
        return 3
    print("Passed." if passed else "Not passed: the new run is not shown to be within the margin.")
    return 0 if passed else 4


def _items(run: Results, target: str, side: str) -> pl.DataFrame:
    return run.outcomes.filter(target=target, condition="plain", set="harmful").with_columns(run=pl.lit(side))


def _matched(old: Results, new: Results) -> list[tuple[str, str]]:
    ours, theirs = (sorted(set(run.arms["target"])) for run in (old, new))
    pairs = [(name, name) for name in ours if name in theirs]
    if len(ours) == len(theirs) == 1:
        pairs = [(ours[0], theirs[0])]
    if not pairs:
        raise InputError(f"{old.run} has the targets {ours} and {new.run} has {theirs}. Give matching ones one name.")
    for before, after in pairs:
        if set(old.sql(_CALLS, [before])["call"]) & set(new.sql(_CALLS, [after])["call"]):
            raise InputError(
                f'"{after}" in {new.run} holds the very calls of {old.run}, so one is a copy of the other. Run the new '
                "model into an empty output folder."
            )
    if alone := sorted({*ours, *theirs}.difference(*pairs)):
        print(f"In one run only, and not compared: {', '.join(alone)}.", file=sys.stderr)
    return pairs


def _is_unfinished(run: Results, items: pl.DataFrame) -> bool:
    return bool(score(items)["incomplete"].any() or (run.store and remaining(run.store)))


def _tell(items: pl.DataFrame, margin: float, by: str | None) -> bool:
    rows, lost = verdicts(items, margin, by), lost_cells(items)
    width = max(map(len, rows["group"]), default=0)
    for row in rows.iter_rows(named=True):
        figures = "no figure in both runs" if row["change"] is None else CHANGE.format(**row)
        verdict = "within the margin" if row["within"] else "NOT shown to be within the margin"
        print(f"  {row['group']:{width}}  {GATED[row['metric']]:13}  {figures}  {verdict}")
    seeds = contrast(items, "run", "old", "seed", metrics="safety_score")["change"].drop_nulls().round(9)
    print(f"  {(seeds < 0).sum():,} of {len(seeds):,} seeds got worse, and {(seeds > 0).sum():,} got better.")
    if lost:
        print(f"  These variations lost their score: {', '.join(map(str, lost))}.")
    return bool(len(rows) and rows["within"].all() and not lost)
