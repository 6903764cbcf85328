"""Analysis as text and JSON. No arithmetic is done here.

`inspect` and `plan` use this package and must not load Dask or Zarr, so it imports nothing by itself.
"""
