"""Checks before a long run: does seeding reproduce episodes, and is this the logged system?"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from causaltraj.logs.designs import episode_coins
from causaltraj.logs.features import feature_layout
from causaltraj.logs.log import Log
from causaltraj.rollout.caches import fingerprint
from causaltraj.rollout.engine import Episode, Playing, Simulator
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
    repeats = log.settings.get("reproducible", {})
    if not repeats.get("env"):
        return None
    steps = log.steps[log.steps["episode"] < REPLAY_EPISODES]
    steps = steps[steps["fork"] == 0] if "fork" in steps else steps
    steps = steps[steps["episode"] <= steps["episode"].iloc[:REPLAY_STEPS].max()]
    logged = list(steps.groupby("episode"))
    jobs = (partial(replay, simulator, log, number, rows["action"]) for number, rows in logged)
    for (number, rows), played in zip(logged, simulator.run(jobs), strict=True):
        culprit = _culprit(rows, played, repeats["policy"])
        if culprit:
            return f"replaying episode {number} gives {culprit}"
    return None


def replay(
    simulator: Simulator, log: Log, number: Any, actions: Any, env: Any, observe: Any = None
) -> Playing:
    script = [simulator.system.default.space.coerce(action) for action in actions]
    seed = EpisodeSeed(log.settings["seed"], Purpose.LOG, int(number))
    return simulator.play(env, seed, script=script, observe=observe)


def _culprit(rows: Any, played: Episode, policy_repeats: bool) -> str | None:
    states, _, rewards, _, chosen = zip(*played.steps, strict=True)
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
