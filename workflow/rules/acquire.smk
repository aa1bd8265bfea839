rule download:
    """Fetch a pinned archive, raster or set of weights."""
    output:
        DOWNLOAD,
    log:
        "logs/downloads/{origin}/{key}.{extension}.log",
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
    shell:
        MAKE
