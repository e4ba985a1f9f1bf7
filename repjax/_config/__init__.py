"""Parameters and their validation, the options of a run, and the names that specs use."""
