"""All that steps an environment. Verbs enter through `service.Rollouts`."""
