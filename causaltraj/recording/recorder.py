"""A Gymnasium wrapper that randomizes and logs inside the user's own loop."""

import math
import time
from collections.abc import Sequence
from contextlib import closing
from copy import copy
from dataclasses import replace
from multiprocessing.util import Finalize
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from causaltraj.core.batches import objects
from causaltraj.core.errors import InputError, warn
from causaltraj.core.moments import Observations
from causaltraj.core.specs import name_of
from causaltraj.core.types import AnyPath
from causaltraj.logs.schema import STEP_FEATURES
from causaltraj.logs.store import LogWriter
from causaltraj.logs.streams import StepDraws
from causaltraj.policies.protocols import AbstractionLike
from causaltraj.recording.opening import (
    SECONDS_BETWEEN_PARTS,
    open_recording,
    options_text,
    start_log,
)
from causaltraj.recording.rewards import witness_of
from causaltraj.recording.seeding import only_seeds_np_random
from causaltraj.recording.twins import twin_of
from causaltraj.rollout.choosing import FIRST
from causaltraj.rollout.outcomes import Outcomes, end_numbers
from causaltraj.rollout.parts import (
    EPISODES_PER_PART,
    LoggedEpisodes,
    PartBuilder,
)
from causaltraj.rollout.requests import Episodes
from causaltraj.rollout.system import Interface
from causaltraj.simulators.endings import Ending
from causaltraj.simulators.environments import own_kwargs, own_max_steps
from causaltraj.simulators.probes import OLD_API, refuse_old_api
from causaltraj.simulators.signals import as_flag, as_number, nan_row, nan_warning, reward_error
from causaltraj.states.choice import has_floats


class Recorder(gym.Wrapper[Any, Any, Any, Any]):
    """Replaces some of the actions that you pass to `step`, and writes a log.

    Each step's `info` gains `followed_policy`, `propensity`, `state` and `action` (the one
    taken). Finished episodes are written when the recorder is closed or the script ends.

    Args:
        env: The environment to wrap.
        out: The log's folder. One that was recorded with the same settings is extended.
        design: `state` (a coin per state and episode) or `step` (a coin per step).
        mutation_rate: The probability of the default action.
        default_action: `random`, `repeat`, or a fixed action.
        action_mask: Keep default actions to those that the action mask allows, as in `collect`.
        abstraction: What makes two observations the same state: a built-in's name, or your code.
        features: Numbers to keep for every step: `observation`, or your function of it. By default,
            the observation if it has floats.
        feature_names: What rules and bins call those numbers, or the observation's.
        action_names: A name for each discrete action, or for each number of any other.
        seed: The seed of the coins. By default each new log draws its own and records it, so
            that recorders which run side by side are independent.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        out: AnyPath,
        *,
        design: str = "state",
        mutation_rate: float = 0.2,
        default_action: Any = "random",
        action_mask: bool = False,
        abstraction: AbstractionLike = "auto",
        features: Any = None,
        feature_names: Sequence[str] | None = None,
        action_names: Sequence[str] | None = None,
        seed: int | None = None,
    ) -> None:
        if hasattr(env, "num_envs"):
            raise InputError("This is a vector environment. Wrap it in VectorRecorder.")
        given = locals() | {"env_kwargs": own_kwargs(env), "max_steps": own_max_steps(env)}
        super().__init__(env)
        name = env.spec.id if env.spec else name_of(env.unwrapped)
        recording = open_recording(env, name, given, env)
        writer, self._setup, interface, self._turn_at = recording
        self._interface = interface
        self._draws = StepDraws(1, len(interface.default.space.low))
        self._buffer = _EpisodeBuffer(writer, interface)
        # Unlike atexit, this also runs when the recorder is dropped, and in a worker process.
        self._finish = Finalize(self, self._buffer.close, exitpriority=0)
        self._steps: list[dict[str, Any]] | None = None
        self._may_seed = only_seeds_np_random(env)
        self._own_generator: Any = None
        self._witness = witness_of(env)
        self._discarded = 0
        self._watches_nan = has_floats(env.observation_space)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if not self._finish.still_active():  # It was closed, or this process is a fork.
            self._buffer.reopen()
            self._finish = Finalize(self, self._buffer.close, exitpriority=0)
        self._end_episode(terminated=False, truncated=True)
        number = self._buffer.n_episodes
        streams = replace(self._setup.episode_seed(number), attempt=self._discarded)
        # A generator that we did not seed is the user's to run on.
        self._may_seed &= seed is None and self._generator() is self._own_generator
        self._reset_seed = streams.reset_seed() if self._may_seed else seed
        self._options_text = options_text(options)
        try:
            observation, info = self.env.reset(seed=self._reset_seed, options=options)
            info.keys()
        except (TypeError, ValueError, AttributeError):
            with twin_of(self.env) as twin:
                refuse_old_api(twin or self.env, self._reset_seed or 0, stepping=False)
            raise
        self._own_generator = self._generator()
        if self._witness:
            self._witness.start_episode()
        start_log(self._buffer.writer, self._setup, self._interface, observation, self.env)
        self._number = number
        self._draws.start(0, streams)
        self._steps = []
        self._see(observation, info, self._steps)
        space = self._interface.default.space
        # Collectors such as Minari's want the same keys at a reset as at a step.
        blank = {"followed_policy": True, "propensity": 1.0, "state": self._turn.states[0]}
        return observation, {**blank, "action": space.coerce(space.low), **info}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if (steps := self._steps) is None:
            raise InputError("No episode is under way. Call reset() before step().")
        space = self._interface.default.space
        turn = self._turn
        turn.own = np.array([space.coerce(action)])
        choice = turn.choose()
        (taken,) = space.rows(choice.action)
        if len(result := self.env.step(copy(taken))) == 4:
            raise InputError(f"Cannot record the environment. {OLD_API}")
        observation, reward, terminated, truncated, info = result
        number = self._witness.take_reward() if self._witness else as_number(reward)
        if not math.isfinite(number):
            self._discard(reward_error(number))
        steps.append({**self._columns, **choice._asdict(), "reward": [number]})
        if as_flag(terminated) or as_flag(truncated):
            self._end_episode(as_flag(terminated), as_flag(truncated))
        else:
            self._see(observation, info, steps)
        told = {"followed_policy": choice.followed.item(), "propensity": choice.propensity.item()}
        told["state"] = turn.states[0]
        return observation, reward, terminated, truncated, info | told | {"action": taken}

    def close(self) -> None:
        """Write what is left. An unfinished episode is logged as truncated."""
        try:
            self._end_episode(terminated=False, truncated=True)
        finally:
            self._finish.cancel()
            self._buffer.close()
            super().close()

    def _generator(self) -> Any:
        """Unlike `np_random`, this makes none."""
        return getattr(self.env.unwrapped, "_np_random", None)

    def _see(self, observation: Any, info: dict[str, Any], steps: list[dict[str, Any]]) -> None:
        turn = self._turn = self._turn_at(Observations(FIRST, [observation]))
        turn.given_infos = [info]
        turn.envs = [self.env]
        turn.steps = np.array([len(steps)])
        turn.draws = self._draws.at(FIRST, turn.steps)
        turn.last = steps[-1]["action"] if steps else self._interface.default.space.lowest(1)
        if self._watches_nan and nan_row(turn.seen) is not None:
            warn(nan_warning(f"episode {self._number}"))
            self._watches_nan = False
        self._columns = self._buffer.builder.watch(turn)
        if (kept := self._columns.get(STEP_FEATURES)) is not None:
            layout = (self._buffer.writer.setup or self._setup).provenance.step_feature_layout
            if kept.size != sum(math.prod(part["shape"]) for part in layout or ()):
                self._discard("The features must be equally many at every step")

    def _discard(self, cause: str) -> None:
        """A bad step ends its own episode, and must not take the finished ones with it."""
        where = f"episode {self._number}, step {len(self._steps or ())}"
        self._steps = None
        self._discarded = self._discarded + 1
        self._buffer.write()
        raise InputError(f"{cause} ({where}). That episode is left out; all before it are saved.")

    def _end_episode(self, terminated: bool, truncated: bool) -> None:
        steps = self._steps
        self._steps = None
        if steps:
            columns = {name: np.concatenate([own[name] for own in steps]) for name in steps[0]}
            ends = np.array([end_numbers(Ending(terminated=terminated), truncated, False)])
            rewards, followed = columns["reward"][:, None], columns["followed"][:, None]
            outcomes = Outcomes.of_steps(
                rewards, followed, np.array([len(steps)]), ends, objects([""])
            )
            played = Episodes(outcomes, columns, self._reset_seed)
            self._buffer.add(LoggedEpisodes((self._number, 0), played, 0, self._options_text))


class _EpisodeBuffer:
    """Finished episodes on their way to the folder. It outlives a recorder that is not closed."""

    def __init__(self, writer: LogWriter, interface: Interface) -> None:
        self.writer = writer
        self._interface = interface
        self._is_closed = False
        self.builder = PartBuilder(interface)
        self._written_at = time.monotonic()

    @property
    def n_episodes(self) -> int:
        return self.writer.n_episodes + len(self.builder.logged)

    def add(self, episode: LoggedEpisodes) -> None:
        self.builder.logged.append(episode)
        is_due = time.monotonic() - self._written_at > SECONDS_BETWEEN_PARTS
        if is_due or len(self.builder.logged) >= EPISODES_PER_PART:
            self.write()

    def write(self) -> None:
        before = self.writer.n_episodes
        try:
            if self.builder.logged:
                self.writer.append(self.builder.build())
        finally:
            # A part can be finished though its manifest is not, and must not be written twice.
            if self.writer.n_episodes > before or not self.builder.logged:
                self.builder = PartBuilder(self._interface)
                self._written_at = time.monotonic()

    def close(self) -> None:
        self._is_closed = True
        with closing(self.writer):
            self.write()

    def reopen(self) -> None:
        if self._is_closed:
            self.writer = LogWriter(self.writer.folder).__enter__()
            self._is_closed = False
