rule harmonise:
    """Resample a task's rasters onto its tiles."""
    input:
        inputs_of(TILES),
    output:
        TILES,
    log:
        "logs/tiles/{task}/{key}.log",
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
    shell:
        MAKE
