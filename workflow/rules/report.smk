rule score:
    """Compute scores.csv, tests.csv and robustness.csv from the records."""
    input:
        inputs_of(str(RUN.plan.scores.path)),
    output:
        outputs_of(RUN.plan.scores),
    log:
        f"logs/reports/{RUN.plan.grid.study.name}/scores.log",
    conda:
        RUN.environment
    shell:
        MAKE


rule report:
    """Draw the figures, and write the tables and report.html."""
    input:
        inputs_of(str(RUN.plan.report.path)),
    output:
        outputs_of(RUN.plan.report),
    log:
        f"logs/reports/{RUN.plan.grid.study.name}/report.log",
    conda:
        RUN.environment
    shell:
        MAKE
