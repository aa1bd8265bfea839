rule score:
    """Compute scores.csv, tests.csv and the other tables under results/ from the records."""
    input:
        records=upstream_of(SCORES, RECORD, FEW_SHOT, EPISODES),
        splits=upstream_of(SCORES, SPLITS, SHIFTS),
        plots=upstream_of(SCORES, POINTS, LEDGER),
    output:
        artifact=str(SCORES.path),
        tables=exported(SCORES.exports),
    log:
        str(SCORES.log),
    conda:
        RUN.environment
    params:
        make=RUN.forked_command,
    shell:
        MAKE


rule report:
    """Draw the figures, and write the tables and report.html."""
    input:
        scores=upstream_of(REPORT, SENTINEL),
        records=upstream_of(REPORT, RECORD, FEW_SHOT),
        splits=upstream_of(REPORT, SPLITS, SHIFTS),
        about_the_tiles=upstream_of(REPORT, SUMMARY, POINTS, LEDGER, EXAMPLES),
    output:
        artifact=str(REPORT.path),
        figures=[
            report(
                update(str(png)),
                caption=caption_of(png),
                category="Figures",
                labels={"figure": png.stem},
            )
            for png in PICTURES
        ],
        others=exported(path for path in REPORT.exports if path not in PICTURES),
    log:
        str(REPORT.log),
    conda:
        RUN.environment
    params:
        make=RUN.forked_command,
    shell:
        MAKE
