rule train:
    """Train one run and keep its best epoch, or keep the best candidate of a sweep."""
    input:
        tiles=upstream(TILES, of=CHECKPOINT),
        splits=upstream(SPLITS, of=CHECKPOINT),
        shifts=upstream(SHIFTS, of=CHECKPOINT),
        weights=upstream(DOWNLOAD, of=CHECKPOINT),
        folds=upstream(RECORD, of=CHECKPOINT),
        candidates=upstream(CHECKPOINT, of=CHECKPOINT),
    output:
        artifact=CHECKPOINT.pattern,
    log:
        CHECKPOINT.log,
    priority: longest_first
    conda:
        RUN.environment
    threads: RUN.threads_of_a_run
    params:
        make=RUN.command_with_torch,
    shell:
        MAKE


# For `machine.checkpoints`: Snakemake deletes these once every job that reads them has finished.
use rule train as train_for_now with:
    output:
        artifact=temp(CHECKPOINT.pattern),
    wildcard_constraints:
        key=RUN.dropped_keys,


ruleorder: train_for_now > train
