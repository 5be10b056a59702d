"""All that steps an environment: policies, abstractions, forks and workers."""
