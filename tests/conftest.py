import os

# Set before any library reads them, and inherited by every process that the tests start.
os.environ.update(
    DVC_NO_ANALYTICS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    no_proxy=",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
    AWS_EC2_METADATA_DISABLED="true",
    NO_ALBUMENTATIONS_UPDATE="1",
    OMP_NUM_THREADS="1",
)

import pytest
from hypothesis import settings

from tests.project import Project
from tests.tiny import write_tiny_study

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="test encoders at the paper's sizes")


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """The current folder, holding tiny.yaml and its rasters."""
    write_tiny_study(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """A project that has run the tiny study once. Tests change copies of it only."""
    project = Project.create(tmp_path_factory.mktemp("project") / "études de terrain")
    project.run()
    project.commit()
    return project


@pytest.fixture
def project(finished, tmp_path):
    return finished.copy(tmp_path / "l'été à Genève")
