"""The source `rasters`: tiles from local files, downloads and the atlas.

Reading goes from `files` (one file) through `description` (bands, no data, angles) and `warping`
(resampling) to `layers` (a modality). `grid_tiles` and `point_tiles` are the jobs that write tile
stores from layers, and `extraction` cuts tiles for `predict`. `source` gives the recipes.
"""
