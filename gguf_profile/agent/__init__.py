"""What a worker does for a run. It knows nothing of Dask."""
