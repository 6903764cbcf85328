"""All Dask code. Workers import this package, so it imports nothing by itself.

On the client: `local` starts processes, `fleet` talks to workers, `muster` finds them, `roster` seats devices,
`preflight` checks and plans, `passes` measures, and `recorder` stores.
On the scheduler: `hub`. On a worker: `worker` and its `session`.
"""
