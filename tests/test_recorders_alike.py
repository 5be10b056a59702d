"""`VectorRecorder` against `Recorder`, and both against a run that nobody records."""

import threading
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import causaltraj as ct
from causaltraj.core import caches, limits
from tests.helpers import Counter, Turns

NO_COINS = {"design": "step", "mutation_rate": 1e-12, "seed": 0}
RECORDERS = [
    (ct.Recorder, lambda make: make()),
    (ct.VectorRecorder, lambda make: SyncVectorEnv([make] * 2)),
]
pytestmark = pytest.mark.filterwarnings("ignore:.*kept apart")


def vec_env():
    return pytest.importorskip("stable_baselines3.common.vec_env")


def episodes_of(folder, columns=("state", "reward", "action", "terminated", "truncated")):
    steps = ct.read_log(folder).steps
    return sorted(own[list(columns)].values.tolist() for _, own in steps.groupby("episode"))


class Ledge(Counter):
    """Its seed decides when it ends. The last observation has no state, and nothing legal."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.length = int(self.np_random.integers(1, 9))
        return 0, self._info()

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward, terminated, truncated, self._info()

    def _info(self):
        left = self.length - self.time
        return {"left": left, "action_mask": np.array([1, 1, 0], np.int8) * (left > 0)}


class ByEnvAndInfo:
    def key(self, observation, env, info):
        assert info["left"] > 0
        return observation, int(info["left"]), env.unwrapped.length


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("is_by_mask", [False, True])
def test_a_loop_that_resets_gives_the_episodes_of_a_recorder(tmp_path, kind, is_by_mask):
    options = {**NO_COINS, "abstraction": ByEnvAndInfo, "action_mask": True}
    with ct.Recorder(Ledge(), tmp_path / "one", **options) as env:
        for seed in range(30):
            env.reset(seed=seed)
            any(env.step(1)[2] for _ in range(4))
    copies = kind([Ledge] * 3, autoreset_mode=AutoresetMode.DISABLED)
    with ct.VectorRecorder(copies, tmp_path / "many", **options) as envs:
        envs.reset(seed=0)
        seeds, ages = [0, 1, 2], np.zeros(3, int)
        while len(seeds) < 60:
            ages += 1
            is_over = envs.step([1, 1, 1])[2] | (ages == 4)
            if is_over.any():
                is_over |= not is_by_mask
                own = [len(seeds) + int(n) for n in is_over.cumsum() - 1]
                envs.reset(seed=own, options={"reset_mask": is_over} if is_by_mask else None)
                seeds += [seed for seed, over in zip(own, is_over, strict=True) if over]
                ages[is_over] = 0
    one, many = (ct.read_log(tmp_path / name) for name in ("one", "many"))
    assert list(many.episodes["seed"][:50]) == list(range(50))
    ends = many.steps.groupby("episode").tail(1)
    assert (ends["terminated"] != ends["truncated"]).all() and ends["truncated"].sum() > 10
    columns = ["episode", "step", "state", "reward"] + ["terminated", "truncated"] * is_by_mask
    ours = many.steps.query("episode < 30")[columns]
    shared = one.steps[columns].merge(ours, how="left" if is_by_mask else "inner", indicator=True)
    assert len(shared) == len(ours) and (shared["_merge"] == "both").all()


def test_one_copy_is_logged_as_by_a_recorder_also_after_close(tmp_path):
    make = partial(gym.make, "FrozenLake-v1")
    one = ct.Recorder(make(), tmp_path / "one", **NO_COINS)
    many = ct.VectorRecorder(SyncVectorEnv([make]), tmp_path / "many", **NO_COINS)
    for seed in range(6):
        one.reset(seed=seed), many.reset(seed=seed)
        for _ in range(3):
            *_, ended, _, info = one.step(1)
            infos = many.step([1])[4]
            assert all(infos[key][0] == info[key] for key in ("state", "propensity", "action"))
            if ended:
                break
        one.close(), many.close()
    one, many = (ct.read_log(tmp_path / name) for name in ("one", "many"))
    pd.testing.assert_frame_equal(one.steps, many.steps)
    pd.testing.assert_frame_equal(one.episodes, many.episodes)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("make", [Ledge, Turns])
def test_defaults_keep_to_masks_and_an_empty_last_one_is_not_read(tmp_path, mode, make):
    copies = SyncVectorEnv([make] * 4, autoreset_mode=mode)
    with ct.VectorRecorder(copies, tmp_path, action_mask=True, mutation_rate=0.7, seed=0) as envs:
        seen, _ = envs.reset(seed=0)
        for _ in range(60):
            seen, *_ = envs.step(seen % (2 if make is Ledge else 3))
    steps = ct.read_log(tmp_path).steps
    assert (steps["action"] != (2 if make is Ledge else (steps["step"] + 2) % 3)).all()
    assert (steps["action"] != steps["policy_action"]).any()


class Lanes:
    """As a GPU simulator is: no `VectorEnv`, and it resets in the step that ends an episode."""

    single_observation_space = gym.spaces.Discrete(10**6)
    single_action_space = gym.spaces.Discrete(2)
    device = "cpu"

    def __init__(self, lengths, kind=np.asarray):
        self.num_envs, self.lengths, self.kind = len(lengths), np.array(lengths), kind

    def reset(self, seed=None, options=None):
        self.time = np.zeros(self.num_envs, int)
        return self.kind(self.time), {}

    def step(self, actions):
        assert type(actions) is type(self.kind(self.time))
        ended = self.time + 1 == self.lengths
        self.time = np.where(ended, 0, self.time + 1)
        flags = self.kind(ended), self.kind(ended & False)
        return self.kind(self.time), 1.0 * actions.reshape(-1, 1), *flags, {}

    def close(self):
        pass


@pytest.mark.slow
def test_a_simulator_of_tensors_is_recorded_as_one_of_arrays(tmp_path):
    torch = pytest.importorskip("torch")
    for name, kind in {"arrays": np.asarray, "tensors": torch.as_tensor}.items():
        with ct.VectorRecorder(Lanes([2, 3], kind), tmp_path / name, seed=0) as envs:
            envs.reset()
            for _ in range(60):
                _, rewards, *_, infos = envs.step(kind([1, 1]))
                assert (rewards[:, 0] == infos["action"]).all() and envs.device == "cpu"
    episodes = episodes_of(tmp_path / "tensors")
    assert episodes == episodes_of(tmp_path / "arrays")
    assert sorted(map(len, episodes)) == [2] * 30 + [3] * 20


@pytest.mark.slow
def test_envpool_plays_on_as_it_would_alone(tmp_path):
    envpool = pytest.importorskip("envpool")
    make = partial(envpool.make_gymnasium, "CartPole-v1", num_envs=3, seed=1)
    bare = make()
    with ct.VectorRecorder(make(), tmp_path, **NO_COINS) as envs:
        assert np.array_equal(bare.reset()[0], envs.reset()[0])
        paid = 0
        for step in range(50):
            if step == 4:
                assert np.array_equal(bare.reset(np.array([1]))[0], envs.reset(np.array([1]))[0])
            theirs, ours = (own.step(np.ones(3, int)) for own in (bare, envs))
            assert np.array_equal(theirs[0], ours[0])
            paid += (theirs[4]["elapsed_step"] > 0).sum()
    log = ct.read_log(tmp_path)
    assert len(log.steps) == paid and abs(log.settings["bin_edges"][0][0]) < 0.2


def test_an_endless_copy_holds_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROWS_PER_CHUNK", 1000)
    envs = ct.VectorRecorder(Lanes([-1, *[2] * 5, *[10] * 5]), tmp_path, seed=0)
    envs.reset()
    for _ in range(1000):
        envs.step(np.ones(11, int))
    # As a kill would leave it: all that began by some moment, so five short for each long one.
    lengths = ct.read_log(tmp_path).steps.groupby("episode").size().value_counts()
    assert set(lengths.index) == {2, 10} and lengths[10] > 350
    assert abs(lengths[2] - 5 * lengths[10]) <= 5
    envs.close()
    lengths = ct.read_log(tmp_path).steps.groupby("episode").size().value_counts()
    assert lengths.to_dict() == {2: 2500, 10: 500, 1000: 1}


def test_an_endless_copy_holds_up_none_that_the_loop_resets(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROWS_PER_CHUNK", 300)
    with ct.VectorRecorder(Lanes([-1, -1]), tmp_path, seed=0) as envs:
        envs.reset()
        for _ in range(200):
            envs.step([1, 1])
            envs.reset(options={"reset_mask": np.array([False, True])})
        assert ct.read_log(tmp_path).n_episodes == 150


def test_a_copy_with_very_many_states_keeps_its_coins_and_widens_no_table(monkeypatch):
    monkeypatch.setattr(caches, "MAX_KEYS", 32)
    tables, rng = caches.LaneTables(), np.random.default_rng(0)
    for _ in range(2):
        plain = [{}, {}]
        for step in range(300):
            keys, draws = rng.integers([200, 5]) + 1, rng.random(2)
            found = tables.setdefault(np.arange(2), np.full(2, step), keys, draws)
            assert list(found) == list(map(dict.setdefault, plain, keys, draws))
    assert tables._cells.shape == (2, 64)


def test_a_few_early_ends_are_not_logged_ahead_of_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "ROWS_PER_CHUNK", 100)
    envs = ct.VectorRecorder(Lanes([2, *[50] * 9]), tmp_path, seed=0)
    envs.reset()
    for _ in range(49):
        envs.step(np.ones(10, int))
    assert ct.read_log(tmp_path).n_episodes <= 1
    envs.close()


class Noisy(gym.Env):
    """It draws from its own generator, its class's and the global one, and a seed changes two."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), float)
    action_space = gym.spaces.Discrete(2)
    shared = np.random.default_rng(0)

    def __init__(self):
        self.rng = np.random.default_rng(1)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
            np.random.seed(seed)  # noqa: NPY002
        self.time = 0
        return self._seen(), {}

    def step(self, action):
        self.time += 1
        return self._seen(), 3.0 * self.time, self.time == 3, False, {}

    def _seen(self):
        return 100 + np.array([self.rng.random(), self.shared.random(), np.random.random()])  # noqa: NPY002


def normalized(make=Noisy):
    monitored = gym.wrappers.RecordEpisodeStatistics(make())
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(monitored))


def less_the_last():
    """The wrapper's memory lies in a closure."""
    seen = [0]
    return gym.wrappers.TransformObservation(
        Noisy(), lambda o: seen.append(o) or o - seen[-2], None
    )


def vector_normalized():
    wrappers = gym.wrappers.vector
    return wrappers.NormalizeReward(wrappers.NormalizeObservation(SyncVectorEnv([Noisy] * 2)))


def sb3_normalized():
    envs = vec_env().VecNormalize(vec_env().DummyVecEnv([Noisy] * 2))
    envs.seed(7)
    return envs


@pytest.mark.parametrize(
    "make",
    [
        normalized,
        lambda: gym.wrappers.ClipReward(normalized(), 0, 1),
        lambda: SyncVectorEnv([normalized] * 2),
        less_the_last,
        vector_normalized,
        pytest.param(lambda: AsyncVectorEnv([normalized] * 2), marks=pytest.mark.slow),
        pytest.param(sb3_normalized, marks=[pytest.mark.sb3, pytest.mark.slow]),
    ],
)
def test_the_run_is_unchanged_and_the_rewards_are_the_true_ones(tmp_path, make):
    def run(is_recorded):
        np.random.seed(0)  # noqa: NPY002
        Noisy.shared = np.random.default_rng(0)
        env = make()
        is_vector = hasattr(env, "num_envs")
        if is_recorded:
            env = (ct.VectorRecorder if is_vector else ct.Recorder)(env, tmp_path, **NO_COINS)
        found = []
        for _ in range(4):
            env.reset()
            found += [env.step(np.ones(2, int) if is_vector else 1)[:2] for _ in range(3)]
        env.close()
        return [*found, Noisy.shared.random(), np.random.random()]  # noqa: NPY002

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot be copied")
        np.testing.assert_equal(run(True), run(False))
    steps = ct.read_log(tmp_path).steps
    assert np.allclose(steps["reward"], 3 * (steps["step"] + 1)) and len(steps) in (12, 24)


def test_a_generator_that_was_seeded_before_wrapping_runs_on(tmp_path):
    bare, inner = gym.make("CartPole-v1"), gym.make("CartPole-v1")
    bare.reset(seed=3), inner.reset(seed=3)
    with ct.Recorder(inner, tmp_path) as env:
        assert np.array_equal(env.reset()[0], bare.reset()[0])


@pytest.mark.parametrize("recorder, batched", RECORDERS)
def test_bins_come_from_a_twin_or_else_from_the_space(tmp_path, recorder, batched):
    class Locked(Noisy):
        observation_space = gym.spaces.Box(100, 104, (3,), float)

        def __init__(self):
            super().__init__()
            self.lock = threading.Lock()

    def edges(make):
        with recorder(batched(make), tmp_path / make.__name__, abstraction="bins:2") as env:
            env.reset()
        return np.ravel(ct.read_log(tmp_path / make.__name__).settings["bin_edges"])

    assert edges(Noisy) == pytest.approx([100.5] * 3, abs=0.15)
    with pytest.warns(ct.CausalTrajWarning, match="cannot be copied"):
        assert list(edges(Locked)) == [102] * 3


@pytest.mark.parametrize("recorder, batched", RECORDERS)
def test_names_are_stored_and_counted(tmp_path, recorder, batched):
    env = batched(Noisy)
    for wrong in ({"feature_names": ["a"]}, {"action_names": ["a"]}):
        with pytest.raises(ct.InputError, match="names"):
            recorder(env, tmp_path, **wrong)
    names = {"feature_names": ["a", "b", "c"], "action_names": ["stay", "go"]}
    with recorder(env, tmp_path, default_action="go", **names) as env:
        env.reset()
    settings = ct.read_log(tmp_path).settings
    assert {name: settings[name] for name in names} == names
    assert settings["default_action"] == 1 and settings["bin_names"] == ["a", "b", "c"]


def test_nested_observations_and_nan_are_taken_alike(tmp_path):
    def nested():
        space = gym.spaces.Tuple([Counter.observation_space, gym.spaces.Box(0, 9, (1,), float)])
        parts = lambda time: {"own": (time, np.array([np.nan if time == 2 else time], float))}  # noqa: E731
        return gym.wrappers.TransformObservation(Counter(), parts, gym.spaces.Dict(own=space))

    for recorder, batched in RECORDERS:
        env = recorder(
            batched(nested), tmp_path / recorder.__name__, abstraction="exact", **NO_COINS
        )
        with pytest.warns(ct.CausalTrajWarning, match="NaN"), env:
            env.reset()
            for _ in range(5):
                env.step(1 if recorder is ct.Recorder else [1, 1])
    assert episodes_of(tmp_path / "VectorRecorder") == 2 * episodes_of(tmp_path / "Recorder")
