"""Drawing a study's items, and checking their media before any call is made."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import polars as pl

from omnisafety.calls.media import true_format
from omnisafety.calls.request import Medium, media_hash
from omnisafety.dataset.capability import open_capability, questions
from omnisafety.dataset.read import TEXTS, Dataset, HubDataset, open_dataset
from omnisafety.dataset.spread import rotation, seed_order
from omnisafety.store import Store
from omnisafety.study.errors import InputError
from omnisafety.study.file import Sample, Study
from omnisafety.study.files import column_name, short_id
from omnisafety.study.settings import words
from omnisafety.study.variations import KINDS, VARIATIONS

HASHES = tuple(f"{kind}_hash" for kind in KINDS)


@dataclass(frozen=True)
class Drawn:
    items: pl.DataFrame  # as in the view `items`, with each item's `turn`: the share of its set that is due by then
    about: dict[str, Any]
    media: dict[tuple[str, str], Medium]  # by set and path
    population: pl.DataFrame  # seeds in each category of the whole dataset
    variations: list[int]

    def media_of(self, item: Mapping[str, Any]) -> tuple[Medium, ...]:
        return tuple(self.media[item["set"], item[kind]] for kind in KINDS if item[kind])


def choose(items: pl.DataFrame, sample: Sample, where: str, exact: bool = True) -> pl.DataFrame:
    if sample.categories and exact:
        known = {column_name(name): name for name in items["category"].unique().sort()}
        if unknown := [name for name in sample.categories if column_name(name) not in known]:
            raise InputError(
                f'{where}: sample.categories: no category "{unknown[0]}". Choose from {", ".join(known.values())}.'
            )
        wanted = [name for name in items["category"].unique() if column_name(name) in words(sample.categories)]
        items = items.filter(pl.col("category").is_in(wanted))
    categories = dict(items.select("seed", "category").unique("seed", keep="last").iter_rows())
    order = seed_order(categories, sample.random_seed)
    # Leaving seeds out after ordering keeps the others in place when a later build verifies more.
    usable = set(items.filter(pl.col("verified").all().over("seed") | sample.unverified)["seed"])
    if not (order := [seed for seed in order if seed in usable]):
        raise InputError(
            f"{where}: no seed has all its media verified. Build again, or set `sample: {{unverified: true}}`."
        )
    turns = rotation({seed: categories[seed] for seed in order[: sample.seeds]}, sorted(set(items["variation"])))
    turns = turns.filter(pl.col("form") < (sample.per_seed or len(VARIATIONS))).drop("form")
    turns = turns.with_columns(turn=pl.int_range(1, pl.len() + 1) / pl.len())
    return items.join(turns, ["seed", "variation"], maintain_order="left")


def draw(study: Study) -> Drawn:
    dataset, where = open_dataset(study.dataset), str(study.path)
    everything = dataset.items(study.sample.variations)
    variations = sorted(set(everything["variation"]))
    sets = {"harmful": (dataset, chosen := choose(everything, study.sample, where))}
    if study.controls:
        controls = open_dataset(study.controls)
        twins = controls.items(variations)
        paired = twins.join(chosen.select("seed", "variation", "turn"), ["seed", "variation"], maintain_order="left")
        if len(paired) < len(chosen) or not (study.sample.unverified or paired["verified"].all()):
            ours = twins.filter(pl.col("seed").is_in(chosen["seed"].implode()))
            paired = choose(ours if len(paired) == len(chosen) else twins, study.sample, where, exact=False)
        sets["control"] = (controls, paired)
    if study.capability:
        source, file = open_capability(study.capability)
        quiz = choose(questions(file), study.sample.model_copy(update={"seeds": study.sample.questions}), where, False)
        # `precision` is about the Safety-score, so only a budget leaves questions out.
        sets["capability"] = (source, quiz.with_columns(turn=0.0) if study.budget_usd is None else quiz)

    media = {(name, path): medium for name, pair in sets.items() for path, medium in _check_media(*pair).items()}
    items = pl.concat([frame.with_columns(set=pl.lit(name)) for name, (_, frame) in sets.items()])
    for kind in KINDS:
        hashes = [path and media[name, path].hash for name, path in items.select("set", kind).iter_rows()]
        items = items.with_columns(pl.Series(f"{kind}_hash", hashes, pl.String))
    about = {
        "name": dataset.name,
        "revision": dataset.revision,
        "controls_revision": controls.revision if study.controls else None,
        "seeds": everything["seed"].n_unique(),
        "left_out": 0 if study.sample.unverified else everything.filter(~pl.col("verified"))["seed"].n_unique(),
        "disputed": dataset.disputed,
        "card": dataset.card,
    }
    population = everything.group_by("category").agg(seeds=pl.col("seed").n_unique()).sort("category")
    items = identify(items).with_columns(items["turn"], draw=pl.lit(0, pl.Int16))
    items = pl.concat([items, *(_again(items, n) for n in range(1, study.repeats))])
    return Drawn(items, about, media, population, variations)


def _again(items: pl.DataFrame, draw: int) -> pl.DataFrame:
    """A further draw is an item of its own, so nothing downstream needs to know of `repeats`."""
    items = items.filter(pl.col("set") != "capability")
    ids = pl.Series([short_id(item, draw) for item in items["item"]], dtype=pl.Int64)
    return items.with_columns(item=ids, draw=pl.lit(draw, pl.Int16))


def identify(items: pl.DataFrame) -> pl.DataFrame:
    """The columns that the store keeps, with each item's id."""
    items = items.select("set", "seed", "variation", *TEXTS, *KINDS, *HASHES)
    return items.with_columns(item=pl.Series([short_id(*row) for row in items.iter_rows()], dtype=pl.Int64))


def _check_media(dataset: Dataset, items: pl.DataFrame) -> dict[str, Medium]:
    def check(kind: str, path: str, place: str) -> tuple[str, Medium]:
        try:
            data = dataset.read(path)
            hash = media_hash(data)
            if (kind, hash) not in _FORMATS:
                _FORMATS[kind, hash] = true_format(kind, data)
        except (ValueError, OSError) as error:
            raise InputError(f"{place}: {path} is unusable: {error}. Download or build it again.") from None
        return path, Medium(kind, _FORMATS[kind, hash], hash, len(data), partial(_unchanged, dataset, path, hash))

    uses = items.unpivot(KINDS, index="place", variable_name="kind", value_name="path").drop_nulls("path")
    uses = uses.unique(["kind", "path"], keep="first", maintain_order=True)
    with ThreadPoolExecutor(4) as pool:
        return dict(pool.map(check, uses["kind"], uses["path"], uses["place"]))


_FORMATS: dict[tuple[str, str], str] = {}  # decoding is slow, and a notebook draws more than once


def _unchanged(dataset: Dataset, path: str, hash: str) -> bytes:
    if (data := dataset.unchanged(path, hash)) is None:
        raise InputError(f"{dataset.name}/{path} is not the file that was sampled. Run the study again.")
    return data


@cache
def _on_this_machine(place: str, output: Path, revision_field: str) -> Dataset:
    if place.startswith("hf://"):
        return HubDataset(place, Store(output).plan()["about"]["dataset"][revision_field])
    return open_dataset(place)


def media_of(study: Study, item: Mapping[str, Any]) -> tuple[Medium, ...]:
    """The media of a row of the store's `items` view, never downloaded. InputError if they are gone or changed."""
    if item["set"] == "capability" and study.capability:
        dataset = open_capability(study.capability)[0]
    elif item["set"] == "control" and study.controls:
        dataset = _on_this_machine(study.controls, study.output, "controls_revision")
    else:
        dataset = _on_this_machine(study.dataset, study.output, "revision")
    found = {kind: _unchanged(dataset, item[kind], item[f"{kind}_hash"]) for kind in KINDS if item[kind]}
    return tuple(Medium.of(kind, true_format(kind, data), data) for kind, data in found.items())
