"""The whole pipeline into one folder: `run` and `demo`."""
