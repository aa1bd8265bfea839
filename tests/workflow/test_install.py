"""The installed package, away from any checkout."""

import os
import shutil
import subprocess
import sys

import pytest

import earthadapt
from tests.support.project import REPOSITORY, Project
from tests.support.tiny import write_tiny_study


def test_the_public_surface():
    assert earthadapt.__all__ == [
        "Assimilation",
        "LocalCorrection",
        "Modality",
        "ModalityDecoder",
        "UserError",
        "adapted",
        "geographic_batches",
        "load_model",
        "load_study",
    ]
    assert all(callable(getattr(earthadapt, name)) for name in earthadapt.__all__)


@pytest.mark.downloads  # the build backend
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_command_runs_a_study_in_any_folder(tmp_path, origin):
    source = Project.create(tmp_path / "source").with_own_code()
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / file, source.root)
    source.commit()
    requirement = f"git+{source.root.as_uri()}"
    if origin == "wheel":
        source.tool("build", "--outdir", tmp_path)  # from the source distribution
        (requirement,) = tmp_path.glob("*.whl")
    site, folder = tmp_path / "site", tmp_path / "données de terrain"
    source.tool("pip", "install", "--no-deps", "--target", site, requirement)
    shutil.rmtree(source.root)
    write_tiny_study(folder)

    def installed(*arguments):
        return subprocess.run(
            [sys.executable, site / "bin/earthadapt", "run", *arguments],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(site)},
            capture_output=True,
            text=True,
            check=True,
        )

    if origin == "git":  # it builds the same wheel
        assert "harmonise" in installed("--dry-run", "--config", "study=atlas_data").stdout
        return
    output = installed("--config", "study=tiny.yaml", "methods=[mean]").stderr
    assert "is not versioned" in output
    assert str(REPOSITORY / "profiles") not in output
    assert (folder / "results/tiny/report.html").exists()
    assert (folder / "paper/tiny/figures/split_map.pdf").exists()
