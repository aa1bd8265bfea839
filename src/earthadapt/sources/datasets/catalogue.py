"""What is known of each published data set without its files."""

from dataclasses import dataclass

from earthadapt.sources.interface import FixedModality
from earthadapt.tiles.task_kinds import TaskKindName


@dataclass(frozen=True)
class DataSet:
    """A published data set. Its reader is the module of the same name in this package."""

    title: str
    kind: TaskKindName
    classes: tuple[str, ...]  # by their code in the files
    modalities: dict[str, FixedModality]
    tile_size: int
    authors: str
    licence: str
    # What the folder must hold, and may hold. In a data set by country, each country's folder.
    needs: tuple[str, ...]
    may_hold: tuple[str, ...] = ()
    countries: tuple[str, ...] = ()
    by_hand: str = ""  # how to get it, if no job can
    download_bytes: int | None = None
    torchgeo_fetches: bool = False
    torchgeo_lists: bool = False
    has_positions: bool = True

    @property
    def credit(self) -> str:
        return f"{self.title} ({self.authors}); {self.licence}"


def _reflectance(bands: str) -> FixedModality:
    return FixedModality(bands=tuple(bands.split()), units="1e-4")


_PHOTOGRAPH = {"image": FixedModality(bands=("red", "green", "blue"))}
_RADAR = FixedModality(bands=("VV", "VH"), units="dB")
_SPLITS = ("train", "val", "test")
_FLOODS = "data/flood_events/HandLabeled"

DATA_SETS = {
    "resisc45": DataSet(
        "RESISC45",
        "single_label",
        (
            "airplane", "airport", "baseball_diamond", "basketball_court", "beach", "bridge",
            "chaparral", "church", "circular_farmland", "cloud", "commercial_area",
            "dense_residential", "desert", "forest", "freeway", "golf_course",
            "ground_track_field", "harbor", "industrial_area", "intersection", "island", "lake",
            "meadow", "medium_residential", "mobile_home_park", "mountain", "overpass",
            "palace", "parking_lot", "railway", "railway_station", "rectangular_farmland",
            "river", "roundabout", "runway", "sea_ice", "ship", "snowberg",
            "sparse_residential", "stadium", "storage_tank", "tennis_court", "terrace",
            "thermal_power_station", "wetland",
        ),
        _PHOTOGRAPH,
        tile_size=256,
        authors="Cheng, Han and Lu, 2017",
        licence="CC BY-NC-SA 4.0, non-commercial use only",
        needs=("NWPU-RESISC45/", *(f"resisc45-{split}.txt" for split in _SPLITS)),
        torchgeo_fetches=True,
        torchgeo_lists=True,
        has_positions=False,
    ),
    "ucmerced": DataSet(
        "UC Merced Land Use",
        "single_label",
        (
            "agricultural", "airplane", "baseballdiamond", "beach", "buildings", "chaparral",
            "denseresidential", "forest", "freeway", "golfcourse", "harbor", "intersection",
            "mediumresidential", "mobilehomepark", "overpass", "parkinglot", "river", "runway",
            "sparseresidential", "storagetanks", "tenniscourt",
        ),
        _PHOTOGRAPH,
        tile_size=256,
        authors="Yang and Newsam, 2010",
        licence="public domain",
        needs=("UCMerced_LandUse/Images/", *(f"uc_merced-{split}.txt" for split in _SPLITS)),
        torchgeo_fetches=True,
        torchgeo_lists=True,
        has_positions=False,
    ),
    "ftw": DataSet(
        "Fields of The World",
        "segmentation",
        ("background", "field", "boundary"),
        {"image": _reflectance("red green blue nir")},
        tile_size=256,
        authors="Kerner et al., 2024",
        licence="CC BY-SA 4.0; check the terms of each country's labels",
        needs=("chips_{country}.parquet", "s2_images/", "label_masks/semantic_3class/"),
        countries=(
            "austria", "belgium", "brazil", "cambodia", "corsica", "croatia", "denmark",
            "estonia", "finland", "france", "germany", "india", "kenya", "latvia", "lithuania",
            "luxembourg", "netherlands", "portugal", "rwanda", "slovakia", "slovenia",
            "south_africa", "spain", "sweden", "vietnam",
        ),
        torchgeo_fetches=True,
    ),
    "eurosat": DataSet(
        "m-EuroSAT",
        "single_label",
        (
            "AnnualCrop", "Forest", "HerbaceousVegetation", "Highway", "Industrial", "Pasture",
            "PermanentCrop", "Residential", "River", "SeaLake",
        ),
        {"image": _reflectance("B04 B03 B02"), "red_edge": _reflectance("B05")},
        tile_size=64,
        authors="Helber et al., 2019, through GEO-Bench",
        licence="MIT",
        needs=("m-eurosat/",),
        download_bytes=276_000_000,
        has_positions=False,
    ),
    "bigearthnet": DataSet(
        "BigEarthNet v2",
        "multilabel",
        (
            "Urban fabric", "Industrial or commercial units", "Arable land", "Permanent crops",
            "Pastures", "Complex cultivation patterns",
            "Land principally occupied by agriculture, with significant areas of natural "
            "vegetation",
            "Agro-forestry areas", "Broad-leaved forest", "Coniferous forest", "Mixed forest",
            "Natural grassland and sparsely vegetated areas",
            "Moors, heathland and sclerophyllous vegetation", "Transitional woodland, shrub",
            "Beaches, dunes, sands", "Inland wetlands", "Coastal wetlands", "Inland waters",
            "Marine waters",
        ),
        {"image": _reflectance("B02 B03 B04 B05 B06 B07 B08 B8A B11 B12"), "radar": _RADAR},
        tile_size=120,
        authors="Clasen et al., 2024, through GEO-Bench-2",
        licence="CDLA-Permissive 1.0",
        needs=("geobench_benv2.tortilla",),
    ),
    "sen1floods11": DataSet(
        "Sen1Floods11",
        "segmentation",
        ("dry", "flood"),
        {
            "image": _reflectance("B01 B02 B03 B04 B05 B06 B07 B08 B8A B09 B10 B11 B12"),
            "radar": _RADAR,
        },
        tile_size=512,
        authors="Bonafilia et al., 2020",
        licence="open access",
        needs=(
            *(f"{_FLOODS}/{layer}/" for layer in ("S2Hand", "S1Hand", "LabelHand")),
            *(f"splits/flood_handlabeled/flood_{s}_data.csv" for s in ("train", "valid", "test")),
        ),
        may_hold=("Sen1Floods11_Metadata.geojson",),
        download_bytes=1_750_000_000,
    ),
    "deepglobe": DataSet(
        "DeepGlobe Land Cover",
        "segmentation",
        (
            "Urban land", "Agriculture land", "Rangeland", "Forest land", "Water",
            "Barren land", "Unknown",
        ),
        _PHOTOGRAPH,
        tile_size=512,
        authors="Demir et al., 2018",
        licence="non-commercial research and education only",
        needs=tuple(
            f"data/{split}_data/{of}/"
            for split in ("training", "test")
            for of in ("images", "masks")
        ),
        by_hand="Sign in at https://www.kaggle.com/datasets/geoap96/"
        "deepglobe2018-landcover-segmentation-traindataset and download the archive",
        torchgeo_lists=True,
        has_positions=False,
    ),
    "dfc2022": DataSet(
        "DFC2022",
        "segmentation",
        (
            "No information", "Urban fabric",
            "Industrial, commercial, public, military, private and transport units",
            "Mine, dump and construction sites", "Artificial non-agricultural vegetated areas",
            "Arable land (annual crops)", "Permanent crops", "Pastures",
            "Complex and mixed cultivation patterns", "Orchards at the fringe of urban classes",
            "Forests", "Herbaceous vegetation associations",
            "Open spaces with little or no vegetation", "Wetlands", "Water",
            "Clouds and Shadows",
        ),
        _PHOTOGRAPH,
        tile_size=512,
        authors="IEEE GRSS Data Fusion Contest 2022, from MiniFrance",
        licence="IGN licence ouverte",
        needs=("labeled_train/",),
        by_hand="Sign in at https://ieee-dataport.org/competitions/"
        "data-fusion-contest-2022-dfc2022 and download labeled_train.zip",
        torchgeo_lists=True,
    ),
}  # fmt: skip
