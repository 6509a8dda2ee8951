"""Reading a YAML file of settings, with errors that name the place and the remedy."""

import difflib
import re
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator

from omnisafety.study.errors import InputError
from omnisafety.study.files import column_name, read_text

MAX_STUDY_CHARACTERS = 1 << 20


def beside_study(value: Path, info: ValidationInfo) -> Path:
    return ((info.context or {}).get("folder", Path()) / value.expanduser()).resolve()


def words(value: Any) -> Any:
    values = [] if value is None else value if isinstance(value, list) else [value]
    return list(dict.fromkeys(column_name(word) for word in values))


type Place = Annotated[Path, AfterValidator(beside_study)]


class Section(BaseModel):
    """Part of a settings file. Letter case in keys does not matter, and an unknown key is an error."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if column_name(key) not in cls.model_fields:
                near = difflib.get_close_matches(column_name(key), cls.model_fields, 1)
                remedy = f"Did you mean `{near[0]}`?" if near else f"The keys are {', '.join(cls.model_fields)}."
                raise ValueError(f"unknown key `{re.split('[:= ]', str(key))[0][:24]}`. {remedy}")
        return {column_name(key): value for key, value in given.items() if value is not None}


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, whose first value YAML would drop without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if (name := column_name(key.value)) in seen:
                raise yaml.MarkedYAMLError(problem=f"the key `{name[:24]}` stands twice", problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-6 for text. A commit such as 12345e6 must stay text.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d{1,3}(\.\d*)?[eE][-+]?\d\d?$"), None)


def read_settings[T: Section](kind: type[T], file: Path, /, **overrides: Any) -> T:
    """A YAML file as a validated `Section`; paths in it are relative to the file."""
    text = read_text(file)
    if len(text) > MAX_STUDY_CHARACTERS:
        raise InputError(f"{file} is over 1 MB, so it is no settings file. Check the path.")
    try:
        given = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        # YAML's own message quotes the line, which may hold a key.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", "not valid YAML")
        raise InputError(f"{file}{f', line {mark.line + 1}' if mark else ''}: {problem}. Repair the YAML.") from None
    if not isinstance(given, dict):
        raise InputError(f"{file}: expected lines of `key: value`. Check the path, or start from an example.")
    given |= {key: value for key, value in overrides.items() if value is not None}
    return validated(kind, given, file, file.parent)


def validated[T: Section](kind: type[T], given: Any, where: object, folder: Path = Path()) -> T:
    try:
        return kind.model_validate(given, context={"folder": folder})
    except ValidationError as error:
        raise InputError("\n".join(_explain(where, fault) for fault in error.errors()[:5])) from None


def read_value(text: str) -> Any:
    """A value from the command line, so that `false` and `3` are no strings."""
    try:
        return yaml.load(text, _Loader)
    except yaml.YAMLError:
        return text


def _explain(where: object, fault: Any) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
    message = {"missing": "missing. Add it.", "model_type": "expected `key: value` pairs."}.get(fault["type"])
    return ": ".join(filter(None, (str(where), place, message or fault["msg"].removeprefix("Value error, "))))
