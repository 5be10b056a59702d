"""Intervals and tests that the estimators share."""
