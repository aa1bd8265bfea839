"""Where in Africa does each method err? A plot of your own from the default study.

Run `make`, or only `dvc pull`, and then `python examples/errors_by_latitude.py`.
"""

import matplotlib.pyplot as plt
import pandas as pd

import earthadapt

study = earthadapt.load_study("atlas_quick")
scores = study.scores().query("task == 'population' and metric == 'r2' and budget == 100")
print(scores.pivot_table("value", ["encoder", "method"], "split").round(2))

tiles = pd.concat(
    study.predictions("population", method, split="geographic_test")
    for method in ("trees", "jt", "ttt_geo")
)
# The label is people per km², so compare the ratio of predicted to observed.
tiles["ratio"] = (1 + tiles["predicted"]) / (1 + tiles["observed"])
tiles["latitude"] = 10 * (tiles["lat"] / 10).round()
ratios = tiles.pivot_table("ratio", "latitude", "method", aggfunc="median")

axes = ratios.plot(marker="o", logy=True, figsize=(6, 3.5))
axes.axhline(1, color="grey", linewidth=0.8)
axes.set(xlabel="Latitude in Africa (°)", ylabel="Predicted / observed density, median")
plt.savefig("errors_by_latitude.png", dpi=150, bbox_inches="tight")
