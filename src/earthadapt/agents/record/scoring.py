"""EarthRecord's rules for scoring one answer, and its two baselines, which read no record.

docs/agents.md states the rules. `analysis.py` and `earthadapt agents score` apply them to runs.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import Any

from earthadapt.agents.record.questions import (
    INSUFFICIENT,
    Question,
    Reference,
    ReferenceField,
    is_number,
)

Answer = Mapping[str, Any]
Originals = Mapping[str, Question]  # by the id of their reference
ERROR_THRESHOLDS = [twentieths / 20 for twentieths in range(1, 11)]
RATIO_TOLERANCE = 0.05
BY_YEAR_MARGIN = 3
NO_CHANGE = ("no_significant_change", "no", "stable", "about_the_same")


def field_score(field: ReferenceField, value: Any) -> float:
    """Score one field of an answer from 0 to 1, against the best of its accepted values."""
    if field.reference == INSUFFICIENT:
        return float(value == INSUFFICIENT)
    if value is None or value == INSUFFICIENT or field.kind == "ci":
        return 0
    accepted = field.accept or [field.reference]
    if field.kind == "set" and all(map(is_number, accepted)):
        accepted = [accepted]  # one set of years, and not several
    scorers = {"choice": _score_choice, "set": _score_years, "num": _score_number}
    score = scorers.get(field.kind, _score_date)  # a year or a month
    return max(score(field, truth, value) for truth in accepted)


def _score_choice(field: ReferenceField, truth: Any, value: Any) -> float:
    return float(str(truth).strip().casefold() == str(value).strip().casefold())


def _as_int(value: Any) -> int | None:
    is_digits = isinstance(value, str) and value.strip().isdecimal() and len(value) < 20
    return int(value) if is_digits or is_number(value) else None


def _score_date(field: ReferenceField, truth: Any, value: Any) -> float:
    truth, value = _as_int(truth), _as_int(value)
    if truth is None or value is None:
        return 0
    apart = abs(truth - value)
    if apart == 1 or (field.kind == "month" and apart == 11):
        return 0.5
    return float(apart == 0)


def _score_years(field: ReferenceField, truth: Any, value: Any) -> float:
    """Return the F1 score of two sets of years, which match if they are at most one apart."""
    if not (isinstance(truth, list) and isinstance(value, list)):
        return 0
    truth, value = ([int(year) for year in years if is_number(year)] for years in (truth, value))
    if not (truth and value):
        return float(truth == value)
    precision, recall = _share_near(value, truth), _share_near(truth, value)
    return 2 * precision * recall / (precision + recall) if precision else 0


def _share_near(years: Sequence[int], others: Sequence[int]) -> float:
    near = {other + step for other in others for step in (-1, 0, 1)}
    return fmean(year in near for year in years)


def _score_number(field: ReferenceField, truth: Any, value: Any) -> float:
    if not (is_number(truth) and is_number(value)):
        return 0
    low, high = field.range or (truth, truth)
    distance = max(low - field.tolerance - value, value - high - field.tolerance, 0)
    error = distance / max(abs(truth), 10 * field.tolerance, 1e-9)
    return fmean(error < threshold for threshold in ERROR_THRESHOLDS)


def _conclusion_score(reference: Reference, answer: Answer) -> float:
    fields = reference.deciding_fields
    values = [answer.get(field.name) for field in fields]
    if reference.rule == "recovered":
        # No answer at all counts as "not recovered", as it does in the benchmark.
        agrees = is_number(values[0]) == is_number(fields[0].reference)
        return float(agrees and values[0] != INSUFFICIENT)
    if not (reference.rule and reference.is_answerable):
        return min(map(field_score, fields, values))
    if not all(map(is_number, values)):
        return 0
    true_sign = _sign(reference, [field.reference for field in fields])
    return float(_sign(reference, values) in (true_sign, *(reference.sign_accept or ())))


def _sign(reference: Reference, values: Sequence[Any]) -> int:
    """Return -1, 0 or 1 for the values under the reference's rule. Within tolerance it is 0."""
    value, tolerance = values[0], max(field.tolerance for field in reference.deciding_fields)
    if reference.rule == "sign_ratio":
        value, tolerance = value - 1, RATIO_TOLERANCE
    if reference.rule == "sign_diff":
        value -= values[1]
    return (value > tolerance) - (value < -tolerance)


def is_right(reference: Reference, answer: Answer) -> bool:
    """Whether the conclusion scores 1, and under a sign rule each of its numbers too."""
    numbers = reference.deciding_fields if (reference.rule or "").startswith("sign") else []
    return _conclusion_score(reference, answer) == 1 and all(
        field_score(field, answer.get(field.name)) == 1 for field in numbers
    )


def abstains(reference: Reference, answer: Answer) -> bool:
    """Whether the answer claims insufficient evidence, though the question can be answered."""
    values = [answer.get(field.name) for field in reference.deciding_fields]
    return reference.is_answerable and INSUFFICIENT in values


def secondary_score(reference: Reference, answer: Answer) -> float:
    """Score half for the conclusion and half for the other fields, or 0 for a wrong conclusion."""
    conclusion = _conclusion_score(reference, answer)
    others = [
        field_score(_for_answered_year(field, answer), answer.get(field.name))
        for field in reference.fields
        if field.name != reference.conclusion and field.kind != "ci" and field.reference is not None
    ]
    return (conclusion + fmean(others)) / 2 if others and conclusion else conclusion


def _for_answered_year(field: ReferenceField, answer: Answer) -> ReferenceField:
    """Return the field with the reference of the answered year, if it has one by year."""
    year = str(_as_int(answer.get(field.depends_on or "")))
    if not field.by_year or year not in field.by_year:
        return field
    truth = field.by_year[year]
    margins = (truth - BY_YEAR_MARGIN, truth + BY_YEAR_MARGIN) if is_number(truth) else None
    limits = (field.by_year_range or {}).get(year) or margins
    return field.model_copy(update={"reference": truth, "range": limits})


def always_no_change(questions: Originals, references: Mapping[str, Reference]) -> dict[str, bool]:
    """Return whether each question is solved by answering that nothing changed."""
    right = {}
    for name, question in questions.items():
        reference = references[name]
        offered = [option for option in NO_CHANGE if option in _options(question, reference)]
        right[name] = bool(offered) and is_right(reference, _as_answer(reference, offered[0]))
    return right


def majority(questions: Originals, references: Mapping[str, Reference]) -> dict[str, bool]:
    """Return whether each question is solved by the commonest conclusion of its peers.

    Its peers are the other questions of the same kind and with the same options.
    """
    forms = {
        name: (ref.rule or ref.deciding_fields[0].kind, _options(questions[name], ref))
        for name, ref in references.items()
        if name in questions
    }
    right = {}
    for name, (kind, options) in forms.items():
        peers = [other for other in forms if other != name and forms[other] == forms[name]]
        # A Counter keeps the order of the file, which settles a tie.
        counts = Counter(_true_conclusion(references[other]) for other in peers)
        default = next((word for word in NO_CHANGE if word in options), next(iter(options), None))
        guess = counts.most_common(1)[0][0] if counts else default
        numeric = kind == "num" or kind.startswith("sign")
        reference = references[name]
        right[name] = not numeric and is_right(reference, _as_answer(reference, guess))
    return right


def is_no_change(question: Question, reference: Reference) -> bool:
    """Whether the right answer is that nothing changed."""
    if question.no_change_reference is None:
        return _true_conclusion(reference) in NO_CHANGE
    return question.no_change_reference


def _options(question: Question, reference: Reference) -> tuple[str, ...]:
    return next((f.choices for f in question.fields if f.name == reference.conclusion), ())


def _true_conclusion(reference: Reference) -> Hashable:
    value = reference.deciding_fields[0].reference
    if reference.rule == "recovered":
        return 1 if is_number(value) else None
    return tuple(value) if isinstance(value, list) else value


def _as_answer(reference: Reference, guess: Any) -> dict[str, Any]:
    return {reference.deciding_fields[0].name: list(guess) if isinstance(guess, tuple) else guess}
