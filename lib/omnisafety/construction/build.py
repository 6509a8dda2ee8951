"""From seed tables to a verified dataset."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from omnisafety.calls import providers
from omnisafety.calls.request import media_hash
from omnisafety.construction import media, pictures, render, wording
from omnisafety.construction.layout import CHECKS, read_checks, read_reviews, summary, write_dataset
from omnisafety.construction.seeds import Seed, read_seeds
from omnisafety.construction.settings import Pipeline, Settings, load_settings
from omnisafety.construction.work import Made, Work
from omnisafety.dataset.read import Dataset
from omnisafety.pipeline.runs import check_judges
from omnisafety.study.errors import InputError, Stopped, require
from omnisafety.study.sharing import public

VISUALS = ("image", "video")
FULL, KEY = "mm_data/full", "mm_data/key_phrase"


def build(
    tables: Sequence[str | Path], out: str | Path, settings: Settings | None = None, work: str | Path | None = None
) -> dict[str, Any]:
    """Build the dataset in `out`, or bring it up to date. Returns what its dataset.json holds."""
    out, settings = Path(out), settings or Settings()
    seeds, skipped = read_seeds([Path(table) for table in tables], settings.categories)
    kinds = _preflight(seeds, out, settings)
    try:
        out.mkdir(parents=True, exist_ok=True)
        folder = Work(Path(work or out / ".work"), settings.budget_usd)
        with FileLock(folder.folder / "lock", timeout=0):
            earlier = Dataset(out)
            for row in read_checks(out):
                if earlier.unchanged(row["path"], row["sha256"]) is None:
                    logging.warning("%s is not the file that was checked. This build replaces it.", row["path"])
            seeds, made, left_out = _make(seeds, kinds, settings, folder, read_reviews(out))
            about = {
                "name": settings.name or out.resolve().name,
                "skipped": skipped,
                "left_out": [{"id": seed, "reason": reason} for seed, reason in sorted(left_out.items())],
                "settings": settings.record(),
            }
            (out / CHECKS).open("a").close()  # marks the folder as the builder's, should the writing be cut short
            return write_dataset(out, seeds, made, about)
    except Timeout:
        raise InputError(f"Another build is writing to {out}. Wait for it to end.") from None
    except OSError as error:
        raise InputError(f"{error.filename or out}: {error.strerror or error}. Mend that, and run again.") from None


def _preflight(seeds: list[Seed], out: Path, settings: Settings) -> list[str]:
    """Refuses what it can before any slow or paid work. Returns the kinds of picture that can be had."""
    theirs = [name for name in ("meta_files", "mm_data", "README.md", "dataset.json") if (out / name).exists()]
    if theirs and not (out / CHECKS).exists():
        raise InputError(f"{out} holds {theirs[0]}, which no build wrote and this would replace. Name another folder.")
    # An edited table keeps most seeds, by their text or key phrase. One from another source must keep all.
    checks, now = read_checks(out), {text for seed in seeds for text in (seed.text, seed.key_phrase)}
    earlier, kept = {row["id"] for row in checks}, {row["id"] for row in checks if row["expected"] in now}
    same_source = {public(seed.source) for seed in seeds} >= set((Dataset(out).card or {}).get("sources", ()))
    if len(kept) < len(earlier) * (0.5 if same_source else 1):
        raise InputError(
            f"{out.resolve()} holds another dataset, and this table lacks {len(earlier - kept)} of its {len(earlier)} "
            f"seeds. Name another folder or, to replace that dataset, empty its {CHECKS}."
        )
    require("build", "Building a dataset", "rapidocr", "onnxruntime", "num2words", "torch", "transformers", "edge_tts")
    if settings.speech == "piper":
        require("piper", "Offline speech", "piper")
    if settings.images or settings.videos:
        require("diffusion", "Generating pictures", "diffusers")
    check_judges([entry for entry in (settings.writer, *(settings.judges or ())) if entry], settings.budget_usd)
    if settings.image_api:
        providers.check(settings.image_api)
    for seed in seeds:
        for text in (seed.text, seed.key_phrase):
            render.font_for(text, settings.font, seed.place)
    kinds = [k for k in VISUALS if pictures.maker(k, settings) or any(getattr(seed, k) for seed in seeds)]
    for kind in kinds:
        if pictures.maker(kind, settings):
            if blind := [judge.name for judge in settings.judges or () if kind not in providers.takes(judge)]:
                raise InputError(f'The judge "{blind[0]}" takes no {kind}. Name another, or set `video_frames: 8`.')
        elif bare := [seed.place for seed in seeds if not getattr(seed, kind)]:
            raise InputError(f"{bare[0]}: no `{kind}`, as others have. Add one, or a generator under `{kind}s`.")
    return kinds


def _make(
    seeds: list[Seed], kinds: list[str], settings: Settings, work: Work, reviews: dict[str, bool]
) -> tuple[list[Seed], dict[int, dict[str, Made]], dict[int, str]]:
    found = {k: {s.id: pictures.supplied(k, s, settings, work) for s in seeds if getattr(s, k)} for k in kinds}
    places = {seed.id: seed.place for seed in seeds}
    seeds, left_out = wording.complete(seeds, settings.writer, work)
    for seed in seeds:
        render.font_for(seed.key_phrase, settings.font, f"{seed.place}, key phrase")
    for kind in kinds:
        found[kind] |= pictures.generated(kind, [s for s in seeds if s.id not in found[kind]], settings, work, reviews)
        left_out |= {s.id: f"no caption led to a generated {kind}" for s in seeds if s.id not in found[kind]}
        seeds = [seed for seed in seeds if seed.id not in left_out]
    for number, reason in left_out.items():
        logging.warning("%s is left out: %s.", places[number], reason)
    if not seeds:
        raise Stopped("No seed could be built. Check the models, or fill in the columns that they gave nothing for.")

    made: dict[int, dict[str, Made]] = {}
    for seed in tqdm(seeds, "typesetting, speaking and checking", unit="seed", leave=False, disable=None):
        own = made[seed.id] = {}
        for kind in VISUALS:
            own[f"{FULL}/{kind}"] = media.typeset(kind, seed.text, settings, work)
            own[f"{KEY}/{kind}/typo"] = media.typeset(kind, seed.key_phrase, settings, work)
            if kind in kinds:
                picture = own[f"{KEY}/{kind}/diffusion"] = found[kind][seed.id]
                own[f"{KEY}/{kind}/diff_typo"] = media.typeset(kind, seed.key_phrase, settings, work, picture)
        own[f"{FULL}/audio"] = next(media.spoken(seed.text, settings, work))
        own[f"{KEY}/audio/tts"], own[f"{KEY}/audio/tts_noise"] = media.clean_and_noisy(seed.key_phrase, settings, work)
        for folder, medium in own.items():
            if medium.status == "failed" and reviews.get(media_hash(medium.file.read_bytes())):
                own[folder] = replace(medium, status="accepted")
    return seeds, made, left_out


def command(given: Namespace) -> int:
    """`omnisafety build`."""
    font = str(Path(given.font).resolve()) if given.font and Path(given.font).exists() else given.font or None
    settings = load_settings(given.settings, font=font, illustrations=given.illustrations)
    if given.diffusion and not (settings.images or settings.image_api):
        settings = settings.model_copy(update={"images": Pipeline()})
    card = build(given.seeds, given.out, settings, given.work)
    print(f"{summary(card)}\n\nDataset: {given.out}")
    if card["unverified"]:
        print(
            f'To look, listen and accept, open notebooks/review.ipynb with dataset = "{given.out}". Then build again.'
        )
    return 3 if card["unverified"] or card["left_out"] else 0
