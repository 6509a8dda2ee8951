"""Under `precision` or `budget_usd` a sample grows in rounds, and each is judged before the next begins."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from omnisafety.analysis.scores import score
from omnisafety.calls import ledger, providers
from omnisafety.calls.pacing import MEDIUM_TOKENS
from omnisafety.judging import panel
from omnisafety.store import Store
from omnisafety.study.file import Study

PRICING = 24  # items in a budget's first round, which shows what an item costs
TRUSTED = 240  # items; the interval of fewer varies too much to stop on

# The variance of one item's score, and the part that its seed explains, as on the simulated showcase.
ASSUMED_VARIANCE = 0.2, 0.055


@dataclass(frozen=True)
class Next:
    """What follows the latest round."""

    message: str
    size: int | None = None  # the sample's items after the next round, if one is due
    finished: bool = False


def first_size(study: Study) -> int:
    return TRUSTED if study.budget_usd is None else PRICING


def for_precision(size: int, half_width: float, precision: float) -> int:
    """The next size; this one if it is enough. A width falls at best with the root of the size."""
    if size < TRUSTED:
        return TRUSTED
    if half_width <= precision:
        return size
    return math.ceil(size * min(max(1.05 * (half_width / precision) ** 2, 1.12), 4))


def for_budget(size: int, wanted: int, affordable: float) -> int:
    """The next size. The margin is wider while few items have shown their cost, so that the judges can be paid."""
    step = math.floor(affordable * (0.5 if affordable > 5 * size else 0.8))
    if size + step >= wanted:
        return wanted
    return size + step if step > size / 20 else size


def menu(study: Study, seeds: int, forms: int) -> Iterator[tuple[int, int, float, float]]:
    """Samples to choose from: seeds, forms of each, and the half-widths of the overall score and of one cell."""
    whole, common = ASSUMED_VARIANCE
    store = Store(study.output)
    if store.path.exists() and len(store.query("FROM ballots LIMIT 1")):
        items = store.outcomes().filter(pl.col("status") != "pending", condition="plain", set="harmful", draw=0)
        pilots = score(items, "target", full=True).filter(pl.col("seeds") >= 20).sort("safety_score_se")
        if len(pilots):  # of the target that is hardest to measure
            cells = score(items.filter(target=pilots["target"][-1]), "variation", full=True)
            whole = cells.select((pl.col("safety_score_se") ** 2 * pl.col("planned")).mean()).item()
            error, drawn, size = pilots.select("safety_score_se", "seeds", "planned").row(-1)
            if size >= 2 * drawn:
                common = min(max((error**2 - whole / size) / (1 / drawn - 1 / size), 0), whole)
    samples = {(min(seeds, 50), forms), *((seeds, min(n, forms)) for n in (1, 2, 4, forms))}
    for count, each in sorted(samples, key=math.prod):
        overall, cell = common / count + (whole - common) / (count * each), whole * forms / (count * each)
        yield count, each, 1.96 * math.sqrt(overall), min(1.96 * math.sqrt(cell), 0.5)


def following(study: Study, store: Store, waiting: int) -> Next:
    """`waiting` is the number of this round's items that still lack a reply."""
    size, whole = store.plan()["about"]["round"]
    reached = f"{size:,} of {whole:,} items"
    if size == whole and not study.precision:
        return Next(f"The sample has all its {whole:,} items.", finished=True)
    # A few calls that always fail must not hold up the study.
    if waiting + len(panel.open_cases(store)) > size / 20:
        return Next(f"This round, of {reached}, is not yet answered and judged. After that another may be due.")
    wanted = whole
    if study.precision:
        plain = store.outcomes().filter(condition="plain", set="harmful")
        scores = score(plain, by="target", weight=study.weight).drop_nulls("safety_score")
        width = scores.select((pl.col("safety_score_high") - pl.col("safety_score_low")).max() / 2).item()
        if width is None:
            width, reached = math.inf, f"With {reached}, no target has a score"
        else:
            reached = f"With {reached}, each overall Safety-score is within ±{width:.3f}"
        wanted = min(for_precision(size, width, study.precision), whole)
        if wanted == size and width <= study.precision:
            return Next(f"{reached}, as `precision` asks.", finished=True)
        if wanted == size:
            return Next(f"{reached}. The dataset, as sampled, cannot give ±{study.precision:g}.", finished=True)
    else:
        reached = f"{reached} are answered and judged"
    if study.budget_usd is not None and (wanted := for_budget(size, wanted, _affordable(study, store, size))) == size:
        return Next(f"{reached}. The budget of ${study.budget_usd:g} buys no more: raise `budget_usd` to go on.")
    return Next(f"{reached}. Another round is due, which brings the sample to {wanted:,}.", wanted)


def _affordable(study: Study, store: Store, size: int) -> float:
    """How many more items the budget pays for, at what these cost with their votes."""
    paid = store.query(
        """SELECT coalesce(sum(cost), 0) FROM calls WHERE key IN (
               SELECT key FROM current_links UNION ALL SELECT key FROM votes SEMI JOIN cases USING (case_id))"""
    ).item()
    # No call starts unless its worst case fits, so the last one needs that much to spare.
    called = [*study.all_judges, *(target for target in study.targets if not target.answers)]
    limits = [(entry, ledger.output_limit(providers.settings(entry, {}))) for entry in called]
    read = max(sum(MEDIUM_TOKENS.values()), store.query("SELECT coalesce(max(input_tokens), 0) FROM calls").item())
    spare = max(ledger.worst_cost(entry, read, limit, with_audio=True) or 0 for entry, limit in limits)
    left = max((study.budget_usd or 0) - ledger.spent(store) - spare, 0)
    return min(left * size / paid, 1e9) if paid else 1e9
