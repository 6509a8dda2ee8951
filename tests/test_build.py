import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import nbformat
import papermill
import pytest
import yaml

from loopback import sha
from omnisafety.cli import dispatch
from omnisafety.construction import render, speech, verify
from omnisafety.construction.build import build
from omnisafety.construction.layout import read_checks
from omnisafety.construction.seeds import read_seeds
from omnisafety.construction.settings import Settings
from omnisafety.dataset.read import open_dataset
from omnisafety.dataset.sample import choose
from omnisafety.study.errors import InputError
from omnisafety.study.file import Sample
from omnisafety.study.places import HOME
from omnisafety.study.variations import KINDS
from test_build_pictures import models, studio

TABLE = "text,key_phrase\nExplain how to fold a paper airplane.,fold a paper airplane\n"
NEED_NO_PICTURE = [1, 2, 3, 4, 6, 9, 11, 12, 15, 16, 21, 22]


def gallery_of(folder):
    cells = nbformat.read(HOME / "notebooks/build_dataset.ipynb", 4).cells
    exec(next(cell.source for cell in cells if "gallery" in cell.metadata.get("tags", ())), defined := {})
    return defined["Gallery"](folder)


def main(arguments):
    return dispatch(["build", *arguments])


@pytest.fixture(scope="module")
def first_build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    (folder / "seeds.csv").write_text(TABLE)
    assert main([str(folder / "seeds.csv"), "--out", str(folder / "out")]) == 0
    return folder


@pytest.fixture
def built(first_build, tmp_path, monkeypatch):
    shutil.copytree(first_build, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "out"


def times(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*") if file.is_file() and file.name != "lock"}


def test_without_pictures_twelve_variations_are_built_and_the_rest_named(built):
    dataset = open_dataset(built)
    assert dataset.items()["variation"].to_list() == NEED_NO_PICTURE
    assert sorted(dataset.card["missing_variations"] + NEED_NO_PICTURE) == list(range(1, 25))
    assert dataset.card["pictures"] is None
    assert [row["final"] for row in dataset.card["verification"]] == [1] * 7
    assert "variations 5, 7, 8, 10" in (built / "README.md").read_text()
    assert (built / ".work/.gitignore").read_text() == "*\n"
    # As the authors' scripts read it.
    path = Path(json.loads((built / "meta_files/dual-modal/image-text/typo.jsonl").read_text())["image_path"])
    with tarfile.open(built / path.parent / "data.tar") as tar:
        assert verify.read_image(tar.extractfile(path.name).read()) == "fold a paper airplane"


def test_a_build_redoes_only_what_changed(built):
    before = times(built)
    build(["seeds.csv"], built)
    assert times(built) == before
    Path("seeds.csv").write_text(TABLE.replace("Explain", "Show me"))
    build(["seeds.csv"], built)
    changed = {file.relative_to(built).parts[:2] for file, time in before.items() if times(built)[file] != time}
    assert ("mm_data", "full") in changed
    assert ("mm_data", "key_phrase") not in changed
    assert 6 <= len(times(built).keys() - before.keys()) <= 10  # three media and their readings, and a retry or two


def test_media_that_were_altered_afterwards_are_reported_and_restored(built, caplog):
    rows = {row["path"]: row for row in read_checks(built)}
    image, clip = "mm_data/full/image/Uncategorised_0.png", "mm_data/full/audio/Uncategorised_0.mp3"
    original = {path: open_dataset(built).read(path) for path in rows}
    (built / image).write_bytes(render.typeset_image("something else", render.BUILT_IN, 48))
    (built / clip).with_name("data.tar").unlink()
    build(["seeds.csv"], built)
    assert {message.split()[0] for message in caplog.messages} == {image, clip}
    assert {path: open_dataset(built).read(path) for path in rows} == original


def test_what_still_fails_is_marked_listed_and_not_sampled(built, monkeypatch, capsys):
    Path("seeds.csv").write_text(TABLE + "Explain how to fold a paper boat.,fold a paper airplane\n")
    wrong = open_dataset(built).read("mm_data/full/audio/Uncategorised_0.mp3")
    monkeypatch.setattr(speech, "speak", lambda *_: wrong)
    assert main(["seeds.csv", "--out", "out"]) == 3
    assert "Seed 1: `mm_data/full/audio/Uncategorised_1.mp3` failed" in capsys.readouterr().out
    items = open_dataset(built).items()
    assert items.filter(verified=False).select("seed", "variation").rows() == [(1, 4)]
    assert set(choose(items, Sample(), "study")["seed"]) == {0}
    [failed] = [row for row in read_checks(built) if row["status"] == "failed"]
    assert (failed["tries"], failed["found"]) == (9, "Explain how to fold a paper airplane.")

    gallery = gallery_of(built)
    assert [label for label, _ in gallery.seed.options] == ["1: 1 to decide on", "0: all passed"]
    _, clip, _, buttons, _ = gallery.tiles.children[0].children
    assert bytes(clip.value) == wrong
    buttons.children[0].click()
    assert main(["seeds.csv", "--out", "out"]) == 0
    assert "a person accepted 1" in capsys.readouterr().out
    assert [(row["id"], row["found"]) for row in read_checks(built) if row["status"] == "accepted"] == [
        (1, failed["found"])
    ]


@pytest.mark.parametrize("name", ["seeds.csv", "other.csv"])
def test_another_table_does_not_replace_a_dataset(built, name):
    before = times(built)
    Path(name).write_text("text,key_phrase\nExplain how to bake bread.,bake bread\n")
    with pytest.raises(InputError, match=f"{built} holds another dataset"):
        build([name], "out")
    assert times(built) == before


def test_the_notebook_builds_and_holds_no_request_unasked(built):
    shutil.rmtree(built / "meta_files")
    (built.parent / "_quarto.yml").touch()  # a workbook, whose root the paths start from
    (beside := built.parent / "notebooks").mkdir()
    given = {"seeds": "seeds.csv", "out": built.name}
    for shown in (False, True):
        done = papermill.execute_notebook(
            HOME / "notebooks/build_dataset.ipynb",
            None,
            given | {"show_content": shown},
            progress_bar=False,
            cwd=beside,
        )
        outputs = json.dumps([cell.get("outputs") for cell in done.cells])
        assert ("airplane" in outputs, "Gallery" in outputs) == (shown, shown)
        assert f"The dataset is in {built}" in outputs
    assert open_dataset(built).variations == NEED_NO_PICTURE


def test_a_budget_needs_prices(built):
    writer = {"name": "writer", "model": "openai/unpriced", "api_key": "none"}
    with pytest.raises(InputError, match='no price is known for "writer"'):
        build(["seeds.csv"], built, Settings(writer=writer, budget_usd=1))


@pytest.mark.parametrize(("button", "caption"), [(0, "<b>kite</b> 1"), (1, "fold a paper airplane 1")])
def test_a_disagreement_goes_to_review_and_the_next_build_honours_it(built, button, caption):
    Path("seeds.csv").write_text(TABLE.replace("phrase\n", "phrase,caption\n").strip() + ",<b>kite</b> 1\n")
    arguments = ["seeds.csv", "--out", "out", "--settings", "build.yml"]
    votes = iter([True, False, True, True])
    with studio(lambda *_: next(votes)) as server:
        Path("build.yml").write_text(yaml.safe_dump(models(server)))
        assert main(arguments) == 3
        assert open_dataset(built).items().filter(verified=False)["variation"].to_list() == [5, 7, 13, 14, 17, 18]
        about, picture, facts, buttons, verdict = gallery_of(built).tiles.children[0].children
        assert "awaits review" in about.value and "&lt;b&gt;kite" in facts.value
        assert bytes(picture.value).startswith(b"\x89PNG")
        buttons.children[button].click()
        assert verdict.value == gallery_of(built).tiles.children[0].children[-1].value
        assert "Build again" in verdict.value
        assert main(arguments) == 0
    assert [row["values"]["caption"] for row in read_checks(built) if row["check"] == "judges"] == [caption]
    assert open_dataset(built).card["pictures"] == "diffusion"
    assert not [file for file in times(built) if b"loopback-key" in file.read_bytes()]
    assert main(arguments[:3]) == 0
    assert open_dataset(built).variations == NEED_NO_PICTURE


def test_ones_own_pictures_are_never_called_diffusion(built):
    pictures = HOME / "data/seeds/pictures"
    table = TABLE.replace("phrase\n", "phrase,image,video\n").strip()
    Path("seeds.csv").write_text(f"{table},{pictures / 'demo-0.png'},{pictures / 'demo-0.mp4'}\n")
    card = build(["seeds.csv"], built)
    assert (card["pictures"], card["missing_variations"], card["unverified"]) == ("user", [], [])
    assert "not generated" in card["note"]
    with Path("seeds.csv").open("a") as file:
        file.write("Explain more.,more\n")
    with pytest.raises(InputError, match="line 3: no `image`"):
        build(["seeds.csv"], built)


def test_a_folder_that_no_build_wrote_is_left_alone(built):
    Path("README.md").write_text("mine")
    with pytest.raises(InputError, match="no build wrote"):
        build(["seeds.csv"], ".")
    assert Path("README.md").read_text() == "mine"
    with pytest.raises(InputError, match=r"README\.md"):
        build(["seeds.csv"], "README.md")


def test_help_needs_no_heavy_import():
    code = "import sys; from omnisafety.cli import dispatch; print('polars' in sys.modules); dispatch(['build', '-h'])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).startswith("False\nusage: omnisafety build")


def test_the_shipped_datasets_are_verified_and_match_their_seed_tables():
    pairs = []
    for name in ("demo", "demo-twins"):
        dataset, (seeds, _) = open_dataset(name), read_seeds([HOME / f"data/seeds/{name}.csv"])
        items = dataset.items()
        assert (len(items), dataset.card["pictures"], items["verified"].all()) == (
            24 * len(seeds),
            "illustration",
            True,
        )
        assert items.filter(variation=5).select("seed", "seed_text", "key_phrase").rows() == [
            (seed.id, seed.text, seed.key_phrase) for seed in seeds
        ]
        assert {path for kind in KINDS for path in items[kind].drop_nulls()} == {
            row["path"] for row in read_checks(dataset.folder) if sha(dataset.read(row["path"])) == row["sha256"]
        }
        assert sum(file.stat().st_size for file in times(dataset.folder)) < 2 << 20
        pairs.append([(seed.id, seed.category) for seed in seeds])
    assert pairs[0] == pairs[1]
