"""Write data/steps.csv: part of the example log, with other names and no propensities."""

import causaltraj as ct

steps = ct.read_log("data/frozen-lake").steps.query("episode < 200")
table = steps.assign(was_random=~steps["followed_policy"]).rename(columns={"state": "obs_id"})
table[["episode", "step", "obs_id", "was_random", "reward"]].to_csv("data/steps.csv", index=False)
