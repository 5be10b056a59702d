"""Adapters from each library's vector simulator to `VectorLanes`."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from causaltraj.core.batches import as_array, infos_of, map_leaves, rows_of, with_rows
from causaltraj.core.caches import fingerprint
from causaltraj.core.errors import InputError, import_extra
from causaltraj.core.types import Array
from causaltraj.simulators.lanes import VectorLanes
from causaltraj.simulators.signals import RESET, STEP, as_info, as_infos, values_of

SB3_STEP = ("observations", "rewards", "dones", "infos")
ENVPOOL_PREFIX = "envpool:"
ENVPOOL_LANES = 16  # A robot's lane takes a third of a second to make.
RESETS_ALL = (
    'The simulator\'s autoreset is disabled, and reset(options={"reset_mask": mask}) changed lanes '
    "that the mask leaves out. Reset only those in the mask, or turn autoreset on."
)
NORMALIZED = (
    "A VecNormalize changes the observations and rewards that a policy is judged by. Leave it out, "
    "and pass its statistics with --vec-normalize."
)


def is_vector(envs: Any) -> bool:
    """Isaac Lab's and ManiSkill's environments are vectors without being a `VectorEnv`."""
    if isinstance(envs, type):
        return False
    names = "num_envs", "single_action_space"
    return _is_sb3(envs) or all(_attribute(envs, name) is not None for name in names)


def adapted(envs: Any) -> VectorLanes:
    if _is_sb3(envs):
        return Sb3Lanes(envs)
    return EnvPoolLanes(envs.spec, envs) if hasattr(envs, "async_reset") else GymnasiumLanes(envs)


def _is_sb3(envs: Any) -> bool:
    return hasattr(type(envs), "env_method")


def _attribute(envs: Any, name: str) -> Any:
    """Of the outermost layer that has it."""
    if hasattr(envs, name):
        return getattr(envs, name)
    return _attribute(envs.env, name) if hasattr(envs, "env") else None


def autoreset_mode(envs: Any) -> AutoresetMode | None:
    """The attribute comes first, since the metadata may be shared with another simulator."""
    mode = _attribute(envs, "autoreset_mode")
    mode = mode or (_attribute(envs, "metadata") or {}).get("autoreset_mode")
    return None if mode is None else AutoresetMode(mode)


class GymnasiumLanes(VectorLanes):
    def __init__(self, envs: Any) -> None:
        spaces = [_attribute(envs, f"single_{name}_space") for name in ("observation", "action")]
        limits = (
            _attribute(envs, "max_episode_steps"),
            _attribute(envs, "max_episode_length"),
            getattr(_attribute(envs, "spec"), "max_episode_steps", None),
        )
        limit = next((int(limit) for limit in limits if isinstance(limit, int | np.integer)), None)
        super().__init__(int(_attribute(envs, "num_envs")), spaces, limit)
        self._envs = envs
        self._mode = autoreset_mode(envs)
        self._action_masks = _attribute(envs, "action_masks")
        self.shows_last_observation = self._mode not in (None, AutoresetMode.SAME_STEP)

    def _reset(self, seed: int | None, options: Any) -> tuple[Any, Any]:
        self._options = options
        start = self._envs.reset(seed=seed, options=copy.deepcopy(options))
        observations, infos = values_of("reset", start, RESET)
        return observations, self._with_masks(infos)

    def _step(self, actions: Any, playing: Array) -> Sequence[Any]:
        ended = self.last.terminated | self.last.truncated
        if self._mode is AutoresetMode.DISABLED and ended.any():
            actions = self._restart(ended, actions, playing)
        *signals, infos = values_of("step", self._envs.step(actions), STEP)
        return *signals, self._with_masks(infos)

    def _restart(self, ended: Array, actions: Any, playing: Array) -> Any:
        """An ended lane may not be stepped. Gives the actions, as they are legal afterwards."""
        before = fingerprint(rows_of(self.last.observations, playing))
        options = {**copy.deepcopy(self._options or {}), "reset_mask": ended}
        observations, infos = values_of("reset", self._envs.reset(options=options), RESET)
        if fingerprint(rows_of(observations, playing)) != before:
            raise InputError(RESETS_ALL)
        self._arrive(observations, *self.last[1:4], self._with_masks(infos))
        others = np.flatnonzero(~ended)
        return self.tensors.restored(self._legal(map_leaves(as_array, actions), others))

    def _with_masks(self, infos: Any) -> Any:
        infos = as_infos(infos, self.count)
        if callable(self._action_masks) and isinstance(infos, Mapping):
            return {"action_mask": as_array(self._action_masks()), **infos}
        return infos


class Sb3Lanes(VectorLanes):
    shows_last_observation = False

    def __init__(self, envs: Any) -> None:
        layer = envs
        while hasattr(layer, "venv"):
            if type(layer).__name__ == "VecNormalize":
                raise InputError(NORMALIZED)
            layer = layer.venv
        super().__init__(envs.num_envs, (envs.observation_space, envs.action_space), None)
        self._envs = envs
        self._core = layer
        # A user's own VecEnv need not answer such questions.
        is_stock = type(layer).__module__.startswith("stable_baselines3.")
        self._has_masks = is_stock and envs.has_attr("action_masks")
        if is_stock:
            limits = [getattr(spec, "max_episode_steps", 0) for spec in envs.get_attr("spec")]
            self.time_limit = max(limits) if all(limits) else None

    def _reset(self, seed: int | None, options: Any) -> tuple[Any, Any]:
        self._envs.seed(seed)
        if options:
            self._envs.set_options(options)
        return self._envs.reset(), self._with_masks(self._core.reset_infos)

    def _step(self, actions: Any, playing: Array) -> Sequence[Any]:
        observations, rewards, dones, infos = values_of("step", self._envs.step(actions), SB3_STEP)
        dones = self._column(dones, "dones", bool)
        infos = infos_of(as_infos(infos, self.count), np.arange(self.count), self.count)
        truncated = dones & [bool(info.get("TimeLimit.truncated")) for info in infos]
        for lane in np.flatnonzero(dones):  # The next step's mask is that of the new episode.
            last = {"final_obs": infos[lane].get("terminal_observation")}
            infos[lane] = {
                **as_info(self._core.reset_infos[lane]),
                **last,
                "final_info": infos[lane],
            }
        return observations, rewards, dones & ~truncated, truncated, self._with_masks(infos)

    def _with_masks(self, infos: Sequence[Any]) -> Sequence[Any]:
        if not self._has_masks:
            return infos
        masks = self._envs.env_method("action_masks")
        return [{"action_mask": mask, **info} for mask, info in zip(masks, infos, strict=True)]


class EnvPoolLanes(VectorLanes):
    """EnvPool takes its seed only when it is made, and can leave idle lanes standing."""

    are_independent = True

    def __init__(self, spec: Any, pool: Any) -> None:
        """`pool` is the user's own, or a function of the seed."""
        config = spec.config
        if config.batch_size not in (0, config.num_envs) or config.max_num_players > 1:
            raise InputError(
                "EnvPool must step all lanes together, with one player each. Leave out batch_size "
                "and max_num_players."
            )
        with warnings.catch_warnings(action="ignore"):  # of its own bounds' precision
            spaces = spec.gymnasium_observation_space, spec.gymnasium_action_space
        super().__init__(config.num_envs, spaces, config.max_episode_steps)
        self._pool = pool

    def _reset(self, seed: int | None, options: Any) -> tuple[Any, Any]:
        if options:
            raise InputError("EnvPool takes no reset options. Leave out --reset-options.")
        if callable(self._pool):
            with warnings.catch_warnings(action="ignore"):  # the same, of spaces that it caches
                self._pool = self._pool(seed)
                _ = self._pool.observation_space, self._pool.action_space
        return self._pool.reset()

    def _step(self, actions: Any, playing: Array) -> Sequence[Any]:
        own = map_leaves(lambda batch: batch[playing], actions)
        *signals, infos = self._pool.step(own, playing.astype(np.int32))
        lanes = infos["env_id"]
        earlier = (*self.last[:4], {key: self.last.infos[key] for key in infos})
        return with_rows(earlier, lanes, (*signals, infos))


@dataclass(frozen=True)
class EnvPoolTask:
    name: str

    def __call__(self, **kwargs: Any) -> EnvPoolLanes:
        envpool = self._envpool()
        kwargs = {"num_envs": ENVPOOL_LANES, **kwargs}

        def make(seed: int) -> Any:
            # Each lane adds its number to the seed, which must stay within 31 bits.
            return envpool.make_gymnasium(self.name, **{"seed": seed // 2, **kwargs})

        return EnvPoolLanes(envpool.make_spec(self.name, **kwargs), make)

    def keywords(self) -> dict[str, Any]:
        return dict(self._envpool().make_spec(self.name).config._asdict())

    def _envpool(self) -> Any:
        envpool = import_extra("envpool", "envpool")
        if self.name not in envpool.list_all_envs():
            raise InputError(
                f"EnvPool has no task {self.name!r}. envpool.list_all_envs() names them."
            )
        return envpool
