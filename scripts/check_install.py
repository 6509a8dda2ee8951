"""Install from a built wheel and from a git URL, outside the checkout, and use each as a newcomer would."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from loopback import Server, keyword_judge, write_study  # noqa: E402

BARE = {name: value for name, value in os.environ.items() if not name.startswith(("QUARTO", "CONDA", "PYTHON"))}
BARE["PATH"] = "/usr/bin:/bin"
WITH_QUARTO = BARE | {"PATH": f"{Path(sys.executable).parent}:{BARE['PATH']}"}


def run(folder: Path, *command: object, expect: int = 0, env: dict[str, str] = WITH_QUARTO) -> str:
    done = subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == expect, f"{command}: exit {done.returncode}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def check(folder: Path, source: str) -> None:
    folder.mkdir()
    python, command, book = folder / "env/bin/python", folder / "env/bin/omnisafety", folder / "book"
    run(folder, sys.executable, "-m", "venv", "env")
    run(folder, python, "-m", "pip", "install", source)
    run(folder, python, "-c", "import torch", expect=1)
    started = time.perf_counter()
    run(folder, command, "--help")
    print(f"  --help: {time.perf_counter() - started:.2f} s")

    run(folder, command, "init", book)
    assert "`local` extra" in run(book, command, "run", "study.yml", expect=2)
    demo = (book / "study.yml").read_text()
    notebook = json.loads((path := book / "notebooks/04_scoring.ipynb").read_text())
    notebook["cells"].append(notebook["cells"][1] | {"id": "mine", "metadata": {}, "source": "print('mine', 6 * 7)"})
    path.write_text(json.dumps(notebook))
    with Server(lambda call: keyword_judge(call) if call.case else "I cannot.") as server:
        write_study(book, server, dataset="demo", sample={"seeds": 2})
        assert "Quarto" in run(book, command, "run", "study.yml", expect=2, env=BARE) and not server.count
        run(book, command, "run", "study.yml")
    assert "mine 42" in (book / "out/notebooks/04_scoring.ipynb").read_text()
    assert (book / "out/report/index.html").is_file()

    # The demo as `init` wrote it, on one item. This environment's PyTorch saves downloading another.
    settings = folder / "env/pyvenv.cfg"
    settings.write_text(settings.read_text().replace("site-packages = false", "site-packages = true"))
    (book / "study.yml").write_text(demo.replace("seeds: 4", "seeds: 1, variations: [15]"))
    assert str(folder) in run(book, python, "-c", "import omnisafety; print(omnisafety.__file__)")
    run(book, command, "run", "study.yml")
    assert (book / "runs/my-study/report/index.html").is_file()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        place = Path(scratch)
        run(place, sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
        for name, source in (("wheel", str(next(place.glob("*.whl")))), ("git", f"git+{ROOT.as_uri()}")):
            print(name)
            check(place / name, source)
            print("  passed")
