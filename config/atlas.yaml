# Two atlas tasks, two encoders and three budgets. Every setting is in docs/settings.md.
extends: atlas_data

tasks: [ndvi_min, population]

encoders:
  small_cnn:
    kind: cnn
    input: rgb
  resnet18:
    kind: timm
    model: resnet18.a1_in1k
    revision: 491b427b45c94c7fb0e78b5474cc919aff584bbf
    stage: 1
    input: rgb
    full_scale: 255

# The baselines and the paper's methods always run: mean, trees, lp, ft, jt, ttt and ttt_geo.
methods:
  lp:
    training: {peak_rate: 3.0e-2}  # where the mean validation score levels off
  # As in the paper, at least one step is taken.
  ttt: {min_steps: 1}
  ttt_geo: {min_steps: 1}
  assimilate: {}
  ridge: {budgets: [100]}  # its control

budgets: [5, 50, 100]
seeds: [41]

training:
  epochs: 20
  warmup_epochs: 2
  peak_rate: 3.0e-3

report:
  names: {small_cnn: Small CNN, resnet18: ResNet-18}
