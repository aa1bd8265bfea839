# Every atlas task, with seeds enough to test adaptation. It takes up to an hour on two CPU cores.
extends: atlas

tasks: [ndvi_min, population, dense_vegetation, cci]

encoders:
  # It reads what the trees read.
  small_cnn_all:
    kind: cnn
    input: rgb
    further_inputs: [elevation, land_cover, climate_zone, biome, precipitation, temperature]
    methods: [ft_all]

# jt, ttt_geo and assimilate get every seed. The others would more than double the time.
methods:
  lp: &few {most_seeds: 1}
  ft: *few
  ttt: *few
  ttt_input: *few
  fused: *few
  ft_all: {<<: *few, kind: ft, encoders: [small_cnn_all]}

budgets: [100]
seeds: [41, 42, 43, 44, 45]  # with fewer, no corrected test of adaptation can reach 0.05

local_labels:
  counts: [10, 30, 100]
  methods: [ft, trees]

splits:
  tune_on: Oceania  # no model trains on it

report:
  group_by: biome
  names:
    small_cnn_all: Small CNN, all layers
    ft_all: Fine-tuning, all layers as inputs

comparisons:
  batching: {methods: [ttt_geo], baseline: ttt}
  variants: {methods: [ttt_input], baseline: jt}
  fusion: {methods: [fused], baseline: trees}
