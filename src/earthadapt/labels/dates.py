"""A column of dates."""

import numpy as np
import pandas as pd

from earthadapt.labels.numbers import texts
from earthadapt.labels.table import LabelTable
from earthadapt.tiles.geography import days_since_1970

YEAR_FIRST = r"^(\d{4})(?:[-/.](\d\d?)[-/.](\d\d?)(?:[T ].*)?|(\d\d)(\d\d))?$"


def read_days(table: LabelTable, name: str) -> np.ndarray:
    """Days since 1970, or NaN. A year alone is its first day; 03/04/2021 could be two days."""
    text = texts(table.column(name, "date"))
    year, month, day, packed_month, packed_day = text.str.extract(YEAR_FIRST).astype(float).T.values
    parts = {
        "year": year,
        "month": np.nan_to_num(np.fmax(month, packed_month), nan=1),
        "day": np.nan_to_num(np.fmax(day, packed_day), nan=1),
    }
    dates = pd.to_datetime(pd.DataFrame(parts), errors="coerce")
    if len(unread := text[(text != "").to_numpy() & dates.isna().to_numpy()]):
        row, cell = unread.index[0], unread.iloc[0]
        raise table.fault(row, f"date: {cell[:40]!r} is not a year, or a day such as 2021-06-30.")
    return days_since_1970(dates.to_numpy())
