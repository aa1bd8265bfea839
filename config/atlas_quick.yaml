# The default study: the part of `atlas` that two CPU cores finish in a few minutes.
extends: atlas
name: atlas  # it shares that study's folders, as any slice of it does

encoders:
  resnet18: {methods: [lp]}

# Only the linear probes and the mean label get the smaller budgets.
methods:
  trees: {budgets: [100]}
  ft: {budgets: [100]}
