"""The baseline as a system of its own, which shares nothing with the policy but the environment."""

from dataclasses import replace
from typing import Any

from causaltraj.core.errors import InputError
from causaltraj.logs.settings import Reproducible, SystemOptions
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.policies.actors import Network
from causaltraj.policies.load import load_policy
from causaltraj.policies.sb3_policy import Sb3Policy
from causaltraj.rollout.agent_checks import sb3_model_in
from causaltraj.rollout.lane_probe import needs_one_lane
from causaltraj.rollout.repeatability import has_hidden_memory
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.spreads import measure_spreads
from causaltraj.rollout.system import System, build_system
from causaltraj.simulators.as_trained import added_wrappers
from causaltraj.simulators.zoo_wrappers import KNOWN

REMEDY = "Name the baseline's own with --baseline-vec-normalize."


def with_baseline(
    env: Any,
    system: System,
    baseline: Any,
    statistics: Any,
    options: SystemOptions,
    first: EpisodeSeed,
) -> tuple[System, System | None]:
    """The policy's system, and the baseline's if there is one."""
    if baseline is None:
        return system, None
    other = _baseline_system(env, baseline, statistics, system, options)
    # Both must be seated alike, or a pair's episodes would be in different lanes.
    if system.lanes is not None and needs_one_lane(other, first.stream(Purpose.PILOT)):
        system = replace(system, plays_one_lane=True)
    return system, other


def baseline_rollouts(rollouts: Rollouts, baseline: System, first: EpisodeSeed) -> Rollouts:
    """With the same copies and budget. The probe has not tried this policy."""
    other = rollouts.of(baseline)
    if not other.simulator.is_pure:
        pilot = first.stream(Purpose.PILOT)
        if baseline.lanes is None and has_hidden_memory(other.system, pilot, other.budget):
            other = other.of(replace(other.system, plays_one_lane=True))
        other.reproducible = Reproducible(other.reproducible.env, False)
    measure_spreads(other)
    return other


def _baseline_system(
    env: Any, baseline: Any, statistics: Any, system: System, options: SystemOptions
) -> System:
    """The baseline samples as the policy does, if it is of a kind that can."""
    loaded = load_policy(baseline, vec_normalize=statistics)
    if statistics is None and isinstance(loaded, Sb3Policy):
        _refuse_doubtful_statistics(loaded, system.policy)
    stochastic = options.stochastic and isinstance(loaded, Network)
    own = replace(options, stochastic=stochastic, vec_normalize=None)
    if (model := sb3_model_in(loaded)) is None or model.zoo is None:
        own = replace(own, env_kwargs=system.settings.env_kwargs)
    built = build_system(system.lanes or env, loaded, own, 0, True, bool(system.targets.signals))
    if _task(built) != _task(system):
        raise InputError(
            f"The RL Zoo's settings give the policy {_task(system) or 'the plain task'}, and the "
            f"baseline {_task(built) or 'the plain task'}, so their returns do not compare. Set "
            "these for both (--env-kwargs, --wrapper), or evaluate each alone."
        )
    if _added(built) == _added(system):
        return replace(built, make_env=system.make_env, spreads=system.spreads)
    return built


def _task(system: System) -> str:
    """What may set the task or an episode's length, and not only the policy's view."""
    is_counted = system.settings.max_steps is not None
    kinds = ((wrapper, KNOWN[wrapper.name]) for wrapper in added_wrappers(system.make_env))
    timing = [str(wrapper) for wrapper, kind in kinds if kind.ends or (kind.skips and is_counted)]
    kwargs = sorted(system.settings.env_kwargs.items())
    return ", ".join([*timing, *(f"{key}={value!r}" for key, value in kwargs)])


def _added(system: System) -> list[Any]:
    """The two have the same wrappers, but for those that a model may need."""
    stacks = [getattr(wrap, "keywords", None) for wrap in system.make_env.own_wrappers]
    return [*map(str, added_wrappers(system.make_env)), *stacks]


def _refuse_doubtful_statistics(baseline: Sb3Policy, policy: Any) -> None:
    """A baseline with the wrong statistics plays badly, and lets a worse policy pass."""
    is_normalized = isinstance(policy, Sb3Policy) and policy.scales_observations
    if baseline.lacks_statistics or (is_normalized and baseline.may_lack_statistics):
        raise InputError(
            f"The baseline {baseline.name} seems to be trained under VecNormalize, and no "
            f"statistics lie beside it. {REMEDY}"
        )
    is_other = is_normalized and baseline.sha256 != policy.sha256
    is_shared = is_other and baseline.normalizer_sha256 == policy.normalizer_sha256
    if is_shared and baseline.has_shared_statistics:
        raise InputError(
            f"The statistics beside the baseline {baseline.name} are the policy's, and each "
            f"checkpoint has its own. {REMEDY}"
        )
