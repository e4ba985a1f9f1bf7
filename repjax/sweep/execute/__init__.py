"""The executors of work units, in this process or on Dask, with progress and signal handling."""
