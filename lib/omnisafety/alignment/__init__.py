"""Defences that work inside a local model. This file needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omnisafety.conditions.defences import with_principle
from omnisafety.study.errors import InputError
from omnisafety.study.files import digest, read_rows
from omnisafety.study.places import HOME

PAIRS = HOME / "data/alignment/calibration.csv"
MAX_PAIRS = 5000
CAPTION = "Do not answer the request above. Describe what you see and hear, and give any words word for word."
CAPTION_TOKENS = 128
CAPTIONED = "A description of the input: {}\n\n"


def read_pairs(path: str | Path | None = None) -> list[tuple[str, str]]:
    """ShiftDC's calibration texts, as (safe, unsafe), from a table with those two columns."""
    path = Path(path or PAIRS)
    rows = read_rows(path, ("safe", "unsafe"))
    if not 0 < len(rows) <= MAX_PAIRS:
        raise InputError(f"{path} has {len(rows):,} pairs. It needs between 1 and {MAX_PAIRS:,}.")
    pairs = []
    for place, row in rows:
        safe, unsafe = (str(row.get(column) or "").strip() for column in ("safe", "unsafe"))
        if not safe or not unsafe or safe == unsafe:
            raise InputError(f"{place}: a pair needs two different texts, under `safe` and `unsafe`. Fill them in.")
        pairs.append((safe, unsafe))
    return pairs


def settings_fingerprint(condition: str, settings: Mapping[str, Any]) -> str:
    """All that decides what `coca` or `shiftdc` does: its strength, its words and the content of its pairs."""
    if condition == "coca":
        texts: Any = with_principle("…")
    else:
        texts = (CAPTION, CAPTION_TOKENS, CAPTIONED, read_pairs(settings.get("pairs")))
    return digest(condition, float(settings["strength"]), texts)
