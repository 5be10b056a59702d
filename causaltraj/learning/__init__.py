"""Learning where the policy is needed: the gate, and rules that summarize it."""
