"""Folders in which releases 0.1.0 and 0.2.0 finished two studies, and ways to carry on in them.

`tiny.yaml` is the tiny study. `plots.yaml` has 60 made-up plots in two folds, and
`predicted_METHOD.csv` holds what that release predicted at `new.csv`.
"""

import shutil
import zipfile
from ast import literal_eval
from pathlib import Path

from earthadapt.keys.artifact import missing_artifacts
from earthadapt.runtime.files import hash_file
from earthadapt.storage.last_run import earlier_plan
from earthadapt.storage.migration import migrate
from earthadapt.workflow.jobs import make
from tests.support.project import FIRST_FORMATS, REPOSITORY, Project
from tests.support.tiny import plan_of

ARCHIVES = {
    "0.1.0": FIRST_FORMATS / "finished_folder.zip",
    "0.2.0": FIRST_FORMATS / "finished_folder_0.2.0.zip",
}
PLOTS = "--config=study=plots.yaml"
# Since 0.3.0, these learn from more labels, or order their features.
BASELINES = ["records/mean", "records/trees"]
RESCORED = {"records/mean", "records/trees", "records/forest"}


def unpack(folder, release="0.1.0"):
    with zipfile.ZipFile(ARCHIVES[release]) as archive:
        archive.extractall(folder)


def finish(study, **changes):
    """Make a study's artifacts, and return the folders in which a new model or record appeared."""
    plan, before = plan_of(study=study, **changes), set(map(hash_file, _results()))
    migrate(plan)

    def build(artifact):
        if missing_artifacts([artifact]):
            for upstream in artifact.upstream:
                build(upstream)
            make(artifact, plan.pending_readers_of(artifact))

    for artifact in plan.report_inputs:
        build(artifact)
    new = (path for path in _results() if path.stat().st_size and hash_file(path) not in before)
    return sorted({f"{path.parts[1]}/{path.parts[4]}" for path in new})


def plan_then(study="tiny.yaml", **changes):
    """The study's plan with the keys that release 0.1.0 gave its files."""
    plan = plan_of(study=study, **changes)
    migrate(plan)
    return earlier_plan(plan)


def _results():
    return [*Path("data/checkpoints").rglob("*.safetensors"), *Path("data/records").rglob("*.npz")]


class OwnCode(Project):
    """A folder with a copy of the package, which a test can edit."""

    @classmethod
    def beside(cls, root):
        for name in ("config", "workflow", "profiles", "envs"):
            (root / name).symlink_to(REPOSITORY / name)
        shutil.copy(REPOSITORY / "Snakefile", root)
        return cls(root).with_own_code()

    def edit(self, file, old, new):
        super().edit(f"src/earthadapt/{file}", old, new)

    def value_of(self, expression):
        """Evaluate it with the edited code, where `finish` and `plan_of` are at hand."""
        output = self.tool("tests.support.evaluate", expression)
        return literal_eval(output.splitlines()[-1].strip())
