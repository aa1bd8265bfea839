rule train:
    """Train one run and keep its best epoch."""
    input:
        inputs_of(CHECKPOINT),
    output:
        CHECKPOINT,
    log:
        "logs/checkpoints/" + RUN_FOLDER + "/{key}.log",
    priority: longest_first
    conda:
        RUN.environment
    threads: RUN.threads_of_a_run
    shell:
        MAKE_WITH_TORCH


# For `machine.checkpoints`: Snakemake deletes these once every job that reads them has finished.
use rule train as train_for_now with:
    output:
        temp(CHECKPOINT),
    wildcard_constraints:
        key=RUN.dropped_keys,


ruleorder: train_for_now > train
