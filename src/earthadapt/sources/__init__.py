"""Sources of tiles: rasters, tables, Earth Engine, published data sets and MMEarth-Bench's release.

Each implements `interface.Source`, is listed in `registry`, and plans the jobs that write a task's
tile store.
"""
