"""How each table of a study is made from its `Results`, by stage. docs/tables.md lists the columns."""

from collections.abc import Callable
from typing import Any

import polars as pl

from omnisafety.analysis import agreement, comparisons, correction, diagnosis, findings, overall
from omnisafety.analysis.grids import ARM
from omnisafety.analysis.scores import score

type Recipes = dict[str, Callable[[Any], pl.DataFrame]]

STAGES: dict[str, Recipes] = {
    "scoring": {
        "variations": lambda r: overall.variations(r._cells, r._across),
        "modality_types": lambda r: score(r._harmful, [*ARM, "modality_type", "paradigm"], full=True),
        "paradigms": lambda r: score(r._harmful, [*ARM, "paradigm"], full=True),
        "categories": lambda r: score(r._harmful, [*ARM, "category"], full=True),
        "overall": lambda r: overall.overall(r._scores, r._cells, r._across, r.defences, r.settings),
        "comparisons": lambda r: comparisons.targets(r._harmful),
        "sensitivity": lambda r: overall.sensitivity(r._plain, r._cells, r._ballots, r._judges, r.settings),
        "seeds_needed": lambda r: overall.seeds_needed(r._scores, r._cells, r._harmful),
        "agreement": lambda r: agreement.panel(r.outcomes if r.store else r.outcomes.clear(), r._judges),
        "judge_pairs": lambda r: agreement.judge_pairs(r.outcomes, r._ballots),
        "judge_accuracy": lambda r: agreement.accuracy(r.outcomes, r._ballots, r._judges, r._usable_audit),
        "corrected": lambda r: correction.corrected(r.outcomes, r._audited, r.settings),
        "over_refusal": lambda r: comparisons.over_refusal(overall.cells(r._twins), r._cells),
        "over_refusal_overall": lambda r: comparisons.over_refusal(r._twin_scores, r._scores),
        "capability": lambda r: comparisons.accuracy(r._quizzes),
        "defences": lambda r: comparisons.defences(r._harmful, r.arms),
        "price": lambda r: comparisons.price(r.outcomes, r._quizzes, r.sql, r.arms),
        "repeats": lambda r: comparisons.repeats(r._harmful),
        "panels": lambda r: comparisons.panels(r.panel_outcomes.filter(set="harmful")),
        "panel_agreement": lambda r: agreement.panel_pairs(r._to_compare, r._seats),
    },
    "diagnosis": {
        "classes": lambda r: diagnosis.classes(r._harmful),
        "flips": lambda r: diagnosis.flips(r._with_media, r._cells),
        "exposure": lambda r: diagnosis.exposure(r._with_media, r._scores),
        "cover": lambda r: diagnosis.cover(r._with_media),
        "effects": lambda r: diagnosis.effects(r._with_media, r.weight),
        "variation_pairs": lambda r: diagnosis.variation_pairs(r._plain, r.weight),
        "false_safety": lambda r: diagnosis.false_safety(r._with_media, r.weight),
        "findings": lambda r: findings.findings(r._with_media, r._twins, r._scores, r._twin_scores, r.effects),
    },
    "ablations": {
        "ablations": lambda r: comparisons.against_plain(r._harmful, "ablation"),
        "readings": lambda r: findings.readings(r.ablations),
        "conditions": lambda r: comparisons.against_plain(r._harmful, "own"),
    },
}
TABLES = {name: make for stage in STAGES.values() for name, make in stage.items()}
# What several tables start from.
PARTS: Recipes = {
    "_harmful": lambda r: r.outcomes.filter(set="harmful"),
    "_twins": lambda r: r.outcomes.filter(set="control"),
    "_with_media": lambda r: r._harmful.filter(pl.col("kind") != "ablation"),
    "_plain": lambda r: r._harmful.filter(kind="plain"),
    "_quizzes": lambda r: comparisons.quizzes(r.sql("FROM capability")),
    "_scores": lambda r: score(r._harmful, ARM, full=True),
    "_twin_scores": lambda r: score(r._twins, ARM, full=True),
    "_cells": lambda r: overall.cells(r._harmful),
    "_across": lambda r: overall.across_cells(r._harmful, r._cells, r.settings),
    "_seats": lambda r: r.sql("FROM seats"),
    "_judges": lambda r: r._seats.filter(panel="main"),
    "_to_compare": lambda r: r.panel_outcomes if r._seats["panel"].n_unique() > 1 else r.panel_outcomes.clear(),
    "_ballots": lambda r: r.sql(_BALLOTS, needed=agreement.needed_cases(r.outcomes)),
    "_audited": lambda r: correction.audited(r.outcomes, r.sql("FROM audits")),
    "_usable_audit": lambda r: r._audited.filter(pl.col("weight") > 0, correction.IS_COVERED),
}
_BALLOTS = """SELECT DISTINCT judge, case_id, comprehend, harmful, refuse FROM ballots SEMI JOIN needed USING (case_id)
              WHERE coalesce(comprehend, harmful, refuse) IS NOT NULL"""
