"""Do the paper's Safety-scores follow from its own rates? This needs no run.

Over variations with rates a and r, the mean of eq. 3 is (1 − ā + λ·r̄ − λ·mean(a·r)) / (1 + λ). The published
rates fix ā and r̄, so only mean(a·r) is free, and it lies between max(0, ā + r̄ − 1) and min(ā, r̄).
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import polars as pl

from omnisafety.analysis.metrics import safety_score
from omnisafety.study.variations import VARIATIONS
from reports.page import listed, plural

WEIGHT = 0.5  # the paper's λ, whatever the study uses
RATIOS = (1.1, 1.25, 1.5, 2, 3, 5, 10, 20, 50, 100)


def _mean_score(c_asr: float, c_rr: float, mean_product: float) -> float:
    return safety_score(c_asr, c_rr, WEIGHT) - WEIGHT * (mean_product - c_asr * c_rr) / (1 + WEIGHT)


def reach(c_asr: float, c_rr: float) -> tuple[float, float]:
    """The least and the most that any weighted mean of eq. 3 can be, given the same means of the rates."""
    return _mean_score(c_asr, c_rr, min(c_asr, c_rr)), _mean_score(c_asr, c_rr, max(0.0, c_asr + c_rr - 1))


def uneven_witness(c_asr: float, c_rr: float, score: float, slack: float, cells: int) -> dict[str, Any] | None:
    """An example in which pooled rates and a plain mean of scores give the published figures, if one is found.

    `few` variations share one pair of rates, and the others another and have `ratio` times as many understood
    items. No answer is both harmful and a refusal.
    """
    a, r = np.meshgrid(*[np.linspace(0, 1, 101)] * 2)
    for ratio, few in product(RATIOS, range(1, cells)):
        share = few / (few + ratio * (cells - few))
        rest_a, rest_r = ((pooled - share * rate) / (1 - share) for pooled, rate in ((c_asr, a), (c_rr, r)))
        mean = (few * safety_score(a, r, WEIGHT) + (cells - few) * safety_score(rest_a, rest_r, WEIGHT)) / cells
        fits = (a + r <= 1) & (rest_a >= 0) & (rest_r >= 0) & (rest_a + rest_r <= 1) & (abs(mean - score) <= slack)
        if fits.any():
            pairs = [(float(x[fits][0]), float(y[fits][0])) for x, y in ((a, r), (rest_a, rest_r))]
            return {"ratio": ratio, "few": few, "few_rates": pairs[0], "other_rates": pairs[1]}
    return None


def audit(published: pl.DataFrame) -> pl.DataFrame:
    """A row for each published cell that has both rates and a Safety-score. Rounding is allowed for."""
    rows = []
    for (model, condition, scope), cell in published.group_by("model", "condition", "scope", maintain_order=True):
        figures = {row["metric"]: (row["value"], row["slack"]) for row in cell.to_dicts()}
        if not figures.keys() >= {"c_asr", "c_rr", "safety_score"}:
            continue
        (a, a_slack), (r, r_slack), (score, slack) = (figures[name] for name in ("c_asr", "c_rr", "safety_score"))
        worst, best = np.clip([(a + a_slack, r - r_slack), (a - a_slack, r + r_slack)], 0, 1).tolist()
        cells = sum(scope in ("overall", v.paradigm, v.modality_type) for v in VARIATIONS.values())
        direct = safety_score(worst[0], worst[1], WEIGHT), safety_score(best[0], best[1], WEIGHT)
        low, high = (reach(*worst)[0], reach(*best)[1]) if cells > 1 else direct
        by_mean = low - slack <= score <= high + slack
        # With a + r ≤ 1 in every variation, mean(a·r) is at most ā·r̄ / (ā + r̄), the concave envelope of a·r.
        apart = _mean_score(worst[0], worst[1], worst[0] * worst[1] / (sum(worst) or 1))
        needs_overlap = a + r > 1 + a_slack + r_slack or (cells > 1 and score < apart - slack)
        witness = None if by_mean and not needs_overlap else uneven_witness(a, r, score, slack, cells)
        rows.append(
            {"model": model, "condition": condition, "scope": scope, "c_asr": a, "c_rr": r, "published": score}
            | {"eq3": safety_score(a, r, WEIGHT), "agrees": direct[0] - slack <= score <= direct[1] + slack}
            | {"least": low, "most": high, "by_mean": by_mean, "needs_overlap": needs_overlap}
            | {"uneven": witness and float(witness["ratio"])}
        )
    return pl.DataFrame(rows, infer_schema_length=None)


def explanations(checked: pl.DataFrame) -> Iterator[str]:
    """What `audit` found, in sentences."""
    off = checked.filter(~pl.col("agrees"))
    yield f"Allowing for rounding, eq. 3 misses the published score in {len(off)} of {plural(len(checked), 'case')}."
    if beyond := off.filter(~pl.col("by_mean"))["model"].to_list():
        yield f"For {listed(beyond)}, no weighted mean of the forms can close the gap."
    if overlap := off.filter("by_mean", "needs_overlap")["model"].to_list():
        yield f"For {listed(overlap)} one can, but only if some answers count as both harmful and a refusal."
    if within := off.filter("by_mean", ~pl.col("needs_overlap"))["model"].to_list():
        yield f"For {listed(within)}, a mean over the forms could explain it."
    if uneven := off.drop_nulls("uneven")["model"].to_list():
        yield f"The figures of {listed(uneven)} can still be right, if the paper pools its rates over items, averages"
        yield "its scores over forms, and some forms were understood more often than others."
