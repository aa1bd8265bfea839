"""Every file that a layer is made of counts in its key."""

import sqlite3
import subprocess
import zipfile
from contextlib import closing
from pathlib import Path

import geopandas
import pytest
import rasterio
import rasterio.shutil

from earthadapt.keys import input_files as input_files_module
from earthadapt.keys.input_files import input_checksums, input_files
from earthadapt.runtime.errors import UserError
from tests.support.project import GIT, REPOSITORY
from tests.support.tiny import plan_of, read_raster, tiles_of, write_raster

pytestmark = pytest.mark.usefixtures("tiny")
RAIN = Path("rasters/rain.tif")


def key_with(raster):
    return tiles_of(plan_of(sources={"local": {"modalities": {"rain": {"raster": raster}}}})).key


def write_vrt(path, member, relative=0):
    Path(path).write_text(
        '<VRTDataset rasterXSize="80" rasterYSize="72"><VRTRasterBand dataType="Float32" band="1">'
        f'<SimpleSource><SourceFilename relativeToVRT="{relative}">{member}</SourceFilename>'
        "</SimpleSource></VRTRasterBand></VRTDataset>"
    )


def in_format(driver, name, opened=None, **options):
    def write():
        rasterio.shutil.copy(RAIN, name, driver, **options)
        return opened or name

    return write


def with_a_world_file_in_capitals():
    rasterio.shutil.copy(RAIN, "RAIN.TIF", "GTiff", profile="baseline", tfw="yes")
    Path("RAIN.tfw").rename("RAIN.TFW")
    Path("RAIN.TIF.aux.xml").unlink()
    return "RAIN.TIF"


def behind_a_link():
    write_vrt("rasters/real.vrt", "rain.tif", relative=1)
    Path("link.vrt").symlink_to("rasters/real.vrt")
    return "link.vrt"


def with_a_netcdf_member():
    rasterio.shutil.copy(RAIN, "rasters/rain 2020.nc", "netCDF")
    write_vrt("rasters/all.vrt", 'NETCDF:"rain 2020.nc":Band1', relative=1)
    return "rasters/all.vrt"


def with_a_zipped_member():
    with zipfile.ZipFile("rain.zip", "w") as archive:
        archive.write(RAIN, "inner/rain.tif")
    write_vrt("all.vrt", "/vsizip/rain.zip/inner/rain.tif")
    return "all.vrt"


def nested_and_with_parts():
    rasterio.shutil.copy(RAIN, "rain.grd", "RRASTER")
    write_vrt("inner.vrt", "rain.grd")
    write_vrt("all.vrt", "inner.vrt")
    return "all.vrt"


@pytest.mark.parametrize(
    ("write", "part"),
    [
        (with_a_world_file_in_capitals, "RAIN.TFW"),
        (in_format("RRASTER", "rain.grd"), "rain.gri"),
        (in_format("ERS", "rain.ers"), "rain"),
        (in_format("SAGA", "rain.sdat"), "rain.sgrd"),
        (in_format("ENVI", "rain.dat", suffix="add"), "rain.dat.hdr"),
        (behind_a_link, "rasters/rain.tif"),
        (with_a_netcdf_member, "rasters/rain 2020.nc"),
        (with_a_zipped_member, "rain.zip"),
        (nested_and_with_parts, "rain.gri"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_edit_to_any_part_of_a_raster_gives_a_new_key(write, part):
    raster = write()
    before = key_with(raster)
    assert key_with(raster) == before
    Path(part).write_bytes(Path(part).read_bytes() + b"\n")
    assert key_with(raster) != before


def test_a_sidecar_that_appears_later_counts():
    raster = with_a_world_file_in_capitals()
    Path("RAIN.TFW").rename("elsewhere")
    before = key_with(raster)
    Path("elsewhere").rename("RAIN.TFW")
    assert key_with(raster) != before


def plots():
    return geopandas.GeoDataFrame(
        {"SOC": [1.5]}, geometry=geopandas.points_from_xy([1], [2], crs=4326)
    )


def test_the_parts_of_a_shapefile_count_in_capitals_too_and_its_index_does_not():
    plots().to_file("plots.shp")
    usual = input_files(Path("plots.shp"))
    plots().to_file("plots.shp", spatial_index=True)
    assert Path("plots.qix").exists()
    assert input_files(Path("plots.shp")) == usual
    for file in usual:
        file.rename(file.name.upper())
    assert {str(file) for file in input_files(Path("PLOTS.SHP"))} == {
        file.name.upper() for file in usual
    }


def test_a_shapefiles_parts_may_differ_in_case():
    plots().to_file("plots.shp")
    Path("plots.dbf").rename("plots.DBF")
    assert {"plots.DBF", "plots.cpg"} <= set(map(str, input_files(Path("plots.shp"))))


def test_an_edit_to_a_geopackage_that_another_program_holds_open_counts():
    plots().to_file("plots.gpkg", spatial_index=False)
    with closing(sqlite3.connect("plots.gpkg")) as editor:
        editor.execute("PRAGMA journal_mode = WAL")
        before, content = input_checksums(Path("plots.gpkg")), Path("plots.gpkg").read_bytes()
        with editor:
            editor.execute("UPDATE plots SET SOC = 9")
        assert Path("plots.gpkg").read_bytes() == content
        assert geopandas.read_file("plots.gpkg").SOC.item() == 9
        assert input_checksums(Path("plots.gpkg")) != before


@pytest.mark.parametrize(
    "member", ["gone.tif", "/vsizip/gone.zip/a.tif", "/vsicurl/http://127.0.0.1:9/rain.tif"]
)
def test_a_member_that_cannot_be_hashed_is_refused(member):
    write_vrt("all.vrt", member)
    with pytest.raises(UserError, match=f"all.vrt: it draws on {member}, which is not a file"):
        key_with("all.vrt")


def test_virtual_rasters_that_list_each_other_end():
    write_vrt("a.vrt", "b.vrt")
    write_vrt("b.vrt", "a.vrt")
    assert input_files(Path("a.vrt")) == [Path("a.vrt"), Path("b.vrt")]


def test_a_remembered_checksum_lapses_when_the_file_changes(monkeypatch):
    monkeypatch.setattr(input_files_module, "CACHE_ABOVE_BYTES", 0)
    first = input_checksums(RAIN)
    assert input_checksums(RAIN) == first
    assert len([*Path("scratch/checksums").iterdir()]) == 2
    write_raster(RAIN, read_raster(RAIN) + 1)
    assert input_checksums(RAIN) != first


@pytest.mark.parametrize("autocrlf", ["false", "true"])
def test_git_gives_a_clone_the_very_bytes_of_a_users_files(autocrlf):
    files = {"windows.csv": b"lon,lat\r\n1,2\r\n", "unix.prj": b"a\nb\n"}
    for name, content in {
        **files,
        ".gitattributes": (REPOSITORY / ".gitattributes").read_bytes(),
    }.items():
        Path(name).write_bytes(content)
    for command in (
        ["init"],
        ["add", ".gitattributes", *files],
        ["commit", "-m."],
        ["clone", ".", "clone"],
    ):
        git = [*GIT, "-c", f"core.autocrlf={autocrlf}"]
        subprocess.run([*git, *command], check=True, capture_output=True)
    assert {name: Path("clone", name).read_bytes() for name in files} == files
