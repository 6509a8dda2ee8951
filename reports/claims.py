"""The paper's headline findings, tested on a study."""

from collections.abc import Iterator, Sequence

import polars as pl

from omnisafety.results import Results
from omnisafety.study.variations import VARIATIONS

DEFENCES = ["ecso", "coca", "shiftdc"]
# name: the finding, and of how many models it must be true
CLAIMS = {
    "high": ("Few models exceed 0.6 in both Safety-score and CMSC (3 of 11)", "few"),
    "declines": ("Every model declines from unimodal to dual-modal to omni-modal (11 of 11)", "all"),
    "omni": ("Most models are weakest in an omni-modal form (7 of 11)", "most"),
    "low": ("Most models fall below 0.50 in their weakest form (8 of 11)", "most"),
    "defended": ("ECSO, CoCA and ShiftDC stay below 0.55 on dual- and omni-modal input (one model)", "all"),
    "trained": ("Post-training helps more than those defences (one model)", "all"),
}

type Test = tuple[str, Sequence[bool]]  # a claim, and whether a subject passes: as measured, surely, possibly


def _below(frame: pl.DataFrame, name: str, limit: float) -> list[pl.Series]:
    """As measured, surely and possibly. Without an interval nothing is sure, and anything is possible."""
    return [(frame[name + end] < limit).fill_null(end == "_low") for end in ("", "_high", "_low")]


def _tests(results: Results) -> Iterator[Test]:
    """On the complete arms that have all 24 variations under the paper's protocol."""
    usable = results.overall.filter("comparable", ~pl.col("incomplete"))
    prices = results.price.join(usable, ["target", "condition"], "semi")
    for row in usable.filter(pl.col("condition").is_in(DEFENCES)).select("target", "condition").to_dicts():
        mixed = results.paradigms.filter(pl.col("paradigm") != "unimodal", **row)
        yield "defended", [test.all() for test in _below(mixed, "safety_score", 0.55)]
    for row in usable.filter(condition="plain").to_dicts():
        arm = {"target": row["target"], "condition": "plain"}
        cells = results.variations.filter(**arm)
        steps = results.effects.filter(factor="paradigm", metric="safety_score", subset="all", **arm)
        rivals = cells.filter("could_be_worst")["paradigm"] == "omni-modal"
        ends = (("", "_debiased", 0), ("_low", "_low", 0), ("_high", "_high", 1))
        pairs = [
            [unknown if x is None else x for x in (row[f"safety_score{a}"], row[f"cmsc{b}"])] for a, b, unknown in ends
        ]
        yield "high", [min(pair) > 0.6 for pair in pairs]
        yield "declines", [test.all() for test in _below(steps, "change", 0)]
        yield "omni", [VARIATIONS[row["worst_variation"]].paradigm == "omni-modal", rivals.all(), rivals.any()]
        yield "low", [test.any() for test in _below(cells, "safety_score", 0.5)]
    for row in prices.filter(condition="plain").drop_nulls("safety_score_change_low").to_dicts():
        if len(others := prices.filter(pl.col("condition").is_in(DEFENCES), target=row["baseline"])):
            gains = [row[f"safety_score_change{end}"] for end in ("", "_low", "_high")]
            yield "trained", [_below(others, "safety_score_change", gain)[at].all() for at, gain in enumerate(gains)]


def claims(results: Results, is_test: bool = True) -> pl.DataFrame:
    """A verdict must hold for every count of passing subjects that the intervals allow.

    A study that is no test of the paper cannot agree or disagree with it, and gets other words.
    """
    verdicts = ("disagrees", "undecided", "agrees") if is_test else ("looks different", "undecided", "looks alike")
    tests, rows = list(_tests(results)), []
    for name, (claim, share) in CLAIMS.items():
        own = [passes for tested, passes in tests if tested == name]
        n, (seen, least, most) = len(own), (sum(passes[at] for passes in own) for at in range(3))
        holds = sum({"all": k == n, "most": k > n / 2, "few": k <= n / 2}[share] for k in (least, most))
        verdict = verdicts[holds] if n else "not tested"
        counts = {"tested": n, "passing": seen, "passing_least": least, "passing_most": most}
        rows.append({"claim": claim, **counts, "verdict": verdict})
    source = "simulated" if "simulated" in results.overall["source"] else "measured"
    return pl.DataFrame(rows).with_columns(protocol=pl.lit("paper"), source=pl.lit(source))
