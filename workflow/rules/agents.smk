ARCHIVE = "data/agents/archives/{archive}/{key}.zip"
ADAPTER = "data/agents/adapters/{adapter}/{key}.safetensors"
EPISODES = "data/agents/episodes/{players}/{key}.gz"


rule archive:
    """Index a site's rasters by time and sensor, or make an altered or placebo view of them."""
    input:
        inputs_of(ARCHIVE),
    output:
        ARCHIVE,
    log:
        "logs/agents/archives/{archive}/{key}.log",
    conda:
        RUN.environment
    shell:
        MAKE


rule fine_tune:
    """Train a LoRA adapter on trajectories."""
    input:
        inputs_of(ADAPTER),
    output:
        ADAPTER,
    log:
        "logs/agents/adapters/{adapter}/{key}.log",
    conda:
        RUN.environment
    threads: RUN.threads_of_a_run
    shell:
        MAKE


rule play:
    """Put questions to an agent, and keep each episode."""
    input:
        inputs_of(EPISODES),
    output:
        EPISODES,
    log:
        "logs/agents/episodes/{players}/{key}.log",
    conda:
        RUN.environment
    threads: RUN.threads_of_a_run
    shell:
        MAKE
