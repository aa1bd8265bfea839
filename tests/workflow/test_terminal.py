"""What a run shows on a terminal."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

pytestmark = pytest.mark.xdist_group("project")

CONTROL_CODE = re.compile(r"\x1b\[[\d;?]*[a-zA-Z]")
ERASING_A_LINE = "\x1b[2K"


def on_a_terminal(project, *changes):
    """Return a run's exit status, all that it ever showed, and the lines that stay at its end."""
    screen, terminal = pty.openpty()
    process = subprocess.Popen(
        project.snakemake_command(*changes),
        cwd=project.root,
        env=project.environment | {"TERM": "xterm", "COLUMNS": "100"},
        stdin=subprocess.DEVNULL,
        stdout=terminal,
        stderr=terminal,
    )
    os.close(terminal)
    written = b""
    with suppress(OSError):  # how Linux says that the last writer has gone
        while chunk := os.read(screen, 4096):
            written += chunk
    os.close(screen)
    text = written.decode()
    closing = text.rpartition(ERASING_A_LINE)[2]
    return process.wait(), CONTROL_CODE.sub("", text), CONTROL_CODE.sub("", closing)


def test_one_display_takes_the_place_of_the_lines_of_jobs(project):
    status, shown, closing = on_a_terminal(project, "methods=[mean]", "seeds=[1,2,3,4,5]")
    assert status == 0, shown
    assert re.search(r"tiny .* \d+/10 jobs, \d+ s, about \d+ s left", shown)
    assert "Finished jobid" not in shown
    assert "Finished jobid" in project.read("logs/run.log").decode()
    assert "tiny: finished 10 of 10 jobs" in closing
    assert "dvc push" in closing
    findings = project.read("results/tiny/summary.txt").decode().split()
    assert findings and " ".join(findings) in " ".join(closing.split())
    assert closing.splitlines()[-1].endswith("results/tiny/report.html")


def test_remarks_and_failures_stay_on_the_screen(project):
    (project.root / "broken.py").write_text(
        "import sys\n"
        "def predict(encoder, head, decoder, inputs, targets):\n"
        "    print('note: [bold] is no markup', file=sys.stderr)\n"
        "    raise ValueError('no idea')\n"
    )
    method = "methods={mine: {kind: 'broken:predict'}}"
    status, shown, closing = on_a_terminal(project, method)
    assert status == 1, shown
    assert "note: [bold] is no markup" in shown
    assert re.search(r"failed: logs/\S*mine\S*\s+.*no idea", shown)
    assert "tiny: stopped after 0 of 3 jobs" in closing
    assert "report.html" not in closing
