"""Tests and intervals over plain arrays."""
