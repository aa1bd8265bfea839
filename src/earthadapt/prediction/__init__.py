"""`earthadapt predict`: applying a finished run at new points, or over an area.

`runs` chooses the run and loads it as a `model.Model`, and `schema` checks new layers against it.
`points` then writes a table. A map goes through `area` (its pixel grid), `maps` (the loop over
chunks), `sliding` (one chunk), and then `map_files`, `preview` and `class_areas` (its outputs).
"""
