"""Archives: zip files of a site's rasters, indexed by sensor, date and band."""
