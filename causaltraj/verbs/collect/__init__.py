"""Logging randomized episodes."""
