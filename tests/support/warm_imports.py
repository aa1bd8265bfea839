"""What the process behind `warm.run` imports and hashes, once, before it forks any command."""

import gc
from importlib import import_module

from earthadapt.keys import revisions

for module in (
    "dvc.cli",
    "dvc.cli.parser",
    "dvc.repo",
    "lightning.pytorch",
    "seaborn",
    "sklearn.ensemble",
    "snakemake.cli",
    "snakemake.workflow",
    "xarray",
    "earthadapt.cli.app",
    "earthadapt.report.build",
    "earthadapt.workflow.run",
    "tests.support.released",
):
    import_module(module)
for stage in revisions.stages():
    revisions.revision_of(stage)
gc.freeze()
