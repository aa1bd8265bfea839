"""Running jobs in a conda environment, for `--sdm conda`."""

from pathlib import Path

from ruamel.yaml import YAML

from earthadapt.runtime.files import replacing
from earthadapt.runtime.locations import CONDA_ENVIRONMENT, PACKAGE, SCRATCH

FOLDER = SCRATCH / "conda"


def environment_file() -> Path:
    """Write the environment with its pins in it, because Snakemake copies it away from them."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    content = yaml.load(CONDA_ENVIRONMENT)
    lines = CONDA_ENVIRONMENT.with_name("constraints.txt").read_text("utf-8").splitlines()
    content["dependencies"][-1] = {"pip": [line for line in lines if "==" in line]}
    path = FOLDER / CONDA_ENVIRONMENT.name
    with replacing(path) as partial:
        yaml.dump(content, partial)
    return path.absolute()


def python_command() -> list[str]:
    """Return the environment's Python, which is shown this very code and nothing else of ours."""
    link = FOLDER / PACKAGE.name
    if link.resolve() != PACKAGE:
        FOLDER.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(PACKAGE, target_is_directory=True)
    return ["env", f"PYTHONPATH={FOLDER}", "python"]
