"""A map with `--local-labels` against the same map without, each as a whole command.

Run `python -m benchmarks.local_labels`. The scene is that of `benchmarks.maps`: `forest` maps its
4,000,000 pixels, and a small CNN 62,500 tiles. It exits with 1 on a missed target.
"""

import os
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.maps import CRS, EARTHADAPT, measure, write_plots, write_scene

LABELS, MOST_LABELS = 100, 2000
MAX_RATIO = 1.3
ROUNDS = 3
RESOLUTIONS = {"forest": "10m", "ft": "80m"}
STUDY = "--config", "study=maps.yaml"
STUDY_TEXT = """
extends: plots.yaml
encoders: {small_cnn: {kind: cnn, input: image}}
methods: {ft: {}, lp: null, jt: null, ttt: null, ttt_geo: null}
training: {epochs: 2, warmup_epochs: 1}
splits: {folds: 2}
"""


def map_seconds(method: str, resolution: str, count: int) -> float:
    options = ["--method", method, "--resolution", resolution, "--out", "map.tif"]
    options += ["--local-labels", f"local{count}.csv"] if count else []
    return measure(*EARTHADAPT, "predict", *STUDY, *options)[0]


def main() -> int:
    is_met = True
    with TemporaryDirectory() as folder:
        os.chdir(folder)
        image = write_scene("image.tif", 1)
        for count in (LABELS, MOST_LABELS):
            write_plots(image, count=count, seed=count)
            Path("plots.csv").rename(f"local{count}.csv")
        write_plots(image)
        reading = "--value", "value", "--crs", CRS, "--layer", "image=image.tif"
        measure(*EARTHADAPT, "init", "plots.csv", *reading)
        Path("maps.yaml").write_text(STUDY_TEXT)
        measure(*EARTHADAPT, "run", "records", *STUDY)
        map_seconds("forest", "200m", 0)  # which caches the fitted forest
        for method, resolution in RESOLUTIONS.items():
            rounds = [
                [map_seconds(method, resolution, count) for count in (0, LABELS)]
                for _ in range(ROUNDS)
            ]
            plain, corrected = map(median, zip(*rounds, strict=True))
            print(
                f"{method}: {corrected:.1f} s with {LABELS} labels, against {plain:.1f} s: "
                f"{corrected / plain:.2f} times (at most {MAX_RATIO})"
            )
            is_met &= corrected <= MAX_RATIO * plain
        plain, corrected = (map_seconds("forest", "50m", count) for count in (0, MOST_LABELS))
        print(f"160,000 pixels: {corrected:.1f} s with {MOST_LABELS} labels, against {plain:.1f} s")
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
