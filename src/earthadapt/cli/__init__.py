"""The `earthadapt` command line. `app` registers the commands.

`earthadapt --help` imports every module that defines a command, so those import NumPy, pandas,
rasterio and the like only inside functions.
"""
