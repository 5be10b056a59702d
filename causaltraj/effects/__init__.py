"""The causal model, the estimators, their intervals and their diagnostics."""
