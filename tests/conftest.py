import os

# Set before any library reads them, and inherited by every process that the tests start.
os.environ.update(
    DVC_NO_ANALYTICS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    no_proxy=",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    NO_ALBUMENTATIONS_UPDATE="1",
    OMP_NUM_THREADS="1",
)

from pathlib import Path

import pytest
from hypothesis import settings

from earthadapt.runtime.logs import log_to_stderr
from tests.support.guard import sitecustomize
from tests.support.project import Project
from tests.support.recording import Recording
from tests.support.released import finish, unpack
from tests.support.reports import skip_rendering
from tests.support.stand_in.service import standing_in
from tests.support.stand_in.world import World
from tests.support.tiny import write_tiny_study

log_to_stderr()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full-size", action="store_true", help="test encoders at the paper's sizes")
    parser.addoption("--record-results", action="store_true", help="keep those of new revisions")


@pytest.fixture
def recording(request):
    return Recording(may_write=request.config.getoption("--record-results"))


@pytest.fixture
def blank_figures(monkeypatch):
    """For a test that writes a report in its own process, and looks at none of its pictures."""
    skip_rendering(monkeypatch)


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """The current folder, holding tiny.yaml and its rasters."""
    write_tiny_study(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The current folder, as release 0.1.0 left it after two studies."""
    unpack(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def upgraded(released):
    """That folder, after this release has reused the results of the tiny study."""
    finish("tiny.yaml")
    return released


@pytest.fixture
def loopback_only(monkeypatch, tmp_path):
    """Neither this process nor its children can reach another host, or find anyone's login."""
    monkeypatch.setenv("LOOPBACK_ONLY", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in os.environ:
        if name.lower().endswith("_proxy") or name.startswith(("GOOGLE_", "CLOUDSDK_")):
            monkeypatch.delenv(name)


@pytest.fixture
def world():
    return World()


@pytest.fixture
def server(world, loopback_only, tmp_path, monkeypatch):
    """A stand-in for Earth Engine that serves `world`, and an empty current folder."""
    monkeypatch.chdir(tmp_path)
    with standing_in(world.assets, tmp_path) as server:
        yield server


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
