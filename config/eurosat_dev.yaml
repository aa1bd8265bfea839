# Where the settings of eurosat were chosen. No chip of its other three regions is in any split.
extends: eurosat

splits:
  hold_out: {Italy: null, France: null, Central-east: null}
  leave_out: [Italy, France, Poland, Czechia, Slovakia, Hungary]

seeds: [41]
