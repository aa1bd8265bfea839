rule harmonise:
    """Make a task's tile store, from the release, a data set, rasters or fetched tiles."""
    input:
        downloads=upstream(DOWNLOAD, of=TILES),
        data_sets=upstream(DATA_SET, of=TILES),
        layers=upstream(LAYER, of=TILES),
        points=upstream(POINTS, of=TILES),
        shards=upstream(SHARD, of=TILES),
        ledger=upstream(LEDGER, of=TILES),
    output:
        artifact=TILES.pattern,
    log:
        TILES.log,
    conda:
        RUN.environment
    params:
        make=RUN.forked_command,
    shell:
        MAKE


rule split:
    """Hold out a region, divide the rest, and measure band statistics. Or make one fold."""
    input:
        tiles=upstream(TILES, of=SPLITS),
        points=upstream(POINTS, of=SPLITS),
        splits=upstream(SPLITS, of=SPLITS),
    output:
        artifact=SPLITS.pattern,
    log:
        SPLITS.log,
    conda:
        RUN.environment
    params:
        make=RUN.forked_command,
    shell:
        MAKE


rule shift:
    """Make the test sets that are views, or tiles of another source."""
    input:
        tiles=upstream(TILES, of=SHIFTS),
        splits=upstream(SPLITS, of=SHIFTS),
    output:
        artifact=SHIFTS.pattern,
    log:
        SHIFTS.log,
    conda:
        RUN.environment
    params:
        make=RUN.forked_command,
    shell:
        MAKE


rule summarise:
    """Describe a task's modalities and labels for the report."""
    input:
        tiles=upstream(TILES, of=SUMMARY),
        splits=upstream(SPLITS, of=SUMMARY),
    output:
        artifact=SUMMARY.pattern,
    log:
        SUMMARY.log,
    conda:
        RUN.environment
    params:
        make=RUN.forked_command,
    shell:
        MAKE
