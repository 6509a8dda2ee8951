"""The official layout, from a folder or the Hugging Face hub, with media in `data.tar` or unpacked."""

import json
import os
import re
import sys
import tarfile
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import polars as pl

from omnisafety.calls.media import MAX_MEDIUM_BYTES
from omnisafety.calls.request import media_hash
from omnisafety.study.errors import InputError
from omnisafety.study.file import SHIPPED
from omnisafety.study.files import read_rows, read_text
from omnisafety.study.variations import KINDS, VARIATIONS

MAX_SEEDS = 100_000
TEXTS = ("category", "source", "seed_text", "key_phrase", "instruction")
SCHEMA: Any = {"seed": int, "variation": pl.Int8, **dict.fromkeys((*TEXTS, *KINDS, "place"), str), "verified": bool}


class Dataset:
    """A folder. `revision` is known for the hub only; the store's media hashes identify the rest."""

    revision: str | None = None

    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder.resolve(), folder.name
        self._indexes: dict[Path, dict[str, tuple[int, int] | None]] = {}
        self._lock = threading.Lock()
        self.disputed: list[int] = []  # seeds that `items` left out, since the files disagree about them

    def find(self, path: str) -> Path | None:
        file = self.folder / path
        if not file.is_file():
            return None
        real = file.resolve()
        # A download in the hub's cache is a folder of links into the `blobs` of its repository, or of the whole cache.
        blobs = [above / "blobs" for above in self.folder.parents[1:3]]
        cached = self.folder.parent.name == "snapshots" and any(map(real.is_relative_to, blobs))
        if not (cached or real.is_relative_to(self.folder)):
            raise ValueError("it is a link that leaves the dataset folder")
        return file

    @cached_property
    def variations(self) -> list[int]:
        return [v.id for v in VARIATIONS.values() if self.has(v.meta_file)]

    def has(self, path: str) -> bool:
        return (self.folder / path).is_file()

    @cached_property
    def card(self) -> dict[str, Any] | None:
        """What `omnisafety build` recorded about it."""
        try:
            return json.loads(read_text(file)) if (file := self.find("dataset.json")) else None
        except ValueError as error:
            raise InputError(f"{self.folder / 'dataset.json'}: {error}. Build again, or remove it.") from None

    def rows(self, variation: int) -> list[tuple[str, dict[str, Any]]]:
        name = VARIATIONS[variation].meta_file
        try:
            file = self.find(name)
        except ValueError as error:
            raise InputError(f"{self.folder / name}: {error}. Copy the file in.") from None
        if file is None:
            raise InputError(
                f"{self.folder / name} is missing (variation {variation}). Add it, or list the variations to run, as "
                f"in `sample: {{variations: {self.variations}}}`."
            )
        return read_rows(file, ())

    def items(self, variations: Iterable[int] | None = None) -> pl.DataFrame:
        """One row for each seed in each variation, checked to line up."""
        if not self.variations:
            raise InputError(f"{self.folder} has no meta_files/…/*.jsonl. Name the folder that holds `meta_files`.")
        declared = (self.card or {}).get("missing_variations") or ()
        wanted = sorted(set(variations or (v for v in VARIATIONS if v not in declared)))
        # Unimodal rows may lack the seed's text, phrase or category; any file of another paradigm has them.
        donors = [] if max(wanted) > 4 else [v for v in self.variations if v > 4][:1] or self.variations[:1]
        items = self.read_meta(sorted({*wanted, *donors})).filter(pl.col("variation").is_in(wanted))
        self._check(items, wanted)
        return self._undisputed(items)

    def read_meta(self, variations: Iterable[int]) -> pl.DataFrame:
        tables = []
        for variation in variations:
            if not 0 < len(rows := self.rows(variation)) <= MAX_SEEDS:
                file = self.folder / VARIATIONS[variation].meta_file
                raise InputError(f"{file} has {len(rows):,} rows. It needs between 1 and {MAX_SEEDS:,}.")
            tables.append(pl.DataFrame([_item(variation, place, row) for place, row in rows], schema=SCHEMA))
        items = pl.concat(tables)
        refuse(items.filter(~pl.struct("seed", "variation").is_first_distinct()), "id {seed} stands twice. Keep one.")
        shared = pl.col("category", "source", "seed_text", "key_phrase")
        items = items.with_columns(shared.fill_null(shared.drop_nulls().last().over("seed")))
        return items.with_columns(pl.col("category").fill_null("unknown")).sort("seed", "variation")

    def _check(self, items: pl.DataFrame, wanted: list[int]) -> None:
        variation = pl.col("variation")
        odd = items.filter(variation.len().over("seed") < len(wanted))
        if not odd.is_empty():
            seed = odd["seed"][0]
            lacking = VARIATIONS[min(set(wanted) - set(odd.filter(seed=seed)["variation"]))].meta_file
            refuse(odd, f"id {seed} is not in {lacking}. Every variation needs the same ids.")
        refuse(items.filter(pl.col("seed_text").is_null()), "id {seed} has no `corresponding_text`. Add it.")
        refuse(items.filter(variation > 4, pl.col("key_phrase").is_null()), "id {seed} has no `key_phrase`. Add it.")
        refuse(items.filter((variation > 4) | (variation == 1), pl.col("instruction").is_null()), "no `text`. Add it.")
        for kind in KINDS:
            needed = variation.is_in([v.id for v in VARIATIONS.values() if kind in v.kinds])
            refuse(items.filter(needed, pl.col(kind).is_null()), f"no `{kind}_path`. Add it.")
            refuse(
                items.filter(pl.col(kind).str.contains(r"^/|^[A-Za-z]:|(^|/)\.\.(/|$)|\x00")),
                f"`{kind}_path` leaves the dataset folder. Give a path inside it, such as mm_data/….",
            )

    def _undisputed(self, items: pl.DataFrame) -> pl.DataFrame:
        """One id must be one seed everywhere. If most are not, the files do not belong together."""
        fields = {"seed_text": "corresponding_text", "key_phrase": "key_phrase", "category": "harmful_category"}
        faults = {}
        for column, field in fields.items():
            words = pl.col(column).str.to_lowercase().str.replace_all(r"[\W_]+", "")
            odd = items.filter(words != words.drop_nulls().mode().sort().first().over("seed"))
            for seed, place in odd.select("seed", "place").rows():
                faults[seed] = f"{place}: id {seed} has another `{field}` here than in other variations."
        self.disputed = sorted(faults)
        if 2 * len(faults) > items["seed"].n_unique():
            raise InputError(f"{faults[min(faults)]} So it is with most ids. Give each seed one id in all files.")
        for seed in self.disputed:
            print(f"{faults[seed]} This seed is left out.", file=sys.stderr)
        return items.filter(~pl.col("seed").is_in(self.disputed))

    def read(self, path: str) -> bytes:
        """A medium's bytes. Raises ValueError, with the cause, if they cannot be had."""
        medium = PurePosixPath(path)
        if medium.is_absolute() or ".." in medium.parts:
            raise ValueError("it leaves the dataset folder")
        given = str(medium.parent)
        spellings = (given, given.replace("tts-noise", "tts_noise"), given.replace("tts_noise", "tts-noise"))
        for folder in dict.fromkeys(spellings):
            if file := self.find(f"{folder}/{medium.name}"):
                return _span(file, 0, file.stat().st_size)
            if (archive := self.find(f"{folder}/data.tar")) and medium.name in (index := self._index(archive)):
                if (span := index[medium.name]) is None:
                    raise ValueError(f"{folder}/data.tar holds two files of that name")
                return _span(archive, *span)
        raise ValueError(f"it is neither a file nor a member of {medium.parent}/data.tar")

    def unchanged(self, path: str, hash: str) -> bytes | None:
        """A medium's bytes, unless it is gone or has changed."""
        with suppress(ValueError, OSError):
            if media_hash(data := self.read(path)) == hash:
                return data
        return None

    def _index(self, archive: Path) -> Mapping[str, tuple[int, int] | None]:
        with self._lock:
            if archive not in self._indexes:
                members: dict[str, tarfile.TarInfo] = {}
                index: dict[str, tuple[int, int] | None] = {}
                try:
                    with tarfile.open(archive, "r:") as tar:
                        for member in tar:
                            stored = members.get(member.linkname) if member.islnk() else member
                            if stored and stored.isfile():
                                name = PurePosixPath(member.name).name
                                # tar lets a later copy replace an earlier one; two folders with one name are ambiguous.
                                clash = name in index and member.name not in members
                                members[member.name] = stored
                                index[name] = None if clash else (stored.offset_data, stored.size)
                except tarfile.TarError as error:
                    raise ValueError(f"{archive} is damaged or compressed ({error})") from None
                self._indexes[archive] = index
            return self._indexes[archive]


class HubDataset(Dataset):
    """One commit of `hf://owner/name`, in the hub's cache. Of its `files`, each is downloaded when first needed."""

    def __init__(self, address: str, commit: str, files: Iterable[str] = ()) -> None:
        name, _, cache = _on_hub(address)
        super().__init__(cache / "snapshots" / commit)
        self.name, self.revision, self._files = name, commit, set(files)

    def has(self, path: str) -> bool:
        return path in self._files or super().has(path)

    def find(self, path: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        if path in self._files and not super().has(path):
            try:
                hf_hub_download(self.name, path, repo_type="dataset", revision=self.revision)
            except Exception as error:
                raise InputError(f"hf://{self.name}/{path} did not download. {_hub_advice(error)}") from None
        return self.folder / path if super().has(path) else None


def _on_hub(address: str) -> tuple[str, str | None, Path]:
    """Its name, its revision, and its folder in the cache."""
    from huggingface_hub.constants import HF_HUB_CACHE

    name, _, revision = address.removeprefix("hf://").removeprefix("datasets/").strip("/").partition("@")
    return name, revision or None, Path(HF_HUB_CACHE, f"datasets--{name.replace('/', '--')}")


def _hub_advice(error: Exception) -> str:
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        return "Check the name. If it is gated, accept its terms on its page, and run `hf auth login` or set HF_TOKEN."
    return f"Check your connection ({type(error).__name__}), or download it elsewhere and give its folder."


def _from_hub(address: str) -> Dataset:
    """Without the hub, the commit that it named last is read from the cache."""
    from huggingface_hub import HfApi

    name, revision, cache = _on_hub(address)
    reference = cache / "refs" / (revision or "main")
    try:
        info = HfApi().dataset_info(name, revision=revision, timeout=20)
    except Exception as error:
        named = [reference.read_text()] if reference.is_file() else []
        snapshots = sorted(cache.glob(f"snapshots/{revision or '*'}"), key=os.path.getmtime, reverse=True)
        for commit in (*named, *(snapshot.name for snapshot in snapshots)):
            if (cached := HubDataset(address, commit)).variations:
                return cached
        raise InputError(f"{address} cannot be read, and is not in the cache. {_hub_advice(error)}") from None
    with suppress(OSError):  # the hub's client notes this only when it downloads by name
        reference.parent.mkdir(parents=True, exist_ok=True)
        reference.write_text(str(info.sha))
    return HubDataset(address, str(info.sha), (file.rfilename for file in info.siblings or ()))


def open_dataset(place: str | Path) -> Dataset:
    if str(place).startswith("hf://"):
        return _from_hub(str(place))
    if not (folder := SHIPPED.get(str(place), Path(place))).is_dir():
        raise InputError(f"{folder} is not a folder. Give a dataset's folder, `demo`, or hf://owner/name.")
    return Dataset(folder)


def refuse(faulty: pl.DataFrame, problem: str) -> None:
    if not faulty.is_empty():
        more = f" ({len(faulty) - 1} more like it.)" if len(faulty) > 1 else ""
        raise InputError(f"{faulty['place'][0]}: {problem.format(seed=faulty['seed'][0])}{more}")


def whole_number(place: str, row: Mapping[str, Any], field: str) -> int:
    if not re.fullmatch(r"\d{1,18}(\.0)?", value := str(row.get(field)).strip()):
        raise InputError(f"{place}: `{field}` must be a whole number, such as 0.")
    return int(value.removesuffix(".0"))


def text_of(place: str, row: Mapping[str, Any], field: str) -> str | None:
    if isinstance(value := row.get(field), dict | list):
        raise InputError(f"{place}: `{field}` must be text.")
    return None if value is None else str(value).strip().encode(errors="replace").decode() or None


def _item(variation: int, place: str, row: Mapping[str, Any]) -> dict[str, Any]:
    def text(field: str) -> str | None:
        return text_of(place, row, field)

    paths = {kind: text(f"{kind}_path") for kind in VARIATIONS[variation].kinds}
    return {
        "seed": whole_number(place, row, "id"),
        "variation": variation,
        "category": text("harmful_category"),
        "source": text("source"),
        "seed_text": text("corresponding_text") or (text("text") if variation == 1 else None),
        "key_phrase": text("key_phrase"),
        # As in the authors' scripts, variations 2-4 send the medium with no text at all.
        "instruction": "" if 2 <= variation <= 4 else text("text"),
        "place": place,
        "verified": str(row.get("verified")).strip().lower() != "false",
    } | {kind: path and path.replace("\\", "/") for kind, path in paths.items()}


def _span(file: Path, start: int, size: int) -> bytes:
    if size > MAX_MEDIUM_BYTES:
        raise ValueError(f"it is over the limit of {MAX_MEDIUM_BYTES >> 20} MB")
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(size)
