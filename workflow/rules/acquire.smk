rule download:
    """Fetch a file of the release, or a pinned archive, raster or set of weights."""
    input:
        loaded=upstream(LOADED, of=DOWNLOAD),
    output:
        artifact=DOWNLOAD.pattern,
    log:
        DOWNLOAD.log,
    localrule: True  # compute nodes may have no network
    conda:
        RUN.environment
    params:
        make=RUN.command,
    shell:
        MAKE


rule load_weights:
    """Load an encoder's weights once. Large downloads wait for this."""
    input:
        weights=upstream(DOWNLOAD, of=LOADED),
    output:
        artifact=LOADED.pattern,
    log:
        LOADED.log,
    localrule: True
    conda:
        RUN.environment
    params:
        make=RUN.command_with_torch,
    shell:
        MAKE


rule obtain:
    """Fetch a published data set, or one country of it, and leave a receipt among its files."""
    input:
        loaded=upstream(LOADED, of=DATA_SET),
    output:
        artifact=DATA_SET.pattern,
    log:
        DATA_SET.log,
    localrule: True
    conda:
        RUN.environment
    params:
        make=RUN.command,
    shell:
        MAKE


rule unpack:
    """Turn an atlas layer into a GeoTIFF."""
    input:
        wheel=upstream(DOWNLOAD, of=LAYER),
    output:
        artifact=LAYER.pattern,
    log:
        LAYER.log,
    conda:
        RUN.environment
    params:
        make=RUN.command,
    shell:
        MAKE


rule sample:
    """Choose a task's points, and find their labels."""
    input:
        downloads=upstream(DOWNLOAD, of=POINTS),
    output:
        artifact=POINTS.pattern,
    log:
        POINTS.log,
    localrule: True
    conda:
        RUN.environment
    params:
        make=RUN.command,
    shell:
        MAKE


rule fetch:
    """Fetch one shard of a task's tiles from Earth Engine."""
    input:
        points=upstream(POINTS, of=SHARD),
        loaded=upstream(LOADED, of=SHARD),
    output:
        artifact=SHARD.pattern,
    log:
        SHARD.log,
    localrule: True
    conda:
        RUN.environment
    resources:
        fetching_jobs=1,
    params:
        make=RUN.command,
    shell:
        MAKE


rule account:
    """List each point that has no tile, and refuse to go on over failures."""
    input:
        points=upstream(POINTS, of=LEDGER),
        shards=upstream(SHARD, of=LEDGER),
        tiles=upstream(TILES, of=LEDGER),
    output:
        artifact=LEDGER.pattern,
    log:
        LEDGER.log,
    localrule: True
    conda:
        RUN.environment
    params:
        make=RUN.forked_command,
    shell:
        MAKE
