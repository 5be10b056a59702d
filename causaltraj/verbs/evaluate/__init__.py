"""How well a policy does, how it fails, and whether it is worse than a baseline."""
