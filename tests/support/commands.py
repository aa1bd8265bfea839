"""The command line, within the test's process."""

import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from unittest import mock

import pytest

from earthadapt.cli.app import main


def earthadapt(*arguments, status=0):
    """What it printed, and what it said on standard error."""
    with (
        mock.patch.object(sys, "argv", ["earthadapt", *map(str, arguments)]),
        redirect_stdout(StringIO()) as printed,
        redirect_stderr(StringIO()) as said,
        pytest.raises(SystemExit) as ending,
    ):
        main()
    assert ending.value.code == status, said.getvalue()
    return printed.getvalue(), said.getvalue()


def refusal(*arguments):
    _, said = earthadapt(*arguments, status=2)
    assert sum(line.startswith("error: ") for line in said.splitlines()) == 1
    return said.splitlines()[-1]
