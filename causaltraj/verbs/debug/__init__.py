"""Finding faults, and confirming each on fresh episodes."""
