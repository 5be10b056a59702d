"""Checks of the assumptions behind the estimates."""
