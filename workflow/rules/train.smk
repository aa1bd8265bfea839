rule train:
    """Train one run and keep its best epoch."""
    input:
        inputs_of(CHECKPOINT),
    output:
        CHECKPOINT,
    log:
        "logs/checkpoints/" + RUN_FOLDER + "/{key}.log",
    priority: longest_first
    shell:
        MAKE_WITH_TORCH
