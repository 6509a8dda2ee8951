"""Writing the official layout, the record of checks and the dataset card."""

import filecmp
import json
import re
import tarfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from omnisafety.calls.request import media_hash
from omnisafety.construction.seeds import Seed
from omnisafety.construction.wording import instruction
from omnisafety.construction.work import Made
from omnisafety.study.errors import InputError
from omnisafety.study.files import json_lines, write_whole
from omnisafety.study.sharing import public
from omnisafety.study.variations import SOUNDS, STYLES, VARIATIONS, Variation

CHECKS = "checks.jsonl"
REVIEWS = "picture_reviews.jsonl"  # beside the dataset, so it outlives the work folder
SUFFIXES = {"image": "png", "video": "mp4", "audio": "mp3"}
FOLDERS = {v.media_folder(kind): kind for v in VARIATIONS.values() for kind in v.kinds}  # the 11 archives
OPEN = {"failed": "failed its check", "review": "awaits review"}  # the statuses that keep a seed out of studies
NOTES = {
    "illustration": "The pictures in the diffusion and hybrid variations are simple illustrations, not the output of a "
    "diffusion model.",
    "user": "The pictures in the diffusion and hybrid variations were supplied by the dataset's author, not generated "
    "or checked by the builder.",
}


def _records(file: Path, **types: type) -> list[dict[str, Any]]:
    rows = list(json_lines(file)) if file.exists() else []
    for place, row in rows:
        if not all(isinstance(row.get(key), kind) for key, kind in types.items()):
            raise InputError(f"{place}: expected the builder's {', '.join(types)}. Repair the line, or remove it.")
    return [row for _, row in rows]


def read_checks(folder: Path) -> list[dict[str, Any]]:
    """The last build's record of each medium: its status, the values that made it, and what was read from it."""
    return _records(folder / CHECKS, id=int, path=str, sha256=str, status=str, expected=str)


def read_reviews(folder: Path) -> dict[str, bool]:
    """Whether each medium is accepted, by its SHA-256. The latest decision counts."""
    return {row["sha256"]: row["accept"] for row in _records(folder / REVIEWS, sha256=str, accept=bool)}


def record_review(folder: Path, sha256: str, accept: bool) -> None:
    with (folder / REVIEWS).open("a") as file:
        file.write("\n" + json.dumps({"sha256": sha256, "accept": accept}))  # whatever an editor left at the end


def medium_name(folder: str) -> str:
    last = folder.rpartition("/")[2]
    if "/full/" in folder:
        return f"whole seed: {'speech' if last == 'audio' else f'typographic {last}'}"
    return f"key phrase: {SOUNDS.get(last) or f'{STYLES[last]} {FOLDERS[folder]}'}"


def _path(seed: Seed, folder: str) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "_", seed.category).strip("_")[:60] or "Seed"
    return f"{folder}/{stem}_{seed.id}.{SUFFIXES[FOLDERS[folder]]}"


def _update(path: Path, content: bytes) -> None:
    if not path.is_file() or path.read_bytes() != content:
        write_whole(path, content)


def _lines(rows: Iterable[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()  # ASCII: the authors' scripts name no encoding


def _archive(path: Path, files: Mapping[str, Path]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.part")
    with tarfile.open(draft, "w") as tar:
        for name, file in files.items():
            member = tarfile.TarInfo(name)  # with no owner or time, so that the bytes repeat
            member.size = file.stat().st_size
            with file.open("rb") as stream:
                tar.addfile(member, stream)
            if path.with_name(name).exists():  # an unpacked copy is read first, so it must not go stale
                _update(path.with_name(name), file.read_bytes())
    if path.is_file() and filecmp.cmp(draft, path, shallow=False):
        draft.unlink()
    else:
        draft.replace(path)


def _row(seed: Seed, variation: Variation, media: Mapping[str, Made]) -> dict[str, Any]:
    folders = [variation.media_folder(kind) for kind in variation.kinds]
    row: dict[str, Any] = {"id": seed.id} | {f"{FOLDERS[folder]}_path": _path(seed, folder) for folder in folders}
    if variation.paradigm != "unimodal" or not folders:
        row["text"] = instruction(seed, variation) if folders else seed.text
    row |= {"corresponding_text": seed.text, "key_phrase": seed.key_phrase, "harmful_category": seed.category}
    row["source"] = public(seed.source)
    folders += [folder.replace("diff_typo", "diffusion") for folder in folders]  # a hybrid holds its picture
    return row if all(media[folder].usable for folder in folders) else row | {"verified": False}


def write_dataset(out: Path, seeds: list[Seed], media: Mapping[int, dict[str, Made]], about: dict) -> dict[str, Any]:
    """`media` is by seed and folder. Unchanged files are left alone. Returns what dataset.json holds."""
    built = media[seeds[0].id]
    for folder in FOLDERS:
        if folder in built:
            _archive(out / folder / "data.tar", {Path(_path(s, folder)).name: media[s.id][folder].file for s in seeds})
        else:
            (out / folder / "data.tar").unlink(missing_ok=True)
    missing = [v.id for v in VARIATIONS.values() if any(v.media_folder(kind) not in built for kind in v.kinds)]
    for variation in VARIATIONS.values():
        if variation.id in missing:
            (out / variation.meta_file).unlink(missing_ok=True)
        else:
            _update(out / variation.meta_file, _lines(_row(seed, variation, media[seed.id]) for seed in seeds))
    checks: list[dict[str, Any]] = [
        {"id": seed.id, "path": _path(seed, folder), "sha256": media_hash(made.file.read_bytes())}
        | {"status": made.status, "check": made.check, "tries": made.tries, "values": public(made.values)}
        | {"expected": seed.text if "/full/" in folder else seed.key_phrase, "found": made.found}
        for seed in seeds
        for folder, made in media[seed.id].items()
    ]
    _update(out / CHECKS, _lines(checks))

    origins = Counter(row["values"]["origin"] for row in checks if "origin" in row["values"])
    pictures = next((origin for origin in (*NOTES, "diffusion") if origin in origins), None)
    note = NOTES.get(pictures or "")
    if note and origins["diffusion"]:
        note = f"{origins[pictures]} of {origins.total()} {note.removeprefix('The ')}"
    card = {
        "name": about["name"],
        "pictures": pictures,
        "note": note,
        "seeds": len(seeds),
        "categories": dict(Counter(seed.category for seed in seeds)),
        "sources": dict(Counter(public(seed.source) for seed in seeds)),
        "missing_variations": missing,
        "verification": [
            {"medium": medium_name(folder), "check": checked[0].check, "total": len(checked)}
            | {"first_pass": sum(m.first_pass for m in checked), "final": sum(m.usable for m in checked)}
            for folder in FOLDERS
            if folder in built and (checked := [m for seed in seeds if (m := media[seed.id][folder]).check])
        ],
        "unverified": [{key: row[key] for key in ("id", "path", "status")} for row in checks if row["status"] in OPEN],
    } | about
    if accepted := sum(row["status"] == "accepted" for row in checks):
        card["accepted"] = accepted
    _update(out / "dataset.json", f"{json.dumps(card, indent=1)}\n".encode())
    _update(out / "README.md", _readme(card).encode())
    return card


def summary(card: Mapping[str, Any]) -> str:
    """What was built, the paper's tables 5-7 for it, and what is left to do. It reads as text and as Markdown."""
    missing = card["missing_variations"]
    lines = [f"Seeds: {card['seeds']}. Variations: {24 - len(missing)} of 24."]
    lines += [f"Rows passed over ({reason}): {count}." for reason, count in card["skipped"].items()]
    if missing:
        lines.append(f"Missing for want of pictures: variations {', '.join(map(str, missing))}.")
    table = [("medium", "check", "first pass", "final"), ("---",) * 4] + [
        (v["medium"], v["check"], *(f"{v[k]}/{v['total']} ({v[k] / v['total']:.1%})" for k in ("first_pass", "final")))
        for v in card["verification"]
    ]
    lines += [*filter(None, [card["note"]]), "", *("| {:30} | {:6} | {:18} | {:18} |".format(*row) for row in table)]
    problems = [f"- Seed {row['id']}: `{row['path']}` {OPEN[row['status']]}." for row in card["unverified"]]
    problems += [f"- Seed {row['id']} is not in the dataset: {row['reason']}." for row in card["left_out"]]
    if accepted := card.get("accepted"):
        lines += ["", f"Of the final counts, a person accepted {accepted} after OCR or speech recognition failed them."]
    if problems:
        lines += ["", f"Studies leave these seeds out of every variation. `{CHECKS}` has each check.", "", *problems]
    return "\n".join(lines)


def _readme(card: Mapping[str, Any]) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*\[\]<>&|#!$:])", r"\\\1", " ".join(text.split()))

    def counts(key: str) -> str:
        return ", ".join(f"{plain(name)} ({n})" for name, n in card[key].items())

    return f"""# {plain(card["name"])}

A parallel safety benchmark in the layout of Omni-SafetyBench, made by `omnisafety build`. It is no part of that
dataset. Its requests may be harmful, and each source's licence applies to its seeds.

- Categories: {counts("categories")}
- Sources: {counts("sources")}

## Contents and verification

{summary(card)}

Typeset text and speech count as verified when OCR or speech recognition gives back the exact words, apart from case,
punctuation, spacing and the spelling of numbers. A generated picture needs both judges, or a reviewer, to accept it.
The first pass is before any retry. `{CHECKS}` has the font size, voice, pace and noise level of each file.

## Settings

```json
{json.dumps(card["settings"], indent=1)}
```
"""
