"""The snapshot: its size, a kill at any moment, and what it refuses to track."""

import itertools
import os
import re
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from earthadapt.storage.listing import cached_copy, listed_files
from earthadapt.storage.tracking import dvc_repository, snapshot
from tests.support.commands import earthadapt, refusal
from tests.support.project import Project

pytestmark = pytest.mark.usefixtures("repository")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".dvc").mkdir()
    Path(".dvc/config").write_text("[core]\nno_scm = true\nanalytics = false\n")
    add_files("first", 2)
    snapshot()


def add_files(name, count):
    Path("data/ledgers", name).mkdir(parents=True)
    for number in range(count):
        Path("data/ledgers", name, f"{number:012}.csv").write_text(f"{name} {number}")


def assert_all_is_stored():
    present = {path for path in Path("data").rglob("*") if path.is_file()}
    assert listed_files().keys() == present
    assert all(cached_copy(md5).read_bytes() == f.read_bytes() for f, md5 in listed_files().items())


def test_it_writes_one_listing_and_the_pointer_that_dvc_would():
    add_files("more", 30)
    assert "30 files new or changed" in snapshot()
    assert len([*Path(".dvc/cache").rglob("*.dir")]) == 2
    ours = Path("data.dvc").read_text()
    with dvc_repository() as repository:
        assert repository.status() == {}
        Path("data.dvc").unlink()
        repository.add("data")
    assert Path("data.dvc").read_text() == ours


def test_a_new_git_folder_ignores_the_data_that_dvc_tracks(tmp_path):
    Path("data.dvc").unlink()
    Path(".dvc/config").write_text("[core]\nanalytics = false\n")
    Project(tmp_path).call("git", "init", "--quiet")
    snapshot()
    assert "data/" not in Project(tmp_path).call("git", "status", "--porcelain")


def test_a_cache_in_another_folder_is_found():
    Path(".dvc/config.local").write_text("[cache]\ndir = ../elsewhere\n")
    shutil.move(".dvc/cache", "elsewhere")
    add_files("more", 1)
    Project(Path.cwd()).tool("earthadapt", "snapshot")
    assert len([*Path("elsewhere").rglob("*.dir")]) == 2
    assert not Path(".dvc/cache").exists()


def killed_at(step):
    """Run a snapshot in a child that dies just before or after its step-th change to a file."""
    if not (child := os.fork()):
        steps = itertools.count()

        def count_steps(event, arguments):
            changes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            changes = changes or event in ("os.rename", "os.remove", "os.chmod", "fcntl.ioctl")
            if changes and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count_steps)
        with suppress(BaseException):
            snapshot()
            os._exit(0)
        os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return bool(status)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_it_survives_a_kill_at_every_step():
    for step in itertools.count():
        before = set(listed_files())
        add_files(f"step{step}", 2)
        if not killed_at(step):
            break
        assert before <= listed_files().keys()
        assert all(cached_copy(md5).stat().st_size for md5 in listed_files().values())
        snapshot()
        assert_all_is_stored()
    assert step > 8


def test_a_lock_file_that_dvc_left_empty_is_removed():
    Path(".dvc/tmp/rwlock").touch()
    add_files("more", 1)
    earthadapt("snapshot")
    assert "up to date" in Project(Path.cwd()).tool("dvc", "status")


def test_a_listing_that_was_never_pushed_is_named_and_nothing_is_dropped():
    pointer = Path("data.dvc").read_text()
    shutil.rmtree(".dvc/cache")
    assert "must `dvc push`" in refusal("snapshot")
    assert Path("data.dvc").read_text() == pointer


@pytest.mark.parametrize("in_git", [False, True])
def test_tracking_starts_with_analytics_off(tmp_path_factory, monkeypatch, in_git):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("new"))
    if in_git:
        Project(folder).call("git", "init", "--quiet")
    add_files("first", 2)
    (advice,) = re.findall("`earthadapt (.*)`", earthadapt("snapshot")[0])
    earthadapt(*advice.split())
    assert "analytics = false" in Path(".dvc/config").read_text().lower()
    assert_all_is_stored()
