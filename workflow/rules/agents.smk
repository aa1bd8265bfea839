rule archive:
    """Index a site's rasters by time and sensor, or make an altered or placebo view of them."""
    input:
        original=upstream(ARCHIVE, of=ARCHIVE),
    output:
        artifact=ARCHIVE.pattern,
    log:
        ARCHIVE.log,
    conda:
        RUN.environment
    params:
        make=RUN.command,
    shell:
        MAKE


rule fine_tune:
    """Train a LoRA adapter on trajectories."""
    input:
        archives=upstream(ARCHIVE, of=ADAPTER),
    output:
        artifact=ADAPTER.pattern,
    log:
        ADAPTER.log,
    conda:
        RUN.environment
    threads: RUN.threads_of_a_run
    params:
        make=RUN.command,
    shell:
        MAKE


rule play:
    """Put questions to an agent and keep each episode, or judge played ones."""
    input:
        archives=upstream(ARCHIVE, of=EPISODES),
        adapters=upstream(ADAPTER, of=EPISODES),
        detector=upstream(CHECKPOINT, of=EPISODES),
        weights=upstream(DOWNLOAD, of=EPISODES),
        played=upstream(EPISODES, of=EPISODES),
    output:
        artifact=EPISODES.pattern,
    log:
        EPISODES.log,
    conda:
        RUN.environment
    threads: RUN.threads_of_a_run
    params:
        make=RUN.command,
    shell:
        MAKE


# Compute nodes may have no network, and these need no GPU.
use rule play as play_hosted with:
    wildcard_constraints:
        key=RUN.hosted_keys,
    threads: 1


localrules:
    play_hosted,


ruleorder: play_hosted > play
