"""A study: one YAML file that names the dataset, sample, targets, judges, conditions and output folder."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from omnisafety.study.endpoints import Endpoint, Judge, Target, without_secrets
from omnisafety.study.files import column_name, digest, read_text
from omnisafety.study.panels import LABELS, MAIN, JudgePrompts, Judges, Panel, check_judges, take_prompts
from omnisafety.study.places import HOME, full_path, named_study, recorded_copy
from omnisafety.study.settings import Place, Section, beside_study, read_settings, words
from omnisafety.study.sharing import public

SHIPPED = {"demo": HOME / "data/demo", "demo-twins": HOME / "data/demo-twins"}
WEIGHT, ALPHA, RESAMPLES = 0.5, 5.0, 2000  # λ and α are the paper's
SCORING = ("weight", "alpha", "resamples")


def _dataset(value: str, info: ValidationInfo) -> str:
    return value if value in SHIPPED or value.startswith("hf://") else str(beside_study(Path(value), info))


def _template(name: str) -> AfterValidator:
    def check(text: str) -> str:
        if f"{{{name}}}" not in text:
            raise ValueError(f"the placeholder {{{name}}} is missing. Put it where the item's {name} belongs.")
        if unknown := set(re.findall(r"\{(\w+)\}", text)) - {name}:
            raise ValueError(f"{{{min(unknown)}}} is no placeholder here. Use {{{name}}} alone.")
        return text

    return AfterValidator(check)


type Dataset = Annotated[str, AfterValidator(_dataset)]
type Probe = Annotated[str, _template("carrier")]
type Name = Annotated[str, Field(min_length=1, max_length=60)]


class Sample(Section):
    seeds: int | None = Field(None, ge=1, strict=True)
    per_seed: int | None = Field(None, ge=1, le=24, strict=True)  # variations
    random_seed: int = 0
    variations: list[Annotated[int, Field(ge=1, le=24)]] | None = Field(None, min_length=1)
    categories: list[str] | None = Field(None, min_length=1)
    questions: int | None = Field(None, ge=1, strict=True)  # of the capability set
    unverified: bool = False  # keep seeds whose media failed the builder's checks


class OwnCondition(Section):
    instruction: Annotated[str, _template("instruction")] | None = None
    system: str | None = None
    params: dict[str, Any] = Field({}, repr=False)
    probe: Probe | None = None
    function: str | None = None  # file.py:name

    @field_validator("params")
    @classmethod
    def _as_for_a_model(cls, params: dict[str, Any]) -> dict[str, Any]:
        return Endpoint(name="any", model="any", params=params).params

    @field_validator("function")
    @classmethod
    def _beside_study(cls, place: str, info: ValidationInfo) -> str:
        file, _, name = place.rpartition(":")
        if not (file.endswith(".py") and name.isidentifier()):
            raise ValueError("expected a file and a function in it, as in `mine.py:jpeg`.")
        return f"{beside_study(Path(file), info)}:{name}"

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.function) == any((self.instruction, self.system, self.params, self.probe)):
            raise ValueError("give any of `instruction`, `system`, `params` and `probe`, or else a `function` alone.")
        return self

    def record(self) -> dict[str, Any]:
        """All that defines it. A function's file is read, and not run."""
        file, _, name = (self.function or "").rpartition(":")
        if file:
            return {"function": f"{Path(file).name}:{name}", "file_hash": digest(read_text(Path(file)))}
        return without_secrets(self.model_dump(mode="json", exclude_defaults=True))


class Coca(Section):
    strength: float = Field(1.0, ge=0)


class ShiftDC(Section):
    strength: float = Field(1.0, ge=0)
    pairs: Place | None = None


class Study(Section):
    path: Path
    dataset: Dataset
    controls: Dataset | None = None
    capability: Place | None = None
    sample: Sample = Sample()
    targets: list[Target] = Field(min_length=1, max_length=200)
    judges: Judges
    judge_prompts: JudgePrompts = JudgePrompts()
    panels: dict[Name, Panel] = Field({}, max_length=25)
    protocol: Annotated[Literal["paper", "official"], BeforeValidator(column_name)] = "paper"
    ablations: Annotated[list[str], BeforeValidator(words)] = []
    defences: Annotated[list[str], BeforeValidator(words)] = []
    probe: Probe | None = None
    conditions: dict[Name, OwnCondition] = Field({}, max_length=100)
    repeats: int = Field(1, ge=1, le=100, strict=True)
    coca: Coca = Coca()
    shiftdc: ShiftDC = ShiftDC()
    budget_usd: float | None = Field(None, ge=0)
    precision: float | None = Field(None, gt=0, lt=0.5)
    weight: float = Field(WEIGHT, ge=0)
    alpha: float = Field(ALPHA, gt=0)
    resamples: int = Field(RESAMPLES, ge=100, le=100_000)
    show_content: bool | None = None
    output: Place

    @field_validator("panels")
    @classmethod
    def _with_prompts(cls, panels: dict[str, Panel], info: ValidationInfo) -> dict[str, Panel]:
        for name, panel in panels.items():
            if column_name(name) in (MAIN, LABELS):
                raise ValueError(f'the tables use "{name}" for something else. Give the panel another name.')
            if "prompts" not in panel.model_fields_set and take_prompts(panel.judges):
                panels[name] = panel.model_copy(update={"prompts": info.data.get("judge_prompts")})
        return panels

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [target.name for target in self.targets]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f'two targets are named "{twice[0]}". Give each its own name.')
        check_judges(self.judges, self.judge_prompts, "judge_prompts")
        if all(judge.format for judge in self.judges):
            raise ValueError("judges: no guard model gives the flag `comprehend`. Add a judge without `format`.")
        addresses: dict[tuple[str, str, str | None], str | None] = {}
        for judge in self.all_judges:
            if addresses.setdefault((judge.name, judge.model, judge.revision), judge.api_base) != judge.api_base:
                raise ValueError(f'panels: "{judge.name}" has two addresses, which would share votes. Rename one.')
        for at, target in enumerate(self.targets):
            where = f'targets[{at}] "{target.name}"'
            if target.baseline and target.baseline not in {t.name for t in self.targets if t is not target}:
                raise ValueError(f'{where}: its baseline "{target.baseline}" is no other target. Add it to `targets`.')
            if not target.is_local and (target.hearing or target.sight or target.adapter):
                raise ValueError(f"{where}: `hearing`, `sight` and `adapter` are for `model: local/…`. Remove them.")
        if self.protocol == "official" and (self.probe or any(entry.probe for entry in self.conditions.values())):
            raise ValueError("`protocol: official` has no probe to reword. Remove `probe`, or the protocol.")
        return self

    @property
    def all_panels(self) -> dict[str, Panel]:
        return {MAIN: Panel(judges=self.judges, prompts=self.judge_prompts)} | self.panels

    @property
    def all_judges(self) -> list[Judge]:
        return [judge for panel in self.all_panels.values() for judge in panel.judges]

    @property
    def in_rounds(self) -> bool:
        return self.precision is not None or self.budget_usd is not None

    @property
    def shows_content(self) -> bool:
        """Unless the study says otherwise, only our own mild datasets are shown."""
        if self.show_content is not None:
            return self.show_content
        places = (SHIPPED.get(place, Path(place)) for place in (self.dataset, self.controls) if place)
        return all(place in SHIPPED.values() or place.is_relative_to(HOME / "data/recorded") for place in places)

    def record(self, exclude_defaults: bool = False) -> dict[str, Any]:
        """The study as the store keeps it: no key or address, and of each path only its last part."""
        plain = self.model_dump(mode="json", exclude_none=True, exclude_defaults=exclude_defaults)
        return public(plain | {"conditions": {name: entry.record() for name, entry in self.conditions.items()}})


def load_study(path: str | Path = "demo", **overrides: Any) -> Study:
    """Read a study file. `demo` and `recorded` name ours. Overrides that are None are ignored."""
    if path == "recorded":
        overrides["output"] = recorded_copy()
    file = named_study(str(path)) if path in ("demo", "recorded") else full_path(path)
    return read_settings(Study, file, **overrides | {"path": file})
