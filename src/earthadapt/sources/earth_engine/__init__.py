"""The source `earth_engine`: tiles and labels from Google Earth Engine.

`source` plans the jobs. `biomass` samples GEDI's points, `fetching` caches each tile in a file
(`tile_files`), and `assembly` writes the ledger and the tile store. `layers` builds a tile's
expressions, and `service` sends all requests.
"""
