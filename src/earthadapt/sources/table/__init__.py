"""The source `table`, whose modalities are columns of the file that holds the labels.

`source` gives the recipes, `rows` writes each row as a tile of one pixel, and `field_data` reads
the published sets of field labels as such tables.
"""
