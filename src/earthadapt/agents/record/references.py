"""EarthRecord's references.jsonl."""

from math import isfinite
from pathlib import Path
from typing import Annotated, Any, Self, TypeGuard

from pydantic import Field, PlainValidator, model_validator

from earthadapt.agents.lines import read_lines
from earthadapt.agents.record.questions import INSUFFICIENT, FieldKind, PublishedLine
from earthadapt.runtime.errors import FieldError, UserError, unknown_name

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
