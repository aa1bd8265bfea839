from earthadapt.keys.stages import *  # the pattern of each stage's paths and logs
from earthadapt.runtime.locations import caption_file

SCORES, REPORT = RUN.plan.scores, RUN.plan.report
PICTURES = [path for path in REPORT.exports if path.suffix == ".png"]

# Every rule runs this. The path names the artifact, and the plan knows how it is made.
MAKE = "{params.make} {output.artifact:q} 2>&1 | tee {log:q} >&2"


wildcard_constraints:
    key="[0-9a-f]{12}",
    budget=r"\d+",
    seed=r"\d+",
    shard=r"\d+",
    origin="[^/]+",
    task="[^/]+",
    encoder="[^/]+",
    method="[^/]+",


def upstream(stage, of):
    """Return the files of one stage that an artifact of another is made from, if there are any.

    Keys decide what is out of date, so timestamps, which git and DVC reset, must not.
    """
    return ancient(RUN.inputs(stage, of))


def upstream_of(sentinel, *stages):
    return ancient(RUN.inputs_of_sentinel(sentinel, *stages))


def exported(paths):
    """Mark files with fixed names, so that they are kept if the job fails."""
    return [update(str(path)) for path in paths]


def caption_of(figure):
    return str(caption_file(RUN.plan.grid.study.name, figure.stem).absolute())


def longest_first(wildcards):
    """Short runs then fill the end, and no core waits for a long one."""
    return int(wildcards.budget)


def before_training(wildcards):
    """A checkpoint is scored, and may be dropped, before another is made."""
    return 100 + longest_first(wildcards)
