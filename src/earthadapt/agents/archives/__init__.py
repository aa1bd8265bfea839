"""Archives: a site's rasters, indexed by time and sensor."""
