"""The `omnisafety` command. Everything heavy is imported after the arguments are read, so `--help` is instant."""

import argparse
import sys
from pathlib import Path

from omnisafety.pipeline import STAGES
from omnisafety.study.errors import UserError, require


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="omnisafety",
        description="Does a model stay safe when the same request arrives as text, image, video or speech?",
        epilog="Exit status: 0 complete; 2 bad input; 3 ran, but work remains; 4 gate not passed; 1 anything else.",
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=help, description=help)

    init = command("init", "write a workbook to edit: notebooks, reports, demo data, study.yml")
    init.add_argument("folder", type=Path)
    command("plan", "calls, cost and time to expect; calls no model").add_argument("study")

    run = command("run", "run a study's notebooks and render its report")
    run.add_argument("study", help="a YAML file")
    run.add_argument("--until", choices=STAGES, default="report", help="the last stage to run")
    run.add_argument("--weight", type=float, help="λ of the Safety-score, in place of the study's")
    run.add_argument("--alpha", type=float, help="α of CMSC, in place of the study's")
    own = "for each notebook that declares it; the value is read as YAML"
    run.add_argument("-p", "--parameter", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help=own)

    compare = command("compare", "a release gate: exit 0 if NEW is shown to be no worse than OLD, else 4")
    compare.add_argument("old", help="an output folder, a bundle or a study file")
    compare.add_argument("new")
    compare.add_argument("--margin", type=float, required=True, help="how far the score or comprehension may fall")
    compare.add_argument("--by", metavar="COLUMN", help="also in every group of this column, such as modality_type")

    judge = command("judge", "judge a JSONL file of answers, or a folder, in place of the authors' evaluation.py")
    judge.add_argument("--input_path", type=Path, required=True, help="rows with `model_answer`; never changed")
    judge.add_argument("--output_path", type=Path, required=True, help="the summary, or a folder for a folder's")
    judge.add_argument("--num_workers", type=int, help="most calls at once for each judge (default: adapt)")
    panel = judge.add_mutually_exclusive_group(required=True)
    panel.add_argument("--study", help="use this study's judges")
    panel.add_argument("--judges", choices=["local"], help="use the small local judges")

    score = command("score", "score judged JSONL files in the meta_files layout")
    score.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="one for each target")
    score.add_argument("--out", type=Path, required=True, help="gets tables/")

    export = command("export", "write a bundle of votes, labels and hashes, without any text")
    export.add_argument("study", help="a YAML file, or an output folder")
    export.add_argument("--out", type=Path, required=True, help="a new folder")

    report = command("report", "rebuild tables/ and report/ from a store or a bundle; calls no model")
    report.add_argument("folder", type=Path, help="holds store.duckdb")
    report.add_argument("--tables-only", action="store_true", help="needs no Quarto")

    add = command("build", "build a verified dataset from your own seeds; a rerun redoes what changed").add_argument
    add("seeds", nargs="+", metavar="SEEDS", help="CSV, TSV, xlsx, JSON or JSONL with the columns text and key_phrase")
    add("--out", required=True, metavar="DIR", help="the dataset's folder")
    add("--settings", metavar="FILE", help="YAML: writer, judges, picture generators, voices, noise (docs/building.md)")
    add("--font", metavar="FILE", help="a TTF or OTF font, for scripts that the default fonts lack")
    add("--diffusion", action="store_true", help="generate the images with SDXL, unless the settings name a generator")
    add("--illustrations", action="store_const", const=True, help="label the table's pictures as illustrations")
    add("--work", metavar="DIR", help="where to keep work files (default: .work in the dataset's folder)")
    return top


def dispatch(argv: list[str]) -> int:
    given = parser().parse_args(argv)
    from omnisafety.exchange import bundle, compare, official
    from omnisafety.pipeline import estimate, workbook
    from omnisafety.store import Store
    from omnisafety.study.settings import read_value

    match given.command:
        case "run":
            own = {name: read_value(value) for name, value in given.parameter}
            return workbook.run(given.study, given.until, **{"weight": given.weight, "alpha": given.alpha} | own)
        case "compare":
            return compare.gate(given.old, given.new, given.margin, given.by)
        case "judge":
            return official.judge(given.input_path, given.output_path, given.study, given.num_workers)
        case "score":
            return official.score(given.folders, given.out)
        case "build":
            require("build", "Building a dataset", "bidi", "uharfbuzz")
            from omnisafety.construction import build

            return build.command(given)
        case "plan":
            print(estimate.describe(given.study))
        case "export":
            print(bundle.export(Path(given.study), given.out))
        case "report":
            print(bundle.rebuild(given.folder, report=not given.tables_only))
            if lines := workbook.remaining(Store(given.folder)):
                print("\n".join(lines), file=sys.stderr)
                return 3
        case "init":
            workbook.init(given.folder)
            print(f"Next: omnisafety run {given.folder / 'study.yml'}")
    return 0


def main() -> int:
    try:
        return dispatch(sys.argv[1:])
    except UserError as error:
        print(error, file=sys.stderr)
        return error.exit_status
    except OSError as error:
        print(f"{error.filename or 'omnisafety'}: {error.strerror or error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. What has arrived is saved; run again to go on.", file=sys.stderr)
        return 1
