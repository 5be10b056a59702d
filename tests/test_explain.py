from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from benchmarks.cases import LAVA, OWN_AGENT, TablePolicy, balance_pole, toy_case
from tests.helpers import Chain, Counter, Road, Unseeded, zero

QUIET = {"progress": False}


def action_values(env_id, actions, horizon):
    """[steps left, states, actions] by dynamic programming, and the model's outcomes."""
    model = gym.make(env_id).unwrapped.P
    values = np.zeros((horizon + 1, len(model), len(model[0])))
    for left in range(1, horizon + 1):
        onward = values[left - 1][np.arange(len(model)), actions]
        values[left] = backed_up(model, onward)
    return values, model


def backed_up(model, onward):
    return np.array(
        [
            [
                sum(p * (r + onward[s] * (not end)) for p, s, r, end in outcomes)
                for outcomes in by_action.values()
            ]
            for by_action in model.values()
        ]
    )


@pytest.mark.parametrize("tolerance", [3.0, 12.0])
def test_taxi_is_exact(tolerance):
    actions = toy_case("Taxi-v4").policy.actions
    values, model = action_values("Taxi-v4", actions, 40)
    found = ct.explain(
        "Taxi-v4", TablePolicy(actions), episode_seed=3, tolerance=tolerance, max_steps=40, **QUIET
    )
    for row in found.to_frame().itertuples():
        state, left = int(row.observation), 40 - row.step
        own = values[left, state]
        assert (
            row.effect == row.ci_low == row.ci_high == pytest.approx(own[row.action] - own.mean())
        )
        assert own[row.best_action] == own.max()

        def after_random(count, left=left, state=state):
            onward = values[left - count][np.arange(500), actions]
            for _ in range(count):
                onward = backed_up(model, onward).mean(axis=1)
            return onward[state]

        assert row.margin == next(
            n for n in range(17) if own[row.action] - after_random(n + 1) > tolerance - 1e-9
        )


def test_intervals_cover_on_slippery_ice(lake):
    values, _ = action_values(lake.env, lake.policy.actions, 30)
    options = {"max_steps": 30, "budget": 25_000, **QUIET}
    table = pd.concat(
        ct.explain(lake.env, lake.policy, episode_seed=n, seed=n, **options).to_frame()
        for n in range(8)
    )
    table = table.dropna(subset="effect")
    own = values[30 - table["step"], table["observation"].astype(int)]
    truth = own[np.arange(len(own)), table["action"]] - own.mean(axis=1)
    assert (
        len(table) > 100
        and ((table["ci_low"] <= truth) & (truth <= table["ci_high"])).mean() > 0.93
    )
    assert np.corrcoef(truth, table["effect"])[0, 1] > 0.4


class Cliff(Counter):
    """Action 0 at step 6 forfeits the prize at the end. One episode in five has an odd start."""

    steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset, self.is_lost = 50 * (self.np_random.random() < 0.2), False
        return self.offset, {}

    def step(self, action):
        Cliff.steps += 1
        self.is_lost |= self.time == 6 and action == 0
        self.time += 1
        done = self.time == self.length
        return self.offset + self.time, float(done and not self.is_lost), done, False, {}


def test_the_worst_episode_is_picked_and_its_deciding_step_named_within_the_budget(tmp_path):
    found = ct.explain(
        Cliff, lambda o: int(o != 56), env_kwargs={"length": 40}, budget=4000, **QUIET
    )
    table = found.to_frame()
    assert Cliff.steps <= 4000 and table["reward"].sum() == 0
    assert found.lost_step == 6 and table["best_action"][6] in (1, 2)
    assert table["effect"].isna().any() and "not measured" in found.notes[-1]
    for suffix in ("csv", "parquet", "json"):
        found.save(tmp_path / f"steps.{suffix}")
        loaded = ct.Explanation.load(tmp_path / f"steps.{suffix}")
        pd.testing.assert_frame_equal(loaded.to_frame(), table)
    assert loaded.lost_step == 6 and loaded.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize(("env", "policy"), [("CartPole-v1", balance_pole), (LAVA, OWN_AGENT)])
def test_snapshots_give_what_replays_do(env, policy, monkeypatch):
    options = {"episode_seed": 1, "max_steps": 14, "budget": 30_000, **QUIET}
    quick = ct.explain(env, policy, **options)
    monkeypatch.setattr("causaltraj.verbs.explain.episodes.may_snapshot", lambda env: False)
    slow = ct.explain(env, policy, **options)
    assert "snapshots" in str(quick.notes) and "replays" in str(slow.notes)
    assert quick.to_frame()["effect"].equals(slow.to_frame()["effect"])


def test_workers_change_nothing(lake):
    one, two = (ct.explain(lake.env, lake.policy, budget=8000, workers=n, **QUIET) for n in (1, 2))
    pd.testing.assert_frame_equal(one.to_frame(), two.to_frame())


def test_an_environment_that_does_not_repeat_is_refused():
    class Drifting(Unseeded):
        def step(self, action):
            _, *rest = super().step(action)
            return int(np.random.default_rng().integers(100)), *rest

    with pytest.raises(ct.InputError, match="cannot be reproduced"):
        ct.explain(Drifting, lambda _: 0, budget=2000, **QUIET)


def test_forks_that_outlast_the_episode_are_played_to_their_end():
    found = ct.explain(lambda: Road(150, -100), lambda _: 0, budget=4000, episode_seed=0, **QUIET)
    assert found.to_frame()["effect"][0] == pytest.approx((1 - (14.9 - 100)) / 2)
    assert found.lost_step is None


@pytest.mark.parametrize(
    "hold",
    [lambda seed: [np.random.default_rng(seed)], lambda seed: gym.spaces.Discrete(2, seed=seed)],
)
def test_a_generator_anywhere_in_the_environment_gives_no_hindsight(hold):
    class Bet(Counter):
        def reset(self, *, seed=None, options=None):
            self.held = hold(seed)
            return super().reset(seed=seed)

        def step(self, action):
            draw = self.held[0].integers(2) if isinstance(self.held, list) else self.held.sample()
            return 1, float(draw == action), True, False, {}

    row = (
        ct.explain(lambda: Bet(gym.spaces.Discrete(2)), lambda _: 0, budget=3000, **QUIET)
        .to_frame()
        .iloc[0]
    )
    assert row["replicates"] > 100 and abs(row["effect"]) < 0.15  # Hindsight gives a half.


def test_effects_are_discounted():
    def pay(env, step, action):
        env.first = action if step == 0 else env.first
        return 8 * (step == 3 and env.first == 0)

    found = ct.explain(partial(Chain, 4, pay), zero, discount=0.5, budget=2000, **QUIET)
    assert found.to_frame()["effect"][0] == 8 * 0.5**3 / 2


@pytest.mark.parametrize(("tolerance", "margin"), [(1.25, 2), (2.25, 4)])
def test_sampled_margins_find_the_known_value(tolerance, margin):
    """Each random action loses a half, whatever the noise."""
    env = partial(Chain, 8, lambda env, step, action: 1 - action)
    found = ct.explain(env, zero, tolerance=tolerance, episode_seed=0, budget=40_000, **QUIET)
    margins = list(found.to_frame()["margin"])
    assert "estimated from" in str(found.notes)
    assert margins == [margin] * (8 - margin) + [16] * margin
