"""A recorder's bins. They depend on the environment alone, so that its logs can be joined."""

import copy
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from scipy import special

from causaltraj.core.batches import Tensors, as_array, as_arrays, rows_of
from causaltraj.core.errors import warn
from causaltraj.logs.settings import SystemSettings
from causaltraj.recording.twins import twin_of
from causaltraj.rollout.pilots.bins import with_fitted_bins
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.simulator import Simulator
from causaltraj.rollout.system import Interface, System, env_facts
from causaltraj.simulators.making import EnvMaker
from causaltraj.simulators.vectors import adapted, autoreset_mode, is_vector
from causaltraj.states.abstractions import Bins, continuous_names, split_continuous
from causaltraj.tasks.names import observation_names

PILOT_STEPS = 200
MAX_PILOT_ROWS = 5000
NO_BOUND = 1e30  # Some spaces give the largest float for it.
NO_TWIN = (
    "The environment cannot be copied and played at random, and a pilot on your own would change "
    "your run. So the bins divide the observation space's bounds evenly, or a standard normal "
    "where it has none. "
    'For better states, name an abstraction, or record with design="step" and convert with rules.'
)


def fitted_bins(env: Any, single: Any, interface: Interface, settings: SystemSettings) -> Bins:
    """On random play in a twin of `env`. `single` is that, or stands for one of its lanes."""
    bins = cast(Bins, interface.abstraction)
    seen = None
    # If the fault is not the twin's alone, the user's own loop will meet it.
    with twin_of(env) as twin, suppress(Exception):
        if twin is not None and not is_vector(twin):
            return _from_episodes(twin, interface, settings)
        seen = None if twin is None else _random_play(twin, interface)
    names = observation_names(single) or continuous_names(example_of(single.observation_space))
    if seen is not None:
        return bins.fit([split_continuous(observation)[0] for observation in seen], names)
    warn(NO_TWIN)
    shares = np.arange(1, bins.argument) / bins.argument
    ends = (split_continuous(_bound(single.observation_space, end))[0] for end in ("low", "high"))
    edges = [_even_edges(low, high, shares).tolist() for low, high in zip(*ends, strict=True)]
    return replace(bins, edges=edges, names=names)


def example_of(space: Any) -> Any:
    """The space's own generator is the user's."""
    return copy.deepcopy(space).sample()


def _bound(space: Any, end: str) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {name: _bound(part, end) for name, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_bound(part, end) for part in space)
    return getattr(space, end, 0)


def _even_edges(low: float, high: float, shares: Any) -> Any:
    if high - low < NO_BOUND:
        return low + (high - low) * shares
    if low > -NO_BOUND:
        return low + special.ndtri((1 + shares) / 2)
    return high + special.ndtri(shares / 2) if high < NO_BOUND else special.ndtri(shares)


class _KeptOpen(gym.Wrapper[Any, Any, Any, Any]):
    def close(self) -> None:
        pass


def _from_episodes(env: Any, interface: Interface, settings: SystemSettings) -> Bins:
    system = System(
        **vars(interface),
        make_env=EnvMaker(partial(_KeptOpen, env), {}, ()),
        policy=None,
        settings=replace(settings, fast_path=False, feature_names=None),
        **env_facts(env, settings.max_steps, shows_scores=False),
    )
    with closing(Rollouts(Simulator(system.without_policy()))) as pilot:
        return cast(Bins, with_fitted_bins(pilot, 0, mutation_rate=1).abstraction)


def _random_play(envs: Any, interface: Interface) -> list[Any]:
    """Some of the observations. The engine would refuse a simulator that normalizes them."""
    is_sb3 = hasattr(type(envs), "env_method")
    count = envs.num_envs if is_sb3 else adapted(envs).count
    if is_sb3:
        envs.seed(0)
        observations = envs.reset()
    else:
        observations = (envs.reset() if hasattr(envs, "async_reset") else envs.reset(seed=0))[0]
    tensors = Tensors()
    tensors.note(observations)
    needs_resets = not is_sb3 and autoreset_mode(envs) is AutoresetMode.DISABLED
    rng = np.random.default_rng(0)
    space = interface.default.space
    seen = []
    for _ in range(PILOT_STEPS):
        lanes = rng.permutation(count)[: MAX_PILOT_ROWS // PILOT_STEPS]
        seen += rows_of(as_arrays(observations), lanes)
        actions = space.uniform(rng.random((count, len(space.low))))
        observations, _, *flags, _ = envs.step(tensors.restored(actions))
        if needs_resets and (ended := np.any(list(map(as_array, flags)), axis=0)).any():
            observations, _ = envs.reset(options={"reset_mask": ended})
    return seen
