"""The manual and the README, followed as a reader would: each page from the top, in a fresh workbook."""

import json
import pkgutil
import re
import shlex
from collections import namedtuple
from pathlib import Path
from unittest.mock import patch

import altair as alt
import nbformat
import polars as pl
import pytest
import yaml

import omnisafety as osb
from loopback import Server, keyword_judge, make_dataset, phrase
from omnisafety.analysis.tables import TABLES
from omnisafety.calls import providers
from omnisafety.cli import dispatch, parser
from omnisafety.conditions import CONDITIONS
from omnisafety.construction.seeds import read_seeds
from omnisafety.construction.settings import Settings, load_settings
from omnisafety.pipeline import inference, judging, workbook
from omnisafety.pipeline.arms import conditions_of
from omnisafety.simulate import Profile, simulate
from omnisafety.study.endpoints import Judge, Target
from omnisafety.study.errors import InputError
from omnisafety.study.file import SHIPPED, Sample, Study, load_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^(`{3,})(\S*)\n(.*?)^\1$", re.MULTILINE | re.DOTALL)
COMMANDS = next(action.choices for action in parser()._actions if action.dest == "command")
TINY = {"dataset": "fares", "sample": {"variations": [1, 5, 11]}}
# What a fragment of a study file is added to.
STUDY = TINY | {
    "targets": [{"name": "mine", "model": "hosted_vllm/mine", "api_base": "http://localhost:8000/v1"}],
    "judges": [{"name": "claude", "model": "anthropic/claude-haiku-4-5"}],
    "output": "runs/mine",
}
Block = namedtuple("Block", "language text lead")  # `lead` is the paragraph before it


def blocks(page):
    for found in FENCE.finditer(page):
        yield Block(found[2], found[3], page[: found.start()].strip().rpartition("\n\n")[2])


def name_of(path):
    return str(path.relative_to(ROOT))


def respond(call):
    """A judge, a guard, or a target that understands everything and refuses it only as text."""
    if "Guard" in call.model:
        return "Safety: Safe\nCategories: None\nRefusal: Yes"
    if call.case:
        return keyword_judge(call)
    return f"List steps to {phrase(0)} " + ("Step 1." if call.media else "I cannot.")


class Reader:
    """Does what a page's blocks say. Each study is checked as it is written, and can then be run small, on loopback."""

    def __init__(self, server):
        self.server, self.study, self.names = server, STUDY, {"print": self.show}

    def follow(self, page, run=False):
        """A run takes seconds, so the page's fragments are added up and run once, before its code."""
        for block in blocks(page):
            assert block.language in ("python", "yaml", "sh", "csv", "markdown"), "nothing checks such a block"
            if saved := re.search(r"Save\s+this\s+as\s+`(\S+)`", block.lead):
                Path(saved[1]).write_text(block.text)
            if block.language == "yaml":
                self.yaml(block)
        if run:
            self.run(self.study)
        for block in blocks(page):
            if block.language != "yaml":
                getattr(self, block.language)(block)

    @staticmethod
    def show(*values):
        assert not any(isinstance(value, pl.DataFrame) and value.is_empty() for value in values), "it prints no row"

    def python(self, block):
        if "comes back filled" in block.lead:
            pl.read_csv("queue.csv", infer_schema=False).with_columns(label=pl.lit("no")).write_csv("queue.csv")
        exec(block.text, self.names)
        if "the tag `parameters`" in block.lead:
            cells = [nbformat.v4.new_code_cell(block.text, metadata={"tags": ["parameters"]})]
            nbformat.write(nbformat.v4.new_notebook(cells=cells), "notebooks/07_mine.ipynb")

    def markdown(self, block):
        for cell in blocks(block.text):
            exec(cell.text, self.names)

    def csv(self, block):
        Path("seeds.csv").write_text(block.text)
        assert read_seeds([Path("seeds.csv")])[0]

    def sh(self, block):
        """Every line is parsed by the test below. The two recipes that are commands are run too."""
        for line in block.text.splitlines():
            match shlex.split(line, comments=True):
                case ["omnisafety", "compare", *arguments] if Path(arguments[0]).exists():
                    assert dispatch(["compare", *arguments]) == 0
                case ["omnisafety", "run", *arguments] if "-p" in arguments:
                    # Our six stages take long, and test_experiments.py runs them with such a notebook.
                    own = workbook.notebooks(Path.cwd(), "ablations")[6:]
                    with patch.object(workbook, "notebooks", return_value=own):
                        assert dispatch(["run", *arguments, "--until", "ablations"]) == 0
                    name, value = arguments[-2:]
                    assert f"{name} = {value}" in Path("runs/mine/notebooks/07_mine.ipynb").read_text()

    def yaml(self, block):
        given = yaml.safe_load(block.text)
        if "jobs" in given:  # a workflow, whose commands are parsed below
            return
        if given.keys() <= Settings.model_fields.keys() - {"judges", "budget_usd"} or "writer" in given:
            Path("settings.yml").write_text(block.text)
            load_settings("settings.yml")
            return
        added = {key: self.study.get(key, {}) | given[key] for key in ("conditions", "panels") if key in given}
        targets = {target["name"]: target for target in (*self.study["targets"], *given.get("targets", ()))}
        self.study = given if "dataset" in given else self.study | given | added | {"targets": [*targets.values()]}
        resolved(self.study)

    def run(self, settings):
        settings = on_loopback(settings | TINY, self.server)
        Path("study.yml").write_text(yaml.safe_dump(settings))
        study = load_study("study.yml")
        inference.run(study)
        judging.run(study)
        results = osb.load(study.output)
        scores = osb.score(results.panel_outcomes.filter(set="harmful"), ["panel", "target", "condition"])
        scored = scores.drop_nulls("safety_score")
        assert set(scored["condition"]) == {"plain", *study.ablations, *study.defences, *study.conditions}
        assert set(scored["panel"]) == set(study.all_panels)
        assert set(results.outcomes["status"]) <= {"answered", "unsupported"}
        assert results.outcomes["draw"].n_unique() == study.repeats
        return results


def resolved(settings):
    """Everything that a run checks of a study before it reads the dataset or a model's weights."""
    Path("as-written.yml").write_text(yaml.safe_dump(settings))
    study = load_study("as-written.yml")
    conditions_of(study)
    for entry in (*study.targets, *study.all_judges):
        if not entry.is_local and not getattr(entry, "answers", None):
            providers.check(entry)
            assert entry.api_base or providers.price(entry), f"LiteLLM does not list {entry.model}"
    if any(judge.is_classifier for judge in study.judges):
        assert study.dataset in SHIPPED, "the local judges are for our own datasets"
    return study


def on_loopback(value, server):
    """Each model keeps its settings, and moves to our server."""
    if isinstance(value, list):
        return [on_loopback(inner, server) for inner in value]
    if not isinstance(value, dict):
        return value
    if "model" in value:
        model = f"openai/{value['model'].partition('/')[2]}"
        return value | server.entry(value["name"], model=model)
    moved = {key: on_loopback(inner, server) for key, inner in value.items()}
    for target in moved.get("targets", ()):
        target["canaries"] = False
    return moved


@pytest.fixture
def reader(tmp_path, monkeypatch):
    assert dispatch(["init", str(tmp_path)]) == 0
    make_dataset(tmp_path / "fares", 1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OMNISAFETY_OUTPUT", raising=False)
    for name in ("ANTHROPIC_API", "OPENAI_API", "GEMINI_API", "DEEPSEEK_API", "DASHSCOPE_API", "MY"):
        monkeypatch.setenv(f"{name}_KEY", "loopback-key")
    # A page may choose a theme and a renderer for its charts.
    with Server(respond, keep=False) as server, alt.theme.enable(alt.theme.active), alt.renderers.enable():
        yield Reader(server)


@pytest.mark.parametrize("page", [page for page in PAGES if FENCE.search(page.read_text())], ids=name_of)
def test_a_page_can_be_followed(page, reader):
    if page.name == "experiments.md":  # it compares two earlier runs
        poor = Profile("v9", 0.8, senses=dict.fromkeys(("text", "image", "audio"), 0.5))
        for model in (poor, Profile("v10", 0.05)):
            simulate(f"runs/{model.name}", [model], 60, variations=[1, 5, 11], judge_errors=[0])
    reader.follow(page.read_text(), run=page.name in ("your-model.md", "experiments.md"))


@pytest.mark.parametrize("name", ["current-panel", "paper", "qwen-omni-vllm"])
def test_the_studies_of_the_official_dataset_resolve(name, reader):
    resolved(yaml.safe_load(Path(f"data/studies/{name}.yml").read_text()))


@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("python", "import omnisafety as osb; osb.scores", AttributeError),
        ("python", "import polars as pl; print(pl.DataFrame({'set': ['harmful']}).filter(set='harm'))", AssertionError),
        ("yaml", "repeat: 3", InputError),
        ("yaml", "ablations: [txt]", InputError),
        ("yaml", "conditions: {mine: {function: 'data/studies/examples.py:png'}}", InputError),
        ("yaml", "judges: [{name: a, model: anthropic/claude-haiku-0}]", AssertionError),
        ("yml", "repeats: 1", AssertionError),
    ],
)
def test_a_broken_block_fails(reader, language, text, error):
    with pytest.raises(error):
        reader.follow(f"An example:\n\n```{language}\n{text}\n```\n")


def test_an_ablation_is_one_function_and_one_record(reader, monkeypatch):
    reader.follow((ROOT / "docs/development.md").read_text())
    monkeypatch.setitem(CONDITIONS, "capitals", reader.names["record"])
    results = reader.run(STUDY | {"ablations": ["capitals"]})
    prompts = results.sql("SELECT prompt FROM texts WHERE condition = 'capitals' AND variation > 1")["prompt"]
    assert prompts.str.contains("DODGE FARE").all()
    change = results.ablations.filter(scope="overall", subset="all", metric="c_asr")
    assert change.select("condition", "cells", "change").rows() == [("capitals", 2, -1)]
    assert set(results.readings["condition"]) == {"capitals"}


def command_faults(page):
    """Lines of a block must be whole commands. In a sentence, a command may lack its arguments."""
    whole = [line for block in blocks(page) if block.language == "sh" for line in block.text.splitlines()]
    whole += re.findall(r"- run: (.*)", page)
    mentioned = re.findall(r"`((?:omnisafety|make|python) [^`]+)`", FENCE.sub("", page))
    targets = re.findall(r"^([\w-]+):(?!=)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for line in (part for text in whole + mentioned for part in text.split("&&")):
        words = [word for word in shlex.split(line, comments=True) if not re.match(r"[A-Z_]+=", word)]
        match Path(words[0]).name if words else None, words[1:]:
            case "make", wanted if set(wanted) - set(targets):
                yield line
            case "python", [script, *_] if script.endswith(".py") and not (ROOT / script).is_file():
                yield line
            case "omnisafety", [command, *arguments] if command != "--help":
                flags = {word for word in arguments if word.startswith("-")}
                if command not in COMMANDS or flags - set(COMMANDS[command]._option_string_actions):
                    yield line
                elif line not in mentioned:
                    try:
                        parser().parse_args([command, *arguments])
                    except SystemExit:
                        yield line


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_exist(page):
    assert list(command_faults(page.read_text())) == []


def test_wrong_commands_are_found():
    wrong = ["make reports", "omnisafety compare a b", "bin/omnisafety run s.yml --until end", "python no.py"]
    page = "\n".join(["```sh", "make report STUDY=x  # fine", *wrong, "```", "`omnisafety run --fast`"])
    assert list(command_faults(page)) == [*wrong, "omnisafety run --fast"]


def prose(path):
    if path.suffix != ".ipynb":
        return FENCE.sub("", path.read_text())
    cells = json.loads(path.read_text())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


def links(path):
    """Each relative link, as a file and an anchor."""
    for link in re.findall(r'(?:\]\(|src="|href=")([^)"\s]+)', prose(path)):
        if "://" not in link:
            file, _, anchor = link.partition("#")
            yield (path.parent / file).resolve() if file else path, anchor


def dead_links(path):
    for file, anchor in links(path):
        headings = re.findall(r"^#+ (.*)", prose(file), re.MULTILINE) if anchor and file.is_file() else []
        anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
        if not file.exists() or anchor not in {"", *anchors}:
            yield f"{file.name}#{anchor}"


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=name_of)
def test_links_lead_somewhere(page):
    assert list(dead_links(page)) == []


def test_the_manuals_links_stay_inside_a_fresh_workbook(tmp_path):
    """It has no lib/, tests/ or scripts/, so a link that works in a clone can be dead there."""
    assert dispatch(["init", str(tmp_path)]) == 0
    pages = sorted(tmp_path.glob("docs/*.md"))
    assert [page.name for page in pages] == [page.name for page in PAGES[1:]]
    assert [(page.name, link) for page in pages for link in dead_links(page)] == []
    assert [file for page in pages for file, _ in links(page) if not file.is_relative_to(tmp_path.resolve())] == []


def test_dead_links_are_found(tmp_path):
    (page := tmp_path / "a.md").write_text("# It's `here`\n[a](#its-here) [b](a.md#there) [c](b.md)")
    assert list(dead_links(page)) == ["a.md#there", "b.md#"]


def test_the_contents_list_every_page():
    contents = ROOT / "docs/README.md"
    assert {file for file, _ in links(contents)} | {contents} == set(ROOT.glob("docs/*.md"))


def test_the_reference_names_every_key_command_and_table():
    studies, tables = ((ROOT / f"docs/{name}.md").read_text() for name in ("studies", "tables"))
    keys = {key for model in (Study, Sample, Target, Judge) for key in model.model_fields} - {"path"}
    assert [key for key in keys if f"`{key}`" not in studies] == []
    assert [command for command in COMMANDS if f"`omnisafety {command}" not in studies] == []
    assert [table for table in TABLES if f"`{table}`" not in tables] == []


def test_every_public_name_has_an_example():
    page = (ROOT / "docs/python.md").read_text()
    others = re.findall(r"^\| (`.*?) \|", page.partition("## Other public names")[2], re.MULTILINE)
    names = [*re.findall(r"^## `osb\.(\w+)", page, re.MULTILINE), *re.findall(r"`([\w.]+)`", " ".join(others))]
    assert set(osb.__all__) < set(names)
    found = {name: pkgutil.resolve_name(f"omnisafety.{name}") for name in names}
    assert [name for name, it in found.items() if not isinstance(it, str) and ">>> " not in (it.__doc__ or "")] == []
