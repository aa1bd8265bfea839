rule train:
    """Train one run and keep its best epoch."""
    input:
        inputs_of(CHECKPOINT),
    output:
        CHECKPOINT,
    log:
        "logs/checkpoints/" + RUN_FOLDER + "/{key}.log",
    shell:
        MAKE_WITH_TORCH
