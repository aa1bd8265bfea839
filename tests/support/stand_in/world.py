"""Made-up assets in the catalogue's layout: a small patch of each layer around each site."""

from datetime import UTC, date, datetime

import numpy as np
import shapely

from earthadapt.sources.earth_engine.settings import Assets
from tests.support.stand_in import geometry
from tests.support.stand_in.algorithms import Element
from tests.support.stand_in.geometry import DEGREES, transformer
from tests.support.stand_in.rasters import Band, Grid, centres

ASSETS = Assets()
OPTICAL_METRES = {"B1": 60, "B2": 10, "B3": 10, "B4": 10, "B5": 20, "B6": 20, "B7": 20}
OPTICAL_METRES |= {"B8": 10, "B8A": 20, "B9": 60, "B11": 20, "B12": 20}
WORLDCOVER_CODES = np.array([10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 100], dtype=np.uint8)
ARC_SECOND = 1 / 3600
GOOD_SHOT = {"degrade_flag": 0, "l2_quality_flag": 1, "l4_quality_flag": 1, "leaf_off_flag": 0}
GOOD_SHOT |= {"region_class": 1, "leaf_on_doy": 100, "leaf_off_doy": 300, "delta_time": 7.5e7}


def milliseconds(day):
    return datetime.fromisoformat(str(day)).replace(tzinfo=UTC).timestamp() * 1000


def rain(year, month):
    return 0.001 * month + 0.1 * (year - 2019)


def warmth(year, month):
    return 270.0 + month + 20 * (year - 2019)


class Site:
    """Its layers reach `reach` metres each way, and hold noise unless a test says otherwise."""

    def __init__(self, world, lon, lat, reach, crs=None):
        self.world, self.lon, self.lat, self.reach = world, lon, lat, reach
        self.crs = crs or f"EPSG:{(32601 if lat >= 0 else 32701) + int(lon + 180) // 6 % 60}"

    def grid(self, step, crs=None):
        crs = crs or self.crs
        if crs == DEGREES:
            up = self.reach / 110_000
            across = up / np.cos(np.radians(self.lat))
            lattice = Grid(DEGREES, round(self.lon), 90, step, 1, 1)
            return lattice.window(
                [self.lon - across, self.lon + across], [self.lat - up, self.lat + up], 1
            )
        # As in Sentinel-2's granules, the pixels of every band share corners 60 m apart.
        x, y = transformer(DEGREES, crs).transform(self.lon, self.lat)
        coarse = Grid(crs, 0, 0, 60, 1, 1).window(
            [x - self.reach, x + self.reach], [y - self.reach, y + self.reach]
        )
        return coarse._replace(
            step=step, height=coarse.height * 60 // step, width=coarse.width * 60 // step
        )

    def noise(self, grid, low, high, dtype="f4"):
        return grid, self.world.generator.uniform(low, high, (grid.height, grid.width)).astype(
            dtype
        )

    def filled(self, grid, value):
        """`value` is a number, or a function of metres east and north of the site."""
        x, y = centres(grid, self.crs)
        east, north = transformer(DEGREES, self.crs).transform(self.lon, self.lat)
        values = value(x - east, y - north) if callable(value) else value
        return grid, np.broadcast_to(values, x.shape).astype("f4")

    def optical(self, day, clouds=0, cloudless=0, classes=4):
        """A cloud layer that is None is absent."""
        patches = {n: self.noise(self.grid(m), 200, 3000, "u2") for n, m in OPTICAL_METRES.items()}
        patches["SCL"] = self.filled(self.grid(20), classes)
        if clouds is not None:
            patches["MSK_CLDPRB"] = self.filled(self.grid(20), clouds)
        index = f"{day}_{len(self.world.assets[ASSETS.sentinel2])}"
        if cloudless is not None:
            chance = {"probability": self.filled(self.grid(10), cloudless)}
            self.world.add_scene(ASSETS.cloud_probability, day, chance, index)
        return self.world.add_scene(ASSETS.sentinel2, day, patches, index)

    def radar(self, day, orbit, bands=("VV", "VH"), mode="IW"):
        grid = self.grid(10)
        grid = grid._replace(left=grid.left + 3, top=grid.top - 4)
        patches = {name: self.noise(grid, -25, -5, "f8") for name in (*bands, "angle")}
        known = {"orbitProperties_pass": orbit.upper(), "instrumentMode": mode}
        return self.world.add_scene(ASSETS.sentinel1, day, patches, **known)

    def land_cover(self, day, label=None):
        grid = self.grid(10)
        patch = self.noise(grid, 0, 9, "u1") if label is None else self.filled(grid, label)
        return self.world.add_scene(ASSETS.dynamic_world, day, {"label": patch})

    def ground(self, elevation=None, height=None):
        coarse, fine = self.grid(ARC_SECOND, DEGREES), self.grid(ARC_SECOND / 3, DEGREES)
        grid, positions = self.noise(fine, 0, len(WORLDCOVER_CODES), "u1")
        for asset, patch in {
            ASSETS.elevation: self.filled(coarse, elevation or (lambda x, y: 500 + 0.1 * x)),
            ASSETS.canopy_height: self.filled(fine, height)
            if height
            else self.noise(fine, 0, 40, "u1"),
            ASSETS.canopy_height_std: self.noise(fine, 0, 9, "u1"),
            ASSETS.worldcover_2020: (grid, WORLDCOVER_CODES[positions]),
            ASSETS.worldcover_2021: self.filled(fine, 50),
        }.items():
            self.world.add_patch(asset, patch)
        return self

    def whole(self):
        """Every layer, with one clear scene in the season."""
        month = "2020-06" if self.lat >= 0 else "2020-02"
        self.scene = self.optical(f"{month}-15")
        self.ascending = self.radar(f"{month}-13", "ascending")
        self.descending = self.radar(f"{month}-18", "descending")
        self.cover = self.land_cover(f"{month}-15")
        return self.ground()


class World:
    def __init__(self):
        self.generator, self.patches = np.random.default_rng(0), {}
        listed = (
            ASSETS.sentinel2,
            ASSETS.cloud_probability,
            ASSETS.sentinel1,
            ASSETS.dynamic_world,
        )
        self.assets = {asset: [] for asset in (*listed, ASSETS.gedi_index)}
        self.climate()
        self.ecoregions(
            [
                ("North woods", "Forests", shapely.box(-180, 30, 180, 75)),
                ("East plains", "Grasslands", shapely.box(0, -60, 180, 30)),
                ("West plains", "Grasslands", shapely.box(-180, -60, 0, 30)),
                ("Rock and Ice", "N/A", shapely.box(-180, 75, 180, 80)),
            ]
        )

    def site(self, lon, lat, reach=400, crs=None):
        return Site(self, lon, lat, reach, crs)

    def add_scene(self, asset, day, patches, index=None, **known):
        known |= {"system:index": index or str(len(self.assets[asset]))}
        known |= {"system:time_start": milliseconds(day) + 10 * 3_600_000}
        grid, _ = next(iter(patches.values()))
        bands = tuple(Band.stored(name, patch) for name, patch in patches.items())
        self.assets[asset].append(Element(known, geometry.rectangle(grid.bounds, grid.crs), bands))
        return patches

    def add_patch(self, asset, patch):
        self.patches.setdefault(asset, []).append(patch)
        is_cover = asset in (ASSETS.worldcover_2020, ASSETS.worldcover_2021)
        image = Element(bands=(Band.stored("Map" if is_cover else "b1", *self.patches[asset]),))
        self.assets[asset] = [image] if is_cover else image

    def climate(self, rain=rain, land=1.0, years=(2019, 2020, 2021)):
        """`land` is NaN where cells are masked, on a grid of 30 degrees."""
        grid, cells = Grid(DEGREES, -180, 90, 30, 6, 12), np.broadcast_to(land, (6, 12))
        self.assets[ASSETS.climate] = []
        for day in (date(year, month, 1) for year in years for month in range(1, 13)):
            mean = warmth(day.year, day.month)
            values = {"temperature_2m": mean, "temperature_2m_max": mean + 5}
            values |= {"temperature_2m_min": mean - 7}
            values |= {"total_precipitation_sum": rain(day.year, day.month)}
            bands = tuple(
                Band.stored(name, (grid, value * cells)) for name, value in values.items()
            )
            image = Element({"system:time_start": milliseconds(day)}, None, bands)
            self.assets[ASSETS.climate].append(image)

    def ecoregions(self, regions):
        self.assets[ASSETS.ecoregions] = [
            Element({"ECO_NAME": name, "BIOME_NAME": biome}, shape)
            for name, biome, shape in regions
        ]

    def gedi_table(self, shots, day="2020-06-01", exists=True):
        """Each shot is a longitude, a latitude, its biomass and any fields that are not good."""
        number = len(self.assets[ASSETS.gedi_index])
        asset = f"{ASSETS.gedi}/GEDI04_A_{number}"
        features = [
            Element(
                GOOD_SHOT | {"agbd": agbd, "shot_number": f"{number}_{row}"} | changes,
                shapely.Point(lon, lat),
            )
            for row, (lon, lat, agbd, changes) in enumerate(shots)
        ]
        listing = {
            "table_id": asset,
            "time_start": f"{day}T10:00:00",
            "time_end": f"{day}T11:00:00",
        }
        outline = shapely.MultiPoint([feature.geometry for feature in features])
        self.assets[ASSETS.gedi_index].append(Element(listing, outline))
        if exists:
            self.assets[asset] = features
