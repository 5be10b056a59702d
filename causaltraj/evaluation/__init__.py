"""Pruning curves, exact values and comparison tests."""
