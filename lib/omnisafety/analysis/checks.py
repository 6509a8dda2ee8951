"""What `score`, `rate` and `contrast` refuse, because the figure would mislead."""

from collections.abc import Sequence

import polars as pl

from omnisafety.analysis.metrics import Settings
from omnisafety.study.errors import InputError

NEVER_MIXED = ("run", "panel", "target", "condition", "protocol", "set")

type By = str | Sequence[str] | None


def groups(items: pl.DataFrame, by: By, needed: Sequence[str] = (), on: str | None = None) -> list[str]:
    """`by` as a list, once each group is known to be one target's items under one condition."""
    if not isinstance(items, pl.DataFrame):
        raise InputError(f"Expected a polars frame such as `results.outcomes`, and got {type(items).__name__}.")
    names = list(dict.fromkeys([by] if isinstance(by, str) else by or ()))
    keys = [*names, on] if on else names
    if on in names:
        raise InputError(f"`{on}` stands in both `on` and `by`. Take it out of `by`.")
    if missing := [name for name in (*keys, "seed", "variation", *needed) if name not in items.columns]:
        raise InputError(f"These rows have no column {missing[0]!r}. They have {', '.join(items.columns)}.")
    for name in (name for name in NEVER_MIXED if name in items.columns and name not in keys):
        if items[name].eq_missing(items[name].head(1)).all():
            continue
        # The two sides of a contrast may differ in target or run, but two protocols measure different things.
        apart = names if name in ("protocol", "set") else keys
        seen = items.select(*apart, name).unique()
        if len(seen) > (seen.n_unique(apart) if apart else 1):
            values = seen[name].unique().sort().to_list()
            raise InputError(
                f"These rows mix several values of `{name}`: {', '.join(map(str, values[:6]))}. Choose one, as in "
                f"`.filter({name}={values[-1]!r})`, or add {name!r} to `by`."
            )
    return names


def weight_of(items: pl.DataFrame, weight: float | None = None) -> float:
    """λ: as given, else that of the results which the rows came from, else the paper's."""
    if weight is None and "refusal_weight" in items.columns:
        if items["refusal_weight"].min() != items["refusal_weight"].max():
            raise InputError("These rows come from results with different λ. Give one, as in `weight=0.5`.")
        weight = items["refusal_weight"].first()  # type: ignore[assignment]
    return Settings.of(weight=weight).weight


def with_source(figures: pl.DataFrame, items: pl.DataFrame) -> pl.DataFrame:
    """Simulated figures say so wherever they show."""
    if "source" in items.columns and "source" not in figures.columns and (items["source"] == "simulated").any():
        return figures.with_columns(source=pl.lit("simulated"))
    return figures
