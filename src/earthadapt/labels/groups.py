"""Which rows of a label file stay together, and which region each lies in."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from earthadapt.labels.classes import class_key
from earthadapt.labels.merging import DECIMALS
from earthadapt.labels.numbers import texts
from earthadapt.labels.point_set import Points
from earthadapt.labels.settings import PLACE, TablePoints
from earthadapt.labels.table import LabelTable, matches


def with_groups(points: Points, table: LabelTable, settings: TablePoints) -> Points:
    """Number the groups and regions of a point for each row. An empty cell gets -1."""
    if not settings.has_groups:
        return points
    regions = _numbered(table.column(settings.regions, "regions")) if settings.regions else None
    if settings.group == PLACE and settings.positions and not matches(PLACE, table.columns):
        places = np.nan_to_num([points.lon, points.lat]).round(DECIMALS)
        groups = np.unique(places, axis=1, return_inverse=True)[1].ravel()
    elif settings.group:
        groups = _numbered(table.column(settings.group, "group"))
    else:
        groups = np.arange(len(points)) if regions is None else regions
    return replace(points, groups=groups, regions=regions)


def _numbered(column: pd.Series) -> np.ndarray:
    """Number the distinct names in their order, with 2 before 10."""
    names = texts(column, {""}).map(class_key)
    order = sorted(
        set(names) - {""}, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(20), name)
    )
    return pd.Index(order).get_indexer(pd.Index(names)).astype(np.int64)
