"""Dask: starting and joining a cluster, finding its workers, and watching them.

`client_side`, `scheduler_side` and `worker_side` run where their names say. Workers import this package, so it imports
nothing by itself.
"""
