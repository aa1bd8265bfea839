# Where the methods beyond the paper were developed. No tile of Africa is in any split.
extends: atlas_full

methods: [forest, jt, assimilate]
seeds: [41]

splits:
  hold_out: South America
  leave_out: Africa
