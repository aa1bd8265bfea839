"""The recipes of EarthRecord's episodes and scores, which `plan.py` puts into a study.

There is one file of episodes for each agent, setting and view.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import product

from earthadapt.agents.record.questions import ORIGINAL, Question, read_questions, read_references
from earthadapt.agents.study.agent import episodes_artifact
from earthadapt.agents.study.record_settings import RecordSettings, ViewFolder, record_files
from earthadapt.agents.study.schema import AgentStudy
from earthadapt.keys import stages
from earthadapt.keys.artifact import Artifact
from earthadapt.runtime.errors import FieldError, UserError, unknown_name_message

MAX_EPISODES = 200_000


class RecordRecipes:
    """The recipes of EarthRecord. `questions` are those to ask, with the controls' copies."""

    def __init__(self, study: AgentStudy, archives: Mapping[str, Artifact]) -> None:
        assert study.earthrecord
        self._study, self._record = study, study.earthrecord
        self._archives = archives
        self._folder = cache(self._find_folder)  # so that each folder's checksum is read once
        questions = read_questions(self._record.file("questions"))
        _check_references(questions, self._record)
        self.questions = self._select([*questions, *self._control_questions(questions)])

    def scores(self, adapters: Mapping[str, Mapping[str, Artifact]]) -> Artifact:
        """Return the recipe of the scores. `adapters` has an entry for each agent to score."""
        record = self._record
        views = dict.fromkeys(question.view for question in self.questions)
        jobs = {
            f"{agent} {setting} {view}": (agent, setting, view)
            for agent, setting, view in product(adapters, record.settings, views)
            if self._asked(setting, view)
        }
        count = record.passes * sum(len(self._asked(*job[1:])) for job in jobs.values())
        if count > MAX_EPISODES:
            cause = f"that makes {count:,} episodes; the limit is {MAX_EPISODES:,}."
            raise FieldError("earthrecord.passes", f"{cause} Split the study.")
        episodes = {role: self._episodes(*job, adapters[job[0]]) for role, job in jobs.items()}
        return Artifact(
            stages.SENTINEL,
            f"{self._study.name}/earthrecord",
            "earthadapt.agents.record.analysis:write_results",
            {"study": self._study.name, "questions": self.questions, "played": jobs},
            {**episodes, "references": record.file("references")},
            exports=record_files(self._study.name),
        )

    def _asked(self, setting: str, view: str) -> list[Question]:
        """Return a view's questions. Altered ones are asked only with the whole record."""
        in_view = (question for question in self.questions if question.view == view)
        return [q for q in in_view if q.version == ORIGINAL or setting == "record"]

    def _episodes(
        self, agent: str, setting: str, view: str, adapter: Mapping[str, Artifact]
    ) -> Artifact:
        record, has_data = self._record, setting != "closed_book"
        archive = {"view": self._archives[view]} if has_data and view in self._archives else {}
        asked = [question.as_asked() for question in self._asked(setting, view)]
        episodes = episodes_artifact(
            "/".join(["earthrecord", agent, setting, re.sub(r"[^\w-]", "_", view)]),
            "earthadapt.agents.record.rollouts:roll_out_view",
            self._study.agents[agent],
            {
                "questions": asked,
                "setting": setting,
                "passes": record.passes,
                "limits": record.limits,
                "folder": self._folder(view) if has_data and not archive else None,
            },
            {**archive, **adapter},
            record=record,
        )
        corrections = {name for question in asked for name in question.corrections}
        return replace(episodes, corrections=tuple(sorted(corrections)))

    def _find_folder(self, view: str) -> ViewFolder:
        """Return a view of the released benchmark, which is a folder and not an archive."""
        released = self._record.folder and self._record.folder / "views"
        known = sorted(folder.name for folder in released.glob("*/")) if released else []
        if not released or view not in known:
            message = unknown_name_message("view", view, [*self._archives, *known])
            if released:
                message += f" Unpack it into {released}/, or leave it out with `only`."
            raise UserError(f"{self._record.file('questions')}: view: {message}")
        if (released / view).resolve() in self._record.file("references").resolve().parents:
            message = f"the agent would find it in {view}. Move it."
            raise FieldError("earthrecord.references", message)
        return ViewFolder(path=released / view)

    def _control_questions(self, questions: list[Question]) -> list[Question]:
        """Copy each archive's questions to its views, except to views that have their own."""
        copies = []
        for name, view in self._study.views.items():
            originals = {q.id: q for q in questions if (q.view, q.version) == (view.of, ORIGINAL)}
            if unknown := sorted(set(view.questions or ()) - set(originals)):
                message = unknown_name_message(f"question about {view.of}", unknown[0], originals)
                raise FieldError(f"views.{name}.questions", message)
            if all(question.view != name for question in questions):
                version = "placebo" if view.placebo else "altered"
                changes = {"view": name, "version": version, "alteration": {"pushes": view.pushes}}
                ids = view.questions or originals
                copies += [originals[question_id].model_copy(update=changes) for question_id in ids]
        return copies

    def _select(self, questions: list[Question]) -> list[Question]:
        """Apply the setting `only`."""
        only = self._record.only
        ids = dict.fromkeys(question.reference for question in questions)
        if unknown := sorted(set(only or ()) - set(ids)):
            raise FieldError("earthrecord.only", unknown_name_message("question", unknown[0], ids))
        if not (selected := [q for q in questions if only is None or q.reference in only]):
            raise UserError(f"{self._record.file('questions')}: no question is left. Add one.")
        return selected


def _check_references(questions: list[Question], record: RecordSettings) -> None:
    references = read_references(record.file("references"))
    originals = {question.reference for question in questions if question.version == ORIGINAL}
    for question in questions:
        origin = f"{record.file('questions')}: {question.id}"
        if question.reference not in references:
            raise UserError(f"{origin}: {record.file('references')} has no {question.reference!r}.")
        if question.reference not in originals:
            raise UserError(f"{origin}: it has no original version. Add one.")
        asked = [field.name for field in question.fields]
        for field in references[question.reference].deciding_fields:
            if field.name not in asked:
                raise UserError(f"{origin}: fields: its conclusion needs {field.name!r}. Add it.")
