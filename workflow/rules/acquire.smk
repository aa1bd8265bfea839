rule download:
    """Fetch a file of the release, or a pinned archive, raster or set of weights."""
    output:
        DOWNLOAD,
    log:
        "logs/downloads/{origin}/{key}.{extension}.log",
    localrule: True  # compute nodes may have no network
    conda:
        RUN.environment
    shell:
        MAKE


rule obtain:
    """Fetch a published data set, or one country of it, and leave a receipt among its files."""
    output:
        "downloads/datasets/{part}/{key}.json",
    log:
        "logs/downloads/datasets/{part}/{key}.json.log",
    localrule: True
    conda:
        RUN.environment
    shell:
        MAKE


rule unpack:
    """Turn an atlas layer into a GeoTIFF."""
    input:
        inputs_of(LAYER),
    output:
        LAYER,
    log:
        "logs/layers/{layer}/{key}.log",
    conda:
        RUN.environment
    shell:
        MAKE


rule sample:
    """Choose a task's points, and find their labels."""
    input:
        inputs_of(POINTS),
    output:
        POINTS,
    log:
        "logs/points/{task}/{key}.log",
    localrule: True
    conda:
        RUN.environment
    shell:
        MAKE


rule fetch:
    """Fetch one shard of a task's tiles from Earth Engine."""
    input:
        inputs_of(SHARD),
    output:
        SHARD,
    log:
        "logs/" + SHARD + ".log",
    localrule: True
    conda:
        RUN.environment
    resources:
        fetching_jobs=1,
    shell:
        MAKE


rule account:
    """List each point that has no tile, and refuse to go on over failures."""
    input:
        inputs_of(LEDGER),
    output:
        LEDGER,
    log:
        "logs/ledgers/{task}/{key}.log",
    localrule: True
    conda:
        RUN.environment
    shell:
        MAKE
