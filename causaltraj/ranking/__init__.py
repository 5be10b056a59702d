"""Orders over states: the causal ones and their baselines."""
