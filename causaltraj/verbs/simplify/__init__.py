"""A small program that stands in for the policy."""
