rule harmonise:
    """Make a task's tile store, from the release, rasters or fetched tiles."""
    input:
        inputs_of(TILES),
    output:
        TILES,
    log:
        "logs/tiles/{task}/{key}.log",
    conda:
        RUN.environment
    shell:
        MAKE


rule split:
    """Hold out a region, divide the rest, and measure band statistics."""
    input:
        inputs_of(SPLITS),
    output:
        SPLITS,
    log:
        "logs/splits/{task}/{key}.log",
    conda:
        RUN.environment
    shell:
        MAKE


rule shift:
    """Make the test sets that are views, or tiles of another source."""
    input:
        inputs_of(SHIFTS),
    output:
        SHIFTS,
    log:
        "logs/shifts/{task}/{key}.log",
    conda:
        RUN.environment
    shell:
        MAKE


rule summarise:
    """Describe a task's modalities and labels for the report."""
    input:
        inputs_of(SUMMARY),
    output:
        SUMMARY,
    log:
        "logs/summaries/{task}/{key}.log",
    conda:
        RUN.environment
    shell:
        MAKE
