"""`Faults` in words, a table and a plot."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from causaltraj.core.provenance import FINDINGS, METHOD
from causaltraj.core.text import (
    counted,
    interval,
    likely,
    listed,
    number,
    percent,
    rough,
    signed,
    told_apart,
)
from causaltraj.edits.patches import Patch
from causaltraj.pages.blocks import (
    Block,
    Bullets,
    Page,
    Pictures,
    Section,
    Table,
    Text,
    bullets_under,
)
from causaltraj.pages.figures import MAX_BARS, chart, intervals_figure
from causaltraj.pages.films import film_blocks
from causaltraj.stats.performance import change_text, estimate_text
from causaltraj.verbs.debug.stages import TRADE_OFF, UNCLEARED, VETOED

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from causaltraj.trials.result import TrialResult
    from causaltraj.verbs.debug.confirmation import Confirmation
    from causaltraj.verbs.debug.faults import Faults, FaultSearch

# Of the note that gives the returns.
OUTCOME_OPENINGS = PATCHED, NONE_CONFIRMED = "With the confirmed patches", "No fault was confirmed."
MAX_TOLD = 200  # characters of an edit that heads a page
ERRORS_TO_SETTLE = 4
MIN_EPISODES_TO_SETTLE = 16
TESTING_SHARE = 0.08  # of a budget, about what one finalist's test gets
WORTHS = (
    "These edits were tested together. What is lost without each was measured "
    "on a few further episodes, and is only a rough guide."
)
TO_USE = (
    "--export patch.py, which can stand beside --out, writes the edits as code. That file's "
    "patch(policy) gives the mended policy, needs only NumPy, and serves as a --policy. Where an "
    "edit undoes a wrong order, sign or unit, it is better to mend that in your own configuration."
)
ONE_EPISODE = (
    "The policy plays the same episode again and again, and it counts once. With no other episode "
    "to test on, nothing can be confirmed. Leave out --env-seed, or, if only that episode matters, "
    "set `confirmed` in the table yourself."
)


def printed(faults: Faults) -> list[Block]:
    table = faults_table(faults)
    answer, findings = _answer(faults)
    return [
        Text(answer),
        *[table] * bool(table.rows),
        Bullets(findings),
        *bullets_under("How sure", faults._notes_on(METHOD)),
    ]


def page(faults: Faults) -> Page:
    answer, findings = _answer(faults)
    is_patched = bool(len(faults.confirmed_rows))
    returns = chart("returns", "The mean return, before and after", _returns_figure, faults)
    has_returns = is_patched and math.isfinite(faults.return_before + faults.return_after)
    sections = [
        Section("edits", "What mends it", [faults_table(faults)]),
        Section(
            "findings",
            "What changes" if is_patched else "What was found",
            [Bullets(findings), *[Pictures([returns])] * has_returns],
        ),
        Section("film", "One episode, before and after", _films(faults)),
        Section("use", "How to use it", [Text(TO_USE)] * is_patched),
        Section("notes", "How sure", [Bullets(faults._notes_on(METHOD))]),
    ]
    return Page(answer, sections)


def _answer(faults: Faults) -> tuple[str, list[str]]:
    """It names the mend, unless a warning comes first. Then the further findings."""
    first = faults._answer or repr(faults)
    findings = faults._notes_on(FINDINGS)
    if (seed := faults.search.shown_seed) is not None:
        findings.append(f"The episode of seed {seed} is typical of those that gain.")
    changes = list(faults.confirmed_rows["change"])
    if not (changes and first.startswith(PATCHED)) or faults.search.is_from_log:
        return first, findings
    mend = (
        f"{len(changes)} edits improve it. With them"
        if changes[1:]
        else "One edit improves it. With that"
    )
    if len(changes) == 1 and len(changes[0]) <= MAX_TOLD:
        mend = f"{changes[0]} With that edit"
    answer = f"{mend}, {change_text(*faults.before_and_after(), has_ranges=False)}."
    return answer, [first, *findings]


def _films(faults: Faults) -> list[Block]:
    blocks: list[Block] = []
    for name, film in zip(("As it is", "Mended"), faults._films(), strict=False):
        caption = f"{name} (seed {faults.search.shown_seed}): {film.words}"
        blocks += film_blocks(name.lower().replace(" ", "-"), film.frames, caption)
    return blocks


def _returns_figure(faults: Faults) -> Figure:
    table = pd.DataFrame(
        {
            "name": name,
            "mean": own.mean_return,
            "ci_low": own.return_low,
            "ci_high": own.return_high,
        }
        for name, own in zip(("as it is", "mended"), faults.before_and_after(), strict=True)
    )
    return intervals_figure(table, "name", "mean", "Mean return, and its range")


def plot(faults: Faults) -> Figure:
    shown = faults.to_frame().head(MAX_BARS)
    label = "Gain from the edit\n(filled where confirmed)"
    return intervals_figure(shown.assign(clear=shown["confirmed"]), "change", "gain", label)


def faults_table(faults: Faults) -> Table:
    """The confirmed edits and the trade-offs."""
    table = faults.to_frame().query("confirmed or trade_off")
    rows = [
        [
            str(row.patch),
            row.change,
            "confirmed" if row.confirmed else "trade-off",
            estimate_text(row.gain, row.ci_low, row.ci_high),
            number(row.gain_alone),
            number(row.worth),
            f"{signed(float(f'{100 * row.failed_change:.2g}'))} points"
            if pd.notna(row.failed_change)
            else number(None),
            "" if pd.isna(row.episode_seed) else str(row.episode_seed),
        ]
        for row in table.itertuples()
    ]
    header = [
        "No.",
        "Edit",
        "Verdict",
        "Gain",
        "Gain alone",
        "Lost without it",
        "Failures",
        "Seed that shows it",
    ]
    blank = {"", number(None)}
    is_lone = _is_lone(faults)
    hidden = ["No.", "Verdict", "Gain", "Failures", *["Gain alone"] * (len(rows) == 1)] * is_lone
    hidden += header[-1:] * (is_lone and faults.search.shown_seed is not None)
    shown = [
        n
        for n, name in enumerate(header)
        if name not in hidden and any(row[n] not in blank for row in rows)
    ]
    return Table(
        [header[n] for n in shown], [[row[n] for n in shown] for row in rows], 1 if is_lone else 3
    )


def _is_lone(faults: Faults) -> bool:
    """The gain of a lone patch is the whole gain, which the notes have from further episodes."""
    table = faults.to_frame().query("confirmed or trade_off")
    return bool(
        table["patch"].nunique() == 1 and table["confirmed"].all() and faults.search.episodes
    )


def _whole_gain(faults: Faults) -> str:
    return _gain_text(faults.return_after - faults.return_before, *faults.search.gain_interval)


def _gain_text(gain: float, low: float, high: float) -> str:
    if not low < high:
        return f"{number(gain)} ({likely(low, high)})"
    return "{} (likely {} to {})".format(*told_apart(gain, low, high))


def gain_words(faults: Faults, row: Any) -> str:
    is_whole = _is_lone(faults) and not faults.search.is_from_log
    gain = _whole_gain(faults) if is_whole else _gain_text(row.gain, row.ci_low, row.ci_high)
    count = int((faults.confirmed_rows["patch"] == row.patch).sum())
    subject = f"the mend's {count} edits together gain" if count > 1 else "the mend gains"
    return f"{subject} {gain}, averaged over all episodes"


def mended_sentence(faults: Faults) -> str:
    """In differences, since a report's figures for the policy itself are from other episodes."""
    if not faults.search.episodes:
        return ""
    if faults.search.is_from_log:
        return f"By the log, the edits add {interval(*faults.search.gain_interval)} to the return."
    before, after = faults.before_and_after()
    fall = before.failed - after.failed
    failures = f", and take {number(100 * fall, 2)} percentage points off the failure rate"
    return f"The edits add {_whole_gain(faults)} to the mean return{failures * (fall > 0)}."


def missable_sentence(faults: Faults) -> str:
    if faults.search.is_from_log:
        return next(note for note in (*faults.notes, "") if not note or "been missed" in note)
    if math.isfinite(faults.missable) and faults.search.tried:
        return f"An action that gains up to {number(faults.missable, 2)} could have been missed."
    return "That does not rule one out. The command debug can search for longer."


def trained_sentences(found: FaultSearch, is_patched: bool) -> list[str]:
    if math.isnan(there := found.trained_return) or not found.episodes:
        return []
    share = found.return_after / there if there > 0 else math.nan
    gets = (
        " The mended policy gets "
        f"{'as much' if share >= 1 else f'about {percent(share)} of that'} here."
    )
    return [
        f"Where it was trained, the policy returns about {number(there)}."
        + gets * (is_patched and share > 0)
    ]


def outcome_sentence(found: FaultSearch, is_patched: bool, level: float, compares: bool) -> str:
    if not is_patched:
        own = (
            f" The mean return is {found.before.return_text} in "
            f"{counted(found.episodes, 'episode')}."
        )
        mends = " No rewiring between the two simulators raises the return." * compares
        return NONE_CONFIRMED + mends + own * bool(found.episodes)
    if not found.episodes:
        return "The budget left no episode to measure the patched policy's return on."
    low, high = found.gain_interval
    gain = f"between {number(low)} and {number(high)} ({level:.0%} interval)"
    if not low < high:
        gain = number(found.return_after - found.return_before)
    return (
        f"{PATCHED} {change_text(found.before, found.after)}. That is a gain of {gain}, on "
        f"{found.episodes:,} new episodes that were not used to pick them."
        + " They are too few to show the gain alone, which a test on others did."
        * (low <= 0)
    )


def tried_sentence(found: FaultSearch, patches: Iterable[Patch]) -> str:
    kinds = sorted(set(map(_kind, patches)))
    tried = "The search had no change to try."
    if kinds:
        tried = f"The search tried {counted(found.tried, 'change')}: {listed(kinds)}."
    if math.isfinite(found.missable):
        return (
            f"{tried} Every other action was then tested in each state that it met, and none gains "
            f"more than {number(found.missable, 2)}. A fault could have been missed if it is "
            "smaller, or takes several changes at once to mend."
        )
    return f"{tried} A fault of any size could have been missed if it takes another change to mend."


def _kind(patch: Patch) -> str:
    if patch.edit is not None:
        return "edits of an input" if "input" in patch.edit.kind else "edits of the action"
    where = "in one state" if patch.rule is None else "inside a rule"
    whose = "the reference's" if patch.needs_reference else "another"
    return f"{whose} action {where}"


def caution_sentences(tests: Confirmation, has_seeds: bool) -> list[str]:
    stages = [verdict.stage for verdict in tests.verdicts.values()]
    lines = [ONE_EPISODE] * tests.is_one_episode
    if tests.worths:
        lines.append(WORTHS)
    elif any(len(fix) > 1 for fix in tests.confirmed):
        lines.append(
            "Some edits were tested together, so only their joint gain is confirmed. Gains alone "
            "come from fewer episodes, and need not add up: an edit that loses alone can help "
            "beside the others. One may also be idle, which a larger budget would weed out."
        )
    traded = [verdict.paired for verdict in tests.verdicts.values() if verdict.stage == TRADE_OFF]
    if traded:
        lines.append(
            f"Left out as a trade-off: {counted(len(traded), 'patch', 'patches')} with a higher "
            f"return, but more failures. With {'the first' if len(traded) > 1 else 'it'}, the "
            f"policy {traded[0].rise_words()}. PatchedPolicy(trade_offs=True) applies it too."
        )
    held = [tests.guarded[fix] for fix, v in tests.verdicts.items() if v.stage == UNCLEARED]
    if held:
        lines.append(
            f"Left out though it gains: {counted(len(held), 'patch', 'patches')}. "
            f"{held[0].guard_sentence('The patched policy', has_seeds)}"
            + " A larger budget can settle that."
            * held[0].is_whole
        )
    if count := stages.count(VETOED):
        lines.append(
            f"Vetoed: {counted(count, 'patch', 'patches')} passed the test, but the last "
            "measurement did not bear that out."
        )
    passed = [tests.guarded[fix] for fix in tests.confirmed[-1:]]
    lines += (result.guard_sentence("The patched policy", has_seeds) for result in passed)
    lines += (line for result in [*traded, *passed, *held][:1] for line in result.watch.sentences())
    if not held and tests.measured.unfinished is not None:
        lines.append(tests.measured.unfinished.words(has_seeds))
    return lines


def open_sentences(candidates: Sequence[TrialResult], budget: int) -> list[str]:
    """Of the candidates that gained more than their standard error, and were not confirmed."""
    from causaltraj.verbs.debug.confirmation import episodes_to_show

    hopeful = [one for one in candidates if episodes_to_show(one, 1) < len(one)]
    if not hopeful:
        return []
    best = min(hopeful, key=lambda one: episodes_to_show(one, 1))
    episodes = max(episodes_to_show(best, ERRORS_TO_SETTLE), MIN_EPISODES_TO_SETTLE)
    steps = episodes * (best.before.steps.mean() + best.after.steps.mean())
    return [
        f"Still open: {counted(len(hopeful), 'candidate')} that gained, but could have by luck. "
        f"The clearest gained {number(best.gains.mean())} in {len(best):,} episodes. If "
        f"that is real, a budget of about {rough(max(steps / TESTING_SHARE, 2 * budget))} "
        "steps (--budget) would settle it."
    ]
