"""Changes to what a policy sees or does, and where they apply."""
