"""Patches and programs as files that run without this package."""
