# MMEarth-Bench in full, under the authors' protocol. See docs/paper.md and docs/fidelity.md.
description: >-
  MMEarth-Bench's released tiles, splits and encoders, under the authors' protocol as read from
  their code.

sources:
  release:
    kind: release  # add `folder` to use files that you have already

tasks:
  biomass:
    source: release
    id: biomass
    description: Aboveground biomass in Mg/ha, at the pixels under GEDI shots.
  soil_nitrogen:
    source: release
    id: soil_nitrogen
    description: Nitrogen in the top 5 cm of soil, in g/kg.
  soil_organic_carbon:
    source: release
    id: soil_organic_carbon
    description: Organic carbon in the top 5 cm of soil, in g/kg.
  soil_pH:
    source: release
    id: soil_pH
    description: pH in water of the top 5 cm of soil.
  species:
    source: release
    id: species
    description: Which of 100 mammals have the tile in their range.

splits:
  prescribed: true

encoders:
  ConvNeXtV2A: {kind: convnextv2, twin_of: ConvNeXtV2AMM}
  ScaleMAE: {kind: scale_mae, full_scale: tile}
  DINOv3Web: &dinov3
    {kind: dinov3, pretraining: web, full_scale: tile, fixed_attention_biases: true, bfloat16_periods: true}
  DINOv3Sat: {<<: *dinov3, pretraining: satellite}
  SatlasNet: {kind: satlas, rgb_full_scale: 255}  # saturates above 2.55% reflectance
  MPMAE: {kind: mpmae}
  TerraMind: {kind: terramind, rgb_offset: 1000}  # an offset that the tiles do not have
  CopernicusFM: {kind: copernicus_fm}
  Galileo: {kind: galileo, fallback_scaling: true, fills_in_cover_mean: true}
  ConvNeXtV2AMM: {kind: convnextv2_mm}
  TerraMindS2: {kind: terramind, sentinel2_only: true, twin_of: TerraMind, methods: [lp, ft]}
  CopernicusFMS2: {kind: copernicus_fm, sentinel2_only: true, twin_of: CopernicusFM, methods: [lp, ft]}
  GalileoS2:
    {kind: galileo, sentinel2_only: true, fallback_scaling: true, without_ndvi: true, twin_of: Galileo, methods: [lp, ft]}

# Beside these, mean, trees, lp, ft and jt run as they are.
methods:
  ttt: {min_steps: 1}
  ttt_geo: {min_steps: 1}
  no_Sentinel2: &ablation
    {kind: ttt, min_steps: 1, encoders: [CopernicusFM, DINOv3Sat], seeds: 42, without: Sentinel2}
  no_Sentinel1: {<<: *ablation, without: Sentinel1}
  no_ASTER_GDEM: {<<: *ablation, without: ASTER_GDEM}
  no_ETH_GCH: {<<: *ablation, without: ETH_GCH}
  no_DynamicWorld: {<<: *ablation, without: DynamicWorld}
  no_ESA_WorldCover: {<<: *ablation, without: ESA_WorldCover}
  no_precipitation: {<<: *ablation, without: precipitation}
  no_temperature: {<<: *ablation, without: temperature}
  no_geolocation: {<<: *ablation, without: geolocation_encoding}
  no_month: {<<: *ablation, without: month_encoding}
  no_biome: {<<: *ablation, without: biome}
  no_ecoregion: {<<: *ablation, without: ecoregion}

budgets: [5, 50, 100]
seeds: [41, 42, 43]

training:
  standardise_labels: false

examples:
  modalities: [Sentinel2, ESA_WorldCover]
  bands: {Sentinel2: [B4, B3, B2]}

report:
  names:
    biomass: Biomass
    soil_nitrogen: Soil nitrogen
    soil_organic_carbon: Soil organic carbon
    soil_pH: Soil pH
    species: Species
  authors_reconstruction: true
  ties_by_name: true
  residual_boxes: true
  residual_seeds: [42]
  label_bins:
    biomass: {random_test: [0, 200, 400, 600], geographic_test: [0, 200, 400, 600]}
    soil_nitrogen: {random_test: [0, 10, 20, 30], geographic_test: [0, 5, 10, 20]}
    soil_organic_carbon: {random_test: [0, 200, 400, 600], geographic_test: [0, 100, 200, 300]}
    soil_pH: {random_test: [3, 4, 5, 8], geographic_test: [3, 5, 7, 9]}
  # After fine-tuning with all labels, best first, from the authors' README.
  published_ranking:
    random_test:
      all: [CopernicusFM, TerraMind, MPMAE, SatlasNet, DINOv3Sat, DINOv3Web, ConvNeXtV2A, ScaleMAE]
      biomass: [MPMAE, CopernicusFM, TerraMind, DINOv3Sat, SatlasNet, DINOv3Web, ScaleMAE, ConvNeXtV2A]
      soil_nitrogen: [TerraMind, CopernicusFM, MPMAE, DINOv3Sat, DINOv3Web, SatlasNet, ConvNeXtV2A, ScaleMAE]
      soil_organic_carbon: [CopernicusFM, MPMAE, TerraMind, SatlasNet, ConvNeXtV2A, DINOv3Web, ScaleMAE, DINOv3Sat]
      soil_pH: [TerraMind, CopernicusFM, MPMAE, DINOv3Web, DINOv3Sat, SatlasNet, ScaleMAE, ConvNeXtV2A]
      species: [CopernicusFM, TerraMind, MPMAE, SatlasNet, DINOv3Sat, DINOv3Web, ScaleMAE, ConvNeXtV2A]
    geographic_test:
      all: [CopernicusFM, MPMAE, TerraMind, SatlasNet, DINOv3Sat, DINOv3Web, ConvNeXtV2A, ScaleMAE]
      biomass: [MPMAE, TerraMind, CopernicusFM, DINOv3Sat, SatlasNet, DINOv3Web, ConvNeXtV2A, ScaleMAE]
      soil_nitrogen: [DINOv3Sat, CopernicusFM, MPMAE, TerraMind, DINOv3Web, ConvNeXtV2A, SatlasNet, ScaleMAE]
      soil_organic_carbon: [CopernicusFM, MPMAE, SatlasNet, TerraMind, ConvNeXtV2A, DINOv3Web, ScaleMAE, DINOv3Sat]
      soil_pH: [TerraMind, SatlasNet, MPMAE, DINOv3Web, DINOv3Sat, CopernicusFM, ConvNeXtV2A, ScaleMAE]
      species: [CopernicusFM, TerraMind, MPMAE, DINOv3Sat, DINOv3Web, SatlasNet, ScaleMAE, ConvNeXtV2A]

machine:
  parallel_runs: 1  # on one machine, runs would otherwise crowd its GPU
  workers: 4
