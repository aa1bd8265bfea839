"""The source `rasters`: local files, downloads and the atlas."""
