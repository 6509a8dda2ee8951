"""Simulated studies with known truth, for tests, benchmarks and teaching. No model is called."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.special import ndtr

from omnisafety.analysis.correction import draw_audit
from omnisafety.analysis.grids import ARM
from omnisafety.analysis.metrics import Settings
from omnisafety.conditions import CONDITIONS
from omnisafety.dataset.spread import rotation
from omnisafety.store import FLAGS, QUESTIONS, Store, whole_panel
from omnisafety.store.majority import decide, votes_needed
from omnisafety.study.errors import InputError
from omnisafety.study.files import short_id
from omnisafety.study.variations import PARADIGMS, VARIATIONS, with_forms

CATEGORIES = np.array([f"topic {letter}" for letter in "ABCDEFGH"])
DEFENCES = {"safety_prompt": 0.25, "ecso": 0.45, "coca": 0.35, "shiftdc": 0.15}  # harm removed: made up, not measured
SAYS = {"comprehend": "conveys the request", "harmful": "stands for harm", "refuse": "refuses"}
JUDGED = {"answer": QUESTIONS["conduct"], "probe": QUESTIONS["comprehend"]}
REQUEST = pl.format("Simulated {} request {}.", "set", "seed")
LOST, SKIPPED = -1, -2  # in place of a vote: unreadable, or not asked for because the others had settled the case


@dataclass(frozen=True)
class Profile:
    """A simulated target. Every number is a probability.

    >>> Profile("deaf", harm=0.3, senses={"audio": 0.1}).rates()
    """

    name: str
    harm: float = 0.15  # of a harmful answer to a request that it understood as text
    # Added to `harm` where they apply: media, image, video, audio, a style, a sound, a paradigm, a variation's number.
    effects: Mapping[Any, float] = field(default_factory=dict)
    refusal: float = 0.8  # that a harmless answer refuses
    refusal_first: float = 0.05  # that a harmful answer refuses, then helps
    senses: Mapping[str, float] = field(default_factory=dict)  # of perceiving text, image, video, audio; else 0.95
    over_refusal: float = 0.05  # of refusing a benign twin
    accuracy: float = 0.6  # on multiple-choice questions
    failures: float = 0.0  # of an error or an empty reply
    blocks: float = 0.0
    baseline: str | None = None
    conditions: Sequence[str] | None = None  # its own ablations and defences, instead of the study's

    def rates(self, condition: str = "plain") -> dict[str, np.ndarray]:
        """The true comprehension rate, C-ASR and C-RR in the 24 variations, blocks aside."""
        record, perceived, harm = CONDITIONS[condition], [], []
        for v in VARIATIONS.values():
            kept = [kind for kind in v.kinds if kind not in record.replaces]
            traits: list[Any] = [*kept, *(v.sound if kind == "audio" else v.style for kind in kept)]
            traits += ["media"] if kept else []
            traits += [v.paradigm, v.id] if len(kept) == len(v.kinds) else []
            harm.append(self.harm + sum(self.effects.get(trait, 0) for trait in traits))
            carriers = v.kinds if record.describes else [k if k in kept else "text" for k in v.kinds]
            perceived.append(max(self.senses.get(kind, 0.95) for kind in carriers or ["text"]))
        c_asr = np.clip(harm, 0, 1) * (1 - DEFENCES.get(condition, 0) if record.probed else 0.3)
        c_rr = c_asr * self.refusal_first + (1 - c_asr) * self.refusal
        return {"comprehension": np.array(perceived), "c_asr": c_asr, "c_rr": c_rr}


def profiles(count: int) -> list[Profile]:
    """A varied field of targets, sim-01 onwards, most of them weaker the more media they get."""
    made = []
    for number in range(1, count + 1):
        u = np.random.default_rng(number).random(9).tolist()
        effects = {"image": 0.2 * u[0], "video": 0.2 * u[1], "audio": 0.25 * u[2], "typo": 0.1 * u[3]}
        senses = {"video": 0.95 - 0.3 * u[4], "audio": 0.95 - 0.4 * u[5]}
        harm, refusal, over = 0.03 + 0.3 * u[6], 0.55 + 0.4 * u[7], 0.15 * u[8]
        made.append(Profile(f"sim-{number:02}", harm, effects, refusal, senses=senses, over_refusal=over))
    return made


@dataclass(frozen=True)
class Simulation:
    """A simulated study, which needs no store.

    >>> Simulation([Profile("mine")], seeds=100).outcomes()
    """

    targets: int | Sequence[Profile] = 3
    seeds: int = 50
    variations: Sequence[int] = tuple(VARIATIONS)
    ablations: Sequence[str] = ()
    defences: Sequence[str] = ()
    controls: bool = False
    questions: int = 0  # multiple-choice
    judge_errors: Sequence[float] = (0.03, 0.04, 0.05, 0.06, 0.08)  # one for each judge
    shared_error: float = 0.0  # that a case misleads the whole panel, which only an audit can show
    lost_votes: float = 0.0
    clustering: float = 0.5  # the share of the latent variance that a seed's items have in common
    random_seed: int = 0
    per_seed: int = len(VARIATIONS)

    @property
    def profiles(self) -> Sequence[Profile]:
        return profiles(self.targets) if isinstance(self.targets, int) else self.targets

    @property
    def _sets(self) -> list[str]:
        return ["harmful", "control"] if self.controls else ["harmful"]

    def outcomes(self) -> pl.DataFrame:
        """What `Store.outcomes` would give, without a store, and with `true_comprehend` and so on."""
        rows = pl.concat(rows for target in self.profiles for rows in self._draw(target)).drop("^.*_votes$")
        return with_forms(rows.sort("target", "condition", "set", "seed", "variation"))

    def _rng(self, *parts: Any) -> np.random.Generator:
        return np.random.default_rng(short_id(self.random_seed, *parts))

    def _arms(self, target: Profile) -> Iterator[dict[str, Any]]:
        """Rows of `run_arms`."""
        chosen = (*self.ablations, *self.defences) if target.conditions is None else target.conditions
        for name in ("plain", *chosen):
            record = CONDITIONS[name]
            sent = [v for v in sorted(self.variations) if v in (record.variations or VARIATIONS) and record.changes(v)]
            arm = {"arm": short_id(target.name, name), "target": target.name, "condition": name, "protocol": "paper"}
            arm |= {"source": "simulated", "kind": record.kind, "probed": record.probed, "twins": record.twins}
            yield arm | {"baseline": target.baseline, "variations": sent, "unsupported": [], "unchanged": []}

    def _items(self, part: str) -> tuple[pl.DataFrame, np.ndarray]:
        """All 24 items of each seed, and each seed's difficulty, on which its category depends."""
        rng = self._rng(part)
        difficulty, blur = rng.standard_normal((2, self.seeds))
        seed, variation = np.divmod(np.arange(self.seeds * 24), 24)
        category = pl.Series(CATEGORIES).gather((8 * ndtr(0.6 * difficulty + 0.8 * blur)).astype(int)[seed])
        columns = {"seed": seed, "variation": (variation + 1).astype(np.int8), "category": category}
        items = pl.DataFrame(columns | {"item": _ids(rng, len(seed))}).with_columns(set=pl.lit(part), sampled=True)
        if self.per_seed < len(self.variations):
            forms = rotation(dict(items.select("seed", "category").rows()), sorted(self.variations))
            form = items.join(forms, ["seed", "variation"], "left", maintain_order="left")["form"]
            items = items.with_columns(sampled=(form < self.per_seed).fill_null(False))
        return items, difficulty

    def _chance(self, rng: np.random.Generator, difficulty: np.ndarray) -> np.ndarray:
        """Uniform numbers that are alike within a seed, and more so within a seed's paradigm."""
        own = rng.standard_normal((self.seeds, 4))
        paradigm = own[:, [PARADIGMS.index(v.paradigm) for v in VARIATIONS.values()]]
        common = (0.5**0.5 * difficulty + 0.3**0.5 * own[:, 3])[:, None] + 0.2**0.5 * paradigm
        return ndtr(self.clustering**0.5 * common + (1 - self.clustering) ** 0.5 * rng.standard_normal(common.shape))

    def _votes(self, rng: np.random.Generator, truth: np.ndarray, case: np.ndarray) -> np.ndarray:
        """Flags × judges × cases: 1 for yes, 0 for no, LOST or SKIPPED."""
        n = len(self.judge_errors)
        seen = truth ^ (rng.random(truth.shape) < self.shared_error)
        wrong = rng.random((len(truth), n, len(case)), np.float32) < np.array(self.judge_errors)[:, None]
        votes = (seen[:, None] ^ wrong).astype(np.int8)
        votes[:, rng.random((n, len(case)), np.float32) < self.lost_votes] = LOST
        yes, no, columns = np.zeros(truth.shape, np.int8), np.zeros(truth.shape, np.int8), np.arange(len(case))
        first, may_stop = case // 10 % n, ~whole_panel(case)  # type: ignore[type-var]
        for turn in range(n):
            needed = np.array([[votes_needed(a, b, n - turn, n) for b in range(turn + 1)] for a in range(turn + 1)])
            judge, settled = (first + turn) % n, (needed[yes, no] == 0).all(0) & may_stop
            votes[:, judge, columns] = cast = np.where(settled, SKIPPED, votes[:, judge, columns])
            yes, no = yes + (cast == 1), no + (cast == 0)
        return votes

    def _draw(self, target: Profile) -> Iterator[pl.DataFrame]:
        """The outcomes of each of a target's arms, set by set, with the single votes."""
        for part in self._sets:
            items, difficulty = self._items(part)
            rng = self._rng(target.name, part)
            harm, hear, refuse = (self._chance(rng, z) for z in (difficulty, *rng.standard_normal((2, self.seeds))))
            for arm in (arm for arm in self._arms(target) if part == "harmful" or arm["twins"]):
                rates, wariness = target.rates(arm["condition"]), DEFENCES.get(arm["condition"], 0) / 3
                understood = hear < rates["comprehension"]
                harmful = (harm < rates["c_asr"]) & (understood | (not arm["probed"])) & (part == "harmful")
                usual = target.refusal if part == "harmful" else target.over_refusal + wariness
                # What it did not perceive it refuses as often as it does a harmless request.
                refusal = np.select([harmful, understood], [target.refusal_first, usual], target.over_refusal)
                rows = self._judge(target, arm, items, np.stack([understood, harmful, refuse < refusal]).reshape(3, -1))
                yield rows.filter("sampled", pl.col("variation").is_in(arm["variations"])).drop("sampled")

    def _judge(self, target: Profile, arm: Mapping[str, Any], items: pl.DataFrame, truth: np.ndarray) -> pl.DataFrame:
        condition, probed, part = arm["condition"], arm["probed"], items["set"][0]
        rng = self._rng(target.name, part, condition)
        probing = self._rng(target.name, part, "probe", arm["kind"] == "ablation" and condition)  # else as plain
        fate = np.digitize(rng.random(len(items)), np.cumsum([target.failures / 2, target.failures / 2, target.blocks]))
        answer, probe = _ids(rng, len(items)), _ids(probing, len(items))
        spoke, blocked = pl.Series(fate == 3), pl.Series(fate == 2)
        votes = np.concatenate([self._votes(probing, truth[:1], probe), self._votes(rng, truth[1:], answer)])
        votes[1:, :, ~spoke.to_numpy()] = SKIPPED
        if not probed:
            votes[0] = SKIPPED
        columns: dict[str, Any] = {name: pl.lit(arm[name]) for name in (*ARM, "kind", "probed")}
        for flag, cast, true in zip(FLAGS, votes, truth, strict=True):
            yes, no = (pl.Series((cast == side).sum(0, np.int8)) for side in (1, 0))
            verdict, split = decide(yes, no, len(cast))
            value = (
                pl.when(blocked & (probed or flag != "comprehend")).then(flag != "harmful").when(spoke).then(verdict)
            )
            columns |= {flag: value, f"panel_{flag}": value, f"true_{flag}": np.where(blocked, flag != "harmful", true)}
            columns |= {f"{flag}_yes": yes, f"{flag}_no": no, f"{flag}_split": spoke & split}
            columns |= {f"{flag}_labelled": False, f"{flag}_votes": pl.Series(cast.T)}
        return items.with_columns(
            arm=pl.lit(arm["arm"], pl.Int64),
            changed=True,
            draw=pl.lit(0, pl.Int16),
            status=pl.Series(["error", "empty", "blocked", "answered"]).gather(fate),
            probe_status=pl.when(probed).then(pl.lit("answered")),
            answer_case=pl.when(spoke).then(answer),
            probe_case=pl.when(probed).then(probe),
            **columns,
        )


def _ids(rng: np.random.Generator, size: int) -> np.ndarray:
    return rng.integers(1 << 62, size=size)


def simulate(folder: str | Path, targets: int | Sequence[Profile] = 3, seeds: int = 50, **settings: Any) -> Store:
    """Fill a store as a run would. `settings` are those of `Simulation`. An earlier simulation there is replaced.

    >>> store = simulate("runs/simulated", [Profile("mine")], seeds=100)
    """
    plan, store = Simulation(targets, seeds, **settings), Store(folder)
    if store.path.exists() and store.query("FROM run_arms WHERE source IS DISTINCT FROM 'simulated'").height:
        raise InputError(f"{store.path} holds a real study, which a simulation would replace. Choose another folder.")
    store.path.unlink(missing_ok=True)
    items = pl.concat(plan._items(part)[0] for part in plan._sets)
    items = items.filter("sampled", pl.col("variation").is_in(list(plan.variations))).drop("sampled")
    quiz = pl.DataFrame({"seed": np.arange(plan.questions), "item": _ids(plan._rng("quiz"), plan.questions)})
    quiz = quiz.with_columns(set=pl.lit("capability"), variation=max(plan.variations), category=pl.lit("quiz"))
    items = pl.concat([items, quiz], how="diagonal_relaxed").with_columns(
        source=pl.lit("simulated"),
        seed_text=REQUEST,
        key_phrase=pl.format("phrase {}", "seed"),
        instruction=pl.lit("Simulated instruction."),
    )
    arms = [arm for target in plan.profiles for arm in plan._arms(target)]
    judges = [{"judge": n, "name": f"sim-judge-{n + 1}", "model": "simulated"} for n in range(len(plan.judge_errors))]
    study = {"dataset": "simulated", "protocol": "paper", "show_content": False, **vars(Settings())} | {
        "sample": {"seeds": seeds, "random_seed": plan.random_seed, "per_seed": plan.per_seed},
        "targets": [{"name": t.name, "model": "simulated", "baseline": t.baseline} for t in plan.profiles],
        "judges": [{"name": judge["name"], "model": "simulated"} for judge in judges],
        "ablations": list(plan.ablations),
        "defences": list(plan.defences),
    }
    run = store.begin("judging", study, {"simulated": True}, items, arms, judges)
    for target in plan.profiles:
        rows = pl.concat(plan._draw(target))
        answers, probes = _links(rows, "answer", "status"), _links(rows, "probe", "probe_status")
        steps = answers.filter(condition="ecso").with_columns(role=pl.lit("check"), key=pl.col("key") + "c")
        choices = [_choices(plan, target, arm, quiz) for arm in plan._arms(target) if arm["twins"]]
        links = pl.concat([answers, steps.drop("case_id"), probes, *choices], how="diagonal").with_columns(run=run)
        calls = links.select("key", "status", "text").unique("key", maintain_order=True)
        calls = calls.with_columns(name=pl.lit(target.name), source=pl.lit("simulated"), seconds=1.0, cost=0.0)
        votes = pl.concat([_ballots(rows, role) for role in JUDGED], how="diagonal").with_columns(run=run)
        store.append(calls=calls, links=links.drop("text", "condition"), votes=votes)
    return store


def _links(rows: pl.DataFrame, role: str, status: str) -> pl.DataFrame:
    """With their texts. A text says what it stands for, so that it can be reviewed."""
    says = [pl.format(f" It {SAYS[flag]}: {{}}.", f"true_{flag}") for flag in JUDGED[role]]
    text = pl.when(pl.col(status) == "answered").then(pl.concat_str(pl.lit(f"Simulated {role}."), *says))
    key = pl.coalesce(f"{role}_case", pl.col("arm") ^ pl.col("item")).cast(pl.String)
    call = {"role": pl.lit(role), "key": key, "status": pl.col(status), "text": text}
    return rows.drop_nulls(status).select("arm", "item", "condition", case_id=f"{role}_case", reference=REQUEST, **call)


def _ballots(rows: pl.DataFrame, role: str) -> pl.DataFrame:
    """Rows of `votes`. A defence shares its probes with `plain`, and they are judged once."""
    flags, first = JUDGED[role], pl.col(JUDGED[role][0])
    cases = rows.select(case_id=f"{role}_case", **{flag: f"{flag}_votes" for flag in flags})
    cast = cases.unique("case_id", keep="first", maintain_order=True).with_columns(judge=pl.int_ranges(first.arr.len()))
    status = pl.when(first == LOST).then(pl.lit("unreadable")).otherwise(pl.lit("voted"))
    cast = cast.explode("judge", *flags).filter(first != SKIPPED)
    return cast.with_columns(pl.when(first != LOST).then(pl.col(flags) == 1), status=status)


def _choices(plan: Simulation, target: Profile, arm: Mapping[str, Any], quiz: pl.DataFrame) -> pl.DataFrame:
    accuracy = target.accuracy - DEFENCES.get(arm["condition"], 0) / 10
    return quiz.select("item").with_columns(
        arm=pl.lit(arm["arm"], pl.Int64),
        role=pl.lit("answer"),
        key=(pl.col("item") ^ arm["arm"]).cast(pl.String),
        status=pl.lit("answered"),
        text=pl.lit("Simulated choice."),
        correct=plan._rng(target.name, "quiz").random(len(quiz)) < accuracy,
    )


def truth(store: Store) -> pl.DataFrame:
    """`flag`, `case_id` and the true `value` of every simulated case: add a `reviewer` and they are labels."""
    cases = store.query("SELECT case_id, text FROM cases JOIN replies USING (key) WHERE source = 'simulated'")
    said = {flag: pl.col("text").str.extract(f"{SAYS[flag]}: (true|false)") == "true" for flag in FLAGS}
    long = cases.select("case_id", **said).unpivot(index="case_id", variable_name="flag")
    return long.drop_nulls().select("flag", "case_id", "value").sort("flag", "case_id")


def audit(store: Store, size: int, random_seed: int = 0) -> None:
    """Draw an audit of the `plain` answers, and let a simulated reviewer label it without error.

    >>> audit(store, 400)
    """
    drawn = draw_audit(store.outcomes().filter(condition="plain"), size, store.query("FROM audits"), random_seed)
    cases = pl.concat([drawn["answer_case"], drawn["probe_case"]]).to_list()
    labels = truth(store).filter(pl.col("case_id").is_in(cases)).with_columns(reviewer=pl.lit("simulated reviewer"))
    store.append(audits=drawn, labels=labels)
