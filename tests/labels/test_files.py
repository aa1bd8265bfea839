"""Label files in every format, archive and encoding. No row may vanish or take another's place."""

import csv
import gzip
import json
import shutil
import zipfile
from io import StringIO
from pathlib import Path

import geopandas
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from earthadapt.labels.reader import read_points
from earthadapt.labels.settings import TablePoints
from earthadapt.runtime.errors import UserError
from earthadapt.runtime.text import decode, escape_cell
from tests.support.commands import earthadapt, refusal

EXPECTED = "lon,lat,value\n15,45,1.5\n15.1,45.1,2.5\n"
PLACES = shapely.points([15, 15.1], [45, 45.1])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plots(column="soc", values=(1.5, 2.5)):
    return geopandas.GeoDataFrame({column: list(values)}, geometry=PLACES, crs=4326)


def labels(file, *options, value="soc"):
    return earthadapt("labels", file, "--value", value, *options)


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("a.kmz", {"driver": "LIBKML"}),
        ("a.gml", {}),
        ("a.gdb", {"driver": "OpenFileGDB"}),
        ("a.geojsonl", {}),
        ("a.mif", {}),
        ("a.sqlite", {"driver": "SQLite"}),
    ],
)
def test_whatever_ogr_reads_also_zipped_as_on_a_mac(file, options):
    Path("plots").mkdir()
    plots().to_file(f"plots/{file}", **options)
    assert labels(f"plots/{file}")[0] == EXPECTED
    with zipfile.ZipFile(shutil.make_archive("plots", "zip", ".", "plots"), "a") as archive:
        archive.writestr(f"__MACOSX/plots/._{file}", bytes(9))
        archive.writestr("plots/README.txt", "About these plots")
    assert labels("plots.zip")[0] == EXPECTED


def test_gpx_esri_json_a_lone_dbf_and_gzip():
    plots("ele").to_file("a.gpx")
    assert labels("a.gpx", value="ele")[0] == EXPECTED
    features = [
        {"attributes": {"soc": v}, "geometry": {"x": p.x, "y": p.y}}
        for v, p in zip((1.5, 2.5), PLACES, strict=True)
    ]
    fields = [{"name": "soc", "type": "esriFieldTypeDouble"}]
    about = {"geometryType": "esriGeometryPoint", "spatialReference": {"wkid": 4326}}
    Path("a.json").write_text(json.dumps(about | {"fields": fields, "features": features}))
    plots().assign(lon=[15, 15.1], lat=[45, 45.1]).to_file("b.shp")
    Path("b.dbf").rename("a.dbf")
    Path("a.csv.gz").write_bytes(gzip.compress(EXPECTED.replace("value", "soc").encode()))
    for file in ("a.json", "a.dbf", "a.csv.gz"):
        assert labels(file)[0] == EXPECTED


def test_an_archive_of_several_files_asks_unless_one_has_the_labels():
    Path("plots").mkdir()
    plots().to_file("plots/june.shp")
    plots("width").to_file("plots/roads.shp")
    assert labels(shutil.make_archive("a", "zip", "plots"))[0] == EXPECTED
    plots(values=(7, 8)).to_file("plots/july.shp")
    assert "'july', 'june' could each" in refusal(
        "labels", shutil.make_archive("b", "zip", "plots"), "--value", "soc"
    )
    assert labels("b.zip", "--sheet", "june")[0] == EXPECTED
    Path("c.zip").write_bytes(Path("b.zip").read_bytes()[:200])
    assert "c.zip: not a readable archive" in refusal("labels", "c.zip", "--value", "soc")


def test_a_local_crs_is_refused_until_the_true_one_is_given():
    plots().set_crs('LOCAL_CS["?",UNIT["metre",1]]', allow_override=True).to_file("a.shp")
    assert "--crs" in refusal("labels", "a.shp", "--value", "soc")
    assert labels("a.shp", "--crs", "EPSG:4326")[0] == EXPECTED


NOTES = st.sampled_from(['"', "", "ridge", '5" core', '"old', 'well"', '"dry" soil', '""', "a b"])


@given(st.lists(st.tuples(NOTES, NOTES, NOTES), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_typed_quotation_marks_never_lose_or_move_a_row(tmp_path_factory, notes, delimiter):
    rows = [[a, b, f"{10 + n}.5", f"{40 + n}.5", str(n), c] for n, (a, b, c) in enumerate(notes)]
    file = tmp_path_factory.mktemp("typed") / "a.csv"
    file.write_text(
        "\n".join(map(delimiter.join, [["site", "by", "lon", "lat", "v", "note"], *rows]))
    )
    try:
        points = read_points(TablePoints(file=file, value="v"))
    except UserError as error:
        assert delimiter != "\t" and "row " in str(error)
    else:
        assert len(points) + len(points.ledger) == len(rows)
        np.testing.assert_array_equal([points.lon - 10.5, points.lat - 40.5], [points.labels] * 2)


@given(st.lists(st.text('ab ,;\t"\n', max_size=4), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_a_program_quotes_is_read_whole(tmp_path_factory, notes, delimiter):
    rows = [[note, 10.5 + n, 40.5, n, note, "x", "y"] for n, note in enumerate(notes)]
    text, file = StringIO(), tmp_path_factory.mktemp("quoted") / "a.csv"
    csv.writer(text, delimiter=delimiter).writerows([["a", "lon", "lat", "v", *"bcd"], *rows])
    file.write_text(text.getvalue(), newline="")
    assert read_points(TablePoints(file=file, value="v")).labels.tolist() == [*range(len(rows))]


def test_ditto_marks_are_cells():
    Path("a.csv").write_text('site,by,lon,lat,soc\nRidge,Ann,15,45,1.5\n",",15.1,45.1,2.5\n')
    assert labels("a.csv")[0] == EXPECTED


@pytest.mark.parametrize(("rows", "options"), [("15,45", ()), ("5e5,5e6", ("--crs", "EPSG:32633"))])
def test_zero_zero_is_no_position(rows, options):
    Path("a.csv").write_text(f"x,y,soc\n{rows},1\n0,0,2\n")
    printed, stderr = labels("a.csv", *options)
    assert len(printed.splitlines()) == 2
    assert "row 3: skipped: unusable position, it reads '0, 0'" in stderr


@pytest.mark.parametrize(("rule", "below"), [("half", "0.25"), ("limit", "0.5"), ("zero", "0")])
def test_values_beyond_a_limit_are_kept_by_a_stated_rule(rule, below):
    Path("a.csv").write_text("lon;lat;soc\n1;1;< 0,5\n2;2;1,5\n3;3;>90\n4;4;<LOD\n")
    assert "--censored" in labels("a.csv")[1]
    printed, stderr = labels("a.csv", "--censored", rule)
    assert [line.split(",")[2] for line in printed.splitlines()[1:]] == [below, "1.5", "90"]
    assert "2 estimated" in stderr and "row 5: skipped" in stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ("labels", "a.csv", "--value", "zinc", "--value=lead"),
        ("labels", "a.csv", "--value", "v", "--depth", 0, 5, "--depth", 0, 30),
        ("status", "--config", "seeds=1", "seeds=2"),
        ("run", "--config", "seeds=1", "--config", "budgets=5"),
    ],
)
def test_an_option_that_is_given_twice_is_refused(arguments):
    assert "given twice" in refusal(*arguments)


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"]
)
@given(names=st.lists(st.sampled_from(["forêt", "Müller", "São", "µg", "°C", "a"]), min_size=1))
def test_text_comes_back_as_it_was_written(encoding, names):
    text = "longitude,latitude,cover\n" + "".join(
        f"1.5,{n},{name}\n" for n, name in enumerate(names)
    )
    assert decode(text.encode(encoding), Path("a.csv"))[0] == text


def test_another_encoding_is_remarked_on_and_can_be_named():
    Path("ru.csv").write_text("lon,lat,cover\n15,45,лес\n15.1,45.1,луг\n", "cp1251")
    assert (
        "read as cp1252, as in 'ëåñ'. If that is wrong, name its encoding with --encoding"
        in labels("ru.csv", value="cover")[1]
    )
    printed, stderr = labels("ru.csv", "--encoding", "windows-1251", value="cover")
    assert "лес" in printed and "note" not in stderr
    assert "not text in utf-8" in refusal(
        "labels", "ru.csv", "--value", "cover", "--encoding", "utf8"
    )
    assert "no encoding" in refusal("labels", "ru.csv", "--value", "cover", "--encoding", "rot13")


@pytest.mark.parametrize(
    ("encoding", "has_cpg", "options", "is_remarked_on"),
    [
        ("utf-8", False, (), False),
        ("cp1252", False, (), True),
        ("cp1250", True, (), True),
        ("cp1250", False, ("--encoding", "cp1250"), False),
    ],
)
def test_a_shapefiles_text(encoding, has_cpg, options, is_remarked_on):
    name = "louka ř" if encoding == "cp1250" else "forêt"
    plots("café", (name, "lake")).to_file("a.shp", encoding=encoding)
    if not has_cpg:
        Path("a.cpg").unlink()
    printed, stderr = labels("a.shp", "--where", f"café == {name}", *options, value="café")
    assert printed.splitlines()[1:] == [f"15,45,{name}"]
    assert ("--encoding" in stderr) == is_remarked_on


@pytest.mark.parametrize("text", ["=1+1", "\t=1+1", "\r@SUM(A1)", " -A1"])
def test_a_formula_is_escaped_behind_white_space_too(text):
    assert escape_cell(text) == f"'{text}"
