# earthshift with its learning rates swept, as EarthShift's are. It trains three times as many networks.
# EarthShift's own grid is unconfirmed, so these rates are ours.
extends: earthshift
description: >-
  EarthShift's tasks and protocol as read from its code, with the departures on the fidelity page.
  Learning rates are chosen on validation tiles. RESISC45 and DeepGlobe are for non-commercial use only.

methods:
  lp:
    sweep: {training: {peak_rate: [1.0e-4, 1.0e-3, 1.0e-2]}}
  ft: &fine_tuning
    sweep: {training: {peak_rate: [1.0e-5, 1.0e-4, 1.0e-3]}}
  jt: *fine_tuning
