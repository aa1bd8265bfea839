"""How a figure or a table declares its name, its condition and how it is made."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from earthadapt.report.content import Content
from earthadapt.report.settings import ReportSettings

Made = TypeVar("Made")
Subjects = tuple[str, ...]


@dataclass(frozen=True)
class Exhibit(Generic[Made]):
    name: str
    make: Callable[..., Made]
    when: Callable[[ReportSettings], object]
    for_each: Callable[[ReportSettings], Iterable[Subjects]]
    title: str

    def __call__(self, content: Content, *subjects: str) -> Made:
        return self.make(content, *subjects)

    def heading(self, content: Content, subjects: Subjects) -> str:
        """Return its entry in the table of contents."""
        names = content.names
        named = [names.task(s) if s in content.tasks else names.method(s) for s in subjects]
        return f"{self.title}: {', '.join(named)}" if named else self.title


def exhibit(
    name: str,
    when: Callable[[ReportSettings], object] = lambda settings: True,
    for_each: Callable[[ReportSettings], Iterable[Subjects]] = lambda settings: [()],
    title: str = "",
) -> Callable[[Callable[..., Made]], Exhibit[Made]]:
    """Declare a function of the content as a figure or table, for the studies that `when` takes.

    With `for_each`, it is made once for each tuple of subjects, such as a method or a task. They
    are passed after the content, and end the name. `title` stands in the table of contents, and is
    by default made from the name.
    """
    return lambda make: Exhibit(name, make, when, for_each, title or title_of(name))


def title_of(name: str) -> str:
    return name.replace("_", " ").capitalize()


def planned(
    exhibits: Iterable[Exhibit[Made]], settings: ReportSettings
) -> dict[str, tuple[Exhibit[Made], Subjects]]:
    """Return those that the study gets, by the names of their files."""
    return {
        "_".join((each.name, *subjects)): (each, subjects)
        for each in exhibits
        if each.when(settings)
        for subjects in each.for_each(settings)
    }
