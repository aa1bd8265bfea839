"""A server that starts jobs by forking, so that each need not import torch and hash the code anew.

Those imports take longer than a small job does. Each job is still a process of its own.
`python -m earthadapt.workflow.fork_server [--torch] MODULE ARGUMENTS` calls the module's `main()`
in a fork. Where no fork server answers, it becomes `python -m MODULE ARGUMENTS`.
"""

import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from select import select
from threading import Thread
from time import sleep
from typing import NoReturn

ADDRESS_VARIABLE = "EARTHADAPT_FORK_SERVER"
WITH_TORCH = "--torch"
TORCH_LIBRARIES = ("lightning.pytorch", "timm", "safetensors.torch")
PACKAGE = Path(__file__).parents[1]
# Thread pools are sized on import and do not survive a fork, so only such jobs are forked.
SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
STARTED, NEEDS_TORCH, NEEDS_NO_TORCH = b"+", b"t", b"."
SECONDS_TO_SAVE = 60


def start(
    modules: Sequence[str] = (), stages: Sequence[str] = ()
) -> subprocess.Popen[bytes] | None:
    """Start a fork server for this process's children. It ends when its standard input closes.

    While no job waits, it imports the `modules` and hashes the code of the `stages`.
    """
    if sys.platform != "linux":
        return None
    # The folder is private, so no other user can ask for a job.
    address = Path(tempfile.mkdtemp(prefix="earthadapt-")) / "socket"
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(str(address))
        except OSError:  # the path is too long for a socket
            address.parent.rmdir()
            return None
        listener.listen(socket.SOMAXCONN)
        code = f"from {__name__} import serve; serve({listener.fileno()}, {modules!r}, {stages!r})"
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env=os.environ | SINGLE_THREADED,
        )
    os.environ[ADDRESS_VARIABLE] = str(address)
    return process


def serve(descriptor: int, modules: Sequence[str], stages: Sequence[str]) -> NoReturn:
    """Accept requests on the socket with this file descriptor, and fork a job for each."""
    listener = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # finished jobs need no reaping
    gc.disable()
    # After a failed import or an edit, each job starts by itself, and says what is wrong.
    with suppress(Exception):
        sources, warm_up_steps = _source_times(), _warm_up(modules, stages)
        next(warm_up_steps)
        is_warm = False
        while sys.stdin not in (
            ready := select([listener, sys.stdin], [], [], None if is_warm else 0)[0]
        ):
            if not ready:
                is_warm = next(warm_up_steps, True)
                continue
            with listener.accept()[0] as connection:
                if connection.recv(1, socket.MSG_PEEK) == NEEDS_TORCH:
                    for library in TORCH_LIBRARIES:
                        import_module(library)
                if _source_times() != sources:
                    break
                gc.freeze()
                if os.fork() == 0:
                    listener.close()
                    _run_job(connection)
    shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)
    os._exit(0)


def _warm_up(modules: Sequence[str], stages: Sequence[str]) -> Iterator[bool]:
    """Import and hash in short steps, between which a waiting job is started."""
    import_module("earthadapt.workflow.jobs")
    from earthadapt.keys.revisions import revision_of

    for stage in stages:
        revision_of(stage)
    yield False
    for module in modules:
        import_module(module)
        yield False


def _source_times() -> dict[Path, int]:
    files = (*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.csv"))
    return {file: file.stat().st_ctime_ns for file in files}


def _run_job(connection: socket.socket) -> NoReturn:
    """In a fork: take over the caller's streams, folder and environment, and run its module."""
    status = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        gc.enable()
        _, streams, _, _ = socket.recv_fds(connection, 1, maxfds=2)
        for number, stream in enumerate(streams, start=1):
            os.dup2(stream, number)
        sys.argv, folder, environment = json.loads(connection.makefile().readline())
        os.chdir(folder)
        os.environ.update(environment)
        connection.sendall(STARTED)
        Thread(target=_exit_with_caller, args=[connection], daemon=True).start()
        del sys.argv[0]
        import_module(sys.argv[0]).main()
        status = 0
    except SystemExit as exit_request:
        status = (
            exit_request.code
            if isinstance(exit_request.code, int)
            else int(bool(exit_request.code))
        )
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
            connection.sendall(bytes([status]))
        os._exit(status)


def _exit_with_caller(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)  # a training saves its state first
    sleep(SECONDS_TO_SAVE)
    os._exit(1)


def _submit(needs_torch: bool) -> int | None:
    """Send this process's arguments to the server. Return the exit status, or None without one."""
    if ADDRESS_VARIABLE not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return None
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(os.environ[ADDRESS_VARIABLE])
            need = NEEDS_TORCH if needs_torch else NEEDS_NO_TORCH
            socket.send_fds(connection, [need], [sys.stdout.fileno(), sys.stderr.fileno()])
            request = json.dumps([sys.argv, str(Path.cwd()), dict(os.environ)])
            connection.sendall(f"{request}\n".encode())
            if connection.recv(1) != STARTED:
                return None
        except OSError:
            return None
        if status := connection.recv(1):
            return status[0]
    print("error: the job was killed, perhaps for lack of memory.", file=sys.stderr)
    return 1


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if with_torch := sys.argv[1] == WITH_TORCH:
        del sys.argv[1]
    if (exit_status := _submit(with_torch)) is not None:
        sys.exit(exit_status)
    os.execv(sys.executable, [sys.executable, "-P", "-m", *sys.argv[1:]])
