"""The verb `evaluate`."""

import math
from concurrent.futures import Executor
from dataclasses import replace
from itertools import islice
from numbers import Real
from typing import Any

from causaltraj.core.checks import check_count, check_seed, check_share, refuse_unused
from causaltraj.core.errors import InputError
from causaltraj.core.executors import open_executor
from causaltraj.core.limits import MAX_BUDGET, MAX_EVAL_EPISODES
from causaltraj.core.provenance import Provenance
from causaltraj.core.results import table_of
from causaltraj.core.specs import name_of
from causaltraj.core.types import AnyPath
from causaltraj.logs.settings import SystemOptions, system_options
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.policies.actors import Network
from causaltraj.policies.load import load_policy
from causaltraj.policies.protocols import PolicyLike
from causaltraj.rollout.agent_checks import warn_if_below_training
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System, build_system
from causaltraj.rollout.trial import open_rollouts
from causaltraj.stats.sequential import MAX_PAIRS, UNDECIDED, WORSE
from causaltraj.verbs.evaluate import sentences
from causaltraj.verbs.evaluate.duel import Duel, Tolerances, default_tolerances, play_duel
from causaltraj.verbs.evaluate.evaluation import (
    BASELINE,
    FAILED,
    POLICY,
    RETURN,
    Details,
    Evaluation,
)
from causaltraj.verbs.evaluate.sample import Sample
from causaltraj.verbs.evaluate.warning_signs import play_with_signs

EPISODES = 2000
FAILURE_TOLERANCE = 0.02
MIN_BUDGET = 100
BUDGET, DUEL_BUDGET = 300_000, 3_000_000
IMAGE_BUDGET, IMAGE_DUEL_BUDGET = 100_000, 400_000
# For finding where a loss comes from: a multiple of the test's own steps, within limits.
LOSS_MULTIPLE, MIN_LOSS_STEPS, LOSS_STEPS, LOSS_SHARE = 4, 100_000, 400_000, 0.2
MIN_EPISODES_IN_BUDGET = 20


def evaluate(
    env: Any,
    policy: PolicyLike | AnyPath,
    *,
    episodes: int | None = None,
    baseline: PolicyLike | AnyPath | None = None,
    tolerance: float | None = None,
    failure_tolerance: float | None = None,
    budget: int | None = None,
    level: float = 0.95,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **system: Any,
) -> Evaluation:
    """Measure a policy's return and how its episodes end, or test it against a baseline.

    Args:
        env: The environment, as in `collect`. Its actions may also be unbounded, Dict or Tuple.
        policy: The policy, as in `collect`.
        episodes: How many to play: by default 2,000, if the budget allows. With a baseline, the
            most pairs, since the test stops when its verdict is clear.
        baseline: The policy to compare with, such as an earlier checkpoint.
        tolerance: The loss in mean return that still counts as no worse. By default 5% of the
            baseline's lead over random play.
        failure_tolerance: The same for a rise in the failure rate. By default 0.02.
        budget: The most environment steps to play. Unless `episodes` is given, by default 300,000,
            or 3,000,000 with a baseline; on pixels 100,000 and 400,000.
        level: The confidence level of the intervals. The verdict's error rate does not follow it.
        seed: The seed of every random draw.
        workers: The number of local processes.
        scheduler: The address of a Dask cluster to run on instead.
        executor: Any `concurrent.futures.Executor` to run on instead.
        progress: Show progress on standard error.
        system: The options of `collect` that make the system. Also `ending`, a function that
            names an episode's ending from its last (observation, reward, terminated, truncated,
            info), and `failures`, the names that count as failures.
    """
    options = system_options("evaluate", system)
    if episodes is not None:
        check_count("episodes", episodes, 2, MAX_EVAL_EPISODES if baseline is None else MAX_PAIRS)
    if budget is not None:
        check_count("budget", budget, MIN_BUDGET, MAX_BUDGET)
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise InputError(f"tolerance must be a number of at least 0, not {tolerance!r}.")
    if failure_tolerance is not None:
        check_share("failure_tolerance (0.02 is 2 points)", failure_tolerance, zero=True, one=True)
    check_share("level", level)
    check_seed(seed)
    asked = {"episodes": episodes, "tolerance": tolerance, "failure_tolerance": failure_tolerance}
    if baseline is None:
        unused = [name for name in ("tolerance", "failure_tolerance") if asked[name] is not None]
        refuse_unused(unused, "there is no baseline to compare with")

    built = build_system(env, policy, options, any_actions=True)
    other = None if baseline is None else _baseline_system(env, baseline, options)
    steps = int(budget or (MAX_BUDGET if episodes else _default_budget(built, other is not None)))
    first = EpisodeSeed(seed, Purpose.EVALUATION, 0)
    with (
        open_executor(workers, scheduler, executor) as pool,
        open_rollouts(built, first.stream(Purpose.PILOT), pool, steps) as rollouts,
        rollouts.budget.shown("Evaluating", progress, is_open_ended=True),
    ):
        if other is None:
            result = evaluate_alone(rollouts, first, episodes or EPISODES, level)
        else:
            failures = FAILURE_TOLERANCE if failure_tolerance is None else failure_tolerance
            pairs = episodes or MAX_PAIRS
            result = _evaluate_against(rollouts, other, first, pairs, tolerance, failures, level)
    own = result.performance()
    warn_if_below_training(built.policy, options.max_steps, own.mean_return, own.episodes)
    notes = list(result.notes)
    if (
        episodes
        and own.episodes < episodes
        and other is None
        and sentences.ONE_EPISODE not in notes
    ):
        notes.append(f"The budget allowed only {own.episodes:,} of the {episodes:,} episodes.")
    asked |= {"budget": budget, "level": level, "seed": seed}
    recorded = {**asked, **built.ending_options(), "baseline": other and other.settings.policy}
    return replace(result, provenance=result.provenance.of_result(recorded, notes))


def _default_budget(system: System, has_baseline: bool) -> int:
    if system.default_features.is_readable:
        return DUEL_BUDGET if has_baseline else BUDGET
    return IMAGE_DUEL_BUDGET if has_baseline else IMAGE_BUDGET


def _baseline_system(env: Any, baseline: Any, options: SystemOptions) -> System:
    """The baseline samples and is normalized as the policy is, if it is of a kind that can be."""
    is_archive = name_of(baseline).lower().endswith(".zip")
    loaded = load_policy(baseline, vec_normalize=options.vec_normalize if is_archive else None)
    stochastic = options.stochastic and isinstance(loaded, Network)
    own = replace(options, stochastic=stochastic, vec_normalize=None)
    return build_system(env, loaded, own, any_actions=True)


def _without_states(rollouts: Rollouts, system: System) -> Rollouts:
    budget = rollouts.budget
    budget.horizon = min(system.step_limit, max(1, budget.limit // MIN_EPISODES_IN_BUDGET))
    return rollouts.of(replace(system.without_states(), features=system.features))


def evaluate_alone(
    rollouts: Rollouts, first: EpisodeSeed, episodes: int, level: float
) -> Evaluation:
    system = rollouts.system
    played = play_with_signs(_without_states(rollouts, system), first, episodes)
    if not played.episodes:
        raise InputError("The budget did not allow one whole episode. Raise --budget.")
    seeds = system.reset_seeds(islice(first.replayables(), len(played.episodes)))
    sample = Sample(seeds, played.episodes)
    is_one_episode = rollouts.repeats_one(sample.outcomes)
    if is_one_episode:
        sample = sample.first(1)
    notes = [
        sentences.performance_sentence(sample.outcomes.performance(level)),
        *[sentences.ONE_EPISODE] * is_one_episode,
        *sentences.spread_sentence(sample),
        *sentences.failure_sentences([sample], system.endings.failures),
        *sentences.sign_sentences(sample, played.signs, system.readable_features is not None),
        sentences.interval_sentence(level, False),
    ]
    details = replace(_details(system, sample), signs=played.signs)
    return _evaluation(rollouts, sample.rows(POLICY, sample.endings, level), notes, details)


def _evaluate_against(
    rollouts: Rollouts,
    baseline: System,
    first: EpisodeSeed,
    pairs: int,
    tolerance: float | None,
    failure_tolerance: float,
    level: float,
) -> Evaluation:
    system = rollouts.system
    loss_steps = min(LOSS_STEPS, LOSS_SHARE * rollouts.budget.limit)
    testing = rollouts.within(rollouts.budget.left - loss_steps)
    own, other = (_without_states(testing, side) for side in (system, baseline))
    if tolerance is None:
        tolerances = default_tolerances(other, first, failure_tolerance)
    else:
        tolerances = Tolerances(float(tolerance), failure_tolerance)
    spent_before = testing.budget.spent
    duel = play_duel(own, other, first, pairs, tolerances)
    default_words = "random play" if system.default.rule == "random" else "the default action"
    notes = [
        *sentences.verdict_sentences(
            duel, level, default_words, testing.budget.spent - spent_before
        ),
        *[sentences.ONE_EPISODE] * duel.is_one_episode,
        *sentences.failure_sentences([duel.policy, duel.baseline], system.endings.failures),
    ]
    details = replace(
        _details(system, duel.policy),
        verdict=duel.verdict,
        tolerance=tolerances.returns,
        failure_tolerance=tolerances.failures,
        lost_episodes=duel.lost_episodes(),
    )
    if measure := _lost_measure(duel):
        from causaltraj.verbs.evaluate.losses import find_losses

        steps = min(max(LOSS_MULTIPLE * testing.budget.spent, MIN_LOSS_STEPS), LOSS_STEPS)
        experiment = rollouts.within(steps, testing.budget.horizon)
        losses = find_losses(experiment, baseline.policy, first, measure)
        details = replace(details, losses=losses, loss_measure=measure)
        notes += sentences.loss_sentences(losses, measure)
    endings = list(dict.fromkeys([*duel.policy.endings, *duel.baseline.endings]))
    rows = [
        *duel.policy.rows(POLICY, endings, level),
        *duel.baseline.rows(BASELINE, endings, level),
        *duel.rows(endings),
    ]
    return _evaluation(rollouts, rows, [*notes, sentences.interval_sentence(level, True)], details)


def _lost_measure(duel: Duel) -> str | None:
    """The measure in which there is a loss to trace, if any."""
    if duel.verdict in (WORSE, UNDECIDED) and duel.return_bounds[1] < 0:
        return RETURN
    return FAILED if duel.verdict == WORSE else None


def _details(system: System, sample: Sample) -> Details:
    return Details(
        env=system.settings.env,
        failed_seeds=sample.seeds_where(sample.outcomes.failed == 1),
        example_seeds=sample.example_seeds(),
        failure_endings=list(sample.failure_endings),
    )


def _evaluation(
    rollouts: Rollouts, rows: list[dict[str, Any]], notes: list[str], details: Details
) -> Evaluation:
    origin = Provenance.from_origin(vars(rollouts.system.settings))
    origin = replace(origin, abstraction=None, fitted_abstraction={})
    provenance = origin.of_result({}, [*notes, *rollouts.caveats()])
    return Evaluation(table_of(rows, Evaluation._COLUMNS), provenance, details)
