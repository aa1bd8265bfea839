"""EarthRecord's questions.jsonl."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from earthadapt.agents.lines import read_lines
from earthadapt.runtime.errors import UserError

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
