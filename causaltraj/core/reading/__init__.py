"""Table files as people save them, read into typed columns."""
