# The atlas: real global layers, cut into 32 x 32 tiles of 1/15 degree pixels, with four proxy tasks.
# On its own this study runs the baselines; extend it to add encoders. See docs/atlas.md.
description: >-
  These are proxy tasks on global layers at about 7 km a pixel. They are not the tasks of
  MMEarth-Bench, and their scores cannot be compared with the paper's.

sources:
  atlas:
    kind: rasters
    grid:
      crs: EPSG:4326
      bounds: [-180, -90, 180, 90]
      resolution: 0.06666666666666667
      tile_size: 32
      centre_latitudes: [-60, 75]
    keep:
      - modality: land_cover
        classes: &land [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]
        at_least: 0.5
      - {modality: land_cover, classes: [15], below: 0.25}
    modalities:
      rgb:
        raster: atlas:blue_marble
        bands: [red, green, blue]
        resampling: nearest
        credit: NASA Earth Observatory, Blue Marble Next Generation
      elevation:
        raster: atlas:elevation
        units: m
        credit: ITU-R Recommendation P.1511-2
      land_cover:
        raster: atlas:land_cover
        credit: NASA MODIS MCD12C1 version 6, IGBP classes, 2019
        classes:
          0: water
          1: evergreen needleleaf forest
          2: evergreen broadleaf forest
          3: deciduous needleleaf forest
          4: deciduous broadleaf forest
          5: mixed forest
          6: closed shrubland
          7: open shrubland
          8: woody savanna
          9: savanna
          10: grassland
          11: wetland
          12: cropland
          13: urban
          14: cropland mosaic
          15: snow and ice
          16: barren
      climate_zone:
        raster: atlas:koppen
        credit: &rubel Köppen-Geiger climate map, Rubel et al. (2016)
        classes:
          <<: &climates {
            1: Af, 2: Am, 3: As, 4: Aw, 5: BSh, 6: BSk, 7: BWh, 8: BWk,
            9: Cfa, 10: Cfb, 11: Cfc, 12: Csa, 13: Csb, 14: Csc, 15: Cwa, 16: Cwb, 17: Cwc,
            18: Dfa, 19: Dfb, 20: Dfc, 21: Dfd, 22: Dsa, 23: Dsb, 24: Dsc, 25: Dsd,
            26: Dwa, 27: Dwb, 28: Dwc, 29: Dwd, 30: EF, 31: ET}
          32: ocean
      # The tile's commonest climate on land stands in for the paper's biome.
      biome:
        raster: atlas:koppen
        per_pixel: false
        classes: *climates
        missing: [32]
        credit: *rubel
      precipitation:
        raster: atlas:precipitation
        per_pixel: false
        bands: &months [jan, feb, mar, apr, may, jun, jul, aug, sep, oct, nov, dec]
        units: mm
        credit: ITU-R Recommendation P.837-7, from GPCC gauges over land
      temperature:
        raster: atlas:temperature
        per_pixel: false
        bands: *months
        units: K
        credit: ITU-R Recommendation P.1510-1, from ECMWF ERA-Interim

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
      within: &on_land {modality: land_cover, classes: *land}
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

# Only layers whose terms allow it are drawn, and stored in the published record.
examples:
  modalities: [rgb, land_cover]
