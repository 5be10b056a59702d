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


@pytest.mark.slow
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


@pytest.mark.slow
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
@pytest.mark.slow
def test_snapshots_give_what_replays_do(env, policy, monkeypatch):
    options = {"episode_seed": 1, "max_steps": 14, "budget": 30_000, **QUIET}
    quick = ct.explain(env, policy, **options)
    monkeypatch.setattr("causaltraj.verbs.explain.episodes.may_snapshot", lambda env: False)
    slow = ct.explain(env, policy, **options)
    assert "a snapshot" in str(quick.notes) and "a replay" in str(slow.notes)
    assert quick.to_frame()["effect"].equals(slow.to_frame()["effect"])


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(("tolerance", "margin"), [(1.25, 2), (2.25, 4)])
def test_sampled_margins_find_the_known_value(tolerance, margin):
    """Each random action loses a half, whatever the noise."""
    env = partial(Chain, 8, lambda env, step, action: 1 - action)
    found = ct.explain(env, zero, tolerance=tolerance, episode_seed=0, budget=40_000, **QUIET)
    margins = list(found.to_frame()["margin"])
    assert "estimated from" in str(found.notes)
    truth = [margin] * (8 - margin) + [16] * margin
    assert all(
        min(true, margin) - 1 <= own <= true for own, true in zip(margins, truth, strict=True)
    )
    assert margin in margins and margins[-1] == 16


@pytest.mark.slow
def test_margins_are_paired_and_err_low():
    env = partial(Chain, 6, lambda env, step, action: (action == 0) + env.np_random.normal(0, 5))
    found = ct.explain(env, zero, tolerance=1.3, episode_seed=1, budget=60_000, **QUIET)
    margins = found.to_frame()["margin"][:4].dropna()
    assert len(margins) and margins.between(1, 2).all()


class Hill(Chain):
    """Five pushes in a row before step 20 win the prize, so no single step matters."""

    def __init__(self, noise=0.0):
        super().__init__(30, None)
        self.noise = noise

    def step(self, action):
        if not self.time:
            self.pushes = self.has_won = 0
        self.pushes = (self.pushes + 1) * action
        self.has_won |= self.pushes >= 5 and self.time < 20
        self.time += 1
        reward = self.noise and self.np_random.normal(0, self.noise)
        return (
            self.time,
            reward + 10.0 * (self.time == 30 and self.has_won),
            self.time == 30,
            False,
            {},
        )


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0, 0.2])
def test_a_run_rescues_what_no_single_step_can(noise, tmp_path):
    found = ct.explain(
        partial(Hill, noise), zero, episode_seed=0, tolerance=1, budget=60_000, **QUIET
    )
    rescue = found.rescue
    table = found.to_frame()
    assert found.lost[0] <= 15 <= found.lost[1] and found.lost[1] - found.lost[0] < 4
    assert rescue.action == 1 and rescue.length >= 5 and rescue.step <= 15
    assert rescue.ci_low <= 10 + 1e-9 <= rescue.ci_high + 2e-9 and rescue.ci_low > 8
    assert table["effect"].abs().max() < 1e-9 and table["margin"][found.lost[0] :].isna().all()
    found.save(tmp_path / "steps.csv")
    loaded = ct.Explanation.load(tmp_path / "steps.csv")
    assert (loaded.lost, loaded.rescue) == (found.lost, rescue)


def test_a_reference_rescues_what_no_held_action_can():
    def pay(env, step, action):
        env.is_right = (not step or env.is_right) and action == step % 2
        return 10 * (step == 9 and env.is_right)

    explain = partial(ct.explain, partial(Chain, 10, pay), zero, tolerance=1, budget=8000, **QUIET)
    assert explain().rescue is None
    found = explain(reference=lambda step: step % 2)
    assert (found.rescue.action, found.rescue.gain, found.lost) == ("reference", 10, (1, 1))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_rare_risk_is_not_called_exact_and_its_gain_is_not_confirmed(seed):
    def pay(env, step, action):
        return 0 if step != 2 else 1 if not action else -100 if env.np_random.random() < 0.05 else 2

    found = ct.explain(partial(Chain, 4, pay), zero, seed=seed, budget=12_000, **QUIET)
    assert found.rescue is None and found.lost is None and "are exact" not in str(found.notes)


@pytest.mark.slow
def test_a_rescue_that_fresh_forks_do_not_bear_out_is_not_named():
    def pay(env, step, action):
        return 0 if step != 2 else action * env.np_random.normal(0, 5)

    runs = (
        ct.explain(partial(Chain, 4, pay), zero, seed=seed, tolerance=0.01, budget=3000, **QUIET)
        for seed in range(20)
    )
    assert sum(found.rescue is not None for found in runs) <= 2


def test_equal_returns_print_no_stand_in_for_zero():
    env = partial(Chain, 3, lambda env, step, action: 0 * env.np_random.random())
    printed = str(ct.explain(env, zero, budget=3000, **QUIET))
    assert "a return that is higher." in printed and "e-" not in printed


def test_luck_that_was_drawn_at_the_reset_is_called_hindsight():
    def pay(env, step, action):
        return (step == 1) * (action == env.np_random_seed % 2)

    found = ct.explain(partial(Chain, 3, pay), zero, episode_seed=1, budget=2000, **QUIET)
    assert found.lost == (1, 1) and "hidden state" in str(found)


class Chaos(Counter):
    """Only the very actions of the episode lead to the fall."""

    def __init__(self):
        super().__init__(gym.spaces.Box(-1, 1, (1,)), 8)

    def step(self, action):
        self.is_moved = (self.time and self.is_moved) or action[0] != 0.5
        self.time += 1
        return self.time, 10.0 * (self.time == 8 and self.is_moved), self.time == 8, False, {}


def test_what_a_placebo_does_as_well_is_no_rescue():
    found = ct.explain(Chaos, lambda _: [0.5], episode_seed=0, budget=10_000, **QUIET)
    assert found.rescue is None and "Any nudge helps" in str(found)
    assert not (found.to_frame()["best_gain"] > 0).any()


def test_a_loop_is_said_first_and_is_lost_on_entry():
    def policy(state):
        return 0 if state in (36, 29) else 2 if state in (17, 35) else 1

    found = ct.explain("CliffWalking-v1", policy, max_steps=40, budget=40_000, **QUIET)
    assert found.notes[1].startswith("The episode ends in a loop: from step 6 on")
    assert found.lost[0] in (6, 7) and found.rescue.step <= found.lost[1]
    assert found.to_frame()["situation"][0] == "row 3, column 0"


def test_a_snapshot_that_holds_only_in_its_own_copy_is_not_used():
    def make():
        drawn = []

        class Randomized(gym.Wrapper):
            def reset(self, *, seed=None, options=None):
                drawn[:] = [seed]
                return super().reset(seed=seed)

            def step(self, action):
                seen, _, *rest = super().step(action)
                return seen, sum(drawn), *rest

        return Randomized(gym.make("CartPole-v1", max_episode_steps=8))

    found = ct.explain(make, balance_pole, episode_seed=3, budget=3000, **QUIET)
    assert "a replay" in str(found.notes)


@pytest.mark.slow
def test_the_outlooks_ranges_on_slippery_ice_hold_the_exact_values():
    model = gym.make("FrozenLake-v1").unwrapped.P
    best = [np.zeros(16)]
    for _ in range(100):
        best.append(backed_up(model, best[-1]).max(axis=1))
    actions = backed_up(model, best[-1]).argmax(axis=1)
    own = action_values("FrozenLake-v1", actions, 100)[0][:, np.arange(16), actions]
    tables = (
        ct.explain("FrozenLake-v1", actions, budget=30_000, seed=seed, **QUIET).to_frame()
        for seed in range(3)
    )
    table = pd.concat(tables).dropna(subset="outlook")
    where = 100 - table["step"], table["observation"].astype(int)
    misses = (table["outlook_high"] < own[where]) | (table["outlook_low"] > np.array(best)[where])
    assert len(table) > 20 and misses.mean() <= 0.05
    assert table[["outlook_low", "outlook_high"]].stack().between(0, 1).all()


@pytest.mark.slow
def test_no_loss_is_dated_by_the_luck_of_a_few_forks():
    """Nothing is settled before the last step, where a coin decides."""
    env = partial(Chain, 12, lambda env, step, action: step == 11 and env.np_random.random() < 0.5)
    runs = [ct.explain(env, zero, budget=6000, seed=seed, **QUIET) for seed in range(8)]
    assert {found.lost[1] for found in runs if found.lost} == {11}


class Gamble(Chain):
    """Action 1 at the first step pays 1, or costs 9 once in five. `drawer(seed)` gives its luck."""

    def __init__(self, drawer):
        super().__init__(2, lambda env, step, action: action * (not step) * env.win())
        self.drawer = drawer

    def reset(self, *, seed=None, options=None):
        self.draw = self.drawer(seed)
        return super().reset(seed=seed)

    def win(self):
        return -9 if self.draw() < 0.2 else 1


def in_a_closure(seed):
    rng = np.random.default_rng(seed)
    return lambda: rng.random()


def by_torch(seed):
    torch = pytest.importorskip("torch")
    return partial(torch.rand, 1, generator=torch.Generator().manual_seed(seed))


def by_global_torch(seed):
    torch = pytest.importorskip("torch")
    torch.manual_seed(seed)
    return partial(torch.rand, 1)


def in_an_inner_env(seed):
    inner = Chain(1, None)
    gym.Env.reset(inner, seed=seed)
    return lambda: inner.np_random.random()


@pytest.mark.parametrize(
    "drawer",
    [
        in_a_closure,
        in_an_inner_env,
        pytest.param(by_global_torch, marks=pytest.mark.sb3),
        lambda seed: np.random.default_rng(seed).random,
        pytest.param(by_torch, marks=pytest.mark.sb3),
    ],
)
def test_noise_is_renewed_wherever_its_generator_is_held(drawer):
    found = ct.explain(partial(Gamble, drawer), zero, episode_seed=0, budget=4000, **QUIET)
    first = found.to_frame().iloc[0]
    assert first["ci_low"] < 0.5 < first["ci_high"] and found.rescue is None
    assert "out of our sight" not in str(found.notes)


class Brake(gym.Env):
    """Only hard braking at the fifth step, or before it, can stop it, and seven times in ten."""

    observation_space = gym.spaces.Box(0, 9, (1,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.has_braked = 0, False
        return np.float32([0]), {}

    def step(self, action):
        self.has_braked |= action[0] < (-0.3 if self.time < 4 else -0.9) and self.time <= 4
        self.time += 1
        is_safe = bool(self.np_random.random() < 0.7 and self.has_braked and self.time == 8)
        return np.float32([self.time]), float(is_safe), self.time == 8, False, {"success": is_safe}


@pytest.mark.slow
def test_a_late_rescue_that_needs_luck_is_not_missed():
    runs = (
        ct.explain(Brake, lambda _: np.zeros(2), episode_seed=0, seed=seed, budget=40_000, **QUIET)
        for seed in range(8)
    )
    assert [found.lost[1] for found in runs] == [4] * 8


class OneLane(gym.vector.VectorEnv):
    """It pays a fresh normal number at each of two steps."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012
    num_envs = 1
    single_observation_space = single_action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros((1, 1), np.float32), {}

    def step(self, actions):
        self.time += 1
        is_over = np.array([self.time == 2])
        return (
            np.zeros((1, 1), np.float32),
            self.np_random.normal(size=1),
            is_over,
            ~is_over & is_over,
            {},
        )


@pytest.mark.parametrize("wrap", [lambda envs: envs, gym.wrappers.vector.RecordEpisodeStatistics])
def test_noise_is_renewed_in_a_vector_simulator_of_one_lane(wrap):
    found = ct.explain(lambda: wrap(OneLane()), lambda seen: seen, budget=3000, **QUIET)
    first = found.to_frame().iloc[0]
    assert found.final_return < -1.5 < -0.7 < first["policy_outlook"] < 0.7
    assert "out of our sight" not in str(found.notes)


def test_a_simulator_that_we_do_not_know_is_not_called_exact():
    found = ct.explain(partial(Gamble, lambda seed: lambda: seed % 5), zero, budget=2000, **QUIET)
    assert "out of our sight" in str(found.notes) and "are exact" not in str(found.notes)
