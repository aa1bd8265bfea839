rule evaluate:
    """Predict the test splits with one method, adapting if it does."""
    input:
        tiles=upstream(TILES, of=RECORD),
        splits=upstream(SPLITS, of=RECORD),
        shifts=upstream(SHIFTS, of=RECORD),
        checkpoint=upstream(CHECKPOINT, of=RECORD),
        weights=upstream(DOWNLOAD, of=RECORD),
        folds=upstream(RECORD, of=RECORD),
    output:
        artifact=RECORD.pattern,
    log:
        RECORD.log,
    priority: before_training
    conda:
        RUN.environment
    threads: RUN.threads_of_a_run
    params:
        make=RUN.command_with_torch,
    shell:
        MAKE


use rule evaluate as baseline with:
    wildcard_constraints:
        encoder="none",
    priority: longest_first
    threads: 1
    params:
        make=RUN.forked_command,


ruleorder: baseline > evaluate


rule few_shot:
    """Correct one run by a few labels of each held-out region, and score it beside its controls."""
    input:
        tiles=upstream(TILES, of=FEW_SHOT),
        splits=upstream(SPLITS, of=FEW_SHOT),
        points=upstream(POINTS, of=FEW_SHOT),
        record=upstream(RECORD, of=FEW_SHOT),
        checkpoints=upstream(CHECKPOINT, of=FEW_SHOT),
        weights=upstream(DOWNLOAD, of=FEW_SHOT),
    output:
        artifact=FEW_SHOT.pattern,
    log:
        FEW_SHOT.log,
    priority: before_training
    conda:
        RUN.environment
    threads: RUN.threads_of_a_run
    params:
        make=RUN.command_with_torch,
    shell:
        MAKE


rule reconstruct:
    """Reconstruct a few test tiles for the report."""
    input:
        tiles=upstream(TILES, of=EXAMPLES),
        splits=upstream(SPLITS, of=EXAMPLES),
        checkpoint=upstream(CHECKPOINT, of=EXAMPLES),
    output:
        artifact=EXAMPLES.pattern,
    log:
        EXAMPLES.log,
    priority: before_training
    conda:
        RUN.environment
    threads: RUN.threads_of_a_run
    params:
        make=RUN.command_with_torch,
    shell:
        MAKE
