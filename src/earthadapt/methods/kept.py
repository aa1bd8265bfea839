"""Fitted trees, kept in scratch/ as plain arrays, so that each map need not fit them again."""

from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version

import numpy as np

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import replacing
from earthadapt.runtime.formats import read_archive, write_archive
from earthadapt.runtime.locations import FITTED_MODELS

FORMAT, LAYOUT = "fitted model", 1
Arrays = dict[str, np.ndarray]


def kept(name: str, fit: Callable[[], Arrays]) -> Arrays:
    """Return what `fit` gave before. A file that is absent or damaged is made again."""
    # The nodes have scikit-learn's own layout, which may change with its version.
    file = FITTED_MODELS / f"{name}-{LAYOUT}-{version('scikit-learn')}.npz"
    with suppress(UserError):
        return read_archive(file, FORMAT, LAYOUT)[1]
    arrays = fit()
    with replacing(file) as partial:
        write_archive(partial, FORMAT, LAYOUT, {}, arrays)
    return arrays
