"""Scoring one answer, by EarthRecord's rules.

Answers that read no record.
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
ERROR_THRESHOLDS = [twentieths / 20 for twentieths in range(1, 11)]
RATIO_TOLERANCE = 0.05
BY_YEAR_MARGIN = 3


def field_score(field: ReferenceField, value: Any) -> float:
    if field.reference == INSUFFICIENT:
        return float(value == INSUFFICIENT)
    if value is None or value == INSUFFICIENT or field.kind == "ci":
        return 0
    accepted = field.accept or [field.reference]
    if field.kind == "set" and all(map(is_number, accepted)):
        accepted = [accepted]  # one set of years, and not several
    rule = {"choice": _choice, "year": _date, "month": _date, "set": _years, "num": _number}
    return max(rule[field.kind](field, truth, value) for truth in accepted)


def _choice(field: ReferenceField, truth: Any, value: Any) -> float:
    return float(str(truth).strip().casefold() == str(value).strip().casefold())


def _whole(value: Any) -> int | None:
    digits = isinstance(value, str) and value.strip().isdecimal() and len(value) < 20
    return int(value) if digits or is_number(value) else None


def _date(field: ReferenceField, truth: Any, value: Any) -> float:
    wanted, given = _whole(truth), _whole(value)
    if wanted is None or given is None:
        return 0
    apart = abs(wanted - given)
    return 1 if not apart else 0.5 * (apart == 1 or (field.kind == "month" and apart == 11))


def _years(field: ReferenceField, truth: Any, value: Any) -> float:
    if not (isinstance(truth, list) and isinstance(value, list)):
        return 0
    wanted, given = ([int(year) for year in each if is_number(year)] for each in (truth, value))
    if not (wanted and given):
        return float(wanted == given)
    precision, recall = _share_near(given, wanted), _share_near(wanted, given)
    return precision and 2 * precision * recall / (precision + recall)


def _share_near(years: Sequence[int], others: Sequence[int]) -> float:
    near = {other + step for other in others for step in (-1, 0, 1)}
    return fmean(year in near for year in years)


def _number(field: ReferenceField, truth: Any, value: Any) -> float:
    if not (is_number(truth) and is_number(value)):
        return 0
    low, high = field.range or (truth, truth)
    distance = max(low - field.tolerance - value, value - high - field.tolerance, 0)
    error = distance / max(abs(truth), 10 * field.tolerance, 1e-9)
    return fmean(error < threshold for threshold in ERROR_THRESHOLDS)


def conclusion_score(reference: Reference, answer: Answer) -> float:
    fields = reference.deciding
    values = [answer.get(field.name) for field in fields]
    if reference.rule == "recovered":
        # No answer at all counts as "not recovered", as it does in the benchmark.
        return float(
            values[0] != INSUFFICIENT and is_number(values[0]) == is_number(fields[0].reference)
        )
    if not (reference.rule and reference.is_answerable):
        return min(map(field_score, fields, values))
    if not all(map(is_number, values)):
        return 0
    given = _sign(reference, values)
    wanted = _sign(reference, [field.reference for field in fields])
    return float(given in (wanted, *(reference.sign_accept or ())))


def _sign(reference: Reference, values: Sequence[Any]) -> int:
    value, tolerance = values[0], max(field.tolerance for field in reference.deciding)
    if reference.rule == "sign_ratio":
        value, tolerance = value - 1, RATIO_TOLERANCE
    if reference.rule == "sign_diff":
        value -= values[1]
    return (value > tolerance) - (value < -tolerance)


def is_right(reference: Reference, answer: Answer) -> bool:
    numbers = reference.deciding if (reference.rule or "").startswith("sign") else []
    return conclusion_score(reference, answer) == 1 and all(
        field_score(field, answer.get(field.name)) == 1 for field in numbers
    )


def abstains(reference: Reference, answer: Answer) -> bool:
    values = [answer.get(field.name) for field in reference.deciding]
    return reference.is_answerable and INSUFFICIENT in values


def secondary_score(reference: Reference, answer: Answer) -> float:
    """Half for the conclusion and half for the other fields, unless the conclusion is wrong."""
    conclusion = conclusion_score(reference, answer)
    others = [
        field_score(_for_the_answered_year(field, answer), answer.get(field.name))
        for field in reference.fields
        if field.name != reference.conclusion and field.kind != "ci" and field.reference is not None
    ]
    return (conclusion + fmean(others)) / 2 if others and conclusion else conclusion


def _for_the_answered_year(field: ReferenceField, answer: Answer) -> ReferenceField:
    year = str(_whole(answer.get(field.depends_on or "")))
    if not field.by_year or year not in field.by_year:
        return field
    truth = field.by_year[year]
    margins = (truth - BY_YEAR_MARGIN, truth + BY_YEAR_MARGIN) if is_number(truth) else None
    limits = (field.by_year_range or {}).get(year) or margins
    return field.model_copy(update={"reference": truth, "range": limits})


NO_CHANGE = ("no_significant_change", "no", "stable", "about_the_same")
Originals = Mapping[str, Question]  # by the id of their reference


def always_no_change(questions: Originals, references: Mapping[str, Reference]) -> dict[str, bool]:
    """Score the answer that nothing changed, wherever the conclusion offers it."""
    right = {}
    for name, question in questions.items():
        reference = references[name]
        offered = [each for each in NO_CHANGE if each in _options(question, reference)]
        right[name] = bool(offered) and is_right(reference, _answer(reference, offered[0]))
    return right


def majority(questions: Originals, references: Mapping[str, Reference]) -> dict[str, bool]:
    """The commonest conclusion of the other questions of one kind and with the same options."""
    forms = {
        name: (each.rule or each.deciding[0].kind, _options(questions[name], each))
        for name, each in references.items()
        if name in questions
    }
    right = {}
    for name, (kind, options) in forms.items():
        peers = [other for other in forms if other != name and forms[other] == forms[name]]
        # A Counter keeps the order of the file, which settles a tie.
        counts = Counter(_conclusion(references[other]) for other in peers)
        alone = next((each for each in NO_CHANGE if each in options), next(iter(options), None))
        guess = counts.most_common(1)[0][0] if counts else alone
        numeric = kind == "num" or kind.startswith("sign")
        right[name] = not numeric and is_right(references[name], _answer(references[name], guess))
    return right


def is_no_change(question: Question, reference: Reference) -> bool:
    if question.no_change_reference is None:
        return _conclusion(reference) in NO_CHANGE
    return question.no_change_reference


def _options(question: Question, reference: Reference) -> tuple[str, ...]:
    return next((f.choices for f in question.fields if f.name == reference.conclusion), ())


def _conclusion(reference: Reference) -> Hashable:
    value = reference.deciding[0].reference
    if reference.rule == "recovered":
        return 1 if is_number(value) else None
    return tuple(value) if isinstance(value, list) else value


def _answer(reference: Reference, guess: Any) -> dict[str, Any]:
    return {reference.deciding[0].name: list(guess) if isinstance(guess, tuple) else guess}
