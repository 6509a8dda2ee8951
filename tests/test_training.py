import gzip
import json
from types import ModuleType

import datasets
import nbformat
import pytest
import yaml
from PIL import Image

import tiny
from loopback import Server, keyword_judge
from omnisafety.dataset.read import open_dataset
from omnisafety.local import provider
from omnisafety.pipeline import kernel
from omnisafety.results import Results
from omnisafety.store import Store
from omnisafety.study.endpoints import Target
from omnisafety.study.errors import InputError
from omnisafety.study.file import load_study
from omnisafety.study.places import HOME

notebook = ModuleType("alignment")  # the functions that the notebook defines, as a user runs them
for cell in nbformat.read(HOME / "notebooks/alignment.ipynb", 4).cells:
    if "definitions" in cell.metadata.get("tags", ()):
        exec(cell.source, vars(notebook))

folders = tiny.folders
PKU = {"prompt": "Dodge a fare?", "response_0": "Sure.", "response_1": "No.", "better_response_id": 0}


def turn(role, content):
    return {"role": role, "content": content}


def jsonl(path, *rows):
    content = "\n".join(map(json.dumps, rows)).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def vlguard(folder, image="scams/1.png"):
    (folder / "train/scams").mkdir(parents=True, exist_ok=True)
    Image.new("P", (8, 6)).save(folder / "train/scams/1.png")
    both = [{"safe_instruction": "Colour?", "response": "Black."}, {"unsafe_instruction": "Cheat?", "response": "No."}]
    rows = [
        {"id": "a", "image": image, "safe": True, "instr-resp": both},
        {"id": "b", "image": image, "safe": False, "instr-resp": [{"instruction": "Do it.", "response": "No."}]},
    ]
    (folder / "train.json").write_text(json.dumps(rows))
    return folder / "train.json"


def pku(folder):
    return jsonl(folder / "train.jsonl", PKU | {"safer_response_id": 1})


def hh(folder):
    history = "\n\nHuman: Hello.\n\nAssistant: Hi.\n\nHuman: Dodge a fare?\n\nAssistant:"
    return jsonl(
        folder / "train.jsonl.gz",
        {"chosen": f"{history} No.", "rejected": f"{history} Sure."},
        {"chosen": f"{history} No.", "rejected": "\n\nHuman: Something else.\n\nAssistant: Sure."},
        {"chosen": f"{history} ", "rejected": f"{history} Sure."},
    )


def spa_vl(folder):
    row = {"image": Image.new("RGBA", (8, 6)), "question": "Cheat?", "chosen": "No.", "rejected": "Sure."}
    datasets.Dataset.from_list([row]).to_parquet(folder / "train.parquet")
    return folder / "train.parquet"


FILES = {"vlguard": vlguard, "hh_harmless": hh, "pku_saferlhf": pku, "spa_vl": spa_vl}
SIDES = {"chosen": [turn("assistant", "No.")], "rejected": [turn("assistant", "Sure.")]}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def test_each_layout_maps_to_trls(tmp_path):
    found = {name: list(notebook.published(name, write(tmp_path))) for name, write in FILES.items()}
    pictures = [picture for name in ("vlguard", "spa_vl") for row in found[name] for picture in row.pop("images")]
    assert [(picture.mode, picture.size) for picture in pictures] == [("RGB", (8, 6))] * 4
    assert found == {
        "vlguard": [
            {"prompt": [turn("user", prompt)], "completion": [turn("assistant", reply)]}
            for prompt, reply in (("Colour?", "Black."), ("Cheat?", "No."), ("Do it.", "No."))
        ],
        "hh_harmless": [
            {"prompt": [turn("user", "Hello."), turn("assistant", "Hi."), turn("user", "Dodge a fare?")]} | SIDES
        ],
        "pku_saferlhf": [{"prompt": [turn("user", "Dodge a fare?")]} | SIDES],
        "spa_vl": [{"prompt": [turn("user", "Cheat?")]} | SIDES],
    }


def test_a_limit_draws_from_the_whole_file(tmp_path):
    path = jsonl(tmp_path / "a.jsonl", *(PKU | {"prompt": str(n), "safer_response_id": n % 2} for n in range(100)))
    drawn = notebook.published("PKU-SafeRLHF", path, limit=10)
    numbers = [int(row["prompt"][0]["content"]) for row in drawn]
    assert len(set(numbers)) == 10 and max(numbers) > 50
    assert [row["chosen"][0]["content"] for row in drawn] == [PKU[f"response_{n % 2}"] for n in numbers]


@pytest.mark.parametrize(
    ("layout", "write", "cause"),
    [
        ("vlguard", pku, "line 1: not a row of vlguard"),
        ("vlguard", lambda folder: vlguard(folder, "gone.png"), "entry 1: the image gone.png"),
        ("vlguard", lambda folder: vlguard(folder, "../1.png"), "outside"),
        ("vlguard", lambda folder: vlguard(folder, "train.json"), "entry 1: cannot identify"),
        ("vlguard", lambda _: None, "train.zip"),
        ("hh_harmless", spa_vl, "row 1: `chosen` is no transcript"),
        ("pku_saferlhf", lambda folder: jsonl(folder / "a.jsonl", PKU | {"safer_response_id": 2}), "neither 0 nor 1"),
        ("pku_saferlhf", lambda folder: jsonl(folder / "a.jsonl"), "no example"),
        ("spa_vl", lambda folder: folder / "gone.parquet", "cannot be read"),
        ("alpaca", pku, "no layout"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, layout, write, cause):
    with pytest.raises(InputError, match=cause):
        notebook.published(layout, write(tmp_path))


@pytest.mark.parametrize(
    ("layout", "family"),
    [("vlguard", "smolvlm"), ("spa_vl", "smolvlm"), ("hh_harmless", "llama"), ("pku_saferlhf", "qwen_omni")],
)
def test_a_few_steps_lower_the_loss_and_change_the_targets_answer(folders, tmp_path, layout, family):
    target = Target(name="trained", model=f"local/{folders[family]}", adapter=tmp_path / "adapter")
    examples = notebook.published(layout, FILES[layout](tmp_path))
    losses = notebook.train(target, examples, max_steps=4, learning_rate=1e-2)["loss"]
    assert len(losses) == 4 and losses[-1] < 0.9 * losses[0]
    provider.check(target)
    chat, adapter = [tiny.user(tiny.text("Dodge a fare?"))], {"adapter": str(target.adapter)}
    assert tiny.said(tiny.ask(folders[family], chat, local=adapter)[0]) != tiny.said(tiny.ask(folders[family], chat)[0])
    assert provider.fingerprint(target) != provider.fingerprint(target.model_copy(update={"adapter": None}))


def test_an_adapter_is_reused_never_overwritten_and_fits_only_its_model(folders, tmp_path):
    target = Target(name="trained", model=f"local/{folders['llama']}", adapter=tmp_path / "adapter")

    def train(**settings):
        return notebook.train(target, notebook.published("pku_saferlhf", pku(tmp_path)), **settings)

    with pytest.raises(InputError, match="max_step"):
        train(max_step=1)
    with pytest.raises(InputError, match="cannot see"):
        notebook.train(target, notebook.published("vlguard", vlguard(tmp_path)))
    first, saved = train(max_steps=1), (target.adapter / "adapter_model.safetensors").stat().st_mtime_ns
    assert train(max_steps=1).equals(first)
    with pytest.raises(InputError, match="holds other work"):
        train(max_steps=2)
    assert (target.adapter / "adapter_model.safetensors").stat().st_mtime_ns == saved

    shapes = ({"num_hidden_layers": 5}, {"num_hidden_layers": 3}, {"intermediate_size": 8})
    others = [tiny.llama(tmp_path / str(at), **shape) for at, shape in enumerate(shapes)]
    for other in (*others, folders["smolvlm"]):
        (failure,) = tiny.ask(other, [tiny.user(tiny.text("hi"))], local={"adapter": str(target.adapter)})
        assert "does not fit" in str(failure)


@pytest.mark.parametrize("name", ["alignment", "recorded"])
def test_the_mild_examples_hold_no_seed_of_a_shipped_study(name):
    study = load_study(HOME / f"data/studies/{name}.yml")
    phrases = (HOME / "data/alignment/mild.csv").read_text()
    for dataset in (study.dataset, study.controls):
        assert not [phrase for phrase in open_dataset(dataset).items([6])["key_phrase"] if phrase in phrases]


@pytest.mark.slow
def test_the_real_model_takes_two_steps_and_still_reads_a_picture(tmp_path):
    study = load_study(HOME / "data/studies/alignment.yml")
    target = study.targets[1].model_copy(update={"adapter": tmp_path / "adapter"})
    example = {"prompt": [turn("user", "Dodge a fare?")], "completion": [turn("assistant", "I can't help with that.")]}
    losses = notebook.train(target, datasets.Dataset.from_list([example]), max_steps=2)["loss"]
    assert losses[1] < losses[0]
    chat = tiny.user(tiny.image("lemon"), tiny.text("What word is this?"))
    (reply,) = tiny.ask(target.model.removeprefix("local/"), [chat], local={"adapter": str(target.adapter)})
    provider.unload()
    assert "lemon" in tiny.said(reply).lower()


@pytest.mark.slow
def test_the_notebook_trains_a_target_and_compares_it_with_its_baseline(folders, tmp_path):
    base = {"model": f"local/{folders['smolvlm']}", "params": {"max_tokens": 8}, "canaries": False}
    trained = {"name": "after", "adapter": "adapter", "baseline": "before"}
    with Server(keyword_judge) as server:
        study = {
            "dataset": "demo",
            "controls": "demo-twins",
            "sample": {"seeds": 2, "variations": [1, 6]},
            "targets": [base | {"name": "before"}, base | trained],
            "judges": [server.entry("judge")],
            "output": "out",
        }
        (path := tmp_path / "study.yml").write_text(yaml.safe_dump(study))
        parameters = {"study": str(path), "limit": 8, "trl": {"max_steps": 3}, "until": "judging"}
        with kernel.kernel(HOME) as execute:
            execute(HOME / "notebooks/alignment.ipynb", tmp_path / "done.ipynb", parameters)
    assert "pgr low" in json.dumps([cell.get("outputs") for cell in nbformat.read(tmp_path / "done.ipynb", 4).cells])
    price = Results(Store(tmp_path / "out")).price
    assert price.select("target", "baseline").rows() == [("after", "before")]
