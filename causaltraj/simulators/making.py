"""Making a simulator from what the user names, here or on a worker."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from uuid import uuid4

import gymnasium as gym
from gymnasium.envs.registration import (
    EnvSpec,
    find_highest_version,
    get_env_id,
    load_env_creator,
    parse_env_id,
)

from causaltraj.core.errors import InputError
from causaltraj.core.specs import load_spec, name_of
from causaltraj.simulators.copies import one_copy
from causaltraj.simulators.lanes import LanesAsEnv, VectorLanes
from causaltraj.simulators.probes import OLD_API, own_global_noise
from causaltraj.simulators.sb3_envs import WholeResets
from causaltraj.simulators.vectors import ENVPOOL_PREFIX, EnvPoolTask, adapted, is_vector
from causaltraj.tasks.quirks import import_package_of, make_repeatable
from causaltraj.tasks.recognition import layers

TRIAL_STEPS = 8
SEVERAL_AGENTS = (
    "This is a game for several agents, and a study is of one policy. Wrap it as a Gymnasium "
    "environment for one agent, in which the others' policies play their own turns. The how-to "
    "has a recipe."
)
VECTOR_NEEDS = "A vector simulator needs single_observation_space and single_action_space."


@dataclass
class Opened:
    """What a maker's first call found out about a vector simulator."""

    lanes: VectorLanes | None = None  # which then serve every call
    has_like_copies: bool = False


@dataclass(frozen=True)
class EnvMaker:
    source: EnvSpec | Callable[..., Any]
    kwargs: Mapping[str, Any]
    wrappers: Sequence[Callable[[Any], Any]]
    own_wrappers: Sequence[Callable[[Any], Any]] = ()  # ours, which go around the user's
    opened: Opened = field(default_factory=Opened)
    ends_at: int | None = None  # the step at which the id's own time limit is to act
    name: str = field(default_factory=lambda: uuid4().hex)  # by which a worker knows its copies

    @property
    def can_render(self) -> bool:
        if isinstance(self.source, EnvSpec):
            metadata = getattr(self.source.entry_point, "metadata", {})
            return "rgb_array" in metadata.get("render_modes", ())
        return "render_mode" in inspect.signature(self.source).parameters

    @property
    def is_made(self) -> bool:
        return isinstance(self.source, _Made)

    def __call__(self, **extra: Any) -> Any:
        options = {**self.kwargs, **extra}
        try:
            env = self._made(options)
            if self.ends_at:
                limit = next(w for w in layers(env) if isinstance(w, gym.wrappers.TimeLimit))
                vars(limit).update(ends_at=self.ends_at, step=partial(_step_to_end, limit))
            for wrap in [*(() if self.opened.lanes else self.wrappers), *self.own_wrappers]:
                env = wrap(env)
        except InputError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise InputError(f"Cannot make the environment. {cause}") from error
        if hasattr(env, "possible_agents"):
            raise InputError(SEVERAL_AGENTS)
        if not isinstance(env, gym.Env):
            is_old = any(kind.__module__.startswith("gym.") for kind in type(env).__mro__)
            raise InputError(
                f"Expected one Gymnasium environment, but got {type(env).__name__}."
                + f" {VECTOR_NEEDS}" * hasattr(env, "num_envs")
                + f" {OLD_API}" * is_old
            )
        make_repeatable(env)
        return WholeResets(env) if env.has_wrapper_attr("was_real_done") else env

    def _made(self, options: Mapping[str, Any]) -> Any:
        if self.opened.lanes is not None:
            return LanesAsEnv(self.opened.lanes, is_alone=False)
        made: Any
        if not isinstance(self.source, EnvSpec):
            made = self.source(**options)
        elif self.source.entry_point is None:
            made = gym.make_vec(self.source, **options)
        else:
            made = gym.make(self.source, **{"disable_env_checker": True, **options})
        if isinstance(made, VectorLanes):
            self.opened.lanes = made
            return self._made(options)
        if not is_vector(made):
            return made
        is_wanted_whole = any(map(_wraps_vectors, self.wrappers))
        copy = None if is_wanted_whole else one_copy(made, self.opened.has_like_copies)
        if copy is not None:
            self.opened.has_like_copies = True
            return copy
        lanes = adapted(made)
        # EnvPool's lane cannot be seeded again.
        if lanes.count == 1 and not (lanes.are_independent or is_wanted_whole):
            lanes.close_with(made.close)
            return LanesAsEnv(lanes, is_alone=True)
        self.opened.lanes = _wrapped_lanes(made, self.wrappers)
        self.opened.lanes.close_with(made.close)
        return self._made(options)


@dataclass(frozen=True)
class _Made:
    """A vector simulator that was handed in. It stays open, being the user's."""

    envs: Any
    wrappers: Sequence[Any] = ()

    def __call__(self, **_: Any) -> VectorLanes:
        is_adapted = isinstance(self.envs, VectorLanes)
        return self.envs if is_adapted else _wrapped_lanes(self.envs, self.wrappers)


def _step_to_end(limit: Any, action: Any) -> Any:
    """The limit goes on showing the registered length, from which time features are computed."""
    observation, reward, terminated, truncated, info = limit.env.step(action)
    limit._elapsed_steps += 1
    return observation, reward, terminated, limit._elapsed_steps >= limit.ends_at or truncated, info


def _wraps_vectors(wrap: Any) -> bool:
    kind = getattr(wrap, "func", wrap)  # of a partial
    is_class = isinstance(kind, type)
    return is_class and (issubclass(kind, gym.vector.VectorEnv) or hasattr(kind, "env_method"))


def _wrapped_lanes(envs: Any, wrappers: Sequence[Callable[[Any], Any]]) -> VectorLanes:
    for wrap in wrappers:
        try:
            envs = wrap(envs)
        except (AssertionError, TypeError) as error:
            raise InputError(
                f"The wrapper {name_of(wrap)} does not take a vector simulator ({error}). Use one "
                "that does, as those in gymnasium.wrappers.vector."
            ) from error
    return adapted(envs)


class WithResetOptions(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any, options: Mapping[str, Any]) -> None:
        super().__init__(env)
        self._options = options

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        # A copy, since an environment may take its options apart.
        return self.env.reset(seed=seed, options=copy.deepcopy(dict(self._options)))


def env_maker(
    env: Any,
    kwargs: Mapping[str, Any],
    wrappers: Sequence[Any],
    max_steps: int | None,
    reset_options: Mapping[str, Any] | None = None,
) -> EnvMaker:
    loaded = [load_spec(wrap) if isinstance(wrap, str) else wrap for wrap in wrappers]
    source = _env_source(env, loaded, kwargs)
    resetting = [partial(WithResetOptions, options=reset_options)] if reset_options else []
    return with_max_steps(EnvMaker(source, kwargs, loaded, resetting), max_steps)


def with_max_steps(make: EnvMaker, max_steps: int | None) -> EnvMaker:
    """An id's time limit gives way to it. Under a frame skip, only the engine can count."""
    spec = make.source
    has_limit = isinstance(spec, EnvSpec) and spec.entry_point and spec.max_episode_steps
    if not (max_steps and has_limit) or "max_episode_steps" in make.kwargs:
        return make
    return replace(make, ends_at=sys.maxsize if make.wrappers and skips_frames(make) else max_steps)


def skips_frames(make: EnvMaker) -> bool:
    """Do the wrappers take other steps in the environment than one for each of their own?"""
    with closing(make()) as env, suppress(Exception), own_global_noise():
        limit = [w for w in layers(env) if isinstance(w, gym.wrappers.TimeLimit)][-1]
        env.reset(seed=0)
        env.action_space.seed(0)
        for step in range(1, TRIAL_STEPS):
            _, _, terminated, truncated, _ = env.step(env.action_space.sample())
            if limit._elapsed_steps != step or terminated or truncated:
                return limit._elapsed_steps != step
    return False


def registered_id(name: str) -> str | None:
    """The Gymnasium id in `id` or `module:id`; None if the name is that of code."""
    if name.startswith(ENVPOOL_PREFIX):
        return name
    module, _, rest = name.rpartition(":")
    is_code = module and all(
        part.isidentifier() or part.startswith("<") for part in rest.split(".")
    )
    return None if is_code else rest


def takes_logged_kwargs(env: Any, logged: str) -> bool:
    """Arguments that were for an id do not suit a function, which has its own."""
    return registered_id(logged) is None or registered_id(name_of(env)) is not None


def _env_source(
    env: Any, wrappers: Sequence[Any], kwargs: Mapping[str, Any]
) -> EnvSpec | Callable[..., Any]:
    if isinstance(env, VectorLanes):
        return _Made(env)
    if is_vector(env):
        if kwargs:
            raise InputError("env_kwargs are for making a simulator, and this one is made already.")
        return _Made(env, wrappers)
    if isinstance(env, str) and env.startswith(ENVPOOL_PREFIX):
        if wrappers:
            raise InputError("EnvPool's tasks take no wrappers. Set them up with --env-kwargs.")
        return EnvPoolTask(env.removeprefix(ENVPOOL_PREFIX))
    if isinstance(env, str):
        module = env.rpartition(":")[0]
        name = registered_id(env)
        if name is None:
            return _env_source(load_spec(env), wrappers, kwargs)
        if module:
            load_spec(f"{module}:__name__")  # Gymnasium's form: import a module, then use its id.
        return _registered(name)
    if isinstance(env, EnvSpec):
        return _with_entry_point(env)
    if not callable(env):
        raise InputError(
            f"env must be an id, a vector simulator or a function that makes the environment, "
            f"not {type(env).__name__}: episodes need fresh copies. Try lambda: gym.make(...)."
        )
    return env


def _registered(env_id: str) -> EnvSpec:
    try:
        import_package_of(env_id)
        namespace, name, version = parse_env_id(env_id)
        version = find_highest_version(namespace, name) if version is None else version
        return _with_entry_point(gym.spec(get_env_id(namespace, name, version)))
    except (gym.error.Error, ImportError) as error:
        raise InputError(
            f"Cannot use the environment {env_id!r}: {error} "
            "Give a registered id, module:id, or file.py:function."
        ) from error


def _with_entry_point(spec: EnvSpec) -> EnvSpec:
    """The class itself can travel to a worker that lacks the module which registered it."""
    if not isinstance(spec.entry_point, str):
        return spec
    creator: Any = load_env_creator(spec.entry_point)
    return replace(spec, entry_point=creator)
