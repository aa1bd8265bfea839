# `earthadapt predict --workflow-profile slurm` runs this, and then joins the chunks.
from pathlib import Path

FOLDER, PARTS = Path(config["request"]).parent, config["parts"]
FINISHED = f"{FOLDER}/part{{part}}of{PARTS}.done"


rule all_parts:
    input:
        parts=expand(FINISHED, part=range(PARTS)),


rule map_part:
    """Predict every so many chunks of a map."""
    output:
        finished=touch(FINISHED),
    log:
        f"logs/maps/{FOLDER.name}/part{{part}}.log",
    resources:
        **({"gpu": config["gpus"]} if config["gpus"] else {}),
    params:
        python=config["python"],
        request=config["request"],
        parts=PARTS,
    shell:
        "{params.python} -P -m earthadapt map-part {params.request:q} {wildcards.part} "
        "{params.parts} 2>&1 | tee {log:q} >&2"
