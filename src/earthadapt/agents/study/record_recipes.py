"""Which EarthRecord episodes a study asks for, and their recipes."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from earthadapt.agents.record.questions import ORIGINAL, Question, read_questions, read_references
from earthadapt.agents.study.agent import episodes_artifact
from earthadapt.agents.study.locations import record_files
from earthadapt.agents.study.record_settings import RecordSettings, ViewFolder
from earthadapt.agents.study.schema import AgentStudy
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.runtime.errors import FieldError, UserError, unknown_name

MOST_EPISODES = 200_000


class RecordRecipes:
    def __init__(self, study: AgentStudy, archives: Mapping[str, Artifact]) -> None:
        assert study.earthrecord
        self._study, self._record, self._archives = study, study.earthrecord, archives
        self.folder = cache(self._folder)
        given = read_questions(self._record.file("questions"))
        _check_references(given, self._record)
        self.questions = self._chosen([*given, *self._controls(given)])

    def scores(self, adapters: Mapping[str, Mapping[str, Artifact]]) -> Artifact:
        """Return the recipe of the scores. `adapters` has an entry for each agent that plays."""
        record, views = self._record, dict.fromkeys(each.view for each in self.questions)
        played = {
            f"{agent} {setting} {view}": (agent, setting, view)
            for agent in adapters
            for setting in dict.fromkeys(record.settings)
            for view in views
            if self._asked(setting, view)
        }
        count = record.passes * sum(len(self._asked(*place[1:])) for place in played.values())
        if count > MOST_EPISODES:
            message = (
                f"that makes {count:,} episodes; the limit is {MOST_EPISODES:,}. Split the study."
            )
            raise FieldError("earthrecord.passes", message)
        episodes = {
            role: self._episodes(*place, adapters[place[0]]) for role, place in played.items()
        }
        return Artifact(
            stages.SENTINEL,
            f"{self._study.name}/earthrecord",
            "earthadapt.agents.record.analysis:write_results",
            {"study": self._study.name, "questions": self.questions, "played": played},
            {**episodes, "references": record.file("references")},
            exports=record_files(self._study.name),
        )

    def _asked(self, setting: str, view: str) -> list[Question]:
        """Return a view's questions. Altered ones are asked only with the whole record."""
        here = (each for each in self.questions if each.view == view)
        return [each for each in here if each.version == ORIGINAL or setting == "record"]

    def _episodes(
        self, agent: str, setting: str, view: str, adapter: Mapping[str, Artifact]
    ) -> Artifact:
        record, opened = self._record, setting != "closed_book"
        archive = {"view": self._archives[view]} if opened and view in self._archives else {}
        asked = [each.asked() for each in self._asked(setting, view)]
        episodes = episodes_artifact(
            "/".join(["earthrecord", agent, setting, re.sub(r"[^\w-]", "_", view)]),
            "earthadapt.agents.record.rollouts:roll_out_view",
            self._study.agents[agent],
            {
                "questions": asked,
                "setting": setting,
                "passes": record.passes,
                "limits": record.limits,
                "folder": self.folder(view) if opened and not archive else None,
            },
            {**archive, **adapter},
            record=record,
        )
        corrections = {name for question in asked for name in question.corrections}
        return replace(episodes, corrections=tuple(sorted(corrections)))

    def _folder(self, view: str) -> ViewFolder:
        released = self._record.folder and self._record.folder / "views"
        known = sorted(each.name for each in released.glob("*/")) if released else []
        if not released or view not in known:
            message = unknown_name("view", view, [*self._archives, *known])
            remedy = (
                f" Unpack it into {released}/, or leave it out with `only`." if released else ""
            )
            raise UserError(f"{self._record.file('questions')}: view: {message}{remedy}")
        if (released / view).resolve() in self._record.file("references").resolve().parents:
            raise FieldError(
                "earthrecord.references", f"the agent would find it in {view}. Move it."
            )
        return ViewFolder(path=released / view)

    def _controls(self, given: list[Question]) -> list[Question]:
        """Put the questions about its archive to each view, unless the file has put some to it."""
        added = []
        for name, view in self._study.views.items():
            about = {q.id: q for q in given if (q.view, q.version) == (view.of, ORIGINAL)}
            if unknown := sorted(set(view.questions or ()) - set(about)):
                each = unknown[0]
                message = unknown_name(f"question about {view.of}", each, about)
                raise FieldError(f"views.{name}.questions", message)
            if all(question.view != name for question in given):
                version = "placebo" if view.placebo else "altered"
                changes = {"view": name, "version": version, "alteration": {"pushes": view.pushes}}
                added += [
                    about[each].model_copy(update=changes) for each in view.questions or about
                ]
        return added

    def _chosen(self, questions: list[Question]) -> list[Question]:
        only, known = self._record.only, dict.fromkeys(each.reference for each in questions)
        if unknown := sorted(set(only or ()) - set(known)):
            raise FieldError("earthrecord.only", unknown_name("question", unknown[0], known))
        if not (chosen := [each for each in questions if only is None or each.reference in only]):
            raise UserError(f"{self._record.file('questions')}: no question is left. Add one.")
        return chosen


def _check_references(questions: list[Question], record: RecordSettings) -> None:
    references = read_references(record.file("references"))
    originals = {each.reference for each in questions if each.version == ORIGINAL}
    for question in questions:
        origin = f"{record.file('questions')}: {question.id}"
        if question.reference not in references:
            raise UserError(f"{origin}: {record.file('references')} has no {question.reference!r}.")
        if question.reference not in originals:
            raise UserError(f"{origin}: it has no original version. Add one.")
        asked = [field.name for field in question.fields]
        for field in references[question.reference].deciding:
            if field.name not in asked:
                raise UserError(f"{origin}: fields: its conclusion needs {field.name!r}. Add it.")
