"""The contents of a sweep's output directory."""
