"""Without the right to write, or the memory to import torch, the user gets one message."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from earthadapt.runtime.files import write_text
from earthadapt.workflow.jobs import lock_of, scratch_of
from tests.support.project import Project
from tests.support.tiny import checkpoint_of, plan_of, record_of

EARTHADAPT = f"{shlex.quote(sys.executable)} -m earthadapt"
READ_ONLY = 'mount --bind . . && mount -o remount,bind,ro "$PWD" && cd "$PWD"'


@pytest.mark.parametrize("has_run_before", [False, True])
def test_a_folder_that_cannot_be_written(upgraded, has_run_before):
    if subprocess.run(["unshare", "-rm", "sh", "-c", READ_ONLY], capture_output=True).returncode:
        pytest.skip("this system does not let a user mount a folder read-only")
    failed = record_of(plan_of(), "trees")
    failed.path.unlink()
    scratch_of(failed).mkdir(parents=True)
    write_text(failed.log, "error: its own words")
    Path(lock_of(failed).lock_file).touch()
    if has_run_before:
        Path(".snakemake").mkdir()
    commands = (
        f"{EARTHADAPT} {c} --config study=tiny.yaml; echo $?" for c in ("run", "prune", "status")
    )
    output = Project(upgraded).call("unshare", "-rm", "sh", "-c", "\n".join([READ_ONLY, *commands]))
    assert "Traceback" not in output
    assert output.count("work in a copy of your own.\n2\n") == 2
    assert "1 failed" in output
    assert "its own words" in output
    assert output.endswith("\n0\n")


def test_a_library_that_cannot_be_loaded_is_named(upgraded, monkeypatch):
    # What `ulimit -v` does to a CUDA build of torch, on any build.
    write_text(Path("broken/torch.py"), "raise ImportError('failed to map segment')")
    monkeypatch.setenv("PYTHONPATH", str(upgraded / "broken"), prepend=":")
    target = checkpoint_of(plan_of(seeds=[2]), "ft").path
    config = json.dumps({"study": "tiny.yaml", "seeds": [2]})
    output = Project(upgraded).tool("earthadapt.workflow.jobs", config, target, status=2)
    assert "failed to map segment" in output
    assert "ulimit -v" in output
    assert "Traceback" not in output
