"""The manual's examples run, and its links lead somewhere."""

import re

import numpy as np

from earthadapt.keys import stages
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from tests.support.project import REPOSITORY, first_block

PAGES = [*REPOSITORY.glob("*.md"), *sorted((REPOSITORY / "docs").glob("*.md"))]


def test_the_python_example():
    names = {}
    exec(
        first_block("docs/python.md", "python").replace("pretrained=True", "pretrained=False"),
        names,
    )
    assert np.isfinite(names["predictions"].numpy()).all()
    assert names["corrected"].shape == names["predictions"].shape


def test_the_example_of_local_labels():
    names = {}
    exec(first_block("docs/local-labels.md", "python"), names)
    assert names["after"] < 0.8 * names["before"]


def test_the_study_examples(tiny):
    for file in ("mosaic.vrt", "cover.tif", "rain.tif", "canopy.tif", "tyrol.gpkg", "plots.csv"):
        (tiny / file).write_text("<empty/>")
    (tiny / "alps.yaml").write_text(first_block("docs/rasters.md", "yaml"))
    (tiny / "mine.yaml").write_text(first_block("docs/studies.md", "yaml"))
    (tiny / "live.yaml").write_text(first_block("docs/earth-engine.md", "yaml"))
    assert stages.LEDGER in {
        artifact.stage for artifact in Plan(load_grid({"study": "live.yaml"})).artifacts
    }
    (tiny / "own.yaml").write_text(first_block("docs/own-data.md", "yaml"))
    assert load_grid({"study": "own.yaml"}).study.splits_of("carbon").folds == 5
    (tiny / "table.yaml").write_text(first_block("docs/tables.md", "yaml"))
    assert "assimilate" in load_grid({"study": "table.yaml"}).methods
    assert load_grid({"study": "alps.yaml"}).tasks == ["height"]
    assert Plan(load_grid({})).data_files < Plan(load_grid({"study": "mine.yaml"})).data_files


def test_links():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())
    ]
    assert links
    for page, link in links:
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), (page, link)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub("[^\\w-]", "", heading.lower().replace(" ", "-")) for heading in headings
            ], link
