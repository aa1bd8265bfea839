"""`forest` on the soil sets of LimeSoDa (Schmidinger et al., 2025), in their published folds.

Run `python -m benchmarks.limesoda FOLDER`. The folder has a `<set>.csv.gz` for each set: its three
`*_target` columns, its covariates, its `fold`, and any positions as `x_<EPSG>` and `y_<EPSG>`. With
`published_scores.csv` (`Dataset,Property,learning_algorithm,R2`), the paper's learners are shown
too. Each set goes through `earthadapt init` and `run`. It exits with 1 on a missed target.
"""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import run
from tempfile import TemporaryDirectory
from time import perf_counter

import pandas as pd

MIN_MEAN_R2 = 0.53
MAX_MINUTES = 20
SETS_AT_ONCE = 2


def earthadapt(folder: str, *arguments: str) -> None:
    command = [sys.executable, "-m", "earthadapt", *arguments]
    if (process := run(command, cwd=folder, capture_output=True, text=True)).returncode:
        sys.exit(process.stderr[-3000:])


def scores_of(file: Path) -> pd.Series:
    """Return the cross-validated R² of each of a set's targets."""
    table = pd.read_csv(file)
    table = table.drop(columns=[name for name in table if "dummy" in name])  # made-up positions
    targets = [name for name in table if name.endswith("_target")]
    position = [name for name in table if re.fullmatch(r"[xy]_\d+", name)]
    options = ["--regions", "fold", "--no-network", "--out", "soil.yaml"]
    for target in targets:
        options += ["--value", target, "--numbers", target]
    if position:
        x, y = position
        options += ["--lon", x, "--lat", y, "--crs", f"EPSG:{x[2:]}", "--merge", "keep"]
    covariates = table.columns.difference([*targets, *position, "fold"], sort=False)
    options += ["--columns", ",".join(covariates), "--numbers", "covariates"]
    with TemporaryDirectory() as folder:
        table.to_csv(Path(folder, "soil.csv"), index=False)
        earthadapt(folder, "init", "soil.csv", *options)
        earthadapt(folder, "run", "score", "--config", "study=soil.yaml")
        rows = pd.read_csv(Path(folder, "results/soil/predictions.csv")).query("method == 'forest'")
    if len(rows) != len(targets) * len(table):
        sys.exit(f"{file}: some of its rows were not predicted")
    by_task = rows["task"].str.removesuffix("_target")
    errors = ((rows["observed"] - rows["predicted"]) ** 2).groupby(by_task).mean()
    return 1 - errors / rows["observed"].groupby(by_task).var(ddof=0)


def main(folder: str) -> int:
    files, started = sorted(Path(folder).glob("*.csv.gz")), perf_counter()
    with ThreadPoolExecutor(SETS_AT_ONCE) as pool:
        by_set = dict(zip(files, pool.map(scores_of, files), strict=True))
    minutes = (perf_counter() - started) / 60
    scores = pd.concat({file.name.removesuffix(".csv.gz"): r2 for file, r2 in by_set.items()})
    table = scores.rename_axis(["Dataset", "Property"]).to_frame("forest")
    if (published := Path(folder, "published_scores.csv")).exists():
        learners = pd.read_csv(published).pivot_table("R2", table.index.names, "learning_algorithm")
        table = table.join(learners.assign(best_with_hindsight=learners.max(axis=1)))
    print(table.round(3).to_string(), table.mean().round(3).to_string(), sep="\n\n")
    print(
        f"\n{len(table)} tasks: mean R² {scores.mean():.3f} (at least {MIN_MEAN_R2}), in "
        f"{minutes:.1f} minutes (under {MAX_MINUTES})"
    )
    return int(scores.mean() < MIN_MEAN_R2 or minutes >= MAX_MINUTES)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
