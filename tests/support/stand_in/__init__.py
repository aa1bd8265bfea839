"""A loopback stand-in for Earth Engine, which evaluates expression graphs over small rasters."""
