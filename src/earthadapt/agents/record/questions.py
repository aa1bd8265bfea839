"""EarthRecord's two input files: questions.jsonl, and references.jsonl with the right answers.

An answer has named fields. A reference gives each field's right value, and a conclusion: the field,
or the rule over fields, that decides whether the answer is right. `scoring.py` applies it.
"""

from math import isfinite
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeGuard

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator

from earthadapt.agents.jsonl import read_lines
from earthadapt.runtime.errors import FieldError, UserError, unknown_name_message

FieldKind = Literal["choice", "year", "month", "set", "num", "ci"]
INSUFFICIENT = "insufficient_evidence"
ORIGINAL = "original"
COMMON_FIELDS = ("confidence", "datasets_used", "method_summary", "caveats")
FIELDS_PER_RULE = {"sign": 1, "sign_ratio": 1, "sign_diff": 2, "recovered": 1}
Range = tuple[float, float]


class PublishedLine(BaseModel):
    """A line of a released file. Keys that are not declared are ignored."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True, populate_by_name=True)


class AnswerField(PublishedLine):
    """One field that an answer must fill."""

    name: str
    kind: FieldKind
    desc: str | None = None
    options: tuple[str, ...] | None = None
    enum: tuple[str, ...] | None = None
    alt: tuple[str, ...] | None = None  # words that may stand for a number

    @property
    def choices(self) -> tuple[str, ...]:
        return self.options or self.enum or ()


class AskedQuestion(PublishedLine):
    """The part of a question that an agent is told, and that its episodes' keys depend on."""

    id: str
    question: str
    location: Any = None
    fields: Annotated[tuple[AnswerField, ...], Field(min_length=1)]

    @property
    def corrections(self) -> tuple[str, ...]:
        """Its recipe's corrections: version 0.1.0 allowed other answers in some kinds of field."""
        for field in self.fields:
            if field.kind == "ci" or field.alt or (field.kind == "choice" and not field.choices):
                return ("values of answers",)
        return ()

    @model_validator(mode="after")
    def _fields_are_distinct(self) -> Self:
        names = [*(field.name for field in self.fields), *COMMON_FIELDS]
        if len(set(names)) < len(names):
            raise ValueError(f"name each field once, and none {', '.join(COMMON_FIELDS)}.")
        return self


class Question(AskedQuestion):
    """A whole line of questions.jsonl, which also places the question among the controls."""

    view: str
    version: Literal["original", "altered", "placebo"] = "original"
    pair: str | None = None
    group: Annotated[str, Field(alias="class")] = "computable"
    no_change_reference: bool | None = None
    alteration: dict[str, Any] | None = None

    @property
    def reference(self) -> str:
        """The id of its reference. An altered or placebo version shares that of its original."""
        return self.pair or self.id

    def as_asked(self) -> AskedQuestion:
        return AskedQuestion(**{name: getattr(self, name) for name in AskedQuestion.model_fields})


def read_questions(path: Path) -> list[Question]:
    """Read the questions. An id may recur only in an altered or placebo view."""
    questions: dict[tuple[str, str], Question] = {}
    for number, question in read_lines(path, Question):
        key = question.id, ORIGINAL if question.version == ORIGINAL else f"in {question.view}"
        if key in questions:
            raise UserError(f"{path}: line {number}: id: {question.id!r} is given twice.")
        questions[key] = question
    return list(questions.values())


def is_number(value: object) -> TypeGuard[float]:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return abs(value) < 10**300 and isfinite(value)


class ReferenceField(PublishedLine):
    """The right value of one field, and how far an answer may be from it."""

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


def _parse_conclusion(value: Any) -> str | tuple[str, ...]:
    if isinstance(value, str):
        return value
    if not (isinstance(value, list | tuple) and value):
        raise ValueError('name a field, or give a rule such as ["sign", "slope"].')
    rule, *names = map(str, value)
    if rule not in FIELDS_PER_RULE:
        raise ValueError(unknown_name_message("rule", rule, FIELDS_PER_RULE))
    if len(names) != FIELDS_PER_RULE[rule]:
        raise ValueError(f"the rule {rule} takes {FIELDS_PER_RULE[rule]} of the fields.")
    return rule, *names


class Reference(PublishedLine):
    """A line of references.jsonl. `conclusion` is a field's name, or a rule with its fields."""

    id: str
    conclusion: Annotated[str | tuple[str, ...], PlainValidator(_parse_conclusion)]
    fields: tuple[ReferenceField, ...]
    sign_accept: tuple[int, ...] | None = None

    @property
    def rule(self) -> str | None:
        return None if isinstance(self.conclusion, str) else self.conclusion[0]

    @property
    def deciding_fields(self) -> list[ReferenceField]:
        """The fields that the conclusion names."""
        names = [self.conclusion] if isinstance(self.conclusion, str) else self.conclusion[1:]
        fields = {field.name: field for field in self.fields}
        if unknown := sorted(set(names) - set(fields)):
            raise FieldError("conclusion", unknown_name_message("field", unknown[0], fields))
        return [fields[name] for name in names]

    @property
    def is_answerable(self) -> bool:
        return all(field.reference != INSUFFICIENT for field in self.deciding_fields)

    @model_validator(mode="after")
    def _a_sign_has_numbers(self) -> Self:
        has_signs = self.is_answerable and (self.rule or "").startswith("sign")
        if has_signs and not all(is_number(field.reference) for field in self.deciding_fields):
            raise FieldError("conclusion", f"{self.rule} needs fields whose reference is a number.")
        return self


def read_references(path: Path) -> dict[str, Reference]:
    """Return the references by id, in the file's order."""
    references: dict[str, Reference] = {}
    for number, reference in read_lines(path, Reference):
        if references.setdefault(reference.id, reference) != reference:
            raise UserError(f"{path}: line {number}: id: {reference.id!r} is given twice.")
    return references
