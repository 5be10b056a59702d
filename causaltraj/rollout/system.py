"""A system: an environment, a policy, an abstraction and a default action, ready to travel."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

from causaltraj.core.checks import as_list, check_count, check_seed
from causaltraj.core.specs import file_hash, name_of
from causaltraj.logs.settings import CODE_OPTIONS, SystemOptions, SystemSettings
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Network, actor_for
from causaltraj.policies.load import load_policy
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.rollout.envs.environments import (
    EnvMaker,
    action_names,
    env_maker,
    is_minigrid,
    plain_kwargs,
)
from causaltraj.rollout.envs.grids import grid_world
from causaltraj.states.abstractions import StateAbstraction
from causaltraj.states.choice import choose_abstraction
from causaltraj.states.features import load_features

MAX_STEP_LIMIT = 10_000_000


@dataclass(frozen=True, eq=False)
class Interface:
    """How an environment is observed and intervened in, whoever plays it."""

    abstraction: StateAbstraction
    default: DefaultAction
    features: Callable[[Any], Any] | None
    is_grid: bool


@dataclass(frozen=True, eq=False)
class System(Interface):
    make_env: EnvMaker
    policy: Any
    settings: SystemSettings

    def with_abstraction(self, abstraction: StateAbstraction) -> Self:
        settings = replace(self.settings, fitted_abstraction=abstraction.to_data())
        return replace(self, abstraction=abstraction, settings=settings)

    def fitted_as(self, logged: SystemSettings | None) -> Self:
        """With the abstraction as it was fitted for a log."""
        fitted = logged.fitted_abstraction if logged else {}
        return self.with_abstraction(self.abstraction.with_data(fitted))


def build_system(env: Any, policy: Any, options: SystemOptions) -> System:
    options = _checked(options)
    make_env = env_maker(env, options.env_kwargs, options.wrappers, options.max_steps)
    loaded = load_policy(policy, stochastic=options.stochastic, vec_normalize=options.vec_normalize)
    network = loaded if isinstance(loaded, Network) else None
    stochastic = network is not None and (options.stochastic or network.stochastic)
    with closing(make_env()) as sample:
        interface, settings = inspect_env(sample, name_of(env), options)
    actor_for(loaded, interface.default.space, stochastic)  # Refuses another action space.
    hashes = {
        "policy": file_hash(policy) or (network and network.sha256),
        "vec_normalize": network and network.normalizer_sha256,
        "env": file_hash(env),
        **{f"wrapper {n}": file_hash(wrapper) for n, wrapper in enumerate(options.wrappers, 1)},
    }
    settings = replace(
        settings,
        policy=network.name if network and network is policy else name_of(policy),
        stochastic=bool(stochastic),
        sha256={role: digest for role, digest in {**hashes, **settings.sha256}.items() if digest},
    )
    return System(**vars(interface), make_env=make_env, policy=loaded, settings=settings)


def inspect_env(env: Any, name: str, options: SystemOptions) -> tuple[Interface, SystemSettings]:
    """The interface that the options give in this environment, and its description."""
    space, names = ActionSpace.of(env.action_space), action_names(env)
    abstraction = choose_abstraction(options.abstraction, env.observation_space, is_minigrid(env))
    default = DefaultAction.parse(space, options.default_action, bool(options.action_mask), names)
    features = load_features(options.features)
    hashes = {role: file_hash(getattr(options, role)) for role in ("abstraction", "features")}
    described = {
        **vars(options),
        **{option: _named(getattr(options, option)) for option in CODE_OPTIONS},
        "abstraction": abstraction.name,
        "default_action": default.rule,
        "action_mask": default.masked,
    }
    settings = SystemSettings(
        **described,
        env=name,
        action_space=space.to_settings(),
        action_names=names,
        sha256={role: digest for role, digest in hashes.items() if digest},
    )
    return Interface(abstraction, default, features, grid_world(env) is not None), settings


def _named(code: Any) -> Any:
    if isinstance(code, list):
        return list(map(name_of, code))
    return None if code is None else name_of(code)


def _checked(options: SystemOptions) -> SystemOptions:
    if options.max_steps is not None:
        check_count("max_steps", options.max_steps, 1, MAX_STEP_LIMIT)
        options = replace(options, max_steps=int(options.max_steps))
    if options.env_seed is not None:
        check_seed(options.env_seed, "env_seed")
        options = replace(options, env_seed=int(options.env_seed))
    wrappers = as_list(options.wrappers)
    return replace(options, env_kwargs=plain_kwargs(options.env_kwargs), wrappers=wrappers)
