"""Made-up labels in the layouts of WoSIS and of IUCN's range maps."""

from zipfile import ZipFile

import geopandas
import pandas as pd

WOSIS_COLUMNS = ["profile_id", "longitude", "latitude", "upper_depth", "lower_depth", "value_avg"]


def write_wosis(path, layers, imprecise=()):
    """Each of the three properties gets these layers, with values 100 apart."""
    table = pd.DataFrame(layers, columns=WOSIS_COLUMNS).assign(country_name="Côte d'Ivoire")
    vague = table["profile_id"].isin(imprecise)
    table["positional_uncertainty"] = vague.map({True: "1 km - 10 km", False: "Circa 100 m"})
    with ZipFile(path, "w") as archive:
        for offset, code in ((0, "phaq"), (100, "orgc"), (200, "nitkjd")):
            text = table.assign(value_avg=table["value_avg"] + offset).to_csv(sep="\t", index=False)
            archive.writestr(f"WoSIS_2023_December/wosis_202312_{code}.tsv", text)
    return path


def write_ranges(path, ranges):
    path.parent.mkdir(parents=True, exist_ok=True)
    names, shapes = zip(*ranges, strict=True)
    geopandas.GeoDataFrame({"sci_name": names}, geometry=list(shapes), crs=4326).to_file(path)
    return path
