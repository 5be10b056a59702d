"""Learning in which moments the policy is needed."""
