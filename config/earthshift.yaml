# EarthShift's 11 tasks (arXiv:2605.29330), with adaptation besides. See docs/shifts.md and docs/fidelity.md.
extends: earthshift_data
description: >-
  EarthShift's tasks and protocol as read from its code, with the departures on the fidelity page.
  Learning rates are not swept. RESISC45 and DeepGlobe are for non-commercial use only.

shifts:
  to_ucmerced: {kind: scale, tasks: resisc45, test_on: ucmerced, split: train}
  to_resisc45: {kind: scale, tasks: ucmerced, test_on: resisc45, split: random_test}
  season_b: {kind: temporal, tasks: ftw_season, test_on: ftw_season_b}
  south_africa_season_b: {kind: temporal, tasks: ftw_south_africa_season, test_on: ftw_south_africa_season_b}
  another_year: {kind: temporal, tasks: ftw_germany_year, test_on: ftw_germany_test}
  denmark: {kind: geographic, tasks: ftw_germany_denmark, test_on: ftw_denmark}
  cambodia: {kind: geographic, tasks: ftw_germany_cambodia, test_on: ftw_cambodia}
  red_edge:
    kind: sensor
    tasks: eurosat
    bands: {image: {B02: B05}}
  bigearthnet_radar:
    kind: sensor
    tasks: bigearthnet
    metric: f1_micro
    rescale: true
    bands:
      image: &radar {B02: VV, B03: VV, B04: VV, B05: VV, B06: VH, B07: VH, B08: VH, B8A: VH, B11: VH, B12: VH}
  sen1floods11_radar:
    kind: sensor
    tasks: sen1floods11
    rescale: true
    bands:
      image: {<<: *radar, B01: VV, B09: VH, B10: VH}
  to_dfc2022:
    kind: source
    tasks: deepglobe
    test_on: dfc2022
    classes:
      Urban fabric: urban
      Forests: forest
      Water: water
      Open spaces with little or no vegetation: barren

encoders:
  DOFA: {kind: dofa}
  CROMA: {kind: croma}
  Clay: {kind: clay, resolution: 1}  # EarthShift tells it 1 m on every task
  Prithvi: {kind: prithvi}
  TerraMind: {kind: terramind_image}
  TerraFM: {kind: terrafm}
  Galileo: {kind: galileo_image}
  DINOv3Sat: {kind: dinov3_image, pretraining: satellite}
  CLIP: {kind: clip}
  ResNet50: {kind: resnet50, publisher: torchvision}
  ViTB: {kind: vit_b, publisher: torchvision}
  ResNet50Random: {kind: resnet50, pretrained: false}
  ViTBRandom: {kind: vit_b, pretrained: false}

# EarthShift's frozen regime is lp, and its full one ft. Four of the data sets have no positions for ttt_geo.
methods:
  lp:
    training: {peak_rate: 1.0e-3}
  ttt_geo: null

budgets: [100]
seeds: [41, 42, 43, 44, 45]

training:
  epochs: 50  # the segmentation tasks take 100
  warmup_epochs: 20
  peak_rate: 1.0e-4
  floor_rate: 0
  weight_decay: 0
  keep: last
  head_norm: false

machine:
  parallel_runs: 1  # on one machine, runs would otherwise crowd its GPU
  workers: 4
  checkpoints: drop

report:
  names:
    resisc45: RESISC45
    ucmerced: UC Merced
    ftw_season: Fields, by season
    ftw_south_africa_season: Fields in South Africa, by season
    ftw_germany_year: Fields in Germany, by year
    ftw_germany_denmark: Fields, Germany to Denmark
    ftw_germany_cambodia: Fields, Germany to Cambodia
    eurosat: EuroSAT
    bigearthnet: BigEarthNet
    sen1floods11: Sen1Floods11
    deepglobe: DeepGlobe
    to_ucmerced: To UC Merced
    to_resisc45: To RESISC45
    season_b: Second season
    south_africa_season_b: Second season in South Africa
    another_year: Another year
    denmark: Denmark
    cambodia: Cambodia
    red_edge: Red edge
    bigearthnet_radar: Radar on BigEarthNet
    sen1floods11_radar: Radar on Sen1Floods11
    to_dfc2022: To DFC2022
