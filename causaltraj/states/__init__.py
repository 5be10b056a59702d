"""From observations to states and features."""
