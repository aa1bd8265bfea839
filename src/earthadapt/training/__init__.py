"""Training with Lightning: each job turns a tile store and its splits into a checkpoint.

Start at fit.py, which holds the jobs of `ft` and `jt`; probe.py holds that of `lp`. module.py has
the optimiser's step, validation and resuming, and data.py the data loaders.
"""
