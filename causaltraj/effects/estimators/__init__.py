"""One estimator a file. Each turns a log and options into a `Fit`."""
