rule evaluate:
    """Predict the test splits with one method, adapting if it does."""
    input:
        inputs_of(RECORD),
    output:
        RECORD,
    log:
        "logs/records/" + RUN_FOLDER + "/{key}.log",
    priority: before_training
    conda:
        RUN.environment
    threads: RUN.threads_of_a_run
    shell:
        MAKE_WITH_TORCH


use rule evaluate as baseline with:
    wildcard_constraints:
        encoder="none",
    priority: longest_first
    threads: 1


ruleorder: baseline > evaluate


rule reconstruct:
    """Reconstruct a few test tiles for the report."""
    input:
        inputs_of(EXAMPLES),
    output:
        EXAMPLES,
    log:
        "logs/examples/" + RUN_FOLDER + "/{key}.log",
    priority: before_training
    conda:
        RUN.environment
    threads: RUN.threads_of_a_run
    shell:
        MAKE_WITH_TORCH
