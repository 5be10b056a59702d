"""Effects from sums per state, for large logs and for logs of a policy that samples."""
