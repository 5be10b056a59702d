"""What faults from a log say of their evidence, and of what to do next."""

import math
import shlex
from collections.abc import Mapping, Sequence

import numpy as np

from causaltraj.core.text import counted, listed, number, percent, rough
from causaltraj.core.types import Array
from causaltraj.effects.off_policy.own_return import own_return_sentence
from causaltraj.logs.log import Log
from causaltraj.policies.actions import ActionSpace
from causaltraj.stats.intervals import MIN_EPISODES
from causaltraj.stats.performance import estimate_text
from causaltraj.trials.result import CEILING
from causaltraj.verbs.debug.faults import FaultSearch
from causaltraj.verbs.debug.from_log.endings import FAILED
from causaltraj.verbs.debug.from_log.proposals import MIN_TRIES
from causaltraj.verbs.debug.from_log.testing import MISSED_SHARE, Promise, Tested
from causaltraj.verbs.debug.stages import UNCLEARED, VETOED
from causaltraj.verbs.debug.view import NONE_CONFIRMED, PATCHED

ERRORS_FOR_A_TRIAL = 2.8  # at 5%, four times in five
FROM_A_LOG = (
    "The evidence is from the log alone, and no patched policy was played. Half of the episodes "
    "proposed the patches and the other half tested them. That assumes that chance alone picked "
    "the random actions, as the log says. The size of a gain also assumes that the {} tell what "
    "matters for the steps to come."
)
REPEATS = (
    "The patch for “{}” acts at many steps in a row, and the log shows its action for only one or "
    "two. Its gain can be far smaller, or even a loss: try it before you rely on it."
)
OPEN = (
    "The action for “{}” is clearly better at one step. The log leaves open whether it still "
    "gains when it is taken every time: try it before you rely on it."
)


def outcome_sentence(log: Log, found: FaultSearch, gain: Promise | None, level: float) -> str:
    own = own_return_sentence(log, found.before)
    if gain is None:
        return f"{NONE_CONFIRMED} {own}"
    gained = estimate_text(*gain)
    own += f" The ranges are {level:.0%} intervals."
    if math.isnan(found.return_after):
        return f"{PATCHED} the policy is estimated to gain {gained}. {own}"
    after = estimate_text(found.return_after, found.after.return_low, found.after.return_high)
    return f"{PATCHED} the policy is estimated to return {after}, a gain of {gained}. {own}"


def evidence_sentences(log: Log, tests: Sequence[Tested], has_features: bool) -> list[str]:
    lines = [FROM_A_LOG.format("features" if has_features else "states")]
    lines += (
        (REPEATS if test.repeats else OPEN).format(test.patch.state)
        for test in tests
        if test.is_confirmed and (test.repeats or test.gain.low <= 0)
    )
    stages = [test.stage for test in tests]
    if count := stages.count(UNCLEARED) - sum(test.may_harm for test in tests):
        lines.append(
            f"Left out: {counted(count, 'further lead')}. That patch changes where the policy "
            "goes, so record the patched policy to look for more."
        )
    if count := stages.count(VETOED):
        lines.append(
            f"Vetoed: {counted(count, 'patch', 'patches')} gained at one step, but not where the "
            "patches act at the later steps too."
        )
    if log.setup.system is None and any(test.is_confirmed for test in tests):
        lines.append(
            "A patch reads the table's features from the observation, in their order or by name."
            if has_features
            else "A patch takes the observation for the table's state. If it is not, give "
            "PatchedPolicy or the export an abstraction= that makes the state of it."
        )
    if not has_features and log.provenance.abstraction not in (None, "exact"):
        lines.append(
            f"The log has no features, so only its {counted(log.n_states, 'state')} were searched. "
            "To find a fault in a part of one, collect with --features observation."
        )
    return lines


def guard_sentences(
    tests: Sequence[Tested], guarded: Mapping[str, Array], labels: Array, are_named: bool
) -> list[str]:
    lines = [
        f"Left out as a trade-off: patch {place} raises the return, but {percent(test.rise)} more "
        f"of all episodes would end as “{test.ending}”. PatchedPolicy(trade_offs=True) applies it."
        for place, test in enumerate(tests, 1)
        if test.is_trade_off
    ]
    lines += (
        f"Left out though it gains: the patch for “{test.patch.state}”. The log does not rule out "
        f"that up to {percent(test.open_rise)} more of all episodes would end as “{test.ending}”. "
        "More episodes can settle that. To try it anyway, set `confirmed` in the table."
        for test in tests
        if test.may_harm
    )
    has_patch = any(test.is_confirmed for test in tests)
    if has_patch and len(np.unique(labels)) == 1:
        return ["All episodes of the log end alike, so it cannot show whether a patch fails more."]
    if has_patch and guarded:
        watched = listed([f"“{name}”" for name in guarded])
        lines.append(
            f"By its one-step effects, no confirmed patch adds {100 * CEILING:.0f} points to the "
            f"share of episodes that end as {watched}."
        )
    if (has_patch or lines) and not (are_named or FAILED in guarded):
        lines.append(
            f"The log tells these endings apart: {listed(np.unique(labels).tolist())}. Name the "
            "bad ones with --failure, or give a table the column failed."
        )
    return lines


def next_sentences(
    log: Log, found: FaultSearch, spread: float, tries: Sequence[int], space: ActionSpace
) -> list[str]:
    low, high = found.gain_interval
    if not math.isnan(low):
        gain = max(low, (low + high) / 4, high / 8)
        episodes = max(2 * (ERRORS_FOR_A_TRIAL * spread / gain) ** 2, MIN_EPISODES)
        system = log.setup.system
        named = (system.env, system.policy) if system and system.policy else ("ENV", "POLICY")
        env, policy = map(shlex.quote, named)
        return [
            "To confirm it in a simulator, save these faults as faults.csv. In mended.py, write "
            f"`import causaltraj; act = causaltraj.PatchedPolicy({named[1]!r}, 'faults.csv')`. "
            "Then run, with any options of your system: "
            f"causaltraj evaluate --env {env} --policy mended.py --baseline {policy}",
            "Or in your own loop, let a fair coin give each episode to the patched or the "
            f"unpatched policy, with no random actions. About {rough(episodes)} episodes of each "
            f"would show a gain of {number(gain, 2)} four times in five. "
            "Counting failures can take more.",
        ]
    if max(tries, default=0) < MIN_TRIES:
        what = "any one other action" if space.is_discrete else "near any shift of the policy's"
        return [
            "The log cannot support a patch: in the half that proposes, at most "
            f"{max(tries, default=0):,} random actions are {what}, and {MIN_TRIES} are needed. "
            "A fault of any size could have been missed. Record more episodes, or debug with the "
            "simulator."
        ]
    more = f" About {rough(3 * log.n_episodes)} more episodes would halve that."
    return [
        f"A fault in {MISSED_SHARE:.0%} of the steps could have been missed if its one-step gains "
        f"add up to less than about {number(found.missable, 2)} an episode."
        f"{more * (log.whole is None)} Mending one that the policy meets again and again can gain "
        "more than that sum. Nor can a log show a fault that takes several changes in a row to "
        "mend."
    ]
