"""Coverage and width on logs that mislead simple intervals."""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

import causaltraj as ct

ESTIMATORS = ("ipw", "aipw", "regression", "markov")
# The default arm's reward and the true effect. The policy's reward is standard normal.
WORLDS = {
    "rare disaster": (lambda rng, n: rng.normal(size=n) - 1000 * (rng.random(n) < 0.01), 10),
    "lognormal": (lambda rng, n: -rng.lognormal(0, 2, n), np.exp(2)),
    "wider spread": (lambda rng, n: rng.normal(0, 4, n), 0),
}


def one_step_log(world, seed, states=40, episodes_per_state=200):
    rng, n = np.random.default_rng(seed), states * episodes_per_state
    followed = rng.random(n) < 0.8
    reward = np.where(followed, rng.normal(size=n), WORLDS[world][0](rng, n))
    table = pd.DataFrame({"episode": np.arange(n), "step": 0, "state": np.arange(n) % states})
    return ct.convert(
        table.assign(followed_policy=followed, propensity=0.8, reward=reward, terminated=True)
    )


def coverage(world, estimator, logs, **sizes):
    """The share of intervals that cover, and of logs with a clear finding."""
    covered, found = [], []
    for seed in range(logs):
        table = ct.estimate(
            one_step_log(world, seed, **sizes), estimator=estimator, resamples=400, progress=False
        ).to_frame()
        covered += list(
            (table["ci_low"] <= WORLDS[world][1]) & (WORLDS[world][1] <= table["ci_high"])
        )
        found.append(table["clear"].any())
    return np.mean(covered), np.mean(found)


def few_long_episodes(seed, person_spread=0, episodes=40, length=200):
    """Whether the interval covers an immediate effect of 0.2, and its width over statsmodels'."""
    rng, n = np.random.default_rng(seed), episodes * length
    (episode, step), followed = np.divmod(np.arange(n), length), rng.random(n) < 0.6
    reward = 0.2 * followed + rng.normal(0, 3, n) + rng.normal(0, person_spread, episodes)[episode]
    table = pd.DataFrame({"episode": episode, "step": step, "state": "s", "reward": reward})
    table = table.assign(followed_policy=followed, propensity=0.6)
    fit = smf.ols("reward ~ followed_policy", table).fit(
        cov_type="cluster", cov_kwds={"groups": episode}
    )
    row = ct.estimate(table, discount=0, seed=seed).to_frame().iloc[0]
    width = (row["ci_high"] - row["ci_low"]) / np.ptp(fit.conf_int().to_numpy()[1])
    return row["ci_low"] <= 0.2 <= row["ci_high"], width


def main():
    for world in WORLDS:
        for states, logs in ((40, 20), (1, 200)):
            found = {e: coverage(world, e, logs, states=states) for e in ESTIMATORS}
            cells = (f"{e} {covered:.0%} ({clear:.0%})" for e, (covered, clear) in found.items())
            print(
                f"{world}, {states} states: coverage (logs with a clear finding):",
                *cells,
                flush=True,
            )
    for spread in (0, 2):
        covered, width = np.mean([few_long_episodes(seed, spread) for seed in range(300)], axis=0)
        print(
            f"40 episodes of 200 steps, spread {spread}: coverage {covered:.1%}, width {width:.2f}"
        )


if __name__ == "__main__":
    main()
