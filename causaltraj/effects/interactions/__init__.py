"""Decisions that matter together, from a log alone: pairs of states, and causal graphs."""
