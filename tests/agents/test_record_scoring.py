"""EarthRecord's rules, on answers worked by hand."""

import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from earthadapt.agents.record import scoring
from earthadapt.agents.record.analysis import Analysis
from earthadapt.agents.record.questions import Question, Reference, ReferenceField
from earthadapt.agents.record.scoring import abstains, field_score, is_right, secondary_score
from tests.support.commands import earthadapt, refusal

IE = "insufficient_evidence"
OPTIONS = ["increase", "decrease", "no_significant_change"]


def field(kind, reference, name="f", **more):
    return {"name": name, "kind": kind, "reference": reference, **more}


def reference(conclusion, *fields, **more):
    return Reference(**{"id": "q", "conclusion": conclusion, "fields": fields} | more)


@pytest.mark.parametrize(
    ("described", "scores"),
    [
        (field("choice", "Forest"), [(" forest ", 1), ("crop", 0), (IE, 0), (None, 0)]),
        (field("choice", "a", accept=["b", "c"]), [("C", 1), ("a", 0)]),
        (field("choice", IE), [(IE, 1), ("yes", 0), (None, 0)]),
        (field("num", IE), [(IE, 1), (0, 0)]),
        (
            field("year", 2015),
            [(2015, 1), (2015.0, 1), ("2015", 1), (2014, 0.5), (2017, 0), ("x", 0)],
        ),
        (field("year", 2015, accept=[2010, 2012]), [(2012, 1), (2011, 0.5), (2015, 0), (2001, 0)]),
        (field("month", 12), [(12, 1), (1, 0.5), (11, 0.5), (2, 0), (True, 0)]),
        (field("month", 1), [(12, 0.5), (11, 0)]),
        # Two of three answers are near, and one of two references: 2 * (2/3 * 1/2) / (7/6).
        (field("set", [2001, 2010]), [([2000, 2002, 2020], 4 / 7), ([2002, 2009], 1), ([], 0)]),
        (field("set", [2001]), [([2003], 0), (2001, 0)]),
        (field("set", []), [([], 1), ([2001], 0), (None, 0)]),
        # 112 is 0.12 off, and so below the eight thresholds from 0.15 up.
        (field("num", 100), [(100, 1), (104.9, 1), (105, 0.9), (112, 0.8), (51, 0.1), (150, 0)]),
        (field("num", -100, range=[-110, -90], abs_tol=2), [(-88, 1), (-76, 0.8), (-134, 0.6)]),
        # Near zero, the scale is ten tolerances.
        (field("num", 0, abs_tol=1), [(-1, 1), (2.2, 0.8), (6, 0)]),
        (field("num", 0), [(0, 1), (1e-6, 0)]),
        (
            field("num", 1),
            [("1", 0), (True, 0), (float("nan"), 0), (float("inf"), 0), (10**400, 0)],
        ),
        (field("ci", [1, 2]), [([1, 2], 0)]),
    ],
)
def test_each_kind_of_field(described, scores):
    actual = [field_score(ReferenceField(**described), value) for value, _ in scores]
    assert actual == pytest.approx([score for _, score in scores])


SLOPE = field("num", 2, range=[-0.4, 3], abs_tol=0.5)
RATIO = field("num", 1.1, range=[1, 1.2])
PAIR = field("num", 10, range=[8, 12], abs_tol=0.1), field("num", 8, "g", range=[6, 10], abs_tol=1)


@pytest.mark.parametrize(
    ("known", "right", "wrong"),
    [
        (reference("f", field("year", 2015)), [2015], [2016, IE, None]),
        # 3.7 is 0.04 beyond its range, and passes. 4 has the sign, but is too far out.
        (reference(["sign", "f"], SLOPE), [0.6, 3.7], [0.5, -0.7, 4, IE, None]),
        (reference(["sign", "f"], SLOPE, sign_accept=[0]), [0.5, -0.5], [-0.7]),
        (reference(["sign_ratio", "f"], RATIO), [1.06, 1.2], [1.04, 0.9, 1.3]),
        (
            reference(["sign_ratio", "f"], field("num", 1.02, range=[0.9, 1.1])),
            [0.96],
            [1.06, 0.94],
        ),
        (
            reference(["sign_diff", "f", "g"], *PAIR),
            [(10, 8), (9, 7.9)],
            [(9, 8.5), (20, 8), (10, IE)],
        ),
        (reference(["recovered", "f"], field("num", 6)), [6, 40], ["not_recovered", IE, None]),
        (reference(["recovered", "f"], field("num", "not_recovered")), ["never", None], [6, IE]),
        (reference(["sign", "f"], field("num", IE)), [IE], [1, None]),
    ],
)
def test_each_rule_of_conclusion(known, right, wrong):
    def judged(values):
        listed = values if isinstance(values, tuple) else [values]
        return is_right(known, dict(zip("fg", listed, strict=False)))

    assert [*map(judged, right)] == [True] * len(right)
    assert [*map(judged, wrong)] == [False] * len(wrong)


def test_the_secondary_score_and_abstention():
    by_year = {"depends_on": "f", "by_year": {"2015": 40, "2016": 80}}
    others = field("num", 40, "area", **by_year), field("num", None, "x"), field("ci", [0, 1], "c")
    known = reference("f", field("year", 2015), field("choice", "fire", "cause"), *others)
    assert secondary_score(known, {"f": 2015, "cause": "fire", "area": 43}) == 1
    assert secondary_score(known, {"f": 2015, "cause": "wind", "area": 40}) == 0.75
    assert secondary_score(known, {"f": 2016, "cause": "wind", "area": 77}) == 0.5
    assert secondary_score(known, {"f": 2020, "cause": "fire", "area": 40}) == 0
    assert secondary_score(reference("f", field("year", 2015)), {"f": 2016}) == 0.5
    assert not is_right(reference("area", others[0]), {"f": 2016, "area": 80})
    assert abstains(known, {"f": IE})
    assert not abstains(known, {"f": 1, "cause": IE})
    assert not abstains(reference("f", field("year", IE)), {"f": IE})


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    st.lists,
    max_leaves=4,
)


@pytest.mark.slow
@given(st.sampled_from(["choice", "year", "month", "set", "num"]), JSON, JSON)
def test_any_answer_scores_from_0_to_1(kind, truth, value):
    assert 0 <= field_score(ReferenceField(**field(kind, truth)), value) <= 1


def asked(answers, **more):
    """Questions about a direction, and their references."""
    fields = [{"name": "direction", "kind": "choice", "options": OPTIONS}]
    questions = {
        n: Question(id=n, question="?", view="site", fields=fields, **more) for n in answers
    }
    known = {
        n: reference("direction", field("choice", a, "direction"), id=n) for n, a in answers.items()
    }
    return questions, known


def test_the_baselines():
    up, down, same = OPTIONS
    questions, known = asked({"a": down, "b": up, "c": up, "d": same, "e": down})
    # Without a, or e, two say up. Without b or c, two say down. For d they tie, and a came first.
    assert not any(scoring.majority(questions, known).values())
    questions, known = asked({"a": up, "b": up, "c": down})
    assert scoring.majority(questions, known) == {"a": True, "b": True, "c": False}
    questions, known = asked({"c": down, "a": up, "b": up})
    assert not any(scoring.majority(questions, known).values())
    questions, known = asked({"a": same, "b": up})
    assert scoring.always_no_change(questions, known) == {"a": True, "b": False}
    numbers = {name: reference("f", field("num", 5), id=name) for name in questions}
    assert not any(scoring.majority(questions, numbers).values())


def test_pass_cubed_and_the_cases_of_the_controls():
    up, down, same = OPTIONS
    passes = {  # on the original, on the altered view, and with a closed book
        "moved": ([up] * 3, [up, same, down], [same] * 3),
        "known": ([up] * 3, [up] * 3, [up] * 3),
        "beyond": ([up] * 3, [up] * 3, [up, up, same]),
        "still": ([same] * 3, [same] * 3, [up] * 3),
        "unsteady": ([up, up, same], [up] * 3, [same] * 3),
    }
    questions, known = asked({name: answers[0][0] for name, answers in passes.items()})
    altered = {"view": "drift", "version": "altered", "alteration": {"type": "Terra NDVI"}}
    pairs = [question.model_copy(update=altered) for question in questions.values()]
    conditions = [("record", "site", "original"), ("record", "drift", "altered")]
    conditions.append(("closed_book", "site", "original"))
    runs = [
        dict(zip(("setting", "view", "version"), condition, strict=True))
        | {"model": "m", "question": name, "pass": number}
        | {"answer": {"direction": value, "confidence": 90 if value == up else 50}}
        for name, answers in passes.items()
        for condition, values in zip(conditions, answers, strict=True)
        for number, value in enumerate(values)
    ]
    analysis = Analysis(runs, [*questions.values(), *pairs], known)
    cases = analysis.controls()
    assert list(cases["case"]) == ["moved", "held", "beyond", "held", "wrong_on_original"]
    assert (cases["with_alteration"].sum(), cases["against"].sum()) == (2, 1)
    scores = analysis.scores().query("`class` == 'all' and setting == 'record'").set_index("metric")
    # Of five questions drawn, 5.8% of draws have three or more unsteady ones, and 0.7% four.
    assert scores.loc["all_passes", ["value", "ci_low", "ci_high"]].tolist() == [0.8, 0.4, 1]
    assert scores.loc["right", "value"] == pytest.approx(14 / 15)
    assert scores.loc["confidence_auroc", "value"] == pytest.approx((11 + 3 / 2) / 14)
    open_book = Analysis(
        [run for run in runs if run["setting"] == "record"], [*questions.values(), *pairs], known
    )
    assert list(open_book.controls()["case"][1:4]) == ["unmoved", "unmoved", "held"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    known = [
        {"id": "q1", "conclusion": "f", "fields": [field("year", 2015)], "canary": "x"},
        {"id": 2, "conclusion": ["sign", "f"], "fields": [SLOPE]},
    ]
    (tmp_path / "references.jsonl").write_text("\n".join(map(json.dumps, known)))
    runs = [
        {"model": "a, b", "question": "q1", "pass": 1, "answer": {"f": 2015}, "status": "ok"},
        {"model": "=c", "question": 2, "pass": 2, "answer": {"f": -1}},
        {"model": "é", "question": "q1", "pass": 3, "answer": None},
    ]
    return [json.dumps(run, ensure_ascii=False) for run in runs]


@pytest.mark.parametrize(
    "written",
    [
        lambda lines: "\n".join(lines).encode(),
        lambda lines: ("\r\n\r\n".join(lines) + "\r\n").encode("utf-8-sig"),
        lambda lines: "\n".join(lines).encode("utf-16"),
        lambda lines: gzip.compress("\n".join(lines).encode()),
    ],
)
def test_stored_answers_are_scored(stored, tmp_path, written):
    (tmp_path / "runs.jsonl").write_bytes(written(stored))
    printed, _ = earthadapt("agents", "score", "references.jsonl", "runs.jsonl")
    assert printed == 'model,question,pass,right\n"a, b",q1,1,1\n\'=c,2,2,0\né,q1,3,0\n'


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        (
            "runs",
            '{"model": "m", "question": "q7", "pass": 1}',
            "line 4: question: unknown id 'q7'",
        ),
        ("runs", '{"model": "m", "question": "q1"}', "line 4: pass: is required"),
        ("runs", '{"model": "m", "quest', "line 4: Unterminated string"),
        ("runs", "[" * 100_000, "line 4: "),
        ("references", '{"id": "q", "conclusion": "g", "fields": []}', "unknown field 'g'"),
        ("references", '{"id": "q", "conclusion": ["sine", "f"], "fields": []}', "mean 'sign'"),
        ("references", json.dumps({"id": 2, "conclusion": "f", "fields": [SLOPE]}), "given twice"),
    ],
    ids=range(7),
)
def test_a_faulty_line_is_named(stored, tmp_path, file, line, message):
    (tmp_path / "runs.jsonl").write_text("\n".join(stored), "utf-8")
    with (tmp_path / f"{file}.jsonl").open("a") as appended:
        appended.write("\n" + line)
    error = refusal("agents", "score", "references.jsonl", "runs.jsonl")
    assert f"{file}.jsonl: line " in error
    assert message in error
