"""The verb `stress`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from causaltraj.core.checks import (
    check_choice,
    check_count,
    check_seed,
    check_share,
    named_ranges,
    names,
    refuse_unused,
)
from causaltraj.core.errors import InputError
from causaltraj.core.executors import open_executor
from causaltraj.core.limits import MAX_BUDGET
from causaltraj.core.provenance import Provenance
from causaltraj.core.stops import until_stopped, verb
from causaltraj.core.types import AnyPath
from causaltraj.edits.disturbances import KINDS, VARY, Written, suited, suits
from causaltraj.edits.targets import ACTION, OBSERVATION, Target
from causaltraj.logs.settings import code_of, system_options
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.policies.protocols import PolicyLike
from causaltraj.rollout.filming import Film, film_of
from causaltraj.rollout.opening import open_rollouts
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.spreads import record_signals
from causaltraj.rollout.system import System, build_system
from causaltraj.rollout.workers import default_workers
from causaltraj.simulators.probes import own_global_noise
from causaltraj.simulators.varying import keywords_of, present_value, varied
from causaltraj.trials.baseline import baseline_rollouts, with_baseline
from causaltraj.verbs.stress import view
from causaltraj.verbs.stress.distortion import Distortions
from causaltraj.verbs.stress.dosing import request_for, with_keywords
from causaltraj.verbs.stress.findings import details_of, limits_table, worst_seed
from causaltraj.verbs.stress.ladders import Ladder, Subject
from causaltraj.verbs.stress.limits import Limits
from causaltraj.verbs.stress.search import Search
from causaltraj.verbs.stress.stressors import (
    FACTOR,
    OWN_UNITS,
    Stressor,
    Stressors,
    parsed_ranges,
    varying,
)

BUDGET, IMAGE_BUDGET, MIN_BUDGET = 1_400_000, 400_000, 1000
MIN_EPISODES_IN_BUDGET = 200
OTHER_VIEW = (
    "The baseline sees other observations than the policy, so no disturbance is the same for both. "
    "Stress each alone."
)


@verb
def stress(
    env: Any,
    policy: PolicyLike | AnyPath,
    *,
    kinds: Sequence[str] | None = None,
    targets: Sequence[str] | None = None,
    vary: Mapping[str, tuple[float, float]] | Sequence[str] | None = None,
    loss: float = 0.2,
    baseline: PolicyLike | AnyPath | None = None,
    baseline_vec_normalize: Any = None,
    budget: int | None = None,
    level: float = 0.95,
    seed: int = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **system: Any,
) -> Limits:
    """Find the size at which each disturbance breaks a policy.

    Args:
        env: The environment, as in `evaluate`.
        policy: The policy, as in `collect`.
        kinds: Among `noise`, `bias`, `gain`, `delay` and `dropout`. By default all, or none if
            only `vary` is given.
        targets: Those to try, each as a whole. By default the observation and the action, and then
            the parts of whatever breaks.
        vary: By keyword of the environment, the lowest and highest value to try. MuJoCo's tasks
            also have `mass` and `friction`, as factors.
        loss: The policy breaks where it has lost this share of its lead over random play, or where
            its failure rate has risen by as much.
        baseline: A policy whose limits to find too, and to compare with.
        baseline_vec_normalize: Its `VecNormalize` statistics, unless they lie beside it.
        budget: The most environment steps to play: by default 1,400,000 for each policy, or
            400,000 on pixels. It grows with a vector simulator's lanes beyond 32.
        level: The confidence level of the intervals.
        seed: The seed of every random draw.
        workers: The number of local processes, with the same default as in `debug`.
        scheduler: The address of a Dask cluster to run on instead.
        executor: Any `concurrent.futures.Executor` to run on instead.
        progress: Show progress on standard error.
        system: The options of `collect` that make the system, such as `groups`. Any
            `disturbances` are there in all episodes, and those that are tried come on top.
    """
    options = system_options("stress", system)
    kinds = None if kinds is None else names(kinds)
    for kind in kinds or ():
        check_choice("kind of disturbance", kind, KINDS)
    ranges = parsed_ranges(named_ranges(vary, "keyword to vary"))
    check_share("loss (0.2 is a fifth)", loss)
    check_share("level", level)
    check_seed(seed)
    if budget is not None:
        check_count("budget", budget, MIN_BUDGET, MAX_BUDGET)
    if baseline is None and baseline_vec_normalize is not None:
        refuse_unused(["baseline_vec_normalize"], "there is no baseline to compare with")
    first = EpisodeSeed(seed, Purpose.PILOT, 0)
    built = build_system(env, policy, options, any_actions=True, has_targets=True)
    wanted = (
        () if ranges and kinds is None and targets is None else KINDS if kinds is None else kinds
    )
    roots = _roots(built, wanted, targets, is_named=kinds is not None)
    keywords = [own for name, ends in ranges.items() for own in _keyword(built, name, ends)]
    if not (keywords or (wanted and roots)):
        raise InputError("There is nothing to try. Name a kind and a target, or a keyword to vary.")
    built, other = with_baseline(env, built, baseline, baseline_vec_normalize, options, first)
    if other is not None and other.targets.read != built.targets.read:
        raise InputError(OTHER_VIEW)
    usual = BUDGET * built.budget_scale if built.default_features.is_readable else IMAGE_BUDGET
    steps = int(budget or min(usual * (1 + (other is not None)), MAX_BUDGET))
    n_workers = default_workers([env, policy, baseline, *code_of(options)], steps)
    with (
        open_executor(workers, scheduler, executor, n_workers) as pool,
        open_rollouts(built.without_states(), first, pool, steps) as rollouts,
        rollouts.budget.shown("Searching for limits", progress, is_open_ended=True),
    ):
        rollouts.budget.horizon = min(built.step_limit, max(1, steps // MIN_EPISODES_IN_BUDGET))
        recording = record_signals(rollouts)
        built.spreads.update(built.spreads or recording.spreads())
        sides = {"policy": rollouts}
        if other is not None:
            other = replace(other.without_states(), spreads=built.spreads)
            sides["baseline"] = baseline_rollouts(rollouts, other, first)
        subjects = [
            Subject.of(own, n, first, rollouts.width, loss, level) for n, own in sides.items()
        ]
        stressors = Stressors(rollouts.system, Distortions(recording, built.spreads))
        search = Search(subjects, stressors, rollouts.budget, targets is None)
        with until_stopped() as interruption:
            search.run([*keywords, *stressors.of(wanted, roots)])
        search.list_unreached()
        shown = [row.own for row in search.weak_points()[:1] if not interruption]
        filming = _filming(rollouts, shown)
        caveats = rollouts.caveats()
    table = limits_table(search, rollouts.reproducible.policy and options.env_seed is None)
    details = details_of(search)
    answer, *findings = view.finding_sentences(table, details, search)
    notes = [answer, *interruption, *findings, *view.limit_sentences(table, search, steps)]
    asked = {
        "kinds": kinds,
        "targets": targets and names(targets),
        "vary": {name: "{!r}:{!r}".format(*ends) for name, ends in ranges.items()},
        "loss": loss,
        "baseline": other and other.settings.policy,
        "budget": budget,
        "level": level,
        "seed": seed,
    }
    origin = Provenance.from_origin(vars(built.settings))
    origin = replace(origin, abstraction=None, fitted_abstraction={})
    provenance = origin.of_result(
        asked | built.ending_options(),
        notes,
        parts=view.part_sentences(table, details, search),
        method=[*view.method_sentences(search, level), *caveats],
    )
    return Limits(table, provenance, details, filming)


def _roots(system: System, kinds: Sequence[str], given: Any, is_named: bool) -> list[Target]:
    """A kind that was asked for by name must suit one of the targets."""
    usual = [ACTION, *[OBSERVATION] * bool(system.targets.read)]
    roots = [
        system.targets.named(n) for n in dict.fromkeys(usual if given is None else names(given))
    ]
    for kind in kinds if is_named and roots else ():
        if not any(suits(kind, root) for root in roots):
            suited(kind, roots[0])
    return roots


def _keyword(system: System, name: str, ends: tuple[float, float]) -> Iterator[Stressor]:
    """Both ends must make a simulator. A whole number stays one if a fraction makes none."""
    make_env = system.make_env
    if any(own[:2] == (VARY, name) for own in map(Written.parse, system.settings.disturbances)):
        raise InputError(f"{name} is set by --disturb, and so cannot be varied too.")
    present = present_value(make_env, name)

    def start(value: float) -> None:
        with closing(varied(make_env, {name: value})()) as env, own_global_noise():
            env.reset(seed=0)

    for end in ends:
        try:
            start(end)
        except Exception as error:
            raise InputError(f"The environment does not take {name}={end:g}. {error}") from error
    try:
        is_whole = False
        if isinstance(present, int):
            start(ends[0] + min(0.5, (ends[1] - ends[0]) / 2))
    except Exception:
        is_whole = True
    return varying(
        name, present, ends, OWN_UNITS if name in keywords_of(make_env) else FACTOR, is_whole
    )


def _filming(rollouts: Rollouts, ladders: Sequence[Ladder]) -> Callable[[], Film]:
    """Of a fresh episode that broke."""
    for ladder in (
        own for own in ladders if len(own.check.sample) and rollouts.reproducible.policy
    ):
        written = ladder.stressor.written(ladder.limit.dose)
        request = request_for(rollouts.system, worst_seed(ladder), written)
        return partial(film_of, with_keywords(rollouts.system, written), request)
    return Film
