"""Errors that reach the user as one message and exit status 2."""

import errno
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

USER_ERROR_STATUS = 2
MAX_CHOICES_LISTED = 12


class UserError(Exception):
    """Something the user can put right. The message names the cause and the remedy."""


@contextmanager
def translate_permission_errors() -> Iterator[None]:
    """Turn an `OSError` about permissions or a read-only disk into a `UserError`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise UserError(
            f"{error.filename or 'this folder'}: {error.strerror}. Change its permissions, or work "
            "in a copy of your own."
        ) from error


def unknown_name_message(what: str, name: object, valid: Iterable[str]) -> str:
    """Return the message for an unknown name, with the nearest valid one or a list of them all."""
    choices = list(valid)
    by_lower_case = {choice.lower(): choice for choice in choices}
    listed = len(choices) <= MAX_CHOICES_LISTED
    nearest = get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5 if listed else 0)
    message = f"unknown {what} {name!r}."
    if nearest:
        return f"{message} Did you mean {by_lower_case[nearest[0]]!r}?"
    return f"{message} Choose from: {', '.join(choices) or '(none is defined)'}."


class FieldError(ValueError):
    """An error in a field of the settings that are being validated, such as `grid.tile_size`."""

    def __init__(self, field: object, message: str) -> None:
        super().__init__(message)
        self.location = tuple(str(field).split("."))


def require_known(
    field: str, what: str, names: Iterable[str] | None, valid: Collection[str]
) -> None:
    """Raise a `FieldError` for the first of `names` that is not among the `valid` ones."""
    for name in names or ():
        if name not in valid:
            raise FieldError(field, unknown_name_message(what, name, valid))
