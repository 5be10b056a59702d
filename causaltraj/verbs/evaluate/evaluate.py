"""The verb `evaluate`."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from causaltraj.core.checks import check_count, check_seed, check_share, refuse_unused
from causaltraj.core.errors import EpisodeError, InputError
from causaltraj.core.executors import open_executor
from causaltraj.core.limits import MAX_BUDGET, MAX_EVAL_EPISODES
from causaltraj.core.provenance import Provenance
from causaltraj.core.stops import INTERRUPTED, until_stopped, verb
from causaltraj.core.types import AnyPath, Array
from causaltraj.logs.settings import system_options
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.pages.results import table_of
from causaltraj.policies.protocols import PolicyLike
from causaltraj.rollout.agent_checks import warn_if_below_training
from causaltraj.rollout.controllers import DEFAULT_ALONE, POLICY_ALONE
from causaltraj.rollout.far_inputs import Training, far_sentences
from causaltraj.rollout.filming import Film, film_of
from causaltraj.rollout.numbers import Numbers
from causaltraj.rollout.opening import open_rollouts
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import Request
from causaltraj.rollout.service import OtherPolicy, Rollouts
from causaltraj.rollout.system import System, build_system
from causaltraj.stats.sequential import BETTER, MAX_PAIRS, UNDECIDED, WORSE
from causaltraj.trials.baseline import baseline_rollouts, with_baseline
from causaltraj.trials.gain_sources import source_sentences
from causaltraj.trials.guard import Guard
from causaltraj.trials.paired import PairedTrial
from causaltraj.trials.verdicts import (
    SequentialTest,
    Tolerances,
    default_tolerances,
    sequential_test,
)
from causaltraj.verbs.evaluate import differences, sentences
from causaltraj.verbs.evaluate.evaluation import Details, Evaluation
from causaltraj.verbs.evaluate.examples import examples_of, histogram_of
from causaltraj.verbs.evaluate.rare import InverseSampling, are_few, risky_starts
from causaltraj.verbs.evaluate.sample import (
    BASELINE,
    DIFFERENCE,
    FAILED,
    POLICY,
    RETURN,
    Sample,
    by_ending,
    ending_labels,
    side_rows,
)
from causaltraj.verbs.evaluate.warning_signs import play_with_signs

EPISODES = 2000
MAX_PAIRS_SCALE = 16
FAILURE_TOLERANCE = 0.02
MIN_BUDGET = 100
BUDGET, DUEL_BUDGET = 300_000, 3_000_000
IMAGE_BUDGET, IMAGE_DUEL_BUDGET = 100_000, 400_000
# For finding where a loss comes from: a multiple of the test's own steps, within limits.
LOSS_MULTIPLE, MIN_LOSS_STEPS, LOSS_STEPS, LOSS_SHARE = 4, 100_000, 400_000, 0.2
MIN_EPISODES_IN_BUDGET = 20
PILOT_PAIRS, PILOT_SHARE = 32, 0.1
REPLAYS, REPLAY_SHARE = 3, 0.02  # of episodes whose seeds are offered
FIRST_REPLAYS = 32
MIN_PRECISION, PRECISION_SCALE = 1.01, 30  # the latter of the default budget
SCREENING_STEPS, SCREENING_SHARE = 200_000, 0.1
TOO_SMALL = "The budget did not allow one whole episode of each policy. Raise --budget."


@verb
def evaluate(
    env: Any,
    policy: PolicyLike | AnyPath,
    *,
    episodes: int | None = None,
    baseline: PolicyLike | AnyPath | None = None,
    baseline_vec_normalize: Any = None,
    tolerance: float | None = None,
    failure_tolerance: float | None = None,
    precision: float | None = None,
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
        episodes: How many to play: by default 2,000, or one in every lane, if the budget allows.
            With a baseline, the most pairs, since the test stops when its verdict is clear.
        baseline: The policy to compare with, such as an earlier checkpoint.
        baseline_vec_normalize: Its `VecNormalize` statistics, unless they lie beside it.
        tolerance: The loss in mean return that still counts as no worse. By default 5% of the
            baseline's lead over random play, but at most the larger of 5% of its return and a
            quarter of its standard deviation.
        failure_tolerance: The same for a rise in the failure rate. By default 0.02.
        precision: Play until the failure rate's interval is within this factor on each side, or
            until `episodes` or the budget end. The default budget is then 30 times as large.
        budget: The most environment steps to play. Unless `episodes` is given, by default 300,000,
            or 3,000,000 with a baseline; on pixels 100,000 and 400,000. Off pixels it is at least
            a whole episode for every lane. Both defaults grow with the lanes beyond 32. Where
            failures are few, the default has 200,000 more for finding risky starts.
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
        check_count("episodes", episodes, 2, MAX_EVAL_EPISODES)
    if budget is not None:
        check_count("budget", budget, MIN_BUDGET, MAX_BUDGET)
    if tolerance is not None and not (isinstance(tolerance, Real) and 0 <= tolerance < math.inf):
        raise InputError(f"tolerance must be a number of at least 0, not {tolerance!r}.")
    if failure_tolerance is not None:
        check_share("failure_tolerance (0.02 is 2 points)", failure_tolerance, zero=True, one=True)
    if precision is not None and not (
        isinstance(precision, Real) and MIN_PRECISION <= precision < math.inf
    ):
        raise InputError(
            f"precision is a factor of at least {MIN_PRECISION}, such as 2 for an interval from "
            f"half the rate to twice it, not {precision!r}."
        )
    refuse_unused(["precision"] * (None not in (precision, baseline)), "a verdict has its own test")
    check_share("level", level)
    check_seed(seed)
    asked = {"episodes": episodes, "tolerance": tolerance, "failure_tolerance": failure_tolerance}
    if baseline is None:
        unused = [name for name in ("tolerance", "failure_tolerance") if asked[name] is not None]
        unused += ["baseline_vec_normalize"] * (baseline_vec_normalize is not None)
        refuse_unused(unused, "there is no baseline to compare with")

    built = build_system(env, policy, options, any_actions=True)
    first = EpisodeSeed(seed, Purpose.EVALUATION, 0)
    built, other = with_baseline(env, built, baseline, baseline_vec_normalize, options, first)
    steps = int(budget or (MAX_BUDGET if episodes else _default_budget(built, other is not None)))
    sampling = None
    if precision is not None:
        sampling = InverseSampling(float(precision), level, progress, episodes)
        steps = int(budget or min(PRECISION_SCALE * steps, MAX_BUDGET))
    screening = 0  # the steps that are kept for finding risky starts
    if other is None and built.lanes is None and built.readable_features:
        screening = (
            int(SCREENING_SHARE * steps * (sampling is not None)) if budget else SCREENING_STEPS
        )
        screening = min(screening, SCREENING_STEPS)
        steps = min(steps + screening * (not budget), MAX_BUDGET)
    most = steps
    if episodes:
        most = (episodes + 2 * PILOT_PAIRS) * built.step_limit
        most += (most + LOSS_STEPS) * (other is not None)
    with (
        open_executor(workers, scheduler, executor) as pool,
        open_rollouts(built, first.stream(Purpose.PILOT), pool, steps) as rollouts,
        rollouts.budget.shown("Evaluating", progress, is_open_ended=True, most=most),
    ):
        if other is None:
            wanted = episodes or max(EPISODES * built.budget_scale, rollouts.system.copies.max_open)
            wanted = episodes or MAX_EVAL_EPISODES if sampling else wanted
            result = evaluate_alone(rollouts, first, wanted, level, sampling, screening)
        else:
            failures = FAILURE_TOLERANCE if failure_tolerance is None else failure_tolerance
            pairs = episodes or MAX_PAIRS * min(built.budget_scale, MAX_PAIRS_SCALE)
            result = _evaluate_against(rollouts, other, first, pairs, tolerance, failures, level)
    own = result.performance()
    warn_if_below_training(built.policy, options.max_steps, own.mean_return, own.episodes)
    notes = list(result.notes)
    is_short = episodes and own.episodes < episodes and other is None and sampling is None
    if is_short and sentences.ONE_EPISODE not in notes:
        notes.append(f"The budget allowed only {own.episodes:,} of the {episodes:,} episodes.")
    asked |= {"precision": precision, "budget": budget, "level": level, "seed": seed}
    recorded = {**asked, **built.ending_options(), "baseline": other and other.settings.policy}
    return replace(result, provenance=result.provenance.of_result(recorded, notes))


def _default_budget(system: System, has_baseline: bool) -> int:
    if system.default_features.is_readable:
        every_lane = system.lanes.count * system.step_limit if system.lanes else 0
        least = (DUEL_BUDGET if has_baseline else BUDGET) * system.budget_scale
        return min(max(least, math.ceil(every_lane / (1 - REPLAY_SHARE))), MAX_BUDGET)
    return IMAGE_DUEL_BUDGET if has_baseline else IMAGE_BUDGET


def _without_states(rollouts: Rollouts, system: System) -> Rollouts:
    budget = rollouts.budget
    budget.horizon = min(system.step_limit, max(1, budget.limit // MIN_EPISODES_IN_BUDGET))
    return rollouts.of(replace(system.without_states(), features=system.features))


def evaluate_alone(
    rollouts: Rollouts,
    first: EpisodeSeed,
    episodes: int,
    level: float,
    sampling: InverseSampling | None = None,
    screening: int = 0,
) -> Evaluation:
    """`screening` steps are kept for finding risky starts, which also gets any that are spare."""
    system = rollouts.system
    steps = (1 - REPLAY_SHARE) * (rollouts.budget.left - screening)
    playing = _without_states(rollouts.within(steps), system)
    played = play_with_signs(playing, first, episodes, sampling)
    has_seeds = rollouts.reproducible.policy
    unfinished = [played.unfinished.words(has_seeds)] if played.unfinished else []
    if not len(outcomes := played.outcomes):
        raise InputError("The budget did not allow one whole episode. Raise --budget.")
    outcomes = sampling.stopped(outcomes) if sampling else outcomes
    is_one_episode = rollouts.repeats_one(outcomes)
    if is_one_episode:
        outcomes = outcomes.first(1)
    # Noise that the probe missed is likeliest to show in the rare and the bad.
    shown = np.lexsort((outcomes.returns, outcomes.failed != 1))[:REPLAYS].tolist()
    sample, why_no_seeds = _sample(_without_states(rollouts, system), first, outcomes, shown)
    risky = None
    is_wanted = are_few(outcomes) and (sampling is not None or outcomes.failed.any())
    if is_wanted and sample.seeds and system.settings.env_seed is None:
        with until_stopped() as stop:
            steps = max(SCREENING_STEPS, SCREENING_SHARE * rollouts.budget.spent)
            risky = risky_starts(_without_states(rollouts.within(steps), system), first, outcomes)
        why_no_seeds += stop
    is_alike = played.are_alike and outcomes.are_alike
    signs = sorted(played.signs, key=lambda sign: -(outcomes.labels == sign.ending).sum())
    why = [
        *_far_inputs(system, played.values),
        *sentences.start_sentences(risky, level),
        *sentences.sign_sentences(sample, signs, system.readable_features is not None),
    ]
    method = [
        *sentences.failure_sentences([outcomes]),
        *[sentences.OF_SIGNS] * bool(signs),
        sentences.interval_sentence(level, False),
    ]
    notes = [
        " ".join(
            [
                sentences.performance_sentence(outcomes.performance(level), not unfinished),
                *unfinished,
            ]
        ),
        *([sentences.precision_sentence(sampling, outcomes)] if sampling else []),
        *[sentences.ONE_EPISODE] * is_one_episode,
        *[sentences.ALL_ALIKE] * is_alike,
        *sentences.spread_sentence(sample),
        *sentences.unmet_sentences([outcomes], system.endings.failures),
        *sentences.unnamed_sentences(outcomes),
        *why_no_seeds,
    ]
    endings = by_ending(outcomes, ending_labels(outcomes))
    details = replace(
        _details(system, sample, endings),
        signs=signs,
        risky_starts=risky,
        examples=examples_of(sample, risky),
        histogram=histogram_of({POLICY: outcomes}),
    )
    rows = side_rows(POLICY, outcomes, endings, level)
    return _evaluation(rollouts, first, rows, details, notes, why, method)


def _far_inputs(system: System, values: Sequence[Array]) -> list[str]:
    """`values` are features, which serve if they are the observation's own numbers."""
    inputs = Numbers.of_inputs(system)
    is_observed = (system.features or system.default_features).source == "observation"
    if not (system.training and len(inputs) and is_observed and len(values)):
        return []
    episodes = [own for own in map(inputs.read_from, values) if own is not None]
    return far_sentences(inputs, Training.of(inputs), episodes)


def _sample(
    rollouts: Rollouts, first: EpisodeSeed, outcomes: Outcomes, shown: Sequence[int]
) -> tuple[Sample, list[str]]:
    """With the seeds only if the episodes that are `shown` repeat from them, and else why not."""
    if rollouts.system.copies.is_plain_loop:  # A copy that has worn no longer plays its first ones.
        shown = [*shown, *range(min(FIRST_REPLAYS, len(outcomes)))]
    replays = [(Request(first.replayable(n)), outcomes[n : n + 1]) for n in shown]
    count = 0
    with until_stopped() as stop:
        count = len(outcomes) * rollouts.plays_again(replays)
    seeds = rollouts.system.reset_seeds(islice(first.replayables(), count))
    return Sample(outcomes, seeds), stop or [sentences.NO_SEEDS] * (
        rollouts.reproducible.policy and not seeds
    )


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
    own = _without_states(testing, system)
    other = baseline_rollouts(own, _without_states(testing, baseline).system, first)
    if tolerance is None:
        tolerances, guard = _piloted(other, first, failure_tolerance)
    else:
        tolerances, guard = Tolerances(float(tolerance), failure_tolerance), Guard.of(own, first)
    spent_before = testing.budget.spent
    trial = PairedTrial(own, first.replayables(), guard, max_episodes=pairs)
    test = sequential_test(trial, OtherPolicy(other), POLICY_ALONE, pairs, tolerances)
    result = test.result
    if not len(result):
        raise InputError(TOO_SMALL)
    steps = testing.budget.spent - spent_before
    shown = differences.lost_most(result)[:REPLAYS]
    sample, why_no_seeds = _sample(_without_states(rollouts, system), first, result.after, shown)
    notes = [
        *sentences.verdict_sentences(test, steps, bool(sample.seeds), level),
        *[sentences.ONE_EPISODE] * result.is_one_episode,
        *sentences.unmet_sentences([result.after, result.before], system.endings.failures),
        *result.watch.sentences(),
        *why_no_seeds,
    ]
    endings = {ending.name: ending.after for ending in differences.endings_of(result)}
    rows = differences.verdict_rows(test, level)
    moved = {
        r["measure"] for r in rows if r["policy"] == DIFFERENCE and r["ci_low"] * r["ci_high"] > 0
    }
    measure, is_gain = _clear_difference(test)
    why = source_sentences(result, moved) if measure or moved & {*result.after.labels} else []
    method = [
        *sentences.failure_sentences([result.after, result.before]),
        sentences.interval_sentence(level, True),
    ]
    lost = [] if is_gain else differences.lost_episodes(result, sample.seeds)
    details = replace(
        _details(system, sample, endings),
        verdict=test.verdict,
        tolerance=tolerances.returns,
        failure_tolerance=tolerances.failures,
        lost_episodes=lost,
        examples=examples_of(sample, lost=lost),
        histogram=histogram_of({POLICY: result.after, BASELINE: result.before}),
    )
    # The experiment has both policies act in one episode, so they must see the same.
    if measure and baseline.make_env is system.make_env and INTERRUPTED not in notes:
        from causaltraj.verbs.evaluate.losses import find_losses

        steps = min(max(LOSS_MULTIPLE * testing.budget.spent, MIN_LOSS_STEPS), LOSS_STEPS)
        experiment = rollouts.within(steps, testing.budget.horizon)
        with until_stopped() as stop:
            losses = find_losses(experiment, baseline.policy, first, measure == FAILED, is_gain)
            details = replace(details, losses=losses, loss_measure=measure, traces_gain=is_gain)
            why += sentences.loss_sentences(losses, measure, is_gain)
            method += [sentences.OF_SITUATIONS] * bool(losses)
        notes += stop
    return _evaluation(rollouts, first, rows, details, notes, why, method)


def _piloted(baseline: Rollouts, first: EpisodeSeed, failures: float) -> tuple[Tolerances, Guard]:
    """From the baseline and the default action, on episodes that the test does not use."""
    pilot = PairedTrial(baseline, first.stream(Purpose.PILOT).replayables(), Guard())
    steps = PILOT_SHARE * baseline.budget.left
    try:
        (result,) = pilot.compare(DEFAULT_ALONE, [POLICY_ALONE], PILOT_PAIRS, steps)
    except EpisodeError as error:
        raise EpisodeError(
            "The default tolerance is set by playing the baseline and random actions, which "
            f"failed. To do without that, give --tolerance. {error}"
        ) from error
    if not len(result):
        raise InputError(TOO_SMALL)
    words = "random play" if baseline.system.default.rule == "random" else "the default action"
    tolerances = default_tolerances(result.after, result.before, failures, words)
    return tolerances, Guard.of(baseline, first, result.before)


def _clear_difference(test: SequentialTest) -> tuple[str, bool]:
    """The measure in which there is one to trace, if any, and whether it is a gain."""
    if test.verdict in (WORSE, UNDECIDED) and test.returns.high < 0:
        return RETURN, False
    if test.verdict in (BETTER, UNDECIDED) and test.returns.low > 0:
        return RETURN, True
    is_of_failures = test.verdict in (WORSE, BETTER) and test.result.watch.is_all_named
    return FAILED * is_of_failures, test.verdict == BETTER


def _details(system: System, sample: Sample, endings: Mapping[str, Array]) -> Details:
    return Details(
        env=system.settings.env,
        failed_seeds=sample.seeds_where(sample.outcomes.failed == 1),
        example_seeds=sample.example_seeds(endings),
        failure_endings=sample.failure_endings,
    )


def _evaluation(
    rollouts: Rollouts,
    first: EpisodeSeed,
    rows: list[dict[str, Any]],
    details: Details,
    notes: list[str],
    why: list[str],
    method: list[str],
) -> Evaluation:
    origin = Provenance.from_origin(vars(rollouts.system.settings))
    origin = replace(origin, abstraction=None, fitted_abstraction={})
    provenance = origin.of_result({}, [*notes, *rollouts.caveats()], why=why, method=method)
    # A vector simulator has no films, and stays open for as long as anything holds it.
    filming = partial(_film, rollouts.system, first) if details.examples else None
    return Evaluation(table_of(rows, Evaluation._COLUMNS), provenance, details, filming)


def _film(system: System, first: EpisodeSeed, reset: int) -> Film:
    return film_of(system.without_states(), Request(first.from_reset(reset)))
