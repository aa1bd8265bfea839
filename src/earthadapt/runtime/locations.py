"""The paths of the working folders, the shipped files and a study's results.

Working folders are relative to the folder in which the workflow runs.
"""

from collections.abc import Collection, Iterable
from pathlib import Path

DATA = Path("data")
DOWNLOADS = Path("downloads")
LOGS = Path("logs")
PAPER = Path("paper")
RESULTS = Path("results")
SCRATCH = Path("scratch")
FITTED_MODELS = SCRATCH / "models"

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the Snakefile, rules and shipped studies; a checkout has them at its root.
WORKFLOW = PACKAGE / "_workflow" if (PACKAGE / "_workflow").is_dir() else PACKAGE.parents[1]
SHIPPED_STUDIES = WORKFLOW / "config"
DEFAULT_STUDY, WHOLE_DEFAULT_STUDY = "atlas_quick", "atlas"
CONDA_ENVIRONMENT = WORKFLOW / "envs" / "environment.yaml"
CONTINENT_OUTLINES = PACKAGE / "tiles" / "continents.geojson"
COUNTRY_OUTLINES = PACKAGE / "tiles" / "countries.geojson"
PAGE_TEMPLATE = PACKAGE / "report" / "page.html.jinja"
FIGURE_SUFFIXES = (".pdf", ".png")


def git_root(folder: Path) -> Path | None:
    """Return the top of the git repository that a folder lies in."""
    folder = folder.resolve()
    return next(
        (parent for parent in (folder, *folder.parents) if (parent / ".git").exists()), None
    )


def private_folder(study: str) -> Path:
    """Return where a study keeps the paths and addresses that its results leave out."""
    return SCRATCH / "private" / study


def scores_file(study: str) -> Path:
    return RESULTS / study / "scores.csv"


def validation_file(study: str) -> Path:
    return RESULTS / study / "validation.csv"


def few_shot_files(study: str) -> tuple[Path, Path]:
    return RESULTS / study / "few_shot.csv", RESULTS / study / "few_shot_details.csv"


def dvc_files(study: str) -> tuple[Path, Path, Path]:
    """Return the study's dvc.yaml, and the metrics and the plot's data that it names."""
    folder = RESULTS / study
    return folder / "dvc.yaml", folder / "metrics.json", folder / "metrics.csv"


def tests_file(study: str) -> Path:
    return RESULTS / study / "tests.csv"


def claims_file(study: str) -> Path:
    return RESULTS / study / "claims.csv"


def regions_file(study: str) -> Path:
    return RESULTS / study / "regions.csv"


def robustness_file(study: str) -> Path:
    return RESULTS / study / "robustness.csv"


def predictions_file(study: str) -> Path:
    return RESULTS / study / "predictions.csv"


def ledger_file(study: str, task: str) -> Path:
    return RESULTS / study / f"ledger_{task}.csv"


def page_file(study: str) -> Path:
    return RESULTS / study / "report.html"


def summary_file(study: str) -> Path:
    """Return the path of the report's opening sentences, as plain text."""
    return RESULTS / study / "summary.txt"


def macros_file(study: str) -> Path:
    return PAPER / study / "results.tex"


def figure_file(study: str, figure: str, suffix: str) -> Path:
    return PAPER / study / "figures" / f"{figure}{suffix}"


def table_file(study: str, table: str) -> Path:
    return PAPER / study / "tables" / f"{table}.tex"


def caption_file(study: str, figure: str) -> Path:
    """Return the path of a figure's caption, for `snakemake --report`."""
    return SCRATCH / "captions" / study / f"{figure}.rst"


def preview_file(record_key: str) -> Path:
    """Return where the report finds the preview of the latest map that a run has made."""
    return SCRATCH / "previews" / f"{record_key}.png"


def report_files(study: str, figures: Collection[str], tables: Iterable[str]) -> tuple[Path, ...]:
    """Return all the files that a report with these figures and tables consists of."""
    return (
        page_file(study),
        macros_file(study),
        *(figure_file(study, name, suffix) for name in figures for suffix in FIGURE_SUFFIXES),
        *(caption_file(study, name) for name in figures),
        *(table_file(study, name) for name in tables),
    )
