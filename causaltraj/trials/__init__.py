"""Paired trials of candidates against a baseline: racing, the sequential test, and the guard."""
