"""Decisions that matter together: the verb, and its tests on fresh episodes."""
