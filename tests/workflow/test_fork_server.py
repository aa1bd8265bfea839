"""Jobs forked from the fork server behave as any other process would."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock

from earthadapt.models.model import Checkpoint
from earthadapt.workflow import fork_server
from tests.support.tiny import build, checkpoint_of, plan_of, splits_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="there is no fork server elsewhere")


def job(path, **changes):
    config = json.dumps({"study": "tiny.yaml", **changes})
    return [
        sys.executable,
        "-m",
        fork_server.__name__,
        "--torch",
        "earthadapt.workflow.jobs",
        config,
        str(path),
    ]


@pytest.fixture
def server(tiny, monkeypatch):
    build(splits_of(plan_of()))
    monkeypatch.setenv(fork_server.ADDRESS_VARIABLE, "restored afterwards")
    process = fork_server.start()
    yield process
    process.communicate()
    assert not Path(os.environ[fork_server.ADDRESS_VARIABLE]).parent.exists()


def test_a_forked_job_equals_one_that_starts_without_a_fork_server(server):
    path, digests, imported_torch = checkpoint_of(plan_of(), "jt").path, [], []
    for address in (os.environ[fork_server.ADDRESS_VARIABLE], "gone"):
        variables = {fork_server.ADDRESS_VARIABLE: address, "PYTHONPROFILEIMPORTTIME": "1"}
        result = subprocess.run(
            job(path), env=os.environ | variables, capture_output=True, text=True
        )
        assert result.returncode == 0
        assert "epoch 3/3" in result.stderr
        imported_torch.append("torch.nn" in result.stderr)
        digests.append(Checkpoint.read(path).digest)
        path.unlink()
    assert imported_torch == [False, True]
    assert digests[0] == digests[1]
    refused = subprocess.run(job("data/unknown"), capture_output=True, text=True)
    assert refused.returncode == 2
    assert "does not make this file" in refused.stderr


def test_a_forked_job_dies_with_its_caller(server):
    changes = {"training": {"epochs": 100_000}}
    caller = subprocess.Popen(job(checkpoint_of(plan_of(**changes), "ft").path, **changes))
    while not (states := list(Path("scratch/jobs").glob("*/last_epoch.pt"))):
        assert caller.poll() is None
        time.sleep(0.02)
    caller.kill()
    caller.wait()
    with FileLock(states[0].parent.with_suffix(".lock"), timeout=30) as lock:
        assert lock.is_locked
