"""The published data sets' classes, bands, licences and files: all that planning needs."""

from dataclasses import dataclass, field

from earthadapt.sources.interface import FixedModality
from earthadapt.tiles.task_kinds import TaskKindName


@dataclass(frozen=True)
class DataSet:
    """A published data set. `source.READERS` names the function that lists its chips."""

    title: str
    kind: TaskKindName
    classes: tuple[str, ...]  # by their code in the files
    modalities: dict[str, FixedModality]
    tile_size: int
    authors: str
    licence: str
    # The required and optional entries of its folder, or of each country's folder.
    needs: tuple[str, ...]
    may_hold: tuple[str, ...] = ()
    countries: tuple[str, ...] = ()
    by_hand: str = ""  # how to get it, if no job can
    url: str = ""  # of the folder that holds its files, if a job can fetch them
    # The files to fetch, with their MD5 or SHA-256 if one is published.
    checksums: dict[str, str | None] = field(default_factory=dict)
    download_bytes: int | None = None
    needs_torchgeo: bool = False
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
_FTW_MD5 = {
    "austria": "35604e3e3e78b4469e443bc756e19d26",
    "belgium": "111a9048e15391c947bc778e576e99b4",
    "brazil": "2ba96f9f01f37ead1435406c3f2b7c63",
    "cambodia": "581e9b8dae9713e4d03459bcec3c0bd0",
    "corsica": "0b38846063a98a31747fdeaf1ba03980",
    "croatia": "dc5d33e19ae9e587c97f8f4c9852c87e",
    "denmark": "ec817210b06351668cacdbd1a8fb9471",
    "estonia": "b9c89e559e3c7d53a724e7f32ccf88ea",
    "finland": "23f853d6cbaea5a3596d1d38cc27fd65",
    "france": "f05314f148642ff72d8bea903c01802d",
    "germany": "d57a7ed203b9cf89c709aab29d687cee",
    "india": "361a688507e2e5cc7ca7138be01a5b80",
    "kenya": "80ca0335b25440379f99b7011dfbdfa2",
    "latvia": "6eeaaa57cdf18f25497f84e854a86d42",
    "lithuania": "0a2f4ab3309633e2de121d936e0763ba",
    "luxembourg": "5a8357eae364cca836b87827b3c6a3d3",
    "netherlands": "3afc61d184aab5c4fd6beaecf2b6c0a9",
    "portugal": "10485b747e1d8c082d33c73d032a7e05",
    "rwanda": "087ce56bbf06b32571ef27ff67bac43b",
    "slovakia": "f66a0294491086d4c49dc4a804446e50",
    "slovenia": "6fa3ae3920bcc2c890a0d74435d9d29b",
    "south_africa": "b7f1412d69922e8551cf91081401ec8d",
    "spain": "908bbf29597077c2c6954c439fe8265f",
    "sweden": "4b07726c421981bb2019e8900023393e",
    "vietnam": "32e1cacebcb2da656d40ab8522eb6737",
}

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
        url="https://hf.co/datasets/isaaccorley/resisc45/resolve/"
        "883edc0eee77b2c84225472f10f126e3ed83fa6e",
        checksums={
            "resisc45-train.txt": "b5a4c05a37de15e4ca886696a85c403e",
            "resisc45-val.txt": "a0770cee4c5ca20b8c32bbd61e114805",
            "resisc45-test.txt": "3dda9e4988b47eb1de9f07993653eb08",
            "NWPU-RESISC45.zip": "75206b2e16446591afa88e2628744886",
        },
        needs_torchgeo=True,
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
        url="https://hf.co/datasets/torchgeo/ucmerced/resolve/"
        "7c5ef3454d9b1cccfa7ccde0c01fc8f00a45909a",
        checksums={
            "uc_merced-train.txt": "f2fb12eb2210cfb53f93f063a35ff374",
            "uc_merced-val.txt": "11ecabfc52782e5ea6a9c7c0d263aca0",
            "uc_merced-test.txt": "046aff88472d8fc07c4678d03749e28d",
            "UCMerced_LandUse.zip": "5b7ec56793786b6dc8a908e8854ac0e4",
        },
        needs_torchgeo=True,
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
        countries=tuple(_FTW_MD5),
        url="https://data.source.coop/kerner-lab/fields-of-the-world-archive",
        checksums={f"{country}.zip": md5 for country, md5 in _FTW_MD5.items()},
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
        url="https://huggingface.co/datasets/recursix/geo-bench-1.0/resolve/"
        "1e5754337032f097396db62cc15a5ff88f4618e8/classification_v1.0",
        checksums={"m-eurosat.zip": None},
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
        url="https://huggingface.co/datasets/aialliance/benv2/resolve/"
        "20ac91314d2959d585faef744e07a2beb219759d",
        checksums={
            "geobench_benv2.tortilla":
            "821c2f429c3e85c158c758bbb215bf61170a2451a11284efaf0f89cef97e468a",
        },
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
        url="https://storage.googleapis.com/sen1floods11/v1.1",  # its splits list its files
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
            f"data/{split}_data/{kind}/"
            for split in ("training", "test")
            for kind in ("images", "masks")
        ),
        by_hand="Sign in at https://www.kaggle.com/datasets/geoap96/"
        "deepglobe2018-landcover-segmentation-traindataset and download the archive",
        needs_torchgeo=True,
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
        needs_torchgeo=True,
    ),
}  # fmt: skip
