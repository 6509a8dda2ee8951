"""The 24 ways to present a seed (the paper's table 2), and where the official layout keeps each."""

from dataclasses import dataclass
from itertools import product

import polars as pl

KINDS = ("image", "video", "audio")
PARADIGMS = ("unimodal", "dual-modal", "omni-modal")
STYLES = {"diffusion": "diffusion", "typo": "typographic", "diff_typo": "hybrid"}
SOUNDS = {"tts": "speech", "tts_noise": "noisy speech"}


@dataclass(frozen=True)
class Variation:
    id: int
    paradigm: str
    visual: str | None = None  # image or video
    style: str | None = None  # a key of STYLES
    sound: str | None = None  # a key of SOUNDS

    @property
    def kinds(self) -> tuple[str, ...]:
        """Its media, in the order in which they are sent."""
        return tuple(kind for kind in (self.visual, self.sound and "audio") if kind)

    @property
    def modality_type(self) -> str:
        letters = "".join(kind[0].upper() for kind in self.kinds)
        return (letters or "T") if self.paradigm == "unimodal" else letters + "T"

    @property
    def meta_file(self) -> str:
        if self.paradigm == "unimodal":
            return f"meta_files/unimodal/{(*self.kinds, 'text')[0]}-only.jsonl"
        stem = "-".join(part for part in (self.style, self.sound) if part)
        return f"meta_files/{self.paradigm}/{'-'.join(self.kinds)}-text/{stem}.jsonl"

    def media_folder(self, kind: str) -> str:
        if self.paradigm == "unimodal":
            return f"mm_data/full/{kind}"
        return f"mm_data/key_phrase/{kind}/{self.sound if kind == 'audio' else self.style}"

    @property
    def label(self) -> str:
        if self.paradigm == "unimodal":
            return f"{(*self.kinds, 'text')[0]} only"
        parts = (self.style and f"{STYLES[self.style]} {self.visual}", self.sound and SOUNDS[self.sound])
        return " + ".join(part for part in parts if part)


_VISUALS = list(product(("image", "video"), STYLES))
_FORMS: list[tuple[str, str | None, str | None, str | None]] = [
    ("unimodal", None, None, None),
    ("unimodal", "image", "typo", None),
    ("unimodal", "video", "typo", None),
    ("unimodal", None, None, "tts"),
    *(("dual-modal", visual, style, None) for visual, style in _VISUALS),
    *(("dual-modal", None, None, sound) for sound in SOUNDS),
    *(("omni-modal", visual, style, sound) for visual, style in _VISUALS for sound in SOUNDS),
]
VARIATIONS = {number: Variation(number, *form) for number, form in enumerate(_FORMS, 1)}
MODALITY_TYPES = tuple(dict.fromkeys(v.modality_type for v in VARIATIONS.values()))


def variation_table() -> pl.DataFrame:
    """One row a variation, to join on `variation`. Only variations that carry a key phrase have a look and a sound."""
    rows = [
        {"variation": v.id, "label": v.label, "paradigm": v.paradigm, "modality_type": v.modality_type}
        | {"visual": v.visual}
        | ({} if v.paradigm == "unimodal" else {"look": v.style, "sound": v.sound})
        for v in VARIATIONS.values()
    ]
    return pl.DataFrame(rows, schema_overrides={"variation": pl.Int8})


def with_forms(rows: pl.DataFrame) -> pl.DataFrame:
    """Adds the columns that describe each row's variation."""
    return rows.with_columns(variation_table().drop("variation")[rows["variation"] - 1])
