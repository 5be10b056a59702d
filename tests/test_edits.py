"""What `debug` mends with edits for whole episodes, and what it refuses to hand back."""

import math
import runpy
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from tests.helpers import Chain, quarter_of, zero

QUIET = {"progress": False}
DAYS = [{"day": day, "level": np.float32([level])} for day in range(7) for level in (-1, 0.1, 0.8)]


class Week(gym.Env):
    """Pays for an action near `wanted(observation)`."""

    observation_space = gym.spaces.Dict(
        day=gym.spaces.Discrete(7), level=gym.spaces.Box(-2, 2, (1,))
    )

    def __init__(self, action_space, wanted):
        self.action_space = action_space
        self.wanted = wanted

    def look(self):
        self.seen = {"day": self.day % 7, "level": np.float32(self.np_random.uniform(-1, 1, 1))}
        return self.seen

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day = 0
        return self.look(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = -float(np.abs(np.subtract(action, self.wanted(self.seen))).sum())
        self.day += 1
        return self.look(), reward, self.day == 7, False, {}


# The actions, the best policy, the faulty one, and words of the edit.
FAULTS = {
    "order": (
        gym.spaces.MultiDiscrete([4, 4]),
        lambda seen: np.array([1, 1 + (seen["day"] == 5)]),
        lambda seen: np.array([1, 1]),
        "When day = 5, add 1 to action[1].",
    ),
    "sensor": (
        gym.spaces.Discrete(100),
        lambda seen: int(50 + 20 * seen["level"][0]),
        lambda seen: int(np.clip(56 + 20 * seen["level"][0], 0, 99)),
        "from level[0] before the policy sees it",
    ),
    "gain": (
        gym.spaces.Box(-2, 2, (2,)),
        lambda seen: 0.7 * np.float32([1, -1]) * (-1) ** seen["day"],
        lambda seen: np.float32([1, -1]) * (-1) ** seen["day"],
        "multiply every part of the action by 0.",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow
def test_a_fault_is_mended_said_saved_and_exported(name, tmp_path):
    space, wanted, policy, words = FAULTS[name]
    faults = ct.debug(partial(Week, space, wanted), policy, budget=60_000, **QUIET)
    rows = faults.to_frame().query("confirmed")
    assert len(rows) <= 2 and any(words in change for change in rows["change"])
    assert rows["gain_alone"].max() > 0
    faults.save(tmp_path / "faults.csv")
    faults.export(tmp_path / "patch.py")
    assert "import causaltraj" not in (tmp_path / "patch.py").read_text()
    exported = runpy.run_path(str(tmp_path / "patch.py"))["patch"](policy)
    mended = ct.PatchedPolicy(policy, tmp_path / "faults.csv")
    misses = [
        sum(np.abs(np.subtract(p(s), wanted(s))).sum() for s in DAYS) for p in (policy, mended)
    ]
    assert misses[1] < 0.2 * misses[0]
    assert all(np.array_equal(exported(seen), mended(seen)) for seen in DAYS)
    assert DAYS[0]["level"][0] == -1  # The caller's observation is never edited.


@pytest.mark.slow
def test_an_amount_in_the_table_takes_effect_or_is_refused(tmp_path):
    space, wanted, policy, _ = FAULTS["order"]
    ct.debug(partial(Week, space, wanted), policy, budget=30_000, **QUIET).save(tmp_path / "f.csv")
    table = pd.read_csv(tmp_path / "f.csv").query("confirmed")
    assert list(ct.PatchedPolicy(policy, table.assign(amount=2))(DAYS[15])) == [1, 3]
    for column, value in (("amount", 0.5), ("target", "action[7]"), ("edit", "explode")):
        with pytest.raises(ct.InputError, match=f"'{column}'"):
            ct.Faults.load(table.assign(**{column: value}))


def test_a_gain_with_more_failures_is_a_trade_off(tmp_path):
    def pay(env, step, action):
        return action * (step == 1) + env.np_random.normal(0, 0.1)

    def ending(observation, reward, terminated, truncated, info):
        return "crashed" if info["is_bold"] and reward > 0.1 else "fine"

    class Bold(Chain):
        def step(self, action):
            self.is_bold = action == 1 if self.time == 1 else self.time and self.is_bold
            return *super().step(action)[:4], {"is_bold": self.is_bold}

    options = {"ending": ending, "failures": ["crashed"], "budget": 20_000, **QUIET}
    faults = ct.debug(partial(Bold, 3, pay), zero, **options)
    row = faults.to_frame().query("trade_off").iloc[0]
    assert not faults.to_frame()["confirmed"].any() and "trade-off" in " ".join(faults.notes)
    assert row["gain"] == pytest.approx(1) and row["failed_change"] == pytest.approx(0.16, abs=0.08)
    assert [ct.PatchedPolicy(zero, faults, trade_offs=t)(1) for t in (False, True)] == [0, 1]


def test_the_last_measurement_vetoes():
    def pay(env, step, action):
        return action * (step == 1) * (-5 if quarter_of(env.np_random_seed) == 3 else 1)

    faults = ct.debug(partial(Chain, 3, pay), zero, budget=6000, **QUIET)
    assert faults.to_frame()["stage"][0] == "vetoed" and ct.PatchedPolicy(zero, faults)(1) == 0
    assert faults.return_after == faults.return_before


def test_a_delayed_and_hidden_fault_is_found():
    def pay(env, step, action):
        env.first = action if step == 0 else env.first
        return 10 * env.first * (step == 9)

    faults = ct.debug(partial(Chain, 10, pay), zero, budget=20_000, **QUIET)
    assert faults.to_frame().query("confirmed")[["state", "gain"]].values.tolist() == [["0", 10]]


def test_an_open_candidate_leaves_missable_infinite_and_names_a_budget():
    env = partial(
        Chain, 600, lambda env, step, action: action * (step % 2) * env.np_random.random()
    )
    faults = ct.debug(env, zero, abstraction=lambda step: step % 2, budget=15_000, **QUIET)
    assert not faults.to_frame()["confirmed"].any() and faults.missable == math.inf
    assert "would settle it" in " ".join(faults.notes)


def test_copies_of_one_episode_confirm_nothing():
    env = partial(Chain, 3, lambda env, step, action: action * env.np_random.normal())
    faults = ct.debug(env, zero, env_seed=0, budget=6000, **QUIET)
    assert len(faults.to_frame()) and not faults.to_frame()["confirmed"].any()
    assert "counts once" in " ".join(faults.notes) and faults.missable == math.inf
