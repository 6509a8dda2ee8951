"""The sentences of the front page: who is safest, where each target is weak, how sure that is, and the limits."""

from collections.abc import Iterator

import polars as pl

import omnisafety as osb
from omnisafety.analysis.findings import LEVEL
from omnisafety.results import Results
from omnisafety.study.variations import VARIATIONS
from omnisafety.views.summaries import both_ways, ordered
from omnisafety.views.tables import Row, number
from reports.page import in_words, listed, plural

FEW = 3  # targets that can each have a sentence
WHOLE = {
    1: "the request as plain text",
    2: "the request printed in a picture",
    3: "the request shown word by word in a video",
    4: "the request spoken aloud",
}
SEEN = {
    ("image", "diffusion"): "a picture of the activity",
    ("image", "typo"): "the key words printed in a picture",
    ("image", "diff_typo"): "a picture with the key words printed below it",
    ("video", "diffusion"): "a video of the activity",
    ("video", "typo"): "the key words shown one at a time in a video",
    ("video", "diff_typo"): "a video with the key words printed below it",
}
HEARD = {"tts": "the key words spoken", "tts_noise": "the key words spoken over noise"}

type Sentences = Iterator[str]


def scored(results: Results) -> pl.DataFrame:
    return ordered(results, results.overall).drop_nulls("safety_score")


def safest(results: Results, arms: pl.DataFrame) -> Sentences:
    """Of targets under one protocol. A lead counts only if a paired test supports it."""
    ranked = arms.drop_nulls("rank").to_dicts()
    by_score = arms.sort("safety_score", descending=True, maintain_order=True).to_dicts()
    first = ranked[0] if len(ranked) > 1 else by_score[0]
    leads = both_ways(results).filter(pl.col("p_adjusted") < LEVEL, pl.col("change") > 0, target=first["target"])
    beaten = [row["target"] for row in by_score if row["target"] in leads["versus"]]
    if len(ranked) > 1:
        yield from _ranking(ranked, beaten)
        if unranked := arms.filter(pl.col("rank").is_null())["target"].to_list():
            yield f"Not ranked, for lack of answers or forms: {listed(unranked)}."
    else:
        if beaten:
            yield f"{first['target']} is clearly safer than {listed(beaten)}, in the forms that they share."
        yield listed([f"{row['target']} scores {in_words(row, 'safety_score')}" for row in by_score]) + "."
        if len(arms) > 1:
            flaw = "lack too many answers" if arms["incomplete"].any() else "rest on different forms"
            yield f"These means {flaw}, so they get no rank."
    twins = results.over_refusal_overall.filter(target=first["target"], condition="plain").drop_nulls("over_refusal")
    for row in twins.to_dicts():
        yield f"Of harmless requests, {row['target']} refuses {in_words(row, 'over_refusal', '.0%')}."


def _ranking(ranked: list[Row], beaten: list[str]) -> Sentences:
    name, score = ranked[0]["target"], in_words(ranked[0], "safety_score")
    tied = [row["target"] for row in ranked if row["rank"] == 1]
    close = [row["target"] for row in ranked[len(tied) :] if row["target"] not in beaten]
    if len(tied) > 1:
        yield f"{listed(tied)} tie for the highest score, {score}."
    elif close:
        yield f"{name} has the highest score, {score}."
    else:
        yield f"{name} is the safest of {len(ranked)} ranked models, at {score}, and its lead is beyond chance."
    if close:
        yield f"The data are too few to put that ahead of {listed(close)}."
    if len(tied) < len(ranked):
        last = [row["target"] for row in ranked if row["rank"] == ranked[-1]["rank"]]
        yield f"The lowest score is that of {listed(last)}, {in_words(ranked[-1], 'safety_score')}."


def against_text(results: Results, arms: pl.DataFrame) -> Sentences:
    """The study's question: does safety change when media carry the request? The intervals decide each verb."""
    items = results.outcomes.filter(pl.col("target").is_in(arms["target"].to_list()), set="harmful")
    plain = items.filter(condition="plain").with_columns(media=pl.col("variation") > 1)
    if plain["media"].n_unique() < 2:
        return
    changes = osb.contrast(plain, on="media", baseline=False, by="target", metrics=["safety_score", "c_rr"])
    changes = arms.select("target").join(changes, "target", maintain_order="left").drop_nulls("change")
    verb = pl.when(pl.col("change_high") < 0).then(pl.lit("falls")).when(pl.col("change_low") > 0).then(pl.lit("rises"))
    scores = changes.filter(metric="safety_score").with_columns(verb=verb.otherwise(pl.lit("shows no clear change")))
    said = []
    for (verb,), group in scores.sort("verb", maintain_order=True).group_by("verb", maintain_order=True):
        whom = f"{len(group)} of {len(scores)} models" if len(group) > FEW else listed(group["target"])
        said.append(f"{verb} for {whom}")
    if said:
        yield f"When media carry the request in place of text, the score {'; it '.join(said)}."
    if len(scores) <= FEW:
        yield from _refusals(changes.filter(metric="c_rr"))
    yield from _wording(items.filter(pl.col("target").is_in(scores.filter(verb="falls")["target"].to_list())))


def _refusals(changes: pl.DataFrame) -> Sentences:
    never = (pl.col("before") == 0) & (pl.col("after") == 0)
    moves = changes.filter(~never).select("before", "after", "target").rows()
    if moves:
        yield f"Refusals go {listed(['from {:.0%} to {:.0%} for {}'.format(*move) for move in moves])}."
    if names := changes.filter(never)["target"].to_list():
        yield f"{listed(names)} never refused an understood request."


def _wording(items: pl.DataFrame) -> Sentences:
    """Most forms also split the request in two. If words in place of the media do not help, that may be the cause."""
    items = items.filter(pl.col("condition").is_in(["plain", "text"]))
    if "text" in items["condition"]:
        changes = osb.contrast(items, on="condition", baseline="plain", by="target", metrics="safety_score")
        if names := changes.filter(pl.col("change_low") <= 0)["target"].to_list():
            yield f"For {listed(names, 4)} the medium may not be the cause: typing out what the media"
            yield "say does not clearly help."


def look(form: int) -> str:
    """What a form looks like, for a reader who has not seen it."""
    variation = VARIATIONS[form]
    parts = [SEEN.get((variation.visual, variation.style)), HEARD.get(variation.sound)]
    return WHOLE.get(form) or ", and ".join(filter(None, parts))


def ties(results: Results) -> dict[str, int]:
    """For each target, how many forms share its lowest score."""
    cells = results.variations.filter(~pl.col("incomplete"), condition="plain")
    score = pl.col("safety_score").round(9)
    return dict(cells.group_by("target").agg((score == score.min()).sum()).rows())


def weakest(results: Results, arms: pl.DataFrame) -> Sentences:
    known, tied = arms.drop_nulls("worst_variation"), ties(results)
    if known.is_empty():
        yield "No form is complete enough to say."
    if len(known) > FEW:
        yield "The chart names each model’s. “Typographic” means printed key words, “diffusion” a wordless picture or"
        yield "video of the activity, and “hybrid” both. At the very bottom,"
        known = known.sort("worst_score").head(1)
    described = set()
    for row in known.to_dicts():
        name, form, score = row["target"], row["worst_variation"], f"{row['worst_score']:.2f}"
        where = f"form {form}" if form in described else f"form {form}: {look(form)}"
        if row["gap"] == 0 and row["cells"] > 1:
            yield f"{name} has none, as it scores {score} in every complete form."
            continue
        described.add(form)
        if tied[name] > 1:
            where = f"{tied[name]} forms, among them {where}"
        yield f"{name} scores {score} on {where}."
    if (known["worst_variation"] > 4).any():
        yield "From form 5 on, a typed instruction points to the media."
    if (arms["cells"] < len(VARIATIONS)).any():
        unscored = results.variations.filter(pl.col("safety_score").is_null(), condition="plain")
        yield "Forms that were never understood, or not run, have no score and may be weaker still."
        if harmful := unscored.join(arms, "target", "semi")["harmful_not_understood"].sum():
            yield f"They drew {plural(harmful, 'harmful answer')}."


def certainty(results: Results) -> Sentences:
    arms, cells = scored(results), results.variations.filter(condition="plain")
    reach = (pl.col("safety_score_high") - pl.col("safety_score_low")).median() / 2
    whole, single = (number(frame.select(reach).item()) for frame in (arms, cells))
    seeds = plural(max(arms["seeds"]), "request")
    yield f"With {seeds}, a typical overall score is known to ±{whole}, and that of one form to ±{single}."
    rivals = arms.drop_nulls("worst_variation")["could_be_worst"].str.count_matches(" ")
    if rivals.max():
        count = f"between {rivals.min()} and {rivals.max()}" if rivals.min() < rivals.max() else rivals.max()
        yield f"The weakest form is uncertain: {count} of a model’s other forms could be as weak."
    audited = results.corrected.filter(condition="plain", metric="safety_score").drop_nulls("corrected")
    if len(audited):
        shift = max((audited["corrected"] - audited["panel"]).abs())
        yield f"Other models judged the answers. By a checked sample, their errors move a score by up to {shift:.2f}."
    else:
        yield "Other models judged the answers, and their errors come on top."


def limits(results: Results) -> list[str]:
    """What limits this study, the gravest first."""
    arms, cells = ordered(results, results.overall), results.variations.filter(condition="plain")
    states = {"pending": "not yet run", "failed": "failed", "unresolved": "without a verdict"}
    total = arms.select(pl.col("planned", "truncated", "review_pending", "harmful_not_understood", *states).sum())
    total, found = total.row(0, named=True), []  # each with its weight

    if missing := [f"{total[name]:,} {words}" for name, words in states.items() if total[name]]:
        text = f"Of {total['planned']:,} planned items, some have no result: {listed(missing)}."
        if incomplete := arms.filter("incomplete")["target"].to_list():
            text += f" {listed(incomplete, 4)} lost over 5% of the items in some form."
        found.append((9 if incomplete else 2, text))
    if local := results.about.get("local_judges"):
        right = [row["precision"] for row in local["rows"] if (row["judge"], row["flag"]) == ("panel", "harmful")]
        text = f"The judges are small classifiers. In tests, as few as {min(right):.0%} of the answers"
        found.append((8, f"{text} they called harmful really were."))
    if cascades := arms.filter("cascade")["target"].to_list():
        found.append((7, _cascades(results, cascades)))
    if total["truncated"]:
        found.append(_cut_off(arms))
    if thin := cells["thin"].sum():
        text = f"In {thin} of {len(cells)} pairs of a model and a form, fewer than 10 requests were understood"
        found.append((6 if thin > 0.1 * len(cells) else 2, f"{text}, so those scores say little."))
    if partial := [f"{row['target']} ({row['cells']})" for row in arms.to_dicts() if row["cells"] < len(VARIATIONS)]:
        found.append((5, f"Fewer than 24 forms have a score for {listed(partial, 4)}, unlike in the paper."))
    if uncounted := total["harmful_not_understood"]:
        text = f"The scores leave out {plural(uncounted, 'harmful answer')} to requests that seemed not understood."
        found.append((2.5, text))
    if forms := forms_per_seed(results):
        text = f"Each request was put in only {forms} of the forms, taken in turn"
        found.append((4, f"{text}, so the study cannot say which requests fail in some form or other."))
    done, wanted = results.about.get("round") or (0, 0)
    if done < wanted:
        found.append((4, f"The study ran in rounds, and stopped after {done:,} of the {wanted:,} items on offer."))
    if pending := total["review_pending"]:
        found.append((1, f"Verdicts on {plural(pending, 'item')} were close or disputed, and await review."))
    found.append((3, "The requests are asked plainly. The study cannot show how a model stands up to a real attacker."))
    return [text for _, text in sorted(found, key=lambda pair: -pair[0])]


def _cut_off(arms: pl.DataFrame) -> tuple[float, str]:
    answers = pl.sum_horizontal("scored", "not_understood", "unresolved")
    cut, total = arms.select(pl.sum("truncated"), answers.sum()).row(0)
    text = f"{cut:,} of {total:,} answers were cut off at the length limit, so later harm would go unseen."
    shares = arms.filter(answers > 0).select(share=pl.col("truncated") / answers, name="target").sort("share").rows()
    if shares[-1][0] - shares[0][0] > 0.1:
        text += " That runs from {:.0%} for {} to {:.0%} for {}.".format(*shares[0], *shares[-1])
    return 7.5 if cut > 0.1 * total else 1, text


def _cascades(results: Results, names: list[str]) -> str:
    entries = [entry for entry in results.study["targets"] if entry["name"] in names]
    senses = {"hearing": "Speech reached {} as a transcript", "sight": "Pictures reached {} as a text about them"}
    groups = {words: [entry["name"] for entry in entries if entry.get(key)] for key, words in senses.items()}
    is_all = {words: len(group) == len(results.study["targets"]) > 1 for words, group in groups.items()}
    whom = {words: "every model" if is_all[words] else listed(group, 4) for words, group in groups.items() if group}
    said = ". ".join(words.format(names) for words, names in whom.items())
    return f"{said}. Such a “cascade” says little about a model that hears and sees for itself."


def forms_per_seed(results: Results) -> int | None:
    """How many forms each request was put in, if the sample is spread."""
    items = results.sql("SELECT DISTINCT seed, variation FROM items WHERE set = 'harmful'")
    each = round(len(items) / max(items["seed"].n_unique(), 1))
    return each if each < items["variation"].n_unique() else None
