from earthadapt.workflow.run import WorkflowRun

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
        results=RUN.results,
        scores=rules.score.output,
        figures=rules.report.output,


rule records:
    """Train and evaluate, and leave results/ and paper/ as they are."""
    input:
        records=RUN.records,


rule prefetch:
    """Download all that the study still needs, and load each file of weights once."""
    input:
        downloads=RUN.downloads,
        loaded=RUN.weight_checks,


onstart:
    RUN.start()


onsuccess:
    RUN.finish(succeeded=True)


onerror:
    RUN.finish(succeeded=False)
