"""The columns of a steps table."""

REQUIRED = ("episode", "step", "state", "followed_policy", "propensity", "reward")
OPTIONAL = ("action", "policy_action", "terminated", "truncated")
FORK_COLUMNS = ("fork", "forked", "fork_probability", "fork_weight")


POSE_COLUMNS = ("x", "y", "direction")
STEP_FEATURES = "features"
ACTION_PROBABILITY = "action_probability"
LEARNED_FROM = "learned_from"  # the episode taught the rules, and counts toward no effect
LOGGED_PROPENSITY = "logged_propensity"  # beside that flag
