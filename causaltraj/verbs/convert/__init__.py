"""Users' own recordings as logs, and rules that are learned from a log alone."""
