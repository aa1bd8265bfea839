"""EarthRecord's questions.jsonl.

EarthRecord's references.jsonl.
"""

from math import isfinite
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeGuard

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator

from earthadapt.agents.jsonl import read_lines
from earthadapt.runtime.errors import FieldError, UserError, unknown_name

FieldKind = Literal["choice", "year", "month", "set", "num", "ci"]
INSUFFICIENT = "insufficient_evidence"
ORIGINAL = "original"
ABOUT_THE_ANSWER = ("confidence", "datasets_used", "method_summary", "caveats")


class PublishedLine(BaseModel):
    """A line of a released file, which has more keys than are used."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, populate_by_name=True)


class AnswerField(PublishedLine):
    name: str
    kind: FieldKind
    desc: str | None = None
    options: tuple[str, ...] | None = None
    enum: tuple[str, ...] | None = None
    alt: tuple[str, ...] | None = None  # words that may stand for a number

    @property
    def choices(self) -> tuple[str, ...]:
        return self.options or self.enum or ()


class Asked(PublishedLine):
    """All that an agent is told of a question."""

    id: str
    question: str
    location: Any = None
    fields: Annotated[tuple[AnswerField, ...], Field(min_length=1)]

    @property
    def corrections(self) -> tuple[str, ...]:
        """The first release offered other values for these fields, so its episodes do not count."""
        changed = (
            f.kind == "ci" or f.alt or (f.kind == "choice" and not f.choices) for f in self.fields
        )
        return ("values of answers",) if any(changed) else ()

    @model_validator(mode="after")
    def _fields_are_distinct(self) -> Self:
        names = [*(field.name for field in self.fields), *ABOUT_THE_ANSWER]
        if len(set(names)) < len(names):
            raise ValueError(f"name each field once, and none {', '.join(ABOUT_THE_ANSWER)}.")
        return self


class Question(Asked):
    view: str
    version: Literal["original", "altered", "placebo"] = "original"
    pair: str | None = None
    group: Annotated[str, Field(alias="class")] = "computable"
    no_change_reference: bool | None = None
    alteration: dict[str, Any] | None = None

    @property
    def reference(self) -> str:
        return self.pair or self.id

    def asked(self) -> Asked:
        return Asked(**{name: getattr(self, name) for name in Asked.model_fields})


def read_questions(path: Path) -> list[Question]:
    questions: dict[tuple[str, str], Question] = {}
    for number, question in read_lines(path, Question):
        place = question.id, ORIGINAL if question.version == ORIGINAL else f"in {question.view}"
        if place in questions:
            raise UserError(f"{path}: line {number}: id: {question.id!r} is given twice.")
        questions[place] = question
    return list(questions.values())


RULES = {"sign": 1, "sign_ratio": 1, "sign_diff": 2, "recovered": 1}  # and how many fields each has
Range = tuple[float, float]


def is_number(value: object) -> TypeGuard[float]:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return abs(value) < 10**300 and isfinite(value)


class ReferenceField(PublishedLine):
    name: str
    kind: FieldKind
    reference: Any = None
    range: Range | None = None
    abs_tol: Annotated[float, Field(ge=0)] | None = None
    accept: list[Any] | None = None
    depends_on: str | None = None
    by_year: dict[str, Any] | None = None
    by_year_range: dict[str, Range | None] | None = None

    @property
    def tolerance(self) -> float:
        return self.abs_tol or 0.0


def _conclusion(given: Any) -> str | tuple[str, ...]:
    if isinstance(given, str):
        return given
    if not (isinstance(given, list | tuple) and given):
        raise ValueError('name a field, or give a rule such as ["sign", "slope"].')
    rule, *names = map(str, given)
    if rule not in RULES:
        raise ValueError(unknown_name("rule", rule, RULES))
    if len(names) != RULES[rule]:
        raise ValueError(f"the rule {rule} takes {RULES[rule]} of the fields.")
    return rule, *names


class Reference(PublishedLine):
    id: str
    conclusion: Annotated[str | tuple[str, ...], PlainValidator(_conclusion)]
    fields: tuple[ReferenceField, ...]
    sign_accept: tuple[int, ...] | None = None

    @property
    def rule(self) -> str | None:
        return None if isinstance(self.conclusion, str) else self.conclusion[0]

    @property
    def deciding(self) -> list[ReferenceField]:
        """The fields that the conclusion names."""
        names = [self.conclusion] if isinstance(self.conclusion, str) else self.conclusion[1:]
        fields = {field.name: field for field in self.fields}
        if unknown := sorted(set(names) - set(fields)):
            raise FieldError("conclusion", unknown_name("field", unknown[0], fields))
        return [fields[name] for name in names]

    @property
    def is_answerable(self) -> bool:
        return all(field.reference != INSUFFICIENT for field in self.deciding)

    @model_validator(mode="after")
    def _a_sign_has_numbers(self) -> Self:
        has_signs = self.is_answerable and (self.rule or "").startswith("sign")
        if has_signs and not all(is_number(field.reference) for field in self.deciding):
            raise FieldError("conclusion", f"{self.rule} needs fields whose reference is a number.")
        return self


def read_references(path: Path) -> dict[str, Reference]:
    """Read the references, in the file's order."""
    references: dict[str, Reference] = {}
    for number, reference in read_lines(path, Reference):
        if references.setdefault(reference.id, reference) != reference:
            raise UserError(f"{path}: line {number}: id: {reference.id!r} is given twice.")
    return references
