"""Episodes that need not be played again, though another question of their view has changed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from earthadapt.agents.episodes import Episode, read_episodes
from earthadapt.agents.record.questions import Asked
from earthadapt.keys import stages
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.job import Job
from earthadapt.runtime.locations import DATA
from earthadapt.storage.damage import require_whole
from earthadapt.storage.manifests import manifest_file
from earthadapt.storage.reuse import manifest_or_provenance

SUFFIX = stages.EPISODES.suffix


def earlier_episodes(job: Job, questions: Sequence[Asked]) -> dict[tuple[str, int], Episode]:
    """Return those of the same agent, view and limits, by question and pass."""
    folder, found = DATA / job.label, dict[tuple[str, int], Episode]()
    # A file that was made once and is gone has been deleted in order to be played anew.
    if manifest_file(folder / f"{job.key}{SUFFIX}").exists():
        return found
    for path in sorted(folder.glob(f"*{SUFFIX}"), key=lambda path: path.stat().st_mtime):
        recipe = manifest_or_provenance(path).recipe
        if not recipe or _conditions(recipe) != _conditions(job.recipe):
            continue
        unchanged = {
            question.id
            for question in questions
            if question.model_dump(mode="json") in recipe["settings"]["questions"]
            and set(question.corrections) <= set(recipe.get("corrections", ()))
        }
        with suppress(UserError):  # a damaged file's episodes are played again
            require_whole(path)
            episodes = (each for each in read_episodes(path) if each["question"] in unchanged)
            found |= {(each["question"], each["pass"]): each for each in episodes}
    return found


def _conditions(recipe: Mapping[str, Any]) -> list[Any]:
    """Return all that an episode depends on, apart from its question."""
    settings = recipe["settings"] | {"questions": None, "passes": None}
    return [recipe["code"], recipe["inputs"], settings]
