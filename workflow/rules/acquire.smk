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
