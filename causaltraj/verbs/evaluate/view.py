"""An `Evaluation` in words, tables and a plot. The first sentence is the answer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from causaltraj.core.limits import MAX_EVAL_EPISODES
from causaltraj.core.text import (
    RARE,
    counted,
    interval,
    number,
    number_text,
    one_in,
    percent,
    rate_words,
    rough,
    signed,
    told_apart,
)
from causaltraj.pages.blocks import Block, Bullets, Heading, Section, Table, Text
from causaltraj.pages.figures import MAX_BARS, intervals_figure
from causaltraj.pages.render import write_sections
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.simulators.endings import TERMINATED
from causaltraj.stats.intervals import rate_interval
from causaltraj.stats.performance import TOO_FEW, Performance, estimate_text, rate_text
from causaltraj.stats.sequential import MAX_PAIRS, MIN_PAIRS_TO_PASS, NO_WORSE, UNDECIDED, WORSE
from causaltraj.tasks.endings import UNSUCCESSFUL
from causaltraj.trials.guard import ANY_GUARDED, quoted
from causaltraj.trials.verdicts import SequentialTest
from causaltraj.verbs.evaluate.sample import DIFFERENCE, FAILED, POLICY, RETURN, Sample

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.verbs.evaluate.evaluation import Evaluation, Loss, RiskyStarts, WarningSign
    from causaltraj.verbs.evaluate.rare import InverseSampling

TITLE = "How good is it, and how does it fail?"
NO_SEEDS = (
    "Episodes that were played again did not repeat: something has randomness that the seed does "
    "not set, or changes with use. So no seed is offered."
)
ALL_ALIKE = (
    "All episodes went alike, whatever their seeds, so they may be copies of one. They say nothing "
    "of any other start."
)
ONE_EPISODE = (
    "With env_seed, nothing is left to chance: every episode is a copy of one, which counts once. "
    "This says nothing of other seeds."
)
MAX_LOSS_SENTENCES = 3
FEW_RETURNS = 10  # whose 5% and 95% quantiles are their ends
MAX_SEEDS = 5
EXAMPLE_RATE = 0.001
ALIASES = (TERMINATED, UNSUCCESSFUL)


def printed(evaluation: Evaluation) -> list[Block]:
    findings, *further = _sections(evaluation)
    titled: list[Block] = [Text(_first_note(evaluation)), *findings.blocks]
    for section in further:
        titled += [Heading(section.title), *section.blocks]
    return titled


def save_page(evaluation: Evaluation, path: Path) -> None:
    write_sections(path, _first_note(evaluation), _sections(evaluation))


def _first_note(evaluation: Evaluation) -> str:
    return "".join(evaluation.notes[:1])


def plot(evaluation: Evaluation) -> Figure:
    table = evaluation.to_frame()
    rates = table[(table["policy"] != DIFFERENCE) & (table["measure"] != RETURN)]
    rates = rates.dropna(subset="value").sort_values("measure", kind="stable")
    named = rates.assign(name=rates["measure"] + ", " + rates["policy"])
    return intervals_figure(named.head(2 * MAX_BARS), "name", "value", "Share of episodes")


def _sections(evaluation: Evaluation) -> list[Section]:
    """All but the first note, which heads the page."""
    details = evaluation.details
    sections = [
        Section("findings", details.env or "Findings", [Bullets(evaluation.notes[1:])]),
        Section("endings", "Returns and endings", [_measures_table(evaluation)]),
    ]
    if details.lost_episodes:
        sections.append(
            Section(
                "seeds", "The seeds that lost most, or newly failed", [_seeds_table(evaluation)]
            )
        )
    if details.losses:
        sections.append(Section("losses", "Where the two act differently", _losses(evaluation)))
    return sections


def failures_section(evaluation: Evaluation) -> Section:
    return Section("failures", TITLE, [Bullets(evaluation.notes), _measures_table(evaluation)])


def _measures_table(evaluation: Evaluation) -> Table:
    table = evaluation.to_frame().dropna(subset="value")
    sides = list(dict.fromkeys(table["policy"]))
    cells = {(row.policy, row.measure): _cell(row) for row in table.itertuples()}
    rows = [
        [
            {RETURN: "Mean return", FAILED: "Failure rate"}.get(measure, f"Ending: {measure}"),
            *(cells.get((side, measure), "") for side in sides),
            ", ".join(map(str, evaluation.details.example_seeds.get(measure, ()))),
        ]
        for measure in dict.fromkeys(table["measure"])
    ]
    seeds = "Seeds that show it" if sides == [POLICY] else "The policy's seeds"
    header = ["", *map(str.capitalize, sides), seeds]
    end = None if any(row[-1] for row in rows) else -1
    return Table(header[:end], [row[:end] for row in rows])


def _cell(row: Any) -> str:
    text = estimate_text if row.measure == RETURN else rate_text
    return text(row.value, row.ci_low, row.ci_high)


def _seeds_table(evaluation: Evaluation) -> Table:
    rows = [
        [
            str(lost.seed),
            lost.policy_ending,
            lost.baseline_ending,
            number(lost.policy_return),
            number(lost.baseline_return),
            signed(lost.policy_return - lost.baseline_return),
        ]
        for lost in evaluation.details.lost_episodes
    ]
    header = ["Seed", "Policy's ending", "Baseline's", "Policy's return", "Baseline's", "Change"]
    return Table(header, rows, 3)


def _losses(evaluation: Evaluation) -> list[Block]:
    is_rate = evaluation.details.loss_measure == FAILED
    unit = 100 if is_rate else 1
    rows = [
        [
            loss.words,
            loss.change,
            "clear" if loss.clear else "not proven",
            number(unit * loss.cost),
            interval(unit * loss.ci_low, unit * loss.ci_high),
            percent(loss.met),
        ]
        for loss in evaluation.details.losses
        if math.isfinite(loss.cost)
    ]
    meaning = "points of failure rate" if is_rate else "return"
    return [
        Text(
            f"A cost is in {meaning}, for an episode that meets the situation. It is clear if it "
            "stands out even when all situations are tested."
        ),
        Table(["Situation", "The policy", "Verdict", "Cost", "Range", "Episodes"], rows, 3),
    ]


def performance_sentence(own: Performance, is_whole: bool) -> str:
    """Unless the sample is whole, it lacks an episode that was too long."""
    episodes = counted(own.episodes, "episode") + " that ended" * (not is_whole)
    returns = f"The policy returns {own.return_text} on average"
    if math.isnan(own.failed):
        return f"{returns}, in {episodes}."
    if not own.failed and not is_whole:
        return f"{returns}, with no failure in {episodes}."
    if not own.failed:
        return (
            f"{returns}, with no failure in {episodes}. Its true failure rate could still be as "
            f"high as {rate_words(own.failed_high)}."
        )
    if own.failed < RARE:
        failures = counted(round(own.failed * own.episodes), "failure")
        return f"{returns}, and its failure rate is {own.failed_text}: {failures} in {episodes}."
    return f"{returns}, and fails in {own.failed_text} of {episodes}."


def cost_sentence(sampling: InverseSampling, length: float, steps_left: int) -> str:
    needed = sampling.needed
    episodes = max(1, int(steps_left / length))
    bound = rate_interval(0, episodes, sampling.level)[1]
    return (
        f"A failure rate within a factor of {sampling.factor:g} takes {needed:,} failures. At "
        f"{one_in(EXAMPLE_RATE)}, that is {rough(needed / EXAMPLE_RATE)} episodes and "
        f"{rough(needed / EXAMPLE_RATE * length)} steps. The budget allows about {rough(episodes)} "
        f"episodes, which is enough for a rate down to {rate_words(min(1, needed / episodes))}. If "
        f"none fails, they show that it is below {rate_words(bound)}."
    )


def precision_sentence(sampling: InverseSampling, outcomes: Outcomes) -> str:
    own = outcomes.performance(sampling.level)
    factor = f"a factor of {sampling.factor:g}"
    if math.isnan(own.failed):
        return f"The precision of {factor} was not reached, since there is no failure rate."
    count = round(own.failed * own.episodes)
    if count and max(own.failed / own.failed_low, own.failed_high / own.failed) <= sampling.factor:
        return f"The precision was reached: the failure rate is known within {factor} on each side."
    episodes = sampling.needed / (own.failed or own.failed_high)
    return (
        f"The precision was not reached: {factor} takes {sampling.needed:,} failures, and there "
        f"{'was' if count == 1 else 'were'} {count:,}. That would take "
        f"{'about' if count else 'at least'} {rough(episodes)} episodes and "
        f"{rough(1.2 * episodes * outcomes.steps.mean())} steps (--budget)."
    )


def start_sentences(risky: RiskyStarts | None, level: float) -> list[str]:
    if risky is None:
        return []
    picked = f"{counted(risky.picked, 'further episode')} with picked starts"
    if not risky.seeds:
        return [f"No risky starts were found: none of {picked} failed."] * bool(risky.picked)
    seeds = ", ".join(map(str, risky.seeds[:MAX_SEEDS]))
    found = (
        f"Of {picked}, {len(risky.seeds):,} failed, such as those with the seeds {seeds}. They are "
        "no part of the failure rate."
    )
    if not risky.rule:
        return [f"No rule for risky starts held up on fresh episodes. {found}"]

    def rate(count: int, episodes: int) -> str:
        text = rate_text(count / episodes, *rate_interval(count, episodes, level))
        return f"{count:,} of {episodes:,} episodes failed, which is {text}"

    return [
        f"Risky starts: {risky.rule}. These are {percent(risky.share)} of all starts. From them, "
        f"{rate(risky.inside_failures, risky.inside)}. From the others, "
        f"{rate(risky.outside_failures, risky.outside)}.",
        found,
    ]


def spread_sentence(sample: Sample) -> list[str]:
    returns = sample.outcomes.returns
    if len(returns) < 2:
        return []
    if not np.ptp(returns):
        return ["Every episode had the same return."]
    low, high = told_apart(*np.quantile(returns, [0.05, 0.95], method="nearest"))
    most = "Nine in ten" if len(returns) > FEW_RETURNS else "All"
    middle = f"{most} lie between {low} and {high}" if low != high else f"Most are {low}"
    seed = f" (seed {sample.seeds[int(returns.argmin())]})" if sample.seeds else ""
    return [
        f"Returns have a standard deviation of {number(returns.std(ddof=1))}. {middle}, and the "
        f"lowest is {number(returns.min())}{seed}."
    ]


def failure_sentences(sides: Sequence[Outcomes], named: Sequence[str] | None) -> list[str]:
    """`named` is the user's own list of failures."""
    seen = list(dict.fromkeys(label for side in sides for label in side.failures if label))
    lines = [f"Counted as failures: {quoted(seen)}."] if seen else []
    # An episode without success answers to more names than its label.
    if unseen := [
        label for label in named or () if label not in seen and not (seen and label in ALIASES)
    ]:
        lines.append(f"No episode ended as {quoted(unseen)}. Check the spelling, if one should.")
    return lines


def unnamed_sentences(outcomes: Outcomes) -> list[str]:
    if not (unnamed := list(dict.fromkeys(outcomes.labels[np.isnan(outcomes.failed)]))):
        return []
    return [
        f"There is no failure rate, since nothing says whether {quoted(unnamed)} "
        f"{'is a failure' if len(unnamed) == 1 else 'are failures'}. Name the endings that are "
        "(--failure), if need be with a function that tells them apart (--ending)."
    ]


def sign_sentences(sample: Sample, signs: Sequence[WarningSign], is_readable: bool) -> list[str]:
    if not sample.failure_endings or (sample.outcomes.failed == 1).all():
        return []
    if not is_readable:
        return ["To get warning signs on pixels, name features for them to read (--features)."]
    if not signs:
        return ["No warning sign was found that held up on further episodes."]
    lines = [
        f"Warning sign of “{sign.ending}”: {sign.rule}. Of {counted(sign.flagged, 'episode')} that "
        f"showed it in time, {sign.flagged_failures:,} ended that way, typically "
        f"{counted(round(sign.lead), 'step')} later. Of the other {sign.others:,}, "
        f"{sign.other_failures:,} did."
        for sign in signs
    ]
    caveat = (
        "Warning signs come before a failure, and need not cause it. They were found on some "
        "episodes and counted on others. In time means before an episode's last tenth, or its last "
        "ten steps if those are fewer."
    )
    return [*lines, caveat]


def verdict_sentences(test: SequentialTest, steps: int, has_seeds: bool) -> list[str]:
    """`steps` are those that the test took."""
    result = test.result
    origin = f", which is {test.tolerances.origin}" * bool(test.tolerances.origin)
    lines = [
        _headline(test),
        f"Return: {_return_verdict(test)}. The difference is {_difference(*test.returns[:3])}, and "
        f"the tolerance is {number_text(test.tolerances.returns)}{origin}.",
    ]
    for name, rate in test.rates.items():
        if name == FAILED or rate.verdict in (WORSE, UNDECIDED):
            title = {FAILED: "Failure rate", ANY_GUARDED: "All endings that are taken for failures"}
            points = _difference(0.0 - 100 * rate.mean, -100 * rate.high, -100 * rate.low)
            lines.append(
                f"{title.get(name, f'Ending “{name}”')}: {rate.verdict}. The difference in "
                f"percentage points is {points}, and the tolerance is {100 * rate.tolerance:g}."
            )
    lines += result.blocking_sentences(has_seeds)
    if test.verdict == UNDECIDED and result.is_whole:
        lines.append(_what_would_settle(test, steps))
    if test.verdict not in (WORSE, UNDECIDED) and not result.is_one_episode:
        lines.append(result.unseen_sentence())
    return lines


def _return_verdict(test: SequentialTest) -> str:
    _, low, _, tolerance, verdict = test.returns
    if verdict == UNDECIDED and low > -tolerance:
        return f"{verdict}, only because a pass takes {MIN_PAIRS_TO_PASS} pairs"
    return verdict


def _difference(mean: float, low: float, high: float) -> str:
    return estimate_text(mean, low, high) if math.isfinite(low) else f"{number(mean)} ({TOO_FEW})"


def _headline(test: SequentialTest) -> str:
    result = test.result
    own, other = result.after.returns.mean(), result.before.returns.mean()
    returns = told_apart(own, other)
    headline = (
        f"{test.verdict.capitalize()}: the policy returns {returns[0]} against the baseline's "
        f"{returns[1]}"
    )
    if result.watch.is_all_named or result.failed_change > 0:
        headline += f", and {result.rise_words()}"
    headline += f", on {counted(len(result), 'pair')} of episodes."
    if test.verdict == NO_WORSE and own < other:
        headline += f" Any loss is within the tolerance of {number_text(test.tolerances.returns)}."
    if test.verdict == WORSE and own > other and result.steepest.name != FAILED:
        headline += " Nobody said that this is a failure. If it is none, name those that are."
    if test.verdict == UNDECIDED and not result.is_whole:
        headline += " It cannot pass, since not every episode came to an end."
    return headline


def _what_would_settle(test: SequentialTest, steps: int) -> str:
    """A bound's distance from its mean falls with the root of the number of pairs."""
    n = len(test.result)
    to_pass = [float(MIN_PAIRS_TO_PASS)]
    to_fail = []
    for mean, low, high, tolerance, _ in (test.returns, *test.rates.values()):
        if not math.isfinite(low):
            continue
        if mean < -tolerance:
            to_fail.append(n * ((high - mean) / (mean + tolerance)) ** 2)
        else:
            to_pass.append(n * ((mean - low) / max(mean + tolerance, 1e-12)) ** 2)
    pairs = min(to_fail) if to_fail else max(to_pass)
    least = ""
    if n < MIN_PAIRS_TO_PASS and not to_fail:
        least = f"No policy passes on fewer than {MIN_PAIRS_TO_PASS} pairs. "
    if not pairs <= min(max(MAX_PAIRS, 4 * n), MAX_EVAL_EPISODES):
        return f"{least}More episodes are unlikely to settle it, unless you widen the tolerance."
    pairs = max(pairs, 1.5 * n)
    return (
        f"{least}If the differences stay as they are, about {rough(pairs)} pairs would settle it "
        f"(--episodes), which take about {rough(1.3 * steps * pairs / n)} steps (--budget)."
    )


def loss_sentences(losses: Sequence[Loss], measure: str) -> list[str]:
    clear = [loss for loss in losses if loss.clear]
    if not clear:
        return [
            "An experiment that mixed the two policies found no single situation with a clear "
            "cost. The loss may be spread over many, or need a larger budget to show."
        ]
    lines = []
    for loss in clear[:MAX_LOSS_SENTENCES]:
        unit = 100 if measure == FAILED else 1
        cost = estimate_text(unit * loss.cost, unit * loss.ci_low, unit * loss.ci_high)
        effect = f"adds {cost} points to the failure rate" if measure == FAILED else f"costs {cost}"
        lines.append(
            f"{loss.words}: {loss.change}. This situation comes up in {percent(loss.met)} of "
            f"episodes, and the two may agree in a part of it. In those episodes, it {effect}."
        )
    method = (
        "These costs come from further episodes in which a coin gave each situation to one policy "
        "or the other. They need not add up to the whole loss."
    )
    return [*lines, method]


def interval_sentence(level: float, has_baseline: bool) -> str:
    sentence = f"Ranges are {100 * level:g}% confidence intervals."
    if has_baseline:
        sentence += " Those of differences are the test's own, and hold whenever it stops."
    return sentence
