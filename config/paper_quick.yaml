# The first step: the smallest released task, and two encoders that need no extra and no login.
# Its runs are the paper study's own, which reuses them.
extends: paper

tasks: [soil_nitrogen]
encoders: [ConvNeXtV2A, MPMAE]
methods: [lp, ft, jt, ttt, ttt_geo]
seeds: [41]
