"""Archives, and their altered and placebo views."""

import json
from datetime import date
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from earthadapt.agents.archives.archive import Archive, ArchiveEntry
from earthadapt.agents.study.archives import archive_artifact, view_artifact
from earthadapt.agents.study.schema import load_study
from earthadapt.runtime.errors import UserError
from tests.support.tiny import build, write_raster

SERIES = [
    {
        "sensor": "cube",
        "bands": "ndvi",
        "raster": "cube.tif",
        "timeline": ["2020-01-01", "2021-01-01"],
    },
    {
        "sensor": "photo",
        "bands": ["red", "nir"],
        "files": "scenes/*.tif",
        "scale": 0.5,
        "offset": 1,
    },
    {
        "sensor": "pixel",
        "bands": "red",
        "table": "pixel.csv",
        "where": "qa == 0",
        "ordinal_dates": True,
    },
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("site").mkdir()
    write_raster(Path("site/cube.tif"), np.array([[[1, -9]], [[3, 4]]], "i2"), nodata=-9)
    for number in range(1, 29):
        write_raster(
            Path(f"site/scenes/S2_202102{number:02}T10.tif"), np.full((2, 2, 2), number, "u1")
        )
    Path("site/pixel.csv").write_text("date;Red;qa\n737971;0,1;0\n737971;0,3;0\n737972;0,9;4\n")


def build_archive(series=SERIES, **view):
    study = {
        "extends": "agents_example",
        "archives": {"site": {"series": series, "readme": "A site."}},
        "views": {"other": {"of": "site", **view} if view else None},
    }
    Path("site/study.yaml").write_text(json.dumps(study))
    study = load_study({"study": "site/study.yaml"}).study
    artifact = archive_artifact("site", study.archives["site"])
    path = build(view_artifact("other", study.views["other"], artifact) if view else artifact)
    return Archive.unpack(path, Path(path.stem), with_labels=True)


def values(archive, sensor, day, band):
    return archive.read(ArchiveEntry(sensor, date.fromisoformat(day), band)).values.ravel().tolist()


def test_a_cube_dated_files_and_a_table_are_indexed_by_sensor_and_date():
    archive = build_archive()
    assert len(archive.entries) == 2 + 56 + 1
    assert archive.readme.startswith("A site.")
    assert values(archive, "cube", "2020-01-01", "ndvi") == pytest.approx([1, np.nan], nan_ok=True)
    assert values(archive, "photo", "2021-02-10", "nir") == [6] * 4
    assert values(archive, "pixel", "2021-06-30", "red") == pytest.approx([0.2])
    assert archive.read(archive.entries[0]).transform.c == -8


@pytest.mark.slow
def test_a_rescaled_view_differs_in_that_band_and_period_alone():
    original = build_archive()
    view = build_archive(sensor="photo", dates=["2021-02-27", 2021], rescale={"nir": 2})
    assert view.entries == original.entries
    assert view.readme == original.readme
    changed = [
        e.file
        for e in original.entries
        if (original.folder / e.file).read_bytes() != (view.folder / e.file).read_bytes()
    ]
    assert changed == ["photo/2021-02-27_nir.tif", "photo/2021-02-28_nir.tif"]
    assert values(view, "photo", "2021-02-28", "nir") == [30] * 4
    with ZipFile(next(Path("data/agents/archives/other").glob("*.zip"))) as packed:
        assert len({member.date_time for member in packed.infolist()}) == 1


@pytest.mark.slow
def test_scenes_are_removed_whole_by_sensor_or_at_random():
    original = set(build_archive().entries)
    assert {
        e.file
        for e in original - set(build_archive(sensor="cube", dates=2021, remove=True).entries)
    } == {"cube/2021-01-01_ndvi.tif"}
    first, second = (
        original - set(build_archive(sensor="photo", placebo=0.25, seed=s).entries) for s in (0, 1)
    )
    assert len(first) == 14
    assert len({entry.date for entry in first}) == 7
    assert first != second


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sensor": "foto", "remove": True}, r"views\.other\.sensor: .* mean 'photo'"),
        ({"sensor": "photo", "rescale": {"swir": 2}}, "unknown band 'swir'"),
        ({"sensor": "photo", "dates": 1999, "remove": True}, "it touches no scene"),
        ({"remove": True, "placebo": 0.1}, "give one of rescale"),
        ({"series": [SERIES[0]] * 2}, "an earlier series holds cube/2020-01-01_ndvi.tif too"),
        ({"series": [SERIES[1] | {"bands": "red"}]}, "has 2 layers, not 1"),
        ({"series": [SERIES[1] | {"files": "cube.tif"}]}, "holds no date"),
        ({"series": [SERIES[2] | {"where": "qa == 7"}]}, "no row of pixel"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        build_archive(**changes)
