"""Proving a ranking: the reward that remains when the policy acts only in its top states."""
