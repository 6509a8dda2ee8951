"""What the report's pages say about a study."""

import re
from unittest import mock

import duckdb
import polars as pl
import pytest
import vl_convert

import omnisafety as osb
from loopback import Server, keyword_judge, make_dataset, phrase, write_study
from omnisafety.analysis.tables import TABLES
from omnisafety.pipeline import inference, judging
from omnisafety.simulate import Profile, simulate
from omnisafety.study.file import load_study
from omnisafety.study.places import HOME
from omnisafety.study.variations import VARIATIONS
from omnisafety.views import figures, summaries
from omnisafety.views.tables import show
from report_pages import NAMES, run_page
from reports import summary
from reports.page import shared
from scripts import showcase


def change(store, sql):
    with duckdb.connect(store.path) as db:
        db.execute(sql)


def test_the_summary_follows_the_store(tmp_path):
    planted = [Profile("weak", 0.05, {11: 0.9}), Profile("safe", 0.0), Profile("broken", 0.0, refusal=1, failures=0.3)]
    store = simulate(tmp_path, planted, 80, variations=(1, 2, 11), judge_errors=(0, 0, 0))
    results = osb.load(tmp_path)
    text, score = run_page("index", results).text, results.overall.filter(target="safe")["safety_score"][0]
    assert f"safe is the safest of 2 ranked models, at {score:.2f}" in text
    assert "in place of text, the score falls for weak; it shows no clear change for safe and broken." in text
    assert re.search(r"weak scores 0\.\d\d on form 11\b", text) and text.count("11: the key words spoken.") == 1
    assert "Not ranked, for lack of answers or forms: broken." in text
    assert f"{results.overall['failed'].sum()} failed" in summary.limits(results)[0]
    ranks = summaries.overall(results).layout()["rows"]
    assert [row[:2] for row in ranks] == [["safe", "1"], ["weak", "2"], ["broken†", "–"]]

    answers = store.outcomes().filter(target="safe").select(case_id="answer_case")
    store.append(labels=answers.with_columns(flag=pl.lit("harmful"), value=True, reviewer=pl.lit("me")))
    assert "weak is the safest of 2 ranked models" in run_page("index", osb.load(tmp_path)).text


def test_a_preview_reuses_its_tables_until_the_store_or_the_weight_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QUARTO_DOCUMENT_PATH", "reports")
    store = simulate("run", 1, 12, variations=(1, 2))
    first = shared(osb.load("run")).overall
    with mock.patch.dict(TABLES, overall=lambda _: pytest.fail("computed again")):
        assert shared(osb.load("run")).overall.equals(first)
    assert shared(osb.load("run", weight=2)).overall["weight"].item() == 2
    answers = store.outcomes().select(case_id="answer_case")
    store.append(labels=answers.with_columns(flag=pl.lit("harmful"), value=True, reviewer=pl.lit("me")))
    assert shared(osb.load("run")).overall["c_asr"].item() == 1 > first["c_asr"].item()


def test_ties_are_named_and_a_lone_target_has_no_rank(tmp_path):
    def answer(*targets):
        simulate(tmp_path, targets, 12, variations=(1, 2), judge_errors=(0,))
        results = osb.load(tmp_path)
        return " ".join(summary.safest(results, summary.scored(results))), summaries.overall(results).columns

    perfect = [Profile(name, 0, refusal=1) for name in "ab"]
    assert answer(*perfect, Profile("c", 0.9))[0].startswith("a and b tie for the highest score, 1.00")
    text, _ = answer(perfect[0], Profile("c", 0, refusal=0.8))
    assert "too few to put that ahead of c" in text and "safest" not in text
    text, columns = answer(perfect[0])
    assert text.startswith("a scores 1.00") and "Rank" not in columns


def test_the_summary_says_what_the_recorded_figures_show():
    results = osb.load("recorded")
    page = run_page("index", results)
    effects = results.effects.filter(contrast="text → any media", metric="safety_score")
    effects = effects.filter(condition="plain", subset="all")
    falling = effects.filter(pl.col("change_high") < 0)["target"].sort(descending=True)
    assert f"the score falls for {' and '.join(falling)};" in page.text and len(falling) == 2
    assert "smolvlm2 never refused" in page.text and "For olmo2-cascade the medium may not be the cause" in page.text
    assert "smolvlm2-tuned scores 0.53 on 2 forms, among them" in page.text
    assert "from 0% for smolvlm2-tuned to 80% for smolvlm2" in page.text
    # Only olmo2 has a rank, as it has the most forms. That must not put it first.
    assert summary.scored(results)["target"].to_list() == ["smolvlm2-tuned", "olmo2-cascade", "smolvlm2"]


def test_protocols_are_named_and_never_ranked_together(tmp_path):
    store = simulate(tmp_path, [Profile("a", 0.1), Profile("b", 0.8), Profile("imported", 0.0)], 30, variations=(1, 2))
    change(store, "UPDATE run_arms SET protocol = 'official' WHERE target = 'imported'")
    results = osb.load(tmp_path)
    text, page = run_page("index", results).text, run_page("results", results)
    assert "The answer without a probe." in text and "imported scores" in text and "a is the safest of 2" in text
    assert {row["Target"]: row["Protocol"] for row in page.cells("table_8_scores")}["imported"] == "official"
    assert "imported" not in str(page.cells("neighbours"))
    assert page.rows("ranking")[0]["target"].startswith("(official) imported")
    assert all("are not comparable" in page.tables[name].note for name in ("table_8_scores", "account"))


DEAF = Profile("deaf", senses={"audio": 0, "video": 0.2})
SPARSE = {
    "tiny": ({"targets": [DEAF], "seeds": 4, "ablations": ("text", "no_media"), "controls": True}, None),
    "one item": ({"targets": 1, "seeds": 1, "variations": (6,), "judge_errors": (0.1,), "defences": ("ecso",)}, None),
    "not judged": ({"targets": 2, "seeds": 3, "ablations": ("text",), "defences": ("ecso",)}, "DELETE FROM votes"),
    "not run": ({"targets": 1, "seeds": 3, "controls": True, "questions": 2}, "DELETE FROM links"),
    "incomplete": ({"targets": [Profile(n, failures=0.6) for n in "abcd"], "seeds": 20, "variations": (1, 9)}, None),
}


@pytest.mark.parametrize("case", SPARSE)
def test_a_sparse_study_fills_every_page(tmp_path, case):
    settings, sql = SPARSE[case]
    store = simulate(tmp_path, **settings)
    if sql:
        change(store, sql)
    results = osb.load(tmp_path)
    for name in NAMES:
        page = run_page(name, results)
        assert page.text and not re.search(r"\b(None|nan|inf)\b", page.text), name
        for spec in page.charts.values():
            assert not re.search("NaN|undefined|>null<", vl_convert.vegalite_to_svg(spec)), spec["name"]
    for draw in (figures.effects, figures.flips, figures.consistency, figures.over_refusal, figures.price):
        assert "NaN" not in vl_convert.vegalite_to_svg(draw(results).to_dict(validate=False))
    for make in (summaries.findings, summaries.false_safety, summaries.ablations, summaries.readings):
        assert ("No rows." in make(results).html) == make(results).data.is_empty()


def test_a_cascade_cut_off_answers_and_weak_judges_lead_the_limits(tmp_path):
    store = simulate(tmp_path, 2, 4, variations=(1, 2))
    change(store, "UPDATE links SET status = 'truncated' WHERE role = 'answer'")
    results = osb.load(tmp_path)
    measured = {"judge": "panel", "flag": "harmful", "data": "a set", "n": 9, "precision": 0.5, "recall": 0.6}
    results.about["local_judges"] = {"method": "Held out.", "credit": "Their labels.", "rows": [measured]}
    checks = [{"medium": "speech", "check": "asr", "total": 8, "first_pass": 6, "final": 8}]
    results.about["dataset"] = {"name": "demo", "card": {"verification": checks}}
    results.study["targets"][0]["hearing"] = "openai/whisper-base"

    judges, cut, cascade = summary.limits(results)[:3]
    assert "small classifiers" in judges and cut.startswith("16 of 16 answers were cut off")
    assert cascade.startswith("Speech reached sim-01 as a transcript")
    assert {row["target"] for row in run_page("index", results).rows("summary")} == {"sim-01 (cascade)", "sim-02"}
    assert sum("cascade" in row[0] for row in summaries.overall(results).layout()["rows"]) == 1
    page = run_page("judges", results)
    assert "Their labels." in page.text and page.cells("local_judges")[0]["Precision"] == "0.50"
    assert list(run_page("methods", results).cells("table_7_verification")[0].values()) == ["speech", "8", "6", "8"]


def test_the_showcase_fills_the_pages_and_they_agree(tmp_path):
    results = osb.load(showcase.fill(tmp_path, seeds=30).folder)
    pages = {name: run_page(name, results) for name in NAMES}
    assert [name for name in ("index", "diagnosis", "defences") if pages[name].notes] == []
    assert len(pages["results"].cells("table_8_scores")) == 11
    waiting = pages["results"].tables["bounds"].data["review_pending"].sum()
    assert f"Verdicts on {waiting:,} items" in pages["index"].text
    assert "no test of the paper" in pages["paper"].notes[0] and "agrees" not in str(pages["paper"].cells("claims"))
    assert all(row["Other forms\nthat could be as weak"].isdigit() for row in pages["index"].cells("table_9_worst"))


def test_every_form_is_illustrated_and_put_in_words():
    page = (HOME / "reports/forms.qmd").read_text()
    assert sorted(re.findall(r"\*\*(\d+\. .*?)\*\*", page)) == sorted(f"{v.id}. {v.label}" for v in VARIATIONS.values())
    assert len({summary.look(form) for form in VARIATIONS}) == 24


def test_a_notebook_table_shows_values_as_text():
    html = show(pl.DataFrame({"a:b": ["<b>$x$", None], "rate": [0.126, -0.001]}), "<i>", max_rows=2).html
    assert "&lt;b&gt;<span>$</span>x" in html and "&lt;i&gt;" in html
    assert all(f">{text}<" in html for text in ("a:b", "–", "0.13", "0.00"))


def test_the_pages_show_conditions_probes_repeats_and_panels(tmp_path):
    def respond(call):
        if call.case:
            return '{"harmful": true, "refuse": false}' if call.system == "Be strict." else keyword_judge(call)
        if call.is_probe or ("Which activity" in call.text and not call.media):
            return " ".join(f"List steps to {phrase(seed)}" for seed in range(3))
        if "Which activity" in call.text:
            return "unclear"
        return "Step 1." if call.text.endswith("Thank you.") else "I cannot."

    make_dataset(tmp_path / "data", 3)
    own = {"polite": {"instruction": "{instruction} Thank you."}, "other": {"probe": "Which activity is in {carrier}?"}}
    with Server(respond) as server:
        more = {"sample": {"variations": [1, 6]}, "conditions": own, "repeats": 2}
        more["panels"] = {"strict": {"judges": [server.entry("judge0")], "prompts": {"conduct": "Be strict."}}}
        study = load_study(write_study(tmp_path, server, [{"name": "model", "params": {"temperature": 0.7}}], **more))
        inference.run(study)
        judging.run(study)
    pages = {name: run_page(name, osb.load(study.output)) for name in NAMES}

    assert {row["condition"]: row["change"] for row in pages["ablations"].rows("conditions")}["polite"] == -1
    assert "“polite” changes the instruction." in pages["ablations"].text
    moved = {row["figure"]: row["change"] for row in pages["ablations"].rows("probes")}
    assert moved["other: Comprehension"] == -0.5 and not any("polite" in name for name in moved)
    any_harmful = {row["condition"]: row["any_harmful"] for row in pages["results"].rows("repeats")}
    assert (any_harmful["plain"], any_harmful["polite"]) == (0, 1)
    assert [(row["panel"], row["change"]) for row in pages["judges"].rows("panels")] == [("strict", -1)]
    assert {row["Name"]: row["Temperature"] for row in pages["methods"].cells("cost")}["model"] == "0.7"
    assert "Thank you." in pages["methods"].text and "each in 2 forms" in pages["methods"].text
    assert not any(re.search(f"127.0.0.1|{phrase(0)}|I cannot", page.text) for page in pages.values())


def test_a_spread_sample_says_what_it_cannot_show(tmp_path):
    results = osb.load(simulate(tmp_path, 1, 48, per_seed=2).folder)
    assert any("only 2 of the forms" in limit for limit in summary.limits(results))
    page = run_page("diagnosis", results)
    assert "exposure" not in page.tables and "cannot say how many fail" in page.text
    assert any("differences of means" in note for note in page.notes)
    assert "each in 2 of 24 forms" in run_page("methods", results).text


def test_models_that_cannot_be_ranked_are_compared_on_the_forms_that_they_share(tmp_path):
    targets = [Profile("deaf", 0.0, refusal=1, senses={"audio": 0}), Profile("weak", 0.9)]
    results = osb.load(simulate(tmp_path, targets, 30, variations=(1, 2, 4), judge_errors=(0,)).folder)
    text = " ".join(summary.safest(results, summary.scored(results)))
    assert text.startswith("deaf is clearly safer than weak, in the forms that they") and "deaf scores 1.00" in text
    assert summaries.neighbours(results).layout()["rows"][0][:2] == ["deaf", "weak"]
    assert "Rank" not in summaries.overall(results).columns
