"""Starting jobs as forks of a process that has imported torch and Lightning already.

Those imports take longer than a small run does. Each job is still a process of its own, and imports
this package afresh. `python -m earthadapt.workflow.fork_server ARGUMENTS` stands for `earthadapt
ARGUMENTS`, and simply becomes that command where no fork server answers.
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
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from select import select
from threading import Thread
from time import sleep
from typing import NoReturn

ADDRESS_VARIABLE = "EARTHADAPT_FORK_SERVER"
LIBRARIES = ("lightning.pytorch", "timm", "safetensors.torch")
# Thread pools are sized on import and do not survive a fork, so only such jobs are forked.
SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
STARTED = b"+"
SECONDS_TO_SAVE = 60


def start() -> subprocess.Popen[bytes] | None:
    """Offer a fork server to this process's children. It ends when its standard input closes."""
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
        code = f"from {__name__} import serve; serve({listener.fileno()})"
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", code],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env=os.environ | SINGLE_THREADED,
        )
    os.environ[ADDRESS_VARIABLE] = str(address)
    return process


def serve(descriptor: int) -> NoReturn:
    listener = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # finished jobs need no reaping
    gc.disable()
    try:
        while sys.stdin not in select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as connection:
                try:
                    for library in LIBRARIES:
                        import_module(library)
                except (ImportError, MemoryError, OSError):
                    break  # each job then starts by itself, and says what is wrong
                gc.freeze()
                if os.fork() == 0:
                    listener.close()
                    _become_the_job(connection)
    finally:
        shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)
    os._exit(0)


def _become_the_job(connection: socket.socket) -> NoReturn:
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
        Thread(target=_die_with_the_caller, args=[connection], daemon=True).start()
        import_module("earthadapt.cli.app").main()
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(bool(ending.code))
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
            connection.sendall(bytes([status]))
        os._exit(status)


def _die_with_the_caller(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.recv(1)
    os.kill(os.getpid(), signal.SIGTERM)  # a training saves its state first
    sleep(SECONDS_TO_SAVE)
    os._exit(1)


def _hand_over() -> int | None:
    """Return the job's exit status, or None if no fork server took it."""
    if ADDRESS_VARIABLE not in os.environ or os.environ.get("OMP_NUM_THREADS") != "1":
        return None
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(os.environ[ADDRESS_VARIABLE])
            socket.send_fds(connection, [b"."], [sys.stdout.fileno(), sys.stderr.fileno()])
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
    if (exit_status := _hand_over()) is not None:
        sys.exit(exit_status)
    os.execv(sys.executable, [sys.executable, "-P", "-m", "earthadapt", *sys.argv[1:]])
