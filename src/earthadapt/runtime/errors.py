"""Errors that reach the user as one message and exit status 2."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

USER_ERROR_STATUS = 2
LONGEST_LISTING = 12


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


@contextmanager
def translate_permission_errors() -> Iterator[None]:
    """Turn a missing right to read or write into a message."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise UserError(
            f"{error.filename or 'this folder'}: {error.strerror}. Change its permissions, or work "
            "in a copy of your own."
        ) from error


def unknown_name(what: str, name: object, valid: Iterable[str]) -> str:
    """Say that `name` is not known, and offer the nearest valid name."""
    choices = list(valid)
    by_lower_case = {choice.lower(): choice for choice in choices}
    listed = len(choices) <= LONGEST_LISTING
    nearest = get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5 if listed else 0)
    message = f"unknown {what} {name!r}."
    if nearest:
        return f"{message} Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"{message} Choose from: {', '.join(choices) or '(none is defined)'}."


class FieldError(ValueError):
    """A fault in a field below the object that is being validated."""

    def __init__(self, field: object, message: str) -> None:
        super().__init__(message)
        self.location = tuple(str(field).split("."))
