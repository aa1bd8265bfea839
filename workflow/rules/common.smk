RUN_FOLDER = "{task}/{encoder}/{method}/budget{budget}-seed{seed}"

DOWNLOAD = "downloads/{origin}/{key}.{extension}"
POINTS = "data/points/{task}/{key}.npz"
SHARD = "downloads/earth_engine/shards/{task}/{shard}/{key}.json"
LEDGER = "data/ledgers/{task}/{key}.csv"
LAYER = "data/layers/{layer}/{key}.tif"
TILES = "data/tiles/{task}/{key}.nc"
SPLITS = "data/splits/{task}/{key}.npz"
SHIFTS = "data/shifts/{task}/{key}.npz"
SUMMARY = "data/summaries/{task}/{key}.npz"
CHECKPOINT = "data/checkpoints/" + RUN_FOLDER + "/{key}.safetensors"
RECORD = "data/records/" + RUN_FOLDER + "/{key}.npz"
EXAMPLES = "data/examples/" + RUN_FOLDER + "/{key}.npz"

# Every rule runs this. The path names the artifact, and the plan knows how it is made.
MAKE = "{RUN.command} {output[0]:q} 2>&1 | tee {log:q} >&2"
MAKE_WITH_TORCH = MAKE.replace("RUN.command", "RUN.preloaded_command")


wildcard_constraints:
    key="[0-9a-f]{12}",
    budget=r"\d+",
    seed=r"\d+",
    shard=r"\d+",
    origin="[^/]+",
    task="[^/]+",
    encoder="[^/]+",
    method="[^/]+",


def inputs_of(pattern):
    """Keys decide what is out of date, so timestamps, which git and DVC reset, must not."""
    return ancient(RUN.inputs(pattern))


def outputs_of(artifact):
    """A stamp, then the files with stable names. `update` keeps those if the job fails."""
    return [str(artifact.path), *(update(str(path)) for path in artifact.exports)]


def longest_first(wildcards):
    """Short runs then fill the end, and no core waits for a long one."""
    return int(wildcards.budget)


def before_training(wildcards):
    """A checkpoint is scored, and may be dropped, before another is made."""
    return 100 + longest_first(wildcards)
