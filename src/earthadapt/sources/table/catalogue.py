"""The published sets of field labels that come with their pixels."""

from typing import Any, NamedTuple

PRESTO = (
    "https://raw.githubusercontent.com/nasaharvest/presto/13173d028f035abcbcc3b13829314323a5c15d02"
)
CROP_MASK = "https://raw.githubusercontent.com/digitalearthafrica/crop-mask/d19371cd0a723c6730ceebc033edc5ecce9e265e"
FUEL_MOISTURE_FILES = {
    "dynamic_world": "c00df7de035980c570b3f3af30f98025c2c7349e37abe54864148d5819b8d677",
    "latlon": "a31dc1f4c68c8614ac1cfa0e1cdf24d6ac9448e4a16e977605b0e563cb92595f",
    "month": "173f17192cb2dcd7bc7fc3c8dfba2c0690aa3ce023a90f94d9c2d4e5ccdfdf91",
    "s1_s2_era5_srtm": "588e25049e68cb9c64572649518badab49ae418e130144c3b47a67797507da3e",
    "site": "7f7e8f73f2b2ccd4a84a5d5cd7213d6b63807616ca9750038125d94b62f25494",
    "target": "c0a178b8521481d85fd4fede1ebbb01e475d7c05c7b5162c0c6029afb54e11d4",
}
CROPLAND_FILES = {
    "central": "4a97e9945d7d7824f05c2aa7e694e0dc842c9479f6b50a7598b462eec95e4974",
    "eastern": "e8ad862f86ea38d6237b6c0dbae2d4fbcfd5b6e00759bc367d30cb346e78eab3",
    "indian_ocean": "a7b3e207ba604a2453e5a9257778c95a9f40fd13440312d6298ac497170f7a5c",
    "northern": "f1829bdf1b9ff9c8b811a6618d745f213b26d19bb2ef50f60928890db3230aa7",
    "sahel": "eb0304386b2c189111bae16e7c80100345639d38a29385c3c8e7483255633e42",
    "south_eastern": "3f8fe9e966bfbb00305b6c6fcd55ec648bf46e00c28cb26a9219d1c85c1123ad",
    "southern": "e0fd27a75442b7fe0ff0830e4e197b11fc2d76f05a58c28ba4881e78d07b428d",
    "western": "7cd01791676f980b604147d21c82e2ce4f0b3f1df74185d231e5067a554339f1",
}


class FieldData(NamedTuple):
    url: str  # of each file, with {} for its name
    checksums: dict[str, str]  # by name
    suffix: str
    rows: int
    regions: int
    reading: dict[str, Any]  # of the table that is made from the files
    classes: tuple[str, ...] = ()


FIELD_DATA = {
    "fuel_moisture": FieldData(
        f"{PRESTO}/data/fuel_moisture/npy/{{}}.npy",
        FUEL_MOISTURE_FILES,
        ".npy",
        rows=2313,
        regions=3,
        reading={
            "value": "fuel_moisture",
            "units": "%",
            "group": "site",
            "regions": "region",
            "credit": "Rao et al. (2020) and the US National Fuel Moisture Database, whose terms "
            "are unconfirmed; pixels by Tseng et al. (2023), MIT licence",
        },
    ),
    "cropland": FieldData(
        f"{CROP_MASK}/data/{{}}/training_data.txt",
        CROPLAND_FILES,
        ".txt",
        rows=30_003,
        regions=len(CROPLAND_FILES),
        classes=("crop", "no crop"),
        reading={
            "value": "cover",
            "classes": True,
            "regions": "region",
            "positions": False,
            "credit": "Digital Earth Africa, training data of the cropland map of 2019, CC BY 4.0",
        },
    ),
}
