"""The tile store, and everything that divides or reads it.

A source writes a store (`writer`), `split_jobs` divides its rows into `splits` and `folds`, and
methods read them in batches (`store`, `subset`). `shifts` adds further test sets.
"""
