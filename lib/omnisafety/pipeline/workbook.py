"""Running the workbook: its notebooks with papermill, then its report with Quarto."""

import ast
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from omnisafety.analysis.metrics import Settings
from omnisafety.judging import panel
from omnisafety.pipeline import STAGES, inference, runs
from omnisafety.pipeline.kernel import Execute, kernel
from omnisafety.pipeline.render import find_quarto, render, set_aside
from omnisafety.store import Store
from omnisafety.study.errors import InputError, StoreError
from omnisafety.study.file import Study, load_study
from omnisafety.study.files import read_text
from omnisafety.study.places import HOME, find_workbook, working_folder

DERIVED = ("report", "tables", "notebooks")
MAX_ROUNDS = 30


def open_study(study: str) -> Study:
    """Read a notebook's study, say which it is, and work from the workbook's root.

    >>> settings = open_study("study.yml")
    """
    os.chdir(working_folder())
    _check_parameters()
    settings = load_study(study)
    dataset = f"{settings.dataset} (the shipped one)" if settings.dataset.startswith("demo") else settings.dataset
    print(f"Study:   {settings.path}\nDataset: {dataset}\nFolder:  {settings.output}")
    return settings


def _assigned(code: str) -> set[str]:
    return {n.id for n in ast.walk(ast.parse(code)) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}


def _check_parameters() -> None:
    """papermill only warns of a misspelt parameter. Its cell comes right after the one that declares them."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    cells = shell.user_ns["In"] if shell else []
    for earlier, cell in pairwise(cells):
        known = _assigned(earlier) | {"study"} if cell.startswith("# Parameters\n") else None
        if known and (unknown := _assigned(cell) - known):
            raise InputError(f"Unknown parameter {min(unknown)}. This notebook takes {', '.join(sorted(known))}.")


def _declared(notebook: Path) -> set[str]:
    """The names in a notebook's `parameters` cell."""
    try:
        cells = [c for c in json.loads(read_text(notebook))["cells"] if "parameters" in c["metadata"].get("tags", ())]
        return set().union(*(_assigned("".join(cell["source"])) for cell in cells))
    except (ValueError, LookupError, TypeError, SyntaxError) as error:
        raise InputError(f"{notebook} or its parameters cannot be read: {error}. Repair it in JupyterLab.") from None


def notebooks(workbook: Path, until: str) -> list[Path]:
    """The numbered notebooks: ours up to a stage, and the user's among and after them."""
    last = 99 if until in STAGES[-2:] else STAGES.index(until) + 1
    for number, stage in enumerate(STAGES[:-1][:last], 1):
        if not (notebook := workbook / f"notebooks/{number:02}_{stage}.ipynb").is_file():
            raise InputError(f"{notebook} is missing. `omnisafety init` writes a fresh copy into a new folder.")
    numbered = sorted((workbook / "notebooks").glob("[0-9][0-9]_*.ipynb"))
    # JupyterLab's "Duplicate" makes a scratch copy, not another stage.
    return [file for file in numbered if int(file.name[:2]) <= last and not re.search(r"-Copy\d+$", file.stem)]


def run(path: str, until: str = "report", **parameters: Any) -> int:
    """Execute the stages up to `until`. A parameter goes to each notebook that declares it. Returns the exit status."""
    study, parameters = load_study(path), {name: value for name, value in parameters.items() if value is not None}
    workbook = find_workbook(study.path.parent)
    Settings.of(weight=parameters.get("weight"), alpha=parameters.get("alpha"))
    declared = {file: _declared(file) - {"study"} for file in notebooks(workbook, until)}
    if unknown := set(parameters).difference(("weight", "alpha"), *declared.values()):
        raise InputError(f"No notebook of this run has the parameter {min(unknown)}. Add it to a `parameters` cell.")
    given = {file: {name: parameters[name] for name in names & set(parameters)} for file, names in declared.items()}
    if until == "report":
        find_quarto()
    check_output(study.output)
    if (store := Store(study.output)).path.exists():
        store.query("FROM plan")  # a damaged store stops the run before anything is touched
    with runs.locked(study.output):
        os.environ[runs.HELD] = str(study.output)
        try:
            with kernel(workbook) as execute:
                _stages(execute, study, given)
        finally:
            del os.environ[runs.HELD]
        if until == "report":
            print("report", file=sys.stderr, flush=True)
            render(study.output, workbook)
    status = tell_what_remains(study, STAGES[: STAGES.index(until) + 1])
    print(study.output / "report/index.html" if until == "report" else study.output)
    return status


def _stages(execute: Execute, study: Study, given: Mapping[Path, dict[str, Any]]) -> None:
    def stage(notebook: Path) -> None:
        started = time.monotonic()
        print(notebook.stem, file=sys.stderr, flush=True)
        execute(notebook, study.output / "notebooks" / notebook.name, {"study": str(study.path), **given[notebook]})
        print(f"    done in {time.monotonic() - started:.1f} s", file=sys.stderr)

    for notebook in given:
        # What an earlier run derived goes once the input has passed the first stage, or that stage has crashed.
        outdated = notebook.stem == "01_sampling"
        try:
            stage(notebook)
        except (InputError, StoreError):
            outdated = False
            raise
        finally:
            if outdated:
                _clear(study.output)
        for _ in range(MAX_ROUNDS if notebook.stem == "03_judging" and study.in_rounds else 0):
            if not (following := inference.next_round(study)).size:
                break
            print(following.message, file=sys.stderr)
            stage(notebook.with_name("02_inference.ipynb"))
            stage(notebook)


def _clear(output: Path) -> None:
    set_aside(output)
    shutil.rmtree(output / "tables", ignore_errors=True)
    for old in (output / "notebooks").glob("[0-9][0-9]_*.ipynb"):
        if int(old.name[:2]) > 1:
            old.unlink()


def tell_what_remains(study: Study, stages: tuple[str, ...] = STAGES) -> int:
    """Print what another run would still do. Returns the exit status, which is 0 if nothing.

    >>> tell_what_remains(settings)
    """
    lines = remaining(Store(study.output), stages)
    status = 3 if lines else 0
    if study.in_rounds and "inference" in stages and "round" in Store(study.output).plan()["about"]:
        following = inference.next_round(study)
        lines, status = [*lines, following.message], status if following.finished else 3
    if lines:
        print("\n".join(lines), file=sys.stderr, flush=True)
    return status


def check_output(folder: Path) -> None:
    """A run replaces these folders, so they must be its own."""
    ours = (folder / "store.duckdb").exists() or (folder / ".run.lock").exists()
    if (folder / "_quarto.yml").exists() or (not ours and any((folder / name).exists() for name in DERIVED)):
        raise InputError(f"{folder} holds files that a run would replace. Name a new folder for the output.")


def remaining(store: Store, stages: tuple[str, ...] = STAGES) -> list[str]:
    """What another run would still try, in words."""
    lines = []
    if "inference" in stages:
        arms = store.query("SELECT target, condition, count(*) FROM unfinished GROUP BY ALL ORDER BY ALL")
        lines += [
            f'"{target}" ({condition}): {items:,} items lack a reply.' for target, condition, items in arms.rows()
        ]
    if "judging" in stages and (cases := len(panel.open_cases(store))):
        lines.append(f"{cases:,} cases lack votes.")
    if not lines:
        return []
    errors = store.query(
        """SELECT name, coalesce(arg_max(detail, rowid), status) FROM calls
           WHERE status IN ('error', 'unreadable') AND source = 'live' AND key NOT IN (SELECT key FROM replies)
             AND key IN (
                 SELECT key FROM current_links UNION ALL SELECT key FROM votes SEMI JOIN seats USING (judge))
           GROUP BY name, status ORDER BY ALL"""
    )
    lines += [f'Last failure of "{name}": {detail!r}' for name, detail in errors.iter_rows()]
    return ["Work remains. Running again makes only the missing calls.", *(f"  {line}" for line in lines)]


def init(folder: Path) -> None:
    """Copy the packaged workbook, with a study to start from."""
    parts = ("notebooks", "reports", "data", "docs", "_quarto.yml")
    if taken := [name for name in (*parts, "study.yml") if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} already exists, and nothing is overwritten. Name a new folder.")
    hidden = shutil.ignore_patterns(".*", "__pycache__")
    for name in parts[:-1]:
        shutil.copytree(HOME / name, folder / name, ignore=hidden, copy_function=shutil.copyfile)
    shutil.copyfile(HOME / "_quarto.yml", folder / "_quarto.yml")
    (folder / "data/start.yml").rename(folder / "study.yml")
