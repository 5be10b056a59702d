"""Wrappers that randomize and log inside the user's own loop."""
