"""Making environments, here or on a worker, and reading facts off them."""

import copy
import inspect
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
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
from causaltraj.simulators.lanes import Lanes, LanesAsEnv
from causaltraj.simulators.probes import OLD_API, own_global_noise
from causaltraj.simulators.sb3_envs import WholeResets
from causaltraj.simulators.vectors import ENVPOOL_PREFIX, EnvPoolLanes, adapted, is_vector
from causaltraj.tasks.recognition import is_atari, layers, step_owner, stock_task

FALLBACK_STEP_LIMIT = 1000
TRIAL_STEPS = 8
SEVERAL_AGENTS = (
    "This is a game for several agents, and a study is of one policy. Wrap it as a Gymnasium "
    "environment for one agent, in which the others' policies play their own turns. The how-to "
    "has a recipe."
)
VECTOR_NEEDS = "A vector simulator needs single_observation_space and single_action_space."
NOT_PLAIN = "<not plain data>"
LIBRARIES = ("gymnasium.", "minigrid.", "ale_py.", "stable_baselines3.", "causaltraj.")
# Their steps hand on the rewards as they are, and end an episode only at its time limit.
TRANSPARENT = (
    *(gym.Wrapper, gym.ObservationWrapper, gym.ActionWrapper),
    *(gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker),
)


@dataclass
class Opened:
    """What a maker's first call found out about a vector simulator."""

    lanes: Lanes | None = None  # which then serve every call
    has_like_copies: bool = False


@dataclass(frozen=True)
class EnvMaker:
    source: EnvSpec | Callable[..., Any]
    kwargs: Mapping[str, Any]
    wrappers: Sequence[Callable[[Any], Any]]
    own_wrappers: Sequence[Callable[[Any], Any]] = ()  # ours, which go around the user's
    opened: Opened = field(default_factory=Opened)
    lifts_limit: bool = False  # the id's own, where it counts other steps than the policy's
    name: str = field(default_factory=lambda: uuid4().hex)  # by which a worker knows its copies

    @property
    def can_render(self) -> bool:
        if isinstance(self.source, EnvSpec):
            metadata = getattr(self.source.entry_point, "metadata", {})
            return "rgb_array" in metadata.get("render_modes", ())
        return "render_mode" in inspect.signature(self.source).parameters

    def __call__(self, **extra: Any) -> Any:
        options = {**self.kwargs, **extra}
        try:
            env = self._made(options)
            if self.lifts_limit:
                limit = next(w for w in layers(env) if isinstance(w, gym.wrappers.TimeLimit))
            for wrap in [*(() if self.opened.lanes else self.wrappers), *self.own_wrappers]:
                env = wrap(env)
            if self.lifts_limit:  # Only now, since a wrapper may have read it.
                limit._max_episode_steps = sys.maxsize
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
        if stock_task(env) == "BipedalWalker":
            env.unwrapped._destroy = partial(_renew_world, env.unwrapped)  # type: ignore[attr-defined]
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
        if isinstance(made, Lanes):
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


def _wraps_vectors(wrap: Any) -> bool:
    kind = getattr(wrap, "func", wrap)  # of a partial
    is_class = isinstance(kind, type)
    return is_class and (issubclass(kind, gym.vector.VectorEnv) or hasattr(kind, "env_method"))


def _wrapped_lanes(envs: Any, wrappers: Sequence[Callable[[Any], Any]]) -> Lanes:
    for wrap in wrappers:
        try:
            envs = wrap(envs)
        except (AssertionError, TypeError) as error:
            raise InputError(
                f"The wrapper {name_of(wrap)} does not take a vector simulator ({error}). Use one "
                "that does, as those in gymnasium.wrappers.vector."
            ) from error
    return adapted(envs)


def _renew_world(walker: Any) -> None:
    """A used Box2D world orders its contacts otherwise, so a seed would not repeat an episode."""
    type(walker)._destroy(walker)
    walker.world = type(walker.world)(gravity=tuple(walker.world.gravity))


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
    make = EnvMaker(source, kwargs, loaded, resetting)
    if not (isinstance(source, EnvSpec) and source.max_episode_steps and max_steps):
        return make
    is_skipping = bool(wrappers) and _skips_frames(make)
    return replace(
        make, source=replace(source, max_episode_steps=max_steps), lifts_limit=is_skipping
    )


def _skips_frames(make: EnvMaker) -> bool:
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


def action_space_of(env: Any) -> Any:
    """`ClipAction` takes any numbers, but only those within the inner bounds differ."""
    for layer in layers(env):
        if isinstance(layer, gym.wrappers.ClipAction) and layer.action_space == env.action_space:
            return action_space_of(layer.env)
    return env.action_space


def plain_kwargs(kwargs: Any, name: str = "env_kwargs") -> dict[str, Any]:
    """The keyword arguments as a log stores them."""
    try:
        return dict(json.loads(json.dumps({**(kwargs or {})})))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name} must be a JSON object of plain data ({error}). "
            "For other arguments, pass a function that makes the environment."
        ) from error


def own_kwargs(env: Any) -> dict[str, Any]:
    """The plain arguments with which an environment departs from its registration."""
    registered = gym.registry.get(env.spec.id) if env.spec else None
    if registered is None:
        return {}
    stored, stock = (
        json.loads(json.dumps(kwargs, default=lambda _: NOT_PLAIN))
        for kwargs in (env.spec.kwargs, registered.kwargs)
    )
    changed = {name: value for name, value in stored.items() if (name, value) not in stock.items()}
    return {n: v for n, v in changed.items() if n != "render_mode" and NOT_PLAIN not in str(v)}


def own_max_steps(env: Any) -> int | None:
    """The time limit, if it is not the registered one."""
    registered = gym.registry.get(env.spec.id) if env.spec else None
    if registered is None or registered.max_episode_steps == env.spec.max_episode_steps:
        return None
    return env.spec.max_episode_steps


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
    if isinstance(env, Lanes):
        return lambda **_: env
    if is_vector(env):
        if kwargs:
            raise InputError("env_kwargs are for making a simulator, and this one is made already.")
        return lambda: _wrapped_lanes(env, wrappers)  # It stays open, being the user's.
    if isinstance(env, str) and env.startswith(ENVPOOL_PREFIX):
        if wrappers:
            raise InputError("EnvPool's tasks take no wrappers. Set them up with --env-kwargs.")
        return partial(EnvPoolLanes.of_task, env.removeprefix(ENVPOOL_PREFIX))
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
    if env_id.startswith(("MiniGrid-", "BabyAI-")):
        import_module("minigrid")
    try:
        if env_id.startswith("ALE/") or "NoFrameskip-" in env_id:
            import_module("ale_py")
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


def step_cap(env: Any) -> int:
    """A number of steps by which the environment should have ended the episode itself."""
    core = env.unwrapped
    own_limit = core.simulator_lanes.time_limit if isinstance(core, LanesAsEnv) else None
    timed = (layer for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit))
    # An attribute named max_steps is only a hint: what it counts is the environment's business.
    hint = getattr(env.unwrapped, "max_steps", 0)
    fallback = max(FALLBACK_STEP_LIMIT, 2 * hint if isinstance(hint, int) else 0)
    if is_atari(env):  # The emulator has a limit of its own, in frames.
        fallback = env.unwrapped.ale.getInt("max_num_frames_per_episode") or fallback
    return int(next((layer._max_episode_steps for layer in timed), own_limit or fallback))


def is_transparent(wrapper: Any) -> bool:
    return step_owner(wrapper) in TRANSPARENT


def is_library_code(layer: Any) -> bool:
    return type(layer).__module__.startswith(LIBRARIES)
