"""Users' own recordings, checked and turned into logs."""
