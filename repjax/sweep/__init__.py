"""Parameter sweeps: read a spec, run its cells and write `results.nc`."""
