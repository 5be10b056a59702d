"""Checks before a long run: does seeding reproduce episodes, and is this the logged system?"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from causaltraj.logs.designs import episode_coins
from causaltraj.logs.features import feature_layout
from causaltraj.logs.log import Log
from causaltraj.rollout.caches import fingerprint
from causaltraj.rollout.engine import Playing, Simulator
from causaltraj.rollout.streams import EpisodeSeed, Purpose

TRIAL_EPISODES = 2
REPLAY_EPISODES = 40
REPLAY_STEPS = 3000


def trial_run(simulator: Simulator, seed: int, mutation_rate: float) -> dict[str, Any]:
    """Play a few episodes twice. Gives the settings `reproducible` and `features`."""
    found: dict[str, Any] = {}

    def watched(number: int, script: Sequence[Any], env: Any) -> Playing:
        seen = []

        def observe(state: str, observation: Any, info: Any, draws: Any) -> None:
            if not found:
                found["features"] = feature_layout(observation)
            seen.append(fingerprint(observation))

        coins, start = episode_coins("step", mutation_rate), EpisodeSeed(seed, Purpose.LOG, number)
        played = yield from simulator.play(env, start, coins, observe=observe, script=script)
        return played.steps, seen

    firsts = simulator.run(partial(watched, number, ()) for number in range(TRIAL_EPISODES))
    scripts = [[step[3] for step in steps] for steps, _ in firsts]
    seconds = simulator.run(partial(watched, *numbered) for numbered in enumerate(scripts))
    env_repeats = policy_repeats = True
    for (steps, seen), (again, seen_again) in zip(firsts, seconds, strict=True):
        env_repeats &= seen == seen_again and [s[2] for s in steps] == [s[2] for s in again]
        policy_repeats &= _close([s[4] for s in steps], [s[4] for s in again])
    return found | {"reproducible": {"env": env_repeats, "policy": env_repeats and policy_repeats}}


def replay_difference(simulator: Simulator, log: Log) -> str | None:
    """Replay the log's first episodes, and say how the system departs from them, if it does."""
    repeats, recorded = log.settings.get("reproducible", {}), log.settings.get("recorder", False)
    if recorded:  # The recorder could try nothing out, and never saw the policy's random numbers.
        repeats = trial_run(simulator, 0, log.settings["mutation_rate"])["reproducible"]
        repeats["policy"] &= not simulator.actor.sampled and (
            simulator.actor.pure or not simulator.actor.batched
        )
    if not repeats.get("env"):
        return None
    resets = log.episodes.set_index("episode")["seed"].dropna().head(REPLAY_EPISODES)
    steps = log.steps[log.steps["episode"].isin(resets.index)]
    steps = steps[steps["fork"] == 0] if "fork" in steps else steps
    logged = list(
        steps[steps["episode"] <= steps["episode"].iloc[:REPLAY_STEPS].max()].groupby("episode")
    )

    def replay(number: int, actions: Any, env: Any) -> Playing:
        seed = EpisodeSeed(log.settings["seed"], Purpose.LOG, int(number), int(resets[number]))
        return simulator.play(
            env, seed, script=list(map(simulator.system.default.space.coerce, actions))
        )

    jobs = (partial(replay, number, rows["action"]) for number, rows in logged)
    for (number, rows), played in zip(logged, simulator.run(jobs), strict=True):
        # In their own loop, users may leave an episode before it ends.
        culprit = _culprit(rows, played.steps[: len(rows) if recorded else None], repeats["policy"])
        if culprit:
            return f"replaying episode {number} gives {culprit}"
    return None


def _culprit(rows: Any, steps: Sequence[Any], policy_repeats: bool) -> str | None:
    states, _, rewards, _, chosen = zip(*steps, strict=True)
    if not _close(rewards, rows["reward"]):
        return "other rewards or another length, so the environment differs"
    if list(states) != rows["state"].to_list():
        return "other states, so the abstraction or the environment differs"
    if policy_repeats and not _close(chosen, rows["policy_action"]):
        return "other actions, so the policy differs"
    return None


def _close(ours: Any, theirs: Any) -> bool:
    """Another processor's last bits do not make another system."""
    left, right = np.ravel(list(ours)), np.ravel(list(theirs))
    return left.shape == right.shape and bool(np.allclose(left, right, rtol=1e-4, atol=1e-5))


def setting_difference(
    logged: Mapping[str, Any], given: Mapping[str, Any], names: Sequence[str]
) -> str | None:
    """The first of `names` in which the settings differ, or a file that has changed."""
    for name in names:
        if name in logged and logged[name] != given[name]:
            return f"its {name} is {logged[name]!r}, not {given[name]!r}"
    for role, digest in logged.get("sha256", {}).items():
        if given["sha256"].get(role, digest) != digest:
            return f"its {role} file had other content"
    return None
