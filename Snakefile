from earthadapt.cli.workflow import WorkflowRun

RUN = WorkflowRun(workflow)


include: "workflow/rules/common.smk"
include: "workflow/rules/acquire.smk"
include: "workflow/rules/tiles.smk"
include: "workflow/rules/train.smk"
include: "workflow/rules/evaluate.smk"
include: "workflow/rules/report.smk"
include: "workflow/rules/agents.smk"


rule all:
    """The study's scores, figures, tables and report."""
    default_target: True
    input:
        [str(artifact.path) for artifact in RUN.plan.report_inputs],
        rules.score.output,
        rules.report.output,


rule records:
    """Train and evaluate, and leave results/ and paper/ as they are."""
    input:
        RUN.records,


rule prefetch:
    """Download all that the study still needs, and nothing else."""
    input:
        RUN.downloads,


onstart:
    RUN.start()


onsuccess:
    RUN.finish()


onerror:
    RUN.finish()
