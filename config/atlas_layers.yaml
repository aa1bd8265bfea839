# The atlas: real global layers, in 32 x 32 tiles of 1/15 degree pixels. See docs/atlas.md.
# It has no task: extend it with your own points.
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
        classes: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]
        at_least: 0.5
      - {modality: land_cover, classes: [15], below: 0.25}
    expected_share: 0.22  # of the grid, for `earthadapt rehearse`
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

# Only layers whose terms allow it are drawn, and stored in the published results.
examples:
  modalities: [rgb, land_cover]
