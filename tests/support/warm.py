"""Running `python -m MODULE` as a fork of a process that has already imported the libraries.

Snakemake, DVC and torch take seconds to import, and the tests start them hundreds of times. Each
command is still a process of its own, with its own folder, environment and output. The jobs of all
these runs share one of the workflow's own fork servers.
"""

import atexit
import multiprocessing
import os
import runpy
import sys
import tempfile
from contextlib import chdir
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from earthadapt.keys import revisions
from earthadapt.workflow import fork_server

MODULES = ("snakemake", "dvc", "earthadapt", "tests.support.evaluate")
JOB_MODULES = ("earthadapt.report.build", "seaborn", "earthadapt.methods.trees")
TIMEOUT_SECONDS = 900
ENVIRONMENT = dict(os.environ)  # before any test has changed it


def can_run(module):
    """Whether a fork would behave as a new process. It would load no `sitecustomize`."""
    has_usual_path = os.environ.get("PYTHONPATH") == ENVIRONMENT.get("PYTHONPATH")
    return sys.platform == "linux" and module in MODULES and has_usual_path


def run(module, arguments, folder, environment):
    """Return the exit status, and all that was written to standard output and error.

    If the folder has a copy of the package in src/, that is imported in place of the usual one.
    """
    context, job_server = _servers()
    with tempfile.NamedTemporaryFile("r") as output:
        request = module, arguments, folder.absolute(), environment, output.name, job_server
        process = context.Process(target=_run_in_fork, args=request)
        process.start()
        process.join(TIMEOUT_SECONDS)
        process.kill()
        return process.exitcode, output.read()


@cache
def _servers():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.warm_imports"])
    with mock.patch.dict(os.environ, ENVIRONMENT, clear=True), chdir(Path(__file__).parents[2]):
        forkserver.ensure_running()
        job_server = fork_server.start(JOB_MODULES, list(revisions.stages()))
        atexit.register(job_server.communicate)
        return context, os.environ[fork_server.ADDRESS_VARIABLE]


def _run_in_fork(module, arguments, folder, environment, output, job_server):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if (folder / "src").exists():
        sys.path.insert(0, str(folder / "src"))
        for name in [name for name in sys.modules if name.startswith(("earthadapt", "tests"))]:
            del sys.modules[name]
    else:
        os.environ[fork_server.ADDRESS_VARIABLE] = job_server
        fork_server.start = lambda *_: None
    # `earthadapt run` replaces itself with `python -P -m snakemake`.
    os.execv = lambda _, command: _run_module(*command[command.index("-m") + 1 :])
    _run_module(module, *arguments)


def _run_module(module, *arguments):
    sys.argv = [module, *arguments]
    runpy.run_module(module, run_name="__main__", alter_sys=True)
