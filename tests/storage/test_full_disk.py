"""A full disk is named, and costs nothing that was finished."""

import errno
import json
import shlex
import subprocess
import sys

import pytest

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import atomic_write
from tests.support.project import Project
from tests.support.tiny import build, checkpoint_of, plan_of, record_of, splits_of, tiles_of

MOUNT = "mount -t tmpfs -o size=8m tmpfs"


@pytest.fixture
def disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    if subprocess.run(
        ["sh", "-c", f"unshare -rm {MOUNT} {folder}"], capture_output=True
    ).returncode:
        pytest.skip("this system does not let a user mount a small disk")
    return folder


def test_a_failed_write_keeps_the_earlier_file(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("whole")
    with pytest.raises(UserError, match="the disk is full"), atomic_write(path) as partial:
        partial.write_text("ha")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert path.read_text() == "whole"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "changes", "spare_kilobytes"),
    [
        ("tiles", {"sources": {"local": {"location": False}}}, 24),
        ("checkpoint", {"encoders": {"cnn": {"widths": [32, 32]}}}, 24),
        ("record", {}, 0),
    ],
)
def test_on_a_really_full_disk(tiny, disk, stage, changes, spare_kilobytes):
    build(splits_of(plan_of()))
    plan = plan_of(**changes)
    artifacts = {"tiles": tiles_of(plan), "checkpoint": checkpoint_of(plan, "ft")}
    target = artifacts.get(stage, record_of(plan, "mean")).path
    config = json.dumps({"study": "tiny.yaml", **changes})
    job = shlex.join([sys.executable, "-m", "earthadapt.workflow.jobs", config, str(target)])
    script = f"""
        {MOUNT} {disk} && cp -r . {disk} && cd {disk} || exit 9
        head -c {spare_kilobytes}k /dev/zero > spare; cat /dev/zero > filler 2>/dev/null; rm spare
        {job}; echo "status $?"
        diff -r data {shlex.quote(str(tiny))}/data && echo intact
        rm filler; {job} && test -e {target} && echo recovered
    """
    output = Project(tiny).call("unshare", "-rm", "sh", "-c", script)
    assert "error: the disk is full" in output
    assert "Traceback" not in output
    assert "status 2\nintact\n" in output
    assert output.endswith("recovered\n")


@pytest.mark.slow
def test_a_snapshot_that_fills_the_disk_leaves_data_dvc_as_it_was(tmp_path, disk):
    tool = f"{shlex.quote(sys.executable)} -m"
    first, second = (f"data/tiles/a/{name * 12}.nc" for name in "ab")
    script = f"""
        {MOUNT} {disk} && cd {disk} && {tool} dvc init -q --no-scm || exit 9
        mkdir -p data/tiles/a; echo first > {first}; {tool} earthadapt snapshot; cp data.dvc before
        head -c 5m /dev/urandom > {second}; {tool} earthadapt snapshot; echo "status $?"
        cmp data.dvc before && echo intact
        echo smaller > {second}; {tool} earthadapt snapshot; {tool} dvc status
    """
    output = Project(tmp_path).call("unshare", "-rm", "sh", "-c", script)
    assert "error: the disk is full" in output
    assert "status 2\nintact\n" in output
    assert "(1 files new or changed)" in output.partition("intact")[2]
    assert output.endswith("\nData and pipelines are up to date.\n")
