"""What the Snakefile needs for an agent study."""

from importlib.util import find_spec
from pathlib import Path

from earthadapt.agents.record.sandboxes import choose_sandbox
from earthadapt.agents.study.plan import AgentPlan
from earthadapt.keys import stages
from earthadapt.keys.checksums import tell_jobs
from earthadapt.runtime.errors import UserError
from earthadapt.workflow.checks import StudyChecks, check_unfinished_runs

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
        own_stages = (stages.ARCHIVE, stages.ADAPTER, stages.EPISODES)
        due = [each for each in plan.artifacts if each.stage in own_stages and each.path in outputs]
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
            StudyChecks(self._detector).before_starting_jobs(outputs, check_libraries)
        folders = filter(None, (each.settings.get("folder") for each in plan.artifacts))
        tell_jobs((folder.copy_of_files, folder.checksum) for folder in folders)
        return []
