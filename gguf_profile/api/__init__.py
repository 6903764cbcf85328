"""The public functions and `Run`. They run in the user's process, and load Dask and Zarr only when needed."""
