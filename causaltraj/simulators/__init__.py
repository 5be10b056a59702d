"""Making, stepping and forking users' simulators, and reading their signals."""
