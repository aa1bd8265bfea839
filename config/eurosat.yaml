# Real Sentinel-2 chips at 10 m. Seven regions of Europe are each held out in turn.
# The settings were chosen with eurosat_dev. See docs/results.md.
description: >-
  Land use in Sentinel-2 chips of 640 m across Europe. Each of seven regions is predicted by models
  that learnt from none of its chips. This is not a task of MMEarth-Bench.

sources:
  eurosat:
    kind: chips
    tile_size: 64
    resolution: 10
    bands: [red, green, blue]
    credit: Modified Copernicus Sentinel-2 data
    modalities:
      terrain: {columns: [elevation, slope]}
      climate: {columns: [humidity, soil_moisture, temperature]}
      ndvi: {columns: ndvi}
      settlement: {columns: [log_night_lights, log_population]}

tasks:
  land_use:
    source: eurosat
    description: Ten classes of land use, on every third Sentinel-2 chip of EuroSAT.
    points: {kind: eurosat}

splits:
  hold_out:
    Iberia: [Spain, Portugal]
    Britain and Ireland: [United Kingdom, Ireland]
    Nordic and Baltic: [Denmark, Norway, Sweden, Finland, Iceland, Estonia, Latvia, Lithuania]
    South-east: [Greece, Cyprus, Bulgaria, Romania]
    Italy: Italy
    France: France
    Central-east: [Poland, Czechia, Slovakia, Hungary]

encoders:
  small_cnn:
    kind: cnn
    input: image
    strides: [2, 2, 2, 2]
  # Fine-tuning and adapting it would take hours on a CPU.
  resnet18:
    kind: timm
    model: resnet18.a1_in1k
    revision: 491b427b45c94c7fb0e78b5474cc919aff584bbf
    input: image
    full_scale: 255
    methods: [lp]

methods:
  ridge: {}
  lp:
    training: {peak_rate: 3.0e-2}
  # As in the paper: batches of 8, and validation chooses from 1 to 5 steps of 0.01.
  ttt: {min_steps: 1}
  ttt_geo: {min_steps: 1}
  ttt_smooth: {min_steps: 1}
  jt_smooth: {kind: ttt_smooth, max_steps: 0}  # its control
  tent: {}
  assimilate: {}

budgets: [100]
seeds: [41, 42, 43]

training:
  epochs: 14
  warmup_epochs: 1
  peak_rate: 3.0e-3

comparisons:
  batching: {methods: [ttt_geo], baseline: ttt}
  without_labels: {methods: [ttt_smooth, jt_smooth, tent], baseline: jt}
  smoothing: {methods: [ttt_smooth], baseline: jt_smooth}

local_labels:
  counts: [10, 30, 100]
  methods: [jt, assimilate]  # refitting the trees for their control would take over half an hour

bootstrap: {block_degrees: 1}

report:
  development: [Iberia, Britain and Ireland, Nordic and Baltic, South-east]
  names:
    land_use: Land use
    small_cnn: Small CNN
    resnet18: ResNet-18
    jt_smooth: Smoothing alone
