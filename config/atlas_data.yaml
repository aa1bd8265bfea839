# The atlas layers with four proxy tasks.
# On its own this study runs the baselines; extend it to add encoders. See docs/atlas.md.
extends: atlas_layers
description: >-
  These are proxy tasks on global layers at about 7 km a pixel. They are not the tasks of
  MMEarth-Bench, and their scores cannot be compared with the paper's.

tasks:
  ndvi_min:
    source: atlas
    kind: pixel_regression
    description: >-
      Minimum NDVI of each land pixel. This task was chosen after seeing Africa's scores, so it
      checks that test-time training works and is no evidence of how often it helps.
    label:
      raster: atlas:ndvi_min
      resampling: average
      within: &on_land {modality: land_cover, classes: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]}
      credit: NASA Jet Propulsion Laboratory, BESS-JPL
  population:
    source: atlas
    kind: tile_regression
    description: log10(1 + people in listed settlements per km² of land).
    label:
      raster: atlas:population
      summary: density
      within: *on_land
      log: true
      credit: GeoNames (geonames.org), CC BY 4.0
  dense_vegetation:
    source: atlas
    kind: tile_regression
    description: Share of a tile's land with a mean microwave vegetation optical depth above 0.526.
    label:
      raster: atlas:dense_vegetation
      resampling: nearest
      within: *on_land
      credit: ESA CCI Soil Moisture (TU Wien), from AMSR-E, 2002 to 2011
  cci:
    source: atlas
    kind: multilabel
    description: Which land-cover classes take up at least 1% of a tile.
    label:
      raster: atlas:cci_land_cover
      min_cover: 0.01
      credit: ESA CCI Land Cover 2010 (UCLouvain), aggregated by TU Wien
      classes:
        10: rainfed cropland
        11: herbaceous cropland
        20: irrigated cropland
        30: mosaic mostly cropland
        40: mosaic mostly natural vegetation
        50: broadleaved evergreen trees
        60: broadleaved deciduous trees
        62: open broadleaved deciduous trees
        100: mosaic mostly trees and shrubs
        110: mosaic mostly herbaceous
        120: shrubland
        130: grassland
        150: sparse vegetation
        160: flooded trees
        180: flooded shrubs or herbs
        200: bare areas

splits:
  hold_out: Africa

seeds: [41]

report:
  names:
    ndvi_min: Minimum NDVI
    population: Population density
    dense_vegetation: Dense vegetation
    cci: Land-cover classes
    rgb: RGB image
