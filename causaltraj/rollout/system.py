"""A system: an environment, a policy, an abstraction and a default action, ready to travel."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from causaltraj.errors import check_count, check_seed
from causaltraj.options import as_list
from causaltraj.rollout.abstractions import resolve_abstraction
from causaltraj.rollout.actions import ActionSpace, DefaultAction
from causaltraj.rollout.actors import Network, actor_for
from causaltraj.rollout.environments import EnvMaker, action_names, env_maker, plain_kwargs
from causaltraj.rollout.policies import load_policy
from causaltraj.rollout.specs import file_hash, name_of

MAX_STEP_LIMIT = 10_000_000


@dataclass(frozen=True, eq=False)
class System:
    make_env: EnvMaker
    policy: Any
    stochastic: bool
    abstraction: Any
    default: DefaultAction
    max_steps: int | None
    env_seed: int | None
    fast_path: bool
    bin_edges: Sequence[Sequence[float]] | None = None


def build_system(
    env: Any,
    policy: Any,
    *,
    stochastic: bool = False,
    abstraction: Any = "auto",
    default_action: Any = "random",
    action_mask: bool = False,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    env_seed: int | None = None,
    wrappers: Sequence[Any] = (),
    vec_normalize: Any = None,
    fast_path: bool = True,
) -> tuple[System, dict[str, Any]]:
    """The system, and its description as plain data for a log's settings."""
    if max_steps is not None:
        check_count("max_steps", max_steps, 1, MAX_STEP_LIMIT)
        max_steps = int(max_steps)
    if env_seed is not None:
        check_seed(env_seed, "env_seed")
        env_seed = int(env_seed)
    wrappers = as_list(wrappers)
    make_env = env_maker(env, plain_kwargs(env_kwargs), wrappers, max_steps)
    loaded = load_policy(policy, stochastic=stochastic, vec_normalize=vec_normalize)
    network = loaded if isinstance(loaded, Network) else None
    stochastic = network is not None and (stochastic or network.stochastic)
    with closing(make_env()) as sample:
        resolved, default, settings = study_env(sample, abstraction, default_action, action_mask)
    actor_for(loaded, default.space, stochastic)  # Refuses a policy of another action space.
    hashes = {
        "policy": file_hash(policy) or (network and network.sha256),
        "vec_normalize": network and network.normalizer_sha256,
        "env": file_hash(env),
        "abstraction": file_hash(abstraction),
        **{f"wrapper {n}": file_hash(wrapper) for n, wrapper in enumerate(wrappers, 1)},
    }
    settings |= {
        "env": name_of(env),
        "env_kwargs": make_env.kwargs,
        "env_seed": env_seed,
        "wrappers": list(map(name_of, wrappers)),
        "max_steps": max_steps,
        "policy": network.name if network and network is policy else name_of(policy),
        "stochastic": stochastic,
        "vec_normalize": None if vec_normalize is None else name_of(vec_normalize),
        "sha256": {role: digest for role, digest in hashes.items() if digest},
    }
    system = System(make_env, loaded, stochastic, resolved, default, max_steps, env_seed, fast_path)
    return system, settings


def study_env(
    env: Any, abstraction: Any, default_action: Any, action_mask: bool
) -> tuple[Any, DefaultAction, dict[str, Any]]:
    """The abstraction and the default action for this environment, and their description."""
    space, names = ActionSpace.of(env.action_space), action_names(env)
    resolved = resolve_abstraction(abstraction, env)
    default = DefaultAction.parse(space, default_action, bool(action_mask), names)
    description = {
        "abstraction": resolved if isinstance(resolved, str) else name_of(abstraction),
        "default_action": default.rule,
        "action_mask": default.masked,
        "action_space": space.to_settings(),
        "action_names": names,
    }
    return resolved, default, description
