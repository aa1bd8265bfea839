"""What a mapper would write: a random forest on the pixel under each plot.

Run as `python map_script.py PLOTS.csv COLUMN IMAGE.tif OUT.tif`, with positions in the image's CRS.
"""

import sys

import numpy as np
import pandas as pd
import rasterio
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

ROWS_PER_WINDOW = 256


def forest_for(has_classes: bool) -> RandomForestClassifier | RandomForestRegressor:
    if has_classes:
        return RandomForestClassifier(200, n_jobs=-1, random_state=0)
    options = {"max_features": 1 / 3, "min_samples_leaf": 2}
    return RandomForestRegressor(200, n_jobs=-1, random_state=0, **options)


def main(plots_file: str, column: str, image_file: str, out: str) -> None:
    plots = pd.read_csv(plots_file)
    has_classes = not pd.api.types.is_numeric_dtype(plots[column])
    labels = pd.factorize(plots[column])[0] if has_classes else plots[column]
    with rasterio.open(image_file) as image:
        table = np.array(list(image.sample(plots[["x", "y"]].to_numpy())))
        model = forest_for(has_classes).fit(table, labels)
        profile = image.profile | {"count": 1, "dtype": "float32"}
        with rasterio.open(out, "w", **profile) as result:
            for top in range(0, image.height, ROWS_PER_WINDOW):
                window = (top, min(top + ROWS_PER_WINDOW, image.height)), (0, image.width)
                bands = image.read(window=window)
                values = model.predict(bands.reshape(len(bands), -1).T)
                result.write(values.reshape(bands.shape[1:]).astype("f4"), 1, window=window)


if __name__ == "__main__":
    main(*sys.argv[1:])
