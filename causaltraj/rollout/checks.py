"""Checks before a long run: does seeding reproduce episodes, and is this the logged system?"""

import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from causaltraj.core.caches import fingerprint
from causaltraj.core.errors import InputError
from causaltraj.logs.designs import StepDesign
from causaltraj.logs.log import Log, parent_steps
from causaltraj.logs.settings import Experiment, LogProvenance, Reproducible, SystemSettings
from causaltraj.logs.store import LogWriter
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.engine import Playing, Simulator, Step
from causaltraj.rollout.parts import observation_layouts
from causaltraj.rollout.system import System
from causaltraj.states.abstractions import ONE_STATE

TRIAL_EPISODES = 2
REPLAY_EPISODES = 40
REPLAY_STEPS = 3000


def trial_run(
    simulator: Simulator, seed: int, mutation_rate: float, most_steps: int = sys.maxsize
) -> LogProvenance:
    """Play a few episodes twice, to see what is observed and whether it repeats."""
    layouts: list[LogProvenance] = []

    def watched(number: int, script: Sequence[Any], env: Any) -> Playing:
        seen = []

        def observe(state: str, observation: Any, info: Any, draws: Any) -> None:
            if not layouts:
                layouts.append(observation_layouts(simulator.system, observation, env, info))
            seen.append(fingerprint(observation))

        toss, start = (
            StepDesign(mutation_rate).start_episode(),
            EpisodeSeed(seed, Purpose.LOG, number),
        )
        played = yield from simulator.play(
            env, start, toss, observe=observe, script=script, most_steps=most_steps
        )
        return played.steps, (seen, [step.reward for step in played.steps])

    firsts = simulator.run(partial(watched, number, ()) for number in range(TRIAL_EPISODES))
    scripts = [[step.action for step in steps] for steps, _ in firsts]
    seconds = simulator.run(partial(watched, *numbered) for numbered in enumerate(scripts))
    env_repeats = policy_repeats = True
    for (steps, course), (again, course_again) in zip(firsts, seconds, strict=True):
        env_repeats &= course == course_again
        policy_repeats &= _close(*([s.policy_action for s in run] for run in (steps, again)))
    return replace(
        layouts[0], reproducible=Reproducible(env_repeats, env_repeats and policy_repeats)
    )


def quick_trial(system: System, seed: int, steps: int) -> tuple[bool, int]:
    """Do episodes repeat from their seeds? Also, the most steps that finding out took."""
    each = min(max(1, steps // (2 * TRIAL_EPISODES)), system.step_limit)
    with closing(
        Simulator(replace(system.with_abstraction(ONE_STATE), features=None))
    ) as simulator:
        found = trial_run(simulator, seed, 0.2, each).reproducible
    return bool(found and found.policy), 2 * TRIAL_EPISODES * each


def replay_difference(simulator: Simulator, log: Log) -> str | None:
    """Replay the log's first episodes, and say how the system departs from them, if it does."""
    setup, actor = log.setup, simulator.actor
    (env_repeats, policy_repeats), recorded = setup.reproducible, setup.is_recorded
    if recorded:  # The recorder could try nothing out, and never saw the policy's random numbers.
        trial = trial_run(simulator, 0, setup.experiment.design.rate)
        env_repeats, policy_repeats = replace(setup, provenance=trial).reproducible
        policy_repeats &= not actor.sampled and (actor.pure or not actor.batched)
    if not env_repeats:
        return None
    resets = log.episodes.set_index("episode")["seed"].dropna().head(REPLAY_EPISODES)
    steps = parent_steps(log)
    steps = steps[steps["episode"].isin(resets.index)]
    logged = list(
        steps[steps["episode"] <= steps["episode"].iloc[:REPLAY_STEPS].max()].groupby("episode")
    )

    def replay(number: int, actions: Any, env: Any) -> Playing:
        seed = replace(setup.episode_seed(int(number)), reset=int(resets[number]))
        return simulator.play(
            env, seed, script=list(map(simulator.system.default.space.coerce, actions))
        )

    jobs = (partial(replay, number, rows["action"]) for number, rows in logged)
    for (number, rows), played in zip(logged, simulator.run(jobs), strict=True):
        # In their own loop, users may leave an episode before it ends.
        departure = _departure(
            rows, played.steps[: len(rows) if recorded else None], policy_repeats
        )
        if departure:
            return f"replaying episode {number} gives {departure}"
    return None


def _departure(rows: Any, steps: Sequence[Step], policy_repeats: bool) -> str | None:
    if not _close([step.reward for step in steps], rows["reward"]):
        return "other rewards or another length, so the environment differs"
    if [step.state for step in steps] != rows["state"].to_list():
        return "other states, so the abstraction or the environment differs"
    if policy_repeats and not _close([step.policy_action for step in steps], rows["policy_action"]):
        return "other actions, so the policy differs"
    return None


def _close(ours: Any, theirs: Any) -> bool:
    """Another processor's last bits do not make another system."""
    left, right = np.ravel(list(ours)), np.ravel(list(theirs))
    return left.shape == right.shape and bool(np.allclose(left, right, rtol=1e-4, atol=1e-5))


def refuse_other_setup(writer: LogWriter, system: SystemSettings, experiment: Experiment) -> None:
    """A log is resumed only by the system and the experiment that began it."""
    logged = writer.setup
    if logged is None:
        return
    if logged.system is None or logged.is_recorded != (system.policy is None):
        raise other_settings(writer, "it was made in another way")
    for name, value in logged.experiment.known().items():
        if value != experiment.known()[name]:
            raise other_settings(
                writer, f"its {name} is {value!r}, not {experiment.known()[name]!r}"
            )
    # A file may move, as long as its content stays.
    hashed = logged.system.sha256.keys() & system.sha256.keys()
    if difference := logged.system.difference(
        system, (n for n in system.known() if n not in hashed)
    ):
        raise other_settings(writer, difference)


def other_settings(writer: LogWriter, difference: str) -> InputError:
    return InputError(
        f"{writer.folder} holds a log with other settings: {difference}. Nothing was changed. "
        "Use the same settings to resume it, or name a new folder."
    )
