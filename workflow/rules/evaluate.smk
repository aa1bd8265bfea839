rule evaluate:
    """Predict the test splits with one method, adapting if it does."""
    input:
        inputs_of(RECORD),
    output:
        RECORD,
    log:
        "logs/records/" + RUN_FOLDER + "/{key}.log",
    priority: longest_first
    shell:
        MAKE_WITH_TORCH


rule reconstruct:
    """Reconstruct a few test tiles for the report."""
    input:
        inputs_of(EXAMPLES),
    output:
        EXAMPLES,
    log:
        "logs/examples/" + RUN_FOLDER + "/{key}.log",
    shell:
        MAKE_WITH_TORCH
