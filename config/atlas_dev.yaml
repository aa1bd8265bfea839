# Where the methods beyond the paper were developed. No tile of Africa is in any split.
extends: atlas_full

methods: [forest, jt, ttt_geo, assimilate, ttt_input, fused, ft_all]
seeds: [41]

splits:
  hold_out: South America
  leave_out: Africa
