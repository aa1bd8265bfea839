"""A full disk is named, and costs nothing that was finished."""

import errno
import json
import shlex
import subprocess
import sys

import pytest

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import replacing
from tests.project import Project
from tests.tiny import build, checkpoint_of, plan_of, record_of, splits_of, tiles_of

MOUNT = "mount -t tmpfs -o size=8m tmpfs"


def test_a_failed_write_keeps_the_earlier_file(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("whole")
    with pytest.raises(UserError, match="the disk is full"), replacing(path) as partial:
        partial.write_text("ha")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert path.read_text() == "whole" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("stage", "changes", "spare_kilobytes"),
    [
        ("tiles", {"sources": {"local": {"location": False}}}, 24),
        ("checkpoint", {"encoders": {"cnn": {"widths": [32, 32]}}}, 24),
        ("record", {}, 0),
    ],
)
def test_on_a_really_full_disk(tiny, tmp_path_factory, stage, changes, spare_kilobytes):
    disk = tmp_path_factory.mktemp("disk")
    if subprocess.run(["sh", "-c", f"unshare -rm {MOUNT} {disk}"], capture_output=True).returncode:
        pytest.skip("this system does not let a user mount a small disk")
    build(splits_of(plan_of()))
    plan = plan_of(**changes)
    artifacts = {"tiles": tiles_of(plan), "checkpoint": checkpoint_of(plan, "ft")}
    target = artifacts.get(stage, record_of(plan, "mean")).path
    config = json.dumps({"study": "tiny.yaml", **changes})
    job = shlex.join([sys.executable, "-m", "earthadapt", "job", config, str(target)])
    script = f"""
        {MOUNT} {disk} && cp -r . {disk} && cd {disk} || exit 9
        head -c {spare_kilobytes}k /dev/zero > spare; cat /dev/zero > filler 2>/dev/null; rm spare
        {job}; echo "status $?"
        diff -r data {shlex.quote(str(tiny))}/data && echo intact
        rm filler; {job} && test -e {target} && echo recovered
    """
    output = Project(tiny).call("unshare", "-rm", "sh", "-c", script)
    assert "error: the disk is full" in output and "Traceback" not in output
    assert "status 2\nintact\n" in output and output.endswith("recovered\n")
