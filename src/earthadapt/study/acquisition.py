"""The artifacts between a task's points and its tile store."""

from typing import cast

from earthadapt.keys.revisions import revision_of
from earthadapt.study import earth_engine, origins
from earthadapt.study.artifact import Artifact
from earthadapt.study.data_settings import RasterSource
from earthadapt.study.earth_engine import Connection, EarthEngineSource
from earthadapt.study.locations import DATA, DOWNLOADS
from earthadapt.study.points import (
    GediPoints,
    IucnPoints,
    PointSettings,
    PointTask,
    TablePoints,
    WosisPoints,
)

SHARDS = earth_engine.FOLDER / "shards"
_EARTH_ENGINE = "earthadapt.sources.earth_engine"
_FETCH_ECOREGIONS = f"{_EARTH_ENGINE}.ecoregions:fetch_names"
_SAMPLE_GEDI = f"{_EARTH_ENGINE}.biomass:sample_points"


def raster_tiles(name: str, task: PointTask, source: RasterSource) -> Artifact:
    assert isinstance(task.points, TablePoints | WosisPoints)
    return Artifact(
        DATA / "tiles" / name,
        ".nc",
        "earthadapt.sources.point_tiles:make_store",
        {"source": source, "task_kind": task.kind},
        # With a space, which no layer's name has.
        {
            "listed points": _listed_points(name, task.points, None),
            **origins.rasters(source.modalities),
        },
        look_in="tiles/*",
    )


def ledger_of(tiles: Artifact, source: object) -> Artifact | None:
    if isinstance(source, EarthEngineSource):
        return cast(Artifact, tiles.inputs["ledger"])
    if "listed points" not in tiles.inputs:
        return None
    return Artifact(
        DATA / "ledgers" / tiles.folder.name,
        ".csv",
        "earthadapt.sources.point_tiles:make_ledger",
        {},
        {"listed points": tiles.inputs["listed points"], "tiles": tiles},
        expected_bytes=0,
    )


def earth_engine_tiles(
    name: str, task: PointTask, source: EarthEngineSource, connection: Connection
) -> Artifact:
    points = _points(name, task.points, source, connection)
    credits = dict.fromkeys(each.credit for each in source.modalities.values() if each.credit)
    recipe = revision_of(earth_engine.FETCH_TILES)
    # How the work is divided changes no tile, so the shards are in no key below.
    shards = {
        f"shard {shard}": Artifact(
            SHARDS / name / str(shard),
            ".json",
            earth_engine.FETCH_TILES,
            {"source": source, "shard": shard, "shards": connection.shards},
            {"points": points},
            recipe_number=recipe,
            options={"connection": connection},
            expected_bytes=0,
            licence=f"Earth Engine's terms of service, and those of: {'; '.join(credits)}",
        )
        for shard in range(connection.shards)
    }
    ledger = Artifact(
        DATA / "ledgers" / name,
        ".csv",
        f"{_EARTH_ENGINE}.accounting:make_ledger",
        {"source": source, "recipe": recipe},
        {"points": points},
        unkeyed_inputs=shards,
        expected_bytes=0,
    )
    return Artifact(
        DATA / "tiles" / name,
        ".nc",
        f"{_EARTH_ENGINE}.assembly:make_store",
        {"source": source, "task_kind": task.kind, "layers": [*source.modalities.items()]},
        {"points": points, "ledger": ledger, "ecoregions": _ecoregions(source, connection)},
        unkeyed_inputs=shards,
    )


def _ecoregions(source: EarthEngineSource, connection: Connection) -> Artifact:
    return Artifact(
        DOWNLOADS / "ecoregions",
        ".json",
        _FETCH_ECOREGIONS,
        {"asset": source.assets.ecoregions},
        recipe_number=revision_of(_FETCH_ECOREGIONS),
        options={"connection": connection},
        expected_bytes=0,
    )


def _points(
    name: str, settings: PointSettings, source: EarthEngineSource, connection: Connection
) -> Artifact:
    folder = DATA / "points" / name
    if isinstance(settings, GediPoints):
        return Artifact(
            folder,
            ".npz",
            _SAMPLE_GEDI,
            {
                "settings": settings,
                "year": source.year,
                "side": source.outer_metres,
                "assets": source.assets,
            },
            {"ecoregions": _ecoregions(source, connection)},
            recipe_number=revision_of(_SAMPLE_GEDI),
            options={"connection": connection},
        )
    if isinstance(settings, IucnPoints):
        return Artifact(
            folder,
            ".npz",
            "earthadapt.sources.points.iucn:make_points",
            {"settings": settings, "side": source.outer_metres},
            {"ranges": settings.file, "region": settings.region},
        )
    return _listed_points(name, settings, source.outer_metres if source.remove_overlaps else None)


def _listed_points(name: str, settings: TablePoints | WosisPoints, side: int | None) -> Artifact:
    return Artifact(
        DATA / "points" / name,
        ".npz",
        f"earthadapt.sources.points.{settings.kind}:make_points",
        {"settings": settings, "side": side},
        {"file": origins.wosis(settings) if isinstance(settings, WosisPoints) else settings.file},
    )
