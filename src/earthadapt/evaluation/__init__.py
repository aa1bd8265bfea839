"""Testing the methods, and the statistics of their results.

`evaluate` runs one method and writes a per-tile record (`records`). `scoring` reads a study's
records (`results`), and writes its tables of `metrics` and `comparisons`. `conformal` derives
prediction intervals from a record, and `reconstruct` makes the report's example tiles.
"""
