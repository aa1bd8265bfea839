"""From a study's YAML file to the artifacts that the workflow makes.

`loading` reads and merges the files, `schema` validates them as a `Study`, and `grid` lists its
runs, after `checks`. `recipes` says how each artifact is made, and `plan` gathers them all.
"""
