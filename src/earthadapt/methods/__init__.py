"""The methods that a study compares, each as a function `(settings, context) -> Predictor`.

`interface` defines those types, and `registry` lists the methods. `mean`, `trees` and `forest` are
baselines without an encoder. The others start from a checkpoint, which `networks` loads.
"""
