"""Charts, maps and frames."""
