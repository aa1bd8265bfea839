"""The source `dataset`: published data sets of labelled image chips.

`catalogue` describes them, and `source` plans their jobs. `fetching` downloads a data set, a reader
(`ftw`, `geobench`, `sen1floods11` or `torchgeo_readers`) lists its chips, and `importing` writes
the tile store.
"""
