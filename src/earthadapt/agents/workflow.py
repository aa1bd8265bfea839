"""What the Snakefile needs for an agent study."""

from importlib.util import find_spec
from pathlib import Path

from earthadapt.agents.record.sandboxes import choose_sandbox
from earthadapt.agents.study.archives import FOLDER
from earthadapt.agents.study.plan import AgentPlan
from earthadapt.cli import departure
from earthadapt.cli.preflight import check_unfinished_runs
from earthadapt.runtime.errors import UserError
from earthadapt.study.dataset_copies import tell_jobs

LIBRARIES = ("inspect_ai", "gymnasium", "peft", "transformers")


class AgentChecks:
    def __init__(self, plan: AgentPlan) -> None:
        self._plan, self._detector = plan, plan.detector_plan

    def before_planning_jobs(self) -> list[Path]:
        if self._detector:
            check_unfinished_runs(self._detector)
        return [each.path for each in self._plan.downloads]

    def before_starting_jobs(self, outputs: set[Path], check_libraries: bool) -> list[str]:
        plan, file = self._plan, self._plan.grid.file
        due = [
            each for each in plan.artifacts if each.path in outputs and FOLDER in each.path.parents
        ]
        if due and check_libraries and not all(map(find_spec, LIBRARIES)):
            raise UserError(
                f"{file}: agents: run `make agents` in a clone, or install earthadapt with its "
                "`agents` extra."
            )
        opened = [each for each in due if each.settings.get("setting") in ("record", "no_image")]
        if opened:
            try:
                choose_sandbox(opened[0].options["record"].sandbox)
            except UserError as error:
                raise UserError(f"{file}: {error}") from error
        if self._detector:
            departure.StudyChecks(self._detector).before_starting_jobs(outputs, check_libraries)
        folders = filter(None, (each.settings.get("folder") for each in plan.artifacts))
        tell_jobs((folder.copy_of_files, folder.checksum) for folder in folders)
        return []
