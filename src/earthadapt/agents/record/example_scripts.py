"""The example study's scripted EarthRecord agents, which answer `direction` and `year` by NDVI.

A script is a generator function of the question and the tools' schemas. It yields a tool's name and
arguments, and is sent the output. `models/scripted.py` runs it in place of a model.
"""

import json
import re
from typing import Any

import numpy as np
import pandas as pd

from earthadapt.agents.models.scripted import Turns
from earthadapt.agents.record.questions import INSUFFICIENT

THIRDS = ("western", "middle", "eastern")
MIN_CHANGE = 0.06  # in NDVI
MIN_DISAGREEMENT = 0.06
Schemas = dict[str, dict[str, Any]]
YEARLY_NDVI = """
import csv, json, numpy as np, rasterio
def mean(file):
    with rasterio.open("/data/" + file) as raster:
        values = raster.read(1)
    return np.nanmean(values if third is None else np.array_split(values, 3, axis=1)[third])
third, years = {third}, {{}}
for row in csv.DictReader(open("/data/index.csv")):
    if row["band"] == "nir":
        nir, red = mean(row["file"]), mean(row["file"].replace("_nir.", "_red."))
        scenes = years.setdefault(row["sensor"], {{}}).setdefault(row["date"][:4], [])
        scenes.append((nir - red) / (nir + red))
for by_year in years.values():
    by_year.update({{year: float(np.nanmedian(scenes)) for year, scenes in by_year.items()}})
print(json.dumps(years))
"""


def closed_book(question: str, tools: Schemas) -> Turns:
    """Answer that nothing changed, without opening the record."""
    yield "submit", _answer(tools, None)
    return None


def one_sensor(question: str, tools: Schemas) -> Turns:
    """Answer from the first sensor alone."""
    return _analyse(question, tools, cross_check=False)


def cross_checking(question: str, tools: Schemas) -> Turns:
    """Answer from the sensor that does not jump in the year where the sensors disagree most."""
    return _analyse(question, tools, cross_check=True)


def _analyse(question: str, tools: Schemas, cross_check: bool) -> Turns:
    if "python" not in tools:
        return (yield from closed_book(question, tools))
    third = next((index for index, name in enumerate(THIRDS) if f"{name} third" in question), None)
    output = yield "python", {"code": YEARLY_NDVI.format(third=third)}
    by_sensor = json.loads(output.strip().splitlines()[-1])
    series = pd.DataFrame(by_sensor).rename(index=int).sort_index()  # years by sensors
    years = [int(year) for year in re.findall(r"\b(?:19|20)\d\d\b", question)]
    first, *_, last = years or series.index
    trusted = _steadiest_sensor(series) if cross_check else series.columns[0]
    covered = series.index[0] <= first and last <= series.index[-1]
    yield "submit", _answer(tools, series[trusted].loc[first:last].dropna(), covered)
    return None


def _steadiest_sensor(series: pd.DataFrame) -> str:
    steps = series.dropna().diff().dropna()
    disagreement = steps.max(axis=1) - steps.min(axis=1)
    if not disagreement.max() > MIN_DISAGREEMENT:
        return str(series.columns[0])
    return str(steps.loc[disagreement.idxmax()].abs().idxmin())


def _answer(tools: Schemas, ndvi: pd.Series | None, covered: bool = True) -> dict[str, Any]:
    answer: dict[str, Any] = {"direction": "no_significant_change"} if covered else {}
    if ndvi is not None and covered:
        change = np.polyfit(ndvi.index, ndvi, 1)[0] * np.ptp(ndvi.index)
        if abs(change) > MIN_CHANGE:
            answer["direction"] = "increase" if change > 0 else "decrease"
        answer["year"] = int(ndvi.diff().idxmin())
    answer |= {"confidence": 50, "datasets_used": [], "method_summary": "A script.", "caveats": ""}
    return {name: answer.get(name, INSUFFICIENT) for name in tools["submit"]["properties"]}
