"""A Gymnasium wrapper that randomizes and logs inside the user's own loop."""

from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym

from causaltraj.errors import InputError
from causaltraj.logs.designs import episode_coins
from causaltraj.logs.features import feature_layout
from causaltraj.logs.schema import AnyPath
from causaltraj.logs.store import LogWriter
from causaltraj.rollout.abstractions import key_function, needs_edges
from causaltraj.rollout.collect import experiment_settings, refuse_other_settings
from causaltraj.rollout.engine import Episode
from causaltraj.rollout.environments import EnvMaker, own_kwargs, own_max_steps
from causaltraj.rollout.parts import EPISODES_PER_PART, PartBuilder, Trajectory
from causaltraj.rollout.pilot import pilot_edges
from causaltraj.rollout.protocols import AbstractionLike
from causaltraj.rollout.specs import file_hash, name_of
from causaltraj.rollout.streams import COIN, EpisodeSeed, Purpose
from causaltraj.rollout.system import System, study_env


class Recorder(gym.Wrapper[Any, Any, Any, Any]):
    """Replaces some of the actions that you pass to `step`, and writes a log to `out`.

    Each step's `info` gains `followed_policy`, `propensity`, `state` and `action` (the one
    taken). Close the recorder, or use it in a `with` block, to write the last part. A folder
    that was recorded with the same settings is extended.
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
        seed: int = 0,
    ) -> None:
        super().__init__(env)
        if design == "branch":
            raise InputError("Forks need the policy itself. Use collect, or design state or step.")
        resolved, self._default, described = study_env(
            env, abstraction, default_action, action_mask
        )
        digest = file_hash(abstraction)
        settings = experiment_settings(design, mutation_rate, seed) | described
        settings |= {
            "env": env.spec.id if env.spec else name_of(env.unwrapped),
            "env_kwargs": own_kwargs(env),
            "max_steps": own_max_steps(env),
            "recorder": True,
            "sha256": {"abstraction": digest} if digest else {},
        }
        self._writer = LogWriter(Path(out)).__enter__()
        try:
            if self._writer.settings is not None:
                refuse_other_settings(self._writer, settings)
            elif needs_edges(resolved):
                settings["bin_edges"] = self._edges_from_random_play(resolved, seed)
        except BaseException:
            self._writer.close()
            raise
        self._settings = dict(self._writer.settings or settings)
        self._key = key_function(resolved, self._settings.get("bin_edges"))
        self._builder = PartBuilder(self._default.space)
        self._steps: list[tuple[str, bool, float, Any, Any]] | None = None
        self._was_seeded = False

    def _edges_from_random_play(self, abstraction: str, seed: int) -> list[list[float]]:
        default = replace(self._default, rule="random")
        unused = default.space.coerce(default.space.low)
        maker = EnvMaker(lambda: _KeptOpen(self.env), {}, ())
        system = System(maker, lambda _: unused, False, abstraction, default, None, None, False)
        return pilot_edges(system, seed, mutation_rate=1)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._end_episode(terminated=False, truncated=True)
        number = self._writer.n_episodes + len(self._builder.trajectories)
        streams = EpisodeSeed(self._settings["seed"], Purpose.LOG, number)
        # Once the user has seeded the environment, its generator is theirs to run on.
        self._was_seeded |= seed is not None
        self._reset_seed = seed if self._was_seeded else streams.reset_seed()
        observation, info = self.env.reset(seed=self._reset_seed, options=options)
        self._writer.start(self._settings | {"features": feature_layout(observation)})
        self._trajectory, self._steps, self._visited = Trajectory(number), [], set[str]()
        self._watch = self._builder.watch(self.env, self._trajectory)
        self._coins = episode_coins(self._settings["design"], self._settings["mutation_rate"])
        self._draws = streams.step_draws(len(self._default.space.low))
        self._see(observation, info)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._steps is None:
            raise InputError("No episode is under way. Call reset() before step().")
        chosen, state, draws = self._default.space.coerce(action), self._state, next(self._draws)
        followed = self._coins(state, draws[COIN])
        last = self._steps[-1][3] if self._steps else None
        taken = chosen if followed else self._default.draw(draws, last, self._info)
        is_known = self._settings["design"] == "state" and state in self._visited
        self._visited.add(state)
        observation, reward, terminated, truncated, info = self.env.step(copy(taken))
        self._steps.append((state, followed, float(reward), taken, chosen))
        if terminated or truncated:
            self._end_episode(bool(terminated), bool(truncated))
        else:
            self._see(observation, info)
        propensity = float(followed) if is_known else 1 - self._settings["mutation_rate"]
        told = {"followed_policy": followed, "propensity": propensity, "state": state}
        return observation, reward, terminated, truncated, info | told | {"action": taken}

    def close(self) -> None:
        """Write what is left. An unfinished episode is logged as truncated."""
        try:
            self._end_episode(terminated=False, truncated=True)
            self._write_part()
        finally:
            self._writer.close()
            super().close()

    def _see(self, observation: Any, info: dict[str, Any]) -> None:
        self._state, self._info = self._key(observation, self.env, info), info
        self._watch(self._state, observation, info, [])

    def _end_episode(self, terminated: bool, truncated: bool) -> None:
        if self._steps:
            played = Episode(self._steps, terminated, truncated, self._reset_seed, False)
            self._builder.add(self._trajectory, played)
        self._steps = None
        if len(self._builder.trajectories) >= EPISODES_PER_PART:
            self._write_part()

    def _write_part(self) -> None:
        if self._builder.trajectories:
            design, rate = self._settings["design"], self._settings["mutation_rate"]
            self._writer.append(self._builder.build(design, rate))
            self._builder = PartBuilder(self._default.space)


class _KeptOpen(gym.Wrapper[Any, Any, Any, Any]):
    """Lends the user's environment to a pilot run."""

    def close(self) -> None:
        pass
