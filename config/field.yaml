# Real field labels with real Sentinel pixels. Each region is held out in turn. See docs/tables.md.
description: >-
  Field labels with the Sentinel pixels under them. Each score pools the regions, and each region is
  predicted by models that did not learn from it. These are not the tasks of MMEarth-Bench.

sources:
  western_us:
    kind: table
    modalities:
      Sentinel2:
        columns: [B2, B3, B4, B5, B6, B7, B8, B8A, B11, B12, NDVI, month]
        steps: 3
        credit: Copernicus Sentinel data
      Sentinel1: {columns: [VV, VH], steps: 3, units: dB, credit: Copernicus Sentinel data}
      weather: {columns: [temperature, precipitation], steps: 3, credit: ECMWF ERA5}
      terrain: {columns: [elevation_1, slope_1], names: [elevation, slope], credit: NASA SRTM}
      land_cover: {columns: dynamic_world_3, categorical: true, credit: Dynamic World}
  africa:
    kind: table
    modalities:
      Sentinel2:
        columns: [B2, B3, B4, B5, B6, B7, B8, B11, B12, NDVI]
        steps: 2
        credit: Copernicus Sentinel data
      deviations: {columns: [bcdev, edev, sdev], steps: 2}
      indices: {columns: [LAI, MNDWI], steps: 2}
      rain: {columns: rain, steps: 2}
      terrain: {columns: slope, credit: NASA SRTM}

tasks:
  fuel_moisture:
    source: western_us
    description: Live fuel moisture at 153 places in three regions of the western US.
    points: {kind: fuel_moisture}
  cropland:
    source: africa
    description: Whether a polygon is cropland, on 400 polygons from each of eight regions of Africa.
    points: {kind: cropland, rows_a_region: 400}

# As in the paper, the encoders read one optical modality, and the others are reconstructed.
encoders:
  scratch:
    kind: mlp
    inputs: [Sentinel2]
    training: {epochs: 20, warmup_epochs: 2, peak_rate: 3.0e-3}
  presto:
    kind: presto
    inputs: [Sentinel2]
    months: [4, 10]  # the middles of cropland's half years; fuel_moisture has its own
    location: false
    training: {epochs: 5, warmup_epochs: 1, peak_rate: 1.0e-3}

methods:
  forest: {most_seeds: 1}
  ridge: {}
  lp:
    training: {epochs: 20, peak_rate: 1.0e-2}
  ttt: {min_steps: 1, batch_size: 32}
  ttt_geo: {min_steps: 1, batch_size: 32, tasks: [fuel_moisture]}  # most polygons have no position
  assimilate: {}

budgets: [100]
seeds: [41, 42, 43]

local_labels:
  counts: [10, 30, 100]
  methods: [jt, trees]
  most_seeds: 1

report:
  names: {fuel_moisture: Live fuel moisture, cropland: Cropland, scratch: Small MLP, presto: Presto}
