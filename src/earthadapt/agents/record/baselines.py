"""Answers that read no record."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

from earthadapt.agents.record.questions import Question
from earthadapt.agents.record.references import Reference, is_number
from earthadapt.agents.record.scoring import is_right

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
