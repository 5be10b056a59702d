"""The columns of a steps table."""

REQUIRED = ("episode", "step", "state", "followed_policy", "propensity", "reward")
OPTIONAL = ("action", "policy_action", "terminated", "truncated")
FORK_COLUMNS = ("fork", "forked", "fork_probability", "fork_weight")


POSE_COLUMNS = ("x", "y", "direction")
STEP_FEATURES = "features"
