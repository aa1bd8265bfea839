"""The source `release`: the files that MMEarth-Bench's authors released.

`settings` describes them, `source` plans their download, and `importing` writes a tile store.
"""
