"""Label files as people save them."""

from io import StringIO
from pathlib import Path

import geopandas
import h5py
import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from earthadapt.labels import table
from earthadapt.labels.positions import parse_angle
from tests.support.commands import earthadapt, refusal
from tests.support.real_data import REAL_DATA, needs_real_data

CLEAN = "site,lon,lat,SOC\nKöln,6.5,50.25,12.5\nLima,-77.125,-12.05,1234.5\n"
POINTS = [[6.5, 50.25, 12.5], [-77.125, -12.05, 1234.5]]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labels(file, *options, value="SOC"):
    printed, stderr = earthadapt("labels", file, "--value", value, *options)
    assert printed.startswith("lon,lat,value\n")
    return pd.read_csv(StringIO(printed)).to_numpy(), stderr


def saved(content):
    Path("plots.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return "plots.csv"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        *(CLEAN.replace("\n", ending) for ending in ("\r", "\r\n", "\n\n", "\n,,,\n")),
        *(CLEAN.replace(",", separator) for separator in ("\t", "|", ", ", "   ")),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
        CLEAN.replace("1234.5", '"1,234.5"'),
        CLEAN.replace("1234", "1 234").replace("-", "\N{MINUS SIGN}"),
        "SOC by lon, and lat\n\nsep=,\n" + CLEAN + "# the end\nTotal,-70.6,38.2,1247\n",
        CLEAN.replace("lon,lat,SOC", "Longitude (°E), LAT_dd ,soc [g/kg]"),
        CLEAN.replace("lon,lat", "X,Y").replace("-77.125", "282.875"),
        CLEAN.replace("Köln", '"Köln,\nSüd"'),
        "lat,lon,SOC\n50°15'N,6° 30' 0\" E,12.5\nS 12 03,77:07:30W,1234.5\n",
        "LATIT,LATDEG,LATMIN,LONGI,LONDEG,LONMIN,LONSEC,SOC\nN,50,15,E,6,30,,12.5\n"
        "S,12,3,W,77,7,30,1234.5\n",
        "lat,lat_dir,lon,lon_dir,SOC\n50.25,N,6.5,E,12.5\n12.05,S,77.125,W,1234.5\n",
        "lat,N/S,lon,E/W,SOC\n50°15',N,6.5,E,12.5\n12°3',S,77.125,W,1234.5\n",
        "lat,hemisphere,lon,SOC\n50.25,North,6.5,12.5\n12.05,South,-77.125,1234.5\n",
        "Lat (deg),Lat (min),lon_d,lon_m,lon_s,SOC\n50,15',6,30,0,12.5\n-12,3',-77,7,30,1234.5\n",
        "lat,lat_min,lon,lon_min,SOC\n50,15,6.5,30,12.5\n-12,3,-77.125,7,1234.5\n",
        '"lon" "lat" "SOC"\n"1" 6.5 50.25 12.5\n"2" -77.125 -12.05 1234.5\n',
        "Site,Position,,SOC\n,lon,lat,\n" + CLEAN.partition("\n")[2],
        CLEAN + "Min,-77.125,-12.05,12.5\nSD,59,44,864\n",
        CLEAN.replace("Lima", "SD"),
        'SOC,.geo\n12.5,"{""type"":""Point"",""coordinates"":[6.5,50.25]}"\n'
        '1234.5,"{""type"":""Point"",""coordinates"":[-77.125,-12.05]}"\n',
        "geom,SOC\nSRID=4087;POINT(723576.690 5593804.412),12.5\n"
        "SRID=4087;POINT(-8585515.727 -1341399.864),1234.5",
        "WKT,SOC\nPOINT (6.5 50.25),12.5\nPOINT (-77.125 -12.05),1234.5\n",
    ],
    ids=lambda content: ascii(content)[1:60],
)
def test_a_messy_table_gives_the_clean_ones_points(content):
    np.testing.assert_allclose(labels(saved(content))[0], POINTS)


def test_every_format_and_crs():
    frame = pd.read_csv(StringIO(CLEAN))
    with pd.ExcelWriter("plots.xlsx") as book:
        pd.DataFrame({"Notes": ["lon and lat are by GPS"]}).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Plots", startrow=3, startcol=2, index=False)
    frame.to_parquet("plain.parquet")
    geometry = geopandas.points_from_xy(frame.pop("lon"), frame.pop("lat"), crs=4326)
    projected = geopandas.GeoDataFrame(frame, geometry=geometry).to_crs(3857)
    projected.to_parquet("plots.parquet")
    for name in ("plots.gpkg", "plots.geojson"):
        projected.to_file(name)
    projected.set_geometry(projected.buffer(50)).to_file("plots.shp")
    for name in ("xlsx", "parquet", "gpkg", "geojson", "shp"):
        np.testing.assert_allclose(labels(f"plots.{name}")[0], POINTS, atol=1e-7)
    np.testing.assert_allclose(labels("plain.parquet")[0], POINTS)
    frame.assign(a=projected.geometry.x, b=projected.geometry.y).to_csv("metres.csv")
    points, _ = labels("metres.csv", "--lon", "a", "--lat", "b", "--crs", "EPSG:3857")
    np.testing.assert_allclose(points, POINTS)
    projected.to_file("plots.gpkg", layer="again")
    assert "--sheet" in refusal("labels", "plots.gpkg", "--value", "SOC")
    assert len(labels("plots.gpkg", "--sheet", "Again")[0]) == 2
    Path("plots.prj").unlink()
    assert "no CRS is given" in refusal("labels", "plots.shp", "--value", "SOC")


def test_a_polygons_point_lies_in_it():
    ring = shapely.box(0, 0, 3, 3) - shapely.box(1, 1, 2, 2)
    geopandas.GeoDataFrame({"SOC": [1, 2]}, geometry=[ring, None], crs=4326).to_file("ring.geojson")
    ((lon, lat, _),), stderr = labels("ring.geojson")
    assert ring.contains(shapely.Point(lon, lat))
    assert "row 2: skipped: no position" in stderr


def test_a_gedi_granule():
    with h5py.File("granule.h5", "w") as file:
        for beam, (lon, lat, value) in zip(("BEAM0000", "BEAM1011"), POINTS, strict=True):
            fields = {"lon_lowestmode": [lon] * 3, "lat_lowestmode": [lat] * 3}
            fields |= {"agbd": [value, -9999, 5], "l4_quality_flag": [1, 1, 0], "xvar": np.eye(3)}
            for name, values in fields.items():
                file[f"{beam}/{name}"] = values
    points, stderr = labels("granule.h5", "--where", "l4_quality_flag == 1", value="agbd")
    np.testing.assert_allclose(points, POINTS)
    assert "2 dropped (filtered out), 2 dropped (unusable value)" in stderr


def test_every_lost_row_is_listed_with_its_reason():
    rows = ["a,1,2,NA", "b,,2,3", "c,1,2,<0.1", "d,1,12°61',3", "e,1,2,-1", "f,1,2,#N/A", "g,1"]
    points, stderr = labels(saved(CLEAN + "\n".join(rows)), "--missing", "-1")
    np.testing.assert_allclose(points, POINTS)
    assert [line.split(",")[0] for line in stderr.splitlines()[:-1]] == [
        "row 4: skipped: no value",
        "row 5: skipped: no position",
        "row 6: skipped: unusable value",
        "row 7: skipped: unusable position",
        "row 8: skipped: unusable value",
        "row 9: skipped: no value",
        "row 10: skipped: no position",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            'lon,lat,SOC\n1.5,2.5,"1,234"\n1,2,5.5',
            "row 2: SOC: 1,234 is ambiguous: 1.234, or 1234? Give the decimal mark",
        ),
        ("lon;lat;SOC\n1,5;2,5;1.234", "1.234 is ambiguous"),
        ("x,y,SOC\n500000,4200000,1", "are not degrees, and no CRS is given"),
        ("easting,northing,SOC\n5,4,1", "--crs"),
        (
            "lon,lat,SOC\n1,2,3\n45,120,1",
            "row 3: 45, 120: the latitude is beyond 90. If the columns are swapped",
        ),
        ("lon,longitude,lat,SOC\n1,2,3,4", "Choose with --lon"),
        ("lon,lat,SOC,SOC\n1,2,3,4", "differ"),
        ("a,b,SOC\n1,2,3", "Name them with --lon"),
        ("lon,lat,S0C\n1,2,3", "Did you mean 'S0C'"),
        ("lon,lat,SOC\n1.5,2.5,3,5\n1,2,3", "row 2 has 4 cells"),
        (
            'lon,lat,SOC,note\n1,2,3,"oak\n4,5,6,ash\n7,8,9,elm',
            "row 2: a quotation mark is not closed",
        ),
        ("lon,lat,SOC\n1,2,", "no row is usable: 1 dropped (no value)"),
        ("site lon lat depth SOC pH\na 1 2 5 6 7\nb 1 2 6 7", "row 3 has 5 cells"),
        ("lon,lat (°S),SOC\n1,2,3\n1,-2,3", "says south, and has both signs"),
        ("lon,lat,SOC\n1,2,1 Forest\n3,4,2 Crop", "set --classes"),
        ("\n", "it is empty"),
        (b"\x89PNG\0\0\0\r", "not text"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_cause(content, message):
    assert message in refusal("labels", saved(content), "--value", "SOC")


def test_the_option_or_the_file_settles_the_decimal_mark():
    file = saved('lon,lat,SOC\n1.5,2.5,"1,234"')
    assert [labels(file, "--decimal", mark)[0][0, 2] for mark in ",."] == [1.234, 1234]
    assert labels(saved("lon;lat;SOC\n1,5;2,5;1,234"))[0][0, 2] == 1.234


def test_filters_depths_merging_and_logarithms():
    rows = [
        "1,1,0,10,ok,9",
        "1,1,10,50,ok,99",
        "1,1,50,80,ok,1",
        "2,2,0,30,bad,5",
        "3,3,0,5,OK,999",
    ]
    file = saved("\n".join(["lon,lat,upper_depth,lower_depth,flag,SOC", *rows]))
    points, stderr = labels(file, "--depth", 0, 30, "--where", "flag == 'ok'")
    assert points.tolist() == [[1, 1, 69], [3, 3, 999]]
    assert "1 merged (several layers)" in stderr
    assert labels(file, "--merge", "median", "--log")[0][:, 2] == pytest.approx([1, np.log10(6), 3])
    assert labels(file, "--where", "lower_depth<=10", "--where", "SOC>9")[0].tolist() == [
        [3, 3, 999]
    ]
    assert "no condition" in refusal("labels", file, "--value", "SOC", "--where", "a > 1 and b < 2")
    assert "--merge" in refusal("labels", file, "--value", "flag", "--merge", "mean")


def test_classes_keep_their_names_and_are_no_formulas():
    file = saved("lon,lat,cover\n1,1,Oak wood\n2,2,oak  WOOD\n3,3,=cmd()\n4,4,Oak wood")
    assert labels(file, value="cover")[0][:, 2].tolist() == [
        "Oak wood",
        "Oak wood",
        "'=cmd()",
        "Oak wood",
    ]


def test_codes_and_none_as_classes():
    cells = "1", "1.0", "None", "-9999", "0.0", "NA"
    file = saved("lon,lat,damage\n" + "\n".join(f"1,1,{cell}" for cell in cells))
    printed, _ = earthadapt("labels", file, "--value", "damage", "--classes", "--missing", "0")
    assert printed.split()[1:] == ["1,1,1", "1,1,1", "1,1,None"]
    assert len(labels(saved("cover,lon,lat\nMean,1,1\nTotal,2,2"), value="cover")[0]) == 2


@pytest.mark.parametrize(
    "content",
    [
        "Longitude (°W),Latitude (°S),SOC\n77,12,1",
        "Long_W,LatS,SOC\n-77,-12,1",
        "Longitude (E/W),Latitude (N/S),SOC\n-77,-12,1",
        "lon,lat,lat_min,lat_max,SOC\n-77,-12,5,20,1",
        "lon,lat,lat_min,SOC\n-77,-12,0,1\n-77,-12,x5,1",
    ],
)
def test_a_header_may_give_the_hemisphere_and_minutes_must_be_minutes(content):
    assert labels(saved(content))[0].tolist() == [[-77, -12, 1]]


def test_other_units_and_a_crs_that_the_positions_are_not_in_are_refused():
    file = saved(CLEAN.replace("SOC", "SOC (%)"))
    assert "SOC (%)" in refusal("labels", file, "--value", "SOC (g/kg)")
    assert "looks like degrees" in refusal("labels", file, "--value", "SOC", "--crs", "EPSG:32633")


def test_a_polygon_across_the_date_line_has_its_point_there():
    file = saved('SOC,wkt\n1,"POLYGON ((179 1, -178 1, -178 3, 179 3, 179 1))"')
    assert labels(file)[0].tolist() == [[-179.5, 2, 1]]


@pytest.mark.parametrize("ending", ["csv", "parquet"])
@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("treatment == none", [1]),
        ("treatment != NA", [2]),
        ("ok == TRUE", [1, 3]),
        ("ok != 1", [2]),
        ("shot == 21620000300238541", [2]),
        ("sensitivity >= 0.95", [1, 2]),
        ("sensitivity < 0,96", [1]),
        ("sensitivity != -999.9", [1, 2]),
        ("date <= 2020-06-30", [1, 2]),
        ("date == 2020-06-30", [2]),
        ("day > 2020-06-30", "dates compare only as YYYY-MM-DD"),
        ("day > 30/06/2020", "needs a number"),
        ("treatment > 3", "holds no numbers"),
        ("SOC < 1,500", "ambiguous"),
    ],
)
def test_conditions_on_each_kind_of_column(ending, condition, expected):
    dates = pd.to_datetime(["2019-01-02 00:00", "2020-06-30 10:00", "2021-01-01 00:00"])
    frame = pd.DataFrame({"lon": 1, "lat": 2, "SOC": [1, 2, 3], "date": dates}).assign(
        treatment=["none", "lime", None],
        ok=[True, False, True],
        shot=21620000300238540 + np.arange(3),
        sensitivity=np.float32([0.95, 0.98, -999.9]),
        day=dates.strftime("%d/%m/%Y"),
    )
    getattr(frame, f"to_{ending}")(file := f"plots.{ending}")
    if isinstance(expected, str):
        assert expected in refusal("labels", file, "--value", "SOC", "--where", condition)
    else:
        assert labels(file, "--where", condition)[0][:, 2].tolist() == expected


def test_too_many_rows(monkeypatch):
    monkeypatch.setattr(table, "MAX_POINTS", 1)
    assert "limit" in refusal("labels", saved(CLEAN), "--value", "SOC")


@given(st.integers(0, 89), st.integers(0, 59), st.integers(0, 599), st.sampled_from("NS"))
def test_an_angle_is_the_same_however_it_is_written(degrees, minutes, tenths, side):
    expected = (degrees + minutes / 60 + tenths / 36_000) * (1 if side == "N" else -1)
    for form in (
        "{}°{}'{}\"{}",
        "{} {} {} {}",
        "{3}{0}:{1}:{2}",
        "{}d{}m{}s{}",
        "{}º {}\u2032 {}\u2033 {}",
    ):
        text = form.format(degrees, minutes, tenths / 10, side)
        assert parse_angle(text, "NS") == pytest.approx(expected)
        assert np.isnan(parse_angle(text, "EW"))


@needs_real_data
@pytest.mark.parametrize(
    ("pattern", "value", "count"),
    [
        ("biomass/forc/*.csv", "mean", 2636),
        ("biomass/gedi_l4a/*.h5", "agbd", 895),
        ("mammals/*.csv", "Species", 3124),
        ("soil/isric_isis/*.csv", "PHIHOX", 3934),
        ("soil/wosis_excerpts/*belgium.csv", "orgc_value_avg", 72),
        ("user_files/rwanda*/*.csv", "Crop/ or not", 1196),
        ("user_files/wise_sites_dms/*.csv", "HORNUM", 10_253 - 2064 - 47),
        ("user_files/togo*/*.shp", "FID", 688 - 86),
        ("user_files/ssl4eo*/*.parquet", "time_id", 8704),
        ("user_files/*.gpkg", "ADMIN", 1619),  # the parts of 241 countries
    ],
)
def test_real_files_have_their_documented_rows(pattern, value, count):
    assert len(labels(next(REAL_DATA.glob(pattern)), value=value)[0]) == count
