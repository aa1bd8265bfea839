"""The package's logger, and how its messages appear on standard error.

A message is one line: an optional `[label]` that names the job, then `note:`, `warning:` or
`error:` for the levels above INFO, then the text. A command's actual output, such as the table of
`earthadapt status`, is printed to standard output and does not go through here.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from earthadapt.runtime.errors import USER_ERROR_STATUS, UserError, translate_permission_errors

NOTE = 25  # between INFO and WARNING: a decision or a count that the user should see
PREFIXES = {NOTE: "note: ", logging.WARNING: "warning: ", logging.ERROR: "error: "}


class Logger(logging.LoggerAdapter):
    """The `earthadapt` logger, with the level `note` and a label for each message."""

    def __init__(self, label: str = "") -> None:
        super().__init__(logging.getLogger("earthadapt"), {"label": label})

    def note(self, message: str, *args: Any) -> None:
        self.log(NOTE, message, *args)


logger = Logger()


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which redaction and the progress display replace."""

    def emit(self, record: logging.LogRecord) -> None:
        label = getattr(record, "label", "")
        line = PREFIXES.get(record.levelno, "") + record.getMessage()
        sys.stderr.write(f"[{label}] {line}\n" if label else f"{line}\n")
        sys.stderr.flush()


def log_to_stderr() -> None:
    """Show the package's messages. Entry points call this; a library user sets up their own."""
    logger.logger.handlers = [_StderrHandler()]
    logger.logger.setLevel(logging.INFO)
    logger.logger.propagate = False


@contextmanager
def entry_point() -> Iterator[None]:
    """Run a command or a job: show its messages, and end a `UserError` with exit status 2."""
    log_to_stderr()
    try:
        with translate_permission_errors():
            yield
    except UserError as error:
        logger.error(str(error))
        sys.exit(USER_ERROR_STATUS)
