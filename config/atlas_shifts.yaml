# Three kinds of shift on the atlas, and whether adaptation helps under each. See docs/shifts.md.
extends: atlas

tasks: [ndvi_min, population, cci]
methods: [lp, ft, jt, ttt_geo]
budgets: [100]

# Africa, which `atlas` holds out, is the geographic shift.
shifts:
  coarse:
    kind: scale
    description: The random test's images at a quarter of the resolution, about 30 km a pixel.
    coarsen: {rgb: 4}
  no_blue:
    kind: sensor
    description: >-
      The random test's images from a sensor without a blue band. Green stands in for it, at the
      mean and deviation of blue.
    bands: {rgb: {blue: green}}
    rescale: true

report:
  names: {coarse: Coarser pixels, no_blue: No blue band}
