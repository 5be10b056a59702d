"""What an environment shows its policy, and what is said when it breaks Gymnasium's interface."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import causaltraj as ct

BRIEF = {"episodes": 4, "progress": False}


class Clock(gym.Env):
    """It pays 1 a step. `change` rewrites what the third step returns."""

    observation_space = gym.spaces.Box(0, 99, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, change=tuple):
        self.change = change

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        result = np.float32([self.t]), 1.0, False, False, {}
        return self.change(result) if self.t == 3 else result


class ReadsSpec(gym.ObservationWrapper):
    def observation(self, observation):
        return observation / self.env.spec.max_episode_steps


class ReadsLimit(gym.ObservationWrapper):
    def observation(self, observation):
        return observation / self.env.get_wrapper_attr("_max_episode_steps")


class PaysAtTheEnd(gym.Wrapper):
    def step(self, action):
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(truncated), terminated, truncated, info


CLOCK = gym.envs.registration.EnvSpec("Clock-v0", Clock, max_episode_steps=10)
TIME_AWARE = partial(gym.wrappers.TimeAwareObservation, normalize_time=True)


def mean_return(env, policy=lambda _: 0, **options):
    return ct.evaluate(env, policy, **BRIEF | options).performance().mean_return


@pytest.mark.parametrize("max_steps", [4, 15])
@pytest.mark.parametrize("wrapper", [TIME_AWARE, ReadsSpec, ReadsLimit])
def test_max_steps_leaves_a_time_feature_alone(wrapper, max_steps):
    seen = set()

    def policy(observation):
        seen.add(round(float(observation[-1]), 3))
        return 0

    assert mean_return(CLOCK, policy, wrappers=[wrapper], max_steps=max_steps) == max_steps
    assert seen == {step / 10 for step in range(max_steps)}


def test_wrappers_see_the_end_that_max_steps_sets():
    assert mean_return(CLOCK, wrappers=[PaysAtTheEnd], max_steps=4) == 1


def limited(change):
    return gym.wrappers.TimeLimit(Clock(change), 5)


FAULTS = {
    "6 values|more than 5 values": lambda r: (*r[:2], 0.5, *r[2:]),
    "four values|fewer than 5 values": lambda r: r[:4],
    "info text, which is no dict": lambda r: (*r[:4], "text"),
    r"flag \[False False\]": lambda r: (*r[:2], np.zeros(2, bool), *r[3:]),
    "reward {'a': 1}": lambda r: (r[0], {"a": 1}, *r[2:]),
}


@pytest.mark.parametrize("make", [Clock, limited])
@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_of_step_is_named(make, words):
    with pytest.raises(ct.InputError, match=f"({words}).*step 2"):
        mean_return(partial(make, FAULTS[words]), max_steps=5)


def test_a_sixth_value_is_named_under_the_users_wrapper():
    costly = type("Costly", (Clock,), {"step": lambda self, _: (0, 1.0, 0.5, False, False, {})})
    with pytest.raises(ct.InputError, match="step returned 6 values"):
        mean_return(costly, wrappers=[PaysAtTheEnd])


def test_none_stands_for_no_info_and_no_flag():
    assert mean_return(partial(Clock, lambda r: (r[0], [2], None, None, None)), max_steps=5) == 6
    quiet = partial(Clock, lambda r: (*r[:4], None))
    assert ct.collect(quiet, lambda _: 0, max_steps=5, **BRIEF).n_episodes == 4


class Clocks(gym.vector.VectorEnv):
    num_envs = 2
    single_observation_space = Clock.observation_space
    single_action_space = Clock.action_space

    def __init__(self, start=tuple, change=tuple):
        self.start, self.change = start, change

    def reset(self, *, seed=None, options=None):
        return self.start((np.zeros((2, 1), np.float32), {}))

    def step(self, actions):
        never = np.zeros(2, bool)
        return self.change((np.zeros((2, 1), np.float32), np.ones(2), never, never, {}))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"change": lambda r: (*r, 0)}, "step returned 6 values"),
        ({"change": lambda r: r[:4]}, "four values"),
        ({"change": lambda r: (r[0], ["a", "b"], *r[2:])}, "rewards"),
        ({"change": lambda r: (*r[:4], 7)}, "no dict"),
        ({"start": lambda r: r[0]}, "reset returned one ndarray"),
    ],
)
def test_a_fault_of_a_vector_simulator_is_named(fault, words):
    with pytest.raises(ct.InputError, match=words):
        mean_return(Clocks(**fault), max_steps=5)


@pytest.mark.parametrize("infos", [None, [None, None]])
def test_a_vector_simulator_may_have_no_infos(infos):
    envs = Clocks(lambda r: (r[0], infos), lambda r: (*r[:3], [None, None], infos))
    assert mean_return(envs, max_steps=5, episodes=3) == 5


def test_only_the_users_code_is_called_theirs():
    with pytest.raises(ct.EpisodeError, match=r"^Your code raised"):
        mean_return(partial(Clock, lambda _: 1 / 0))
    with pytest.raises(ct.EpisodeError, match=r"^gymnasium raised"):
        mean_return(partial(limited, lambda _: None))


class TwoViews(Clock):
    observation_space = gym.spaces.Dict(
        rows=gym.spaces.Box(0, 99, (1, 2)), image=gym.spaces.Box(0, 255, (6, 5, 1), np.uint8)
    )

    def view(self):
        image = np.arange(30, dtype=np.uint8).reshape(6, 5, 1) + self.t
        return {"rows": np.float32([[self.t, 1]]), "image": image}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.view(), {}

    def step(self, action):
        rest = super().step(action)[1:]
        return self.view(), *rest


@pytest.mark.sb3
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("order", [None, "first", {"rows": "first", "image": "last"}])
def test_a_factorys_own_stack_is_kept(order, is_transposed):
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")

    def make():
        envs = vec_env.DummyVecEnv([TwoViews])
        envs = vec_env.VecTransposeImage(envs) if is_transposed else envs
        return vec_env.VecFrameStack(envs, 3, order)

    seen = set()

    def policy(observation):
        seen.add(str([observation[key].tolist() for key in ("rows", "image")]))
        return 0

    mean_return(make, policy, max_steps=2)
    ours, own = set(seen), make()
    seen.clear()
    for batch in (own.reset(), own.step([0])[0]):
        policy({key: part[0] for key, part in batch.items()})
    assert ours == seen
