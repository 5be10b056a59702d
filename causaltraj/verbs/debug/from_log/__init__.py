"""`debug` with no simulator: faults from a log alone."""
