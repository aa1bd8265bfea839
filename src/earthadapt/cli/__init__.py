"""Thin commands, and the glue that the Snakefile calls."""
