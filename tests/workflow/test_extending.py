"""A source and a figure each take one module and one registration."""

import csv
import shutil
import zipfile

import numpy as np

from tests.support import toy_figure, toy_source
from tests.support.project import Project

STUDY = """\
sources: {made_up: {kind: stripes, heights: heights.txt}}
tasks: {striped: {source: made_up}}
methods: [trees]
budgets: [100]
seeds: [1]
bootstrap: {resamples: 100}
"""


def register(project, module, file, registry, before, entry):
    shutil.copy(module.__file__, project.root / "src/earthadapt" / file)
    name = "earthadapt." + file.removesuffix(".py").replace("/", ".")
    project.edit(f"src/earthadapt/{registry}", before, f"{entry}, {before}")
    project.edit(f"src/earthadapt/{registry}", '."""\n\n', f'."""\n\nimport {name} as added\n')


def test_a_toy_source_and_a_toy_figure_reach_snakemakes_own_report(tmp_path):
    project = Project.create(tmp_path).with_own_code()
    source = '"stripes": added.StripeSource'
    register(project, toy_source, "sources/stripes.py", "sources/registry.py", '"release":', source)
    figure = "report/figures/run_count.py"
    register(
        project, toy_figure, figure, "report/build.py", "examples.draw_examples,", "added.draw"
    )
    (tmp_path / "stripes").mkdir()
    (tmp_path / "stripes/stripes.yaml").write_text(STUDY)
    np.savetxt(tmp_path / "stripes/heights.txt", np.random.default_rng(0).random(400))

    def snakemake(*options):
        return project.tool("snakemake", *options, "--config", "study=stripes/stripes.yaml")

    snakemake("--cores=2")
    scores = csv.DictReader(project.read("results/stripes/scores.csv").decode().splitlines())
    r2 = [
        float(row["value"]) for row in scores if (row["method"], row["metric"]) == ("trees", "r2")
    ]
    assert len(r2) == 2
    assert min(r2) > 0.9
    assert "paper/stripes/figures/run_count.pdf" in project.files("paper")
    assert b"How many runs there are" in project.read("results/stripes/report.html")
    assert "run_count" not in project.run(options=["--dry-run", "--summary"])

    snakemake("--report=report.zip")
    with zipfile.ZipFile(tmp_path / "report.zip") as report:
        assert any(name.endswith("/run_count.png") for name in report.namelist())
        assert b"{{ 6 * 7 }} and *stars* stay text" in report.read("report/report.html")
