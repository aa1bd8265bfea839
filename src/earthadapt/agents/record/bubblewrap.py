"""Bubblewrap as a sandbox of Inspect AI. Files last for an episode, and processes for one call.

The command line comes from `sandboxes.py`, which planning can import without Inspect.
"""

import errno
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from inspect_ai.util import ExecResult, SandboxEnvironment, sandboxenv, subprocess
from pydantic import BaseModel

from earthadapt.agents.record.sandboxes import bubblewrap_command
from earthadapt.agents.study.record_settings import Limits

NAME = "bubblewrap"
MAX_OUTPUT_BYTES = 10 << 20
FILE_SECONDS = 60


class Layout(BaseModel, frozen=True):
    """A sandbox's configuration: the folder that it shows, and the paths that it must hide."""

    view: Path
    scratch: Path
    hidden: tuple[Path, ...]
    limits: Limits


@sandboxenv(name=NAME)
class Bubblewrap(SandboxEnvironment):
    """One episode's sandbox. Each command runs in a new bubblewrap process."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.home = TemporaryDirectory(dir=layout.scratch, ignore_cleanup_errors=True)
        home = Path(self.home.name)
        self._prefix = bubblewrap_command(layout.view, home, layout.hidden, layout.limits)

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Layout:
        return Layout(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Any, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        return {"default": cls(config)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: Any,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            environment.as_type(cls).home.cleanup()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run a command. The sandbox has one user, so `user` is ignored."""
        variables = [f"{name}={value}" for name, value in (env or {}).items()]
        result = await self._run(["env", "-C", cwd or ".", *variables, *cmd], input, timeout)
        stdout, stderr = (out.decode(errors="replace") for out in (result.stdout, result.stderr))
        return ExecResult(result.success, result.returncode, stdout, stderr)

    # Files are read and written from inside the sandbox, so that no symbolic link can lead out.
    async def write_file(self, file: str, contents: str | bytes, **_: Any) -> None:
        script = 'mkdir -p -- "$(dirname -- "$1")" && cat > "$1"'
        if not (await self._run(["sh", "-c", script, "sh", file], contents, FILE_SECONDS)).success:
            raise PermissionError(errno.EACCES, "cannot write", file)

    async def read_file(self, file: str, text: bool = True, **_: Any) -> Any:
        command = ["head", "-c", str(MAX_OUTPUT_BYTES), "--", file]
        result = await self._run(command, None, FILE_SECONDS)
        if not result.success:
            raise FileNotFoundError(errno.ENOENT, "cannot read", file)
        return result.stdout.decode() if text else result.stdout

    async def _run(
        self, command: list[str], stdin: str | bytes | None, seconds: int | None
    ) -> ExecResult[bytes]:
        # Without `env -i`, this process's keys would show in the sandbox's /proc/1/environ.
        return await subprocess(
            ["env", "-i", *self._prefix, *command],
            text=False,
            input=stdin or b"",
            timeout=seconds,
            output_limit=MAX_OUTPUT_BYTES,
        )
