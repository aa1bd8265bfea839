"""The tutorial's commands, and the studies that `init` writes."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio

from earthadapt.study.loading import load_grid
from tests.support.commands import earthadapt, refusal
from tests.support.plots import write_plots
from tests.support.project import REPOSITORY, Project, jobs_in
from tests.support.tiny import write_raster


@pytest.fixture
def plots(tiny):
    write_plots(tiny)
    for name in ("image.tif", "cover.tif"):
        shutil.copy(tiny / "rasters" / name, name)
    return pd.read_csv("plots.csv")


@pytest.mark.slow
def test_from_a_csv_to_a_map(tiny):
    runpy.run_path(REPOSITORY / "docs/make_plots.py")
    commands = re.findall(r"^earthadapt (.*)", (REPOSITORY / "docs/tutorial.md").read_text(), re.M)
    for arguments in map(shlex.split, commands):
        if arguments[0] == "run":
            jobs = jobs_in(Project(tiny).tool("earthadapt", *arguments, "--cores=2"))
            assert (jobs["split"], jobs["baseline"]) == (1, 3)  # no job for each fold
        else:
            earthadapt(*arguments)
        if arguments[0] == "init":  # a quicker study than the one that it wrote
            Project(tiny).edit("plots.yaml", "folds: 5", "folds: 2")
            Project(tiny).edit("plots.yaml", "[forest]", "{forest: {trees: 20}}")
    scores = pd.read_csv("results/plots/scores.csv").query("metric == 'r2'").set_index("method")
    assert set(scores["split"]) == {"spatial_cv"}
    assert scores["value"].max() > 0.3 > scores["value"]["mean"]
    page = Path("results/plots/report.html").read_text()
    assert "Overlapping (%)" in page
    assert "conformal" in page
    assert pd.read_csv("soc.csv")["prediction"].between(8, 50).all()
    with rasterio.open("soc.tif") as raster:
        assert raster.res == (30, 30)
        assert 5 < np.nanmedian(raster.read(1)) < 50
    assert all(Path(name).exists() for name in ("soc.png", "SOC_map.png", "SOC_tiles.png"))


def test_init_settles_what_the_file_suggests_and_says_so(plots):
    rows = plots.assign(lon=20 + plots["lon"] / 400, lat=plots["lat"] / 400, top=0, bottom=20)
    pd.concat([rows, rows.assign(top=20, bottom=50)]).to_excel(
        "2024 'field' plots.xlsx", index=False
    )
    printed, stderr = earthadapt("init", "2024 'field' plots.xlsx", "--value", "soc", "--network")
    study = load_grid({"study": printed.strip()}).study
    assert study.tasks["soc"].points.depth == (0, 30)
    assert study.sources["atlas"].tile_size == 8
    assert "times finer than the layers'" in stderr
    assert "120 points" in stderr
    assert "exists" in refusal("init", "2024 'field' plots.xlsx", "--value", "soc")

    pd.concat([plots, plots]).to_csv("atlas.csv")
    earthadapt(
        "init", "atlas.csv", "--value", "land use", "--earth-engine", 2021, "--out", "a/atlas.yaml"
    )
    study = load_grid({"study": "a/atlas.yaml"}).study
    task = study.tasks["land_use"]
    assert (study.name, task.kind, task.points.merge) == ("my_atlas", "single_label", "commonest")
    assert study.source_of("land_use").settings.year == 2021
    assert not study.splits_of("land_use").hold_out


def test_init_refuses_what_could_not_run(plots):
    plots.head(4).to_csv("few.csv")
    assert "too few" in refusal("init", "few.csv", "--value", "SOC")
    assert "Did you mean 'Africa'" in refusal(
        "init", "plots.csv", "--value", "SOC", "--hold-out", "Afrika"
    )
    write_raster(Path("bare.tif"), np.ones((4, 4)), crs=None)
    assert "not georeferenced" in refusal(
        "init", "plots.csv", "--value", "SOC", "--layer", "a=bare.tif"
    )
    assert "no plot lies in Oceania" in refusal(
        "init", "plots.csv", "--value", "SOC", "--hold-out", "Oceania"
    )
    plots.assign(lon=plots["lon"] + 100, same=1).to_csv("far.csv")
    assert "no plot lies on" in refusal(
        "init", "far.csv", "--value", "SOC", "--layer", "a=image.tif"
    )
    assert "nothing to learn" in refusal("init", "far.csv", "--value", "same")
    assert not Path("plots.yaml").exists()
    assert not Path("far.yaml").exists()


@pytest.mark.parametrize(("upper", "lower", "depth"), [(0, 0.2, (0, 0.3)), (9, 7, None)])
def test_init_takes_depths_in_metres_and_no_interval_for_depths(plots, upper, lower, depth):
    plots.assign(upper=upper, lower=lower).to_csv("plots.csv")
    earthadapt("init", "plots.csv", "--value", "SOC")
    assert load_grid({"study": "plots.yaml"}).study.tasks["SOC"].points.depth == depth
