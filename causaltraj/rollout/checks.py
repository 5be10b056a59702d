"""Is this the system that made a log?"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from causaltraj.core.errors import InputError
from causaltraj.logs.log import Log, parent_steps
from causaltraj.logs.settings import Experiment, SystemSettings
from causaltraj.logs.store import LogWriter
from causaltraj.rollout.repeatability import nearly_equal
from causaltraj.rollout.requests import Request
from causaltraj.rollout.service import Rollouts

REPLAY_EPISODES = 40
REPLAY_STEPS = 3000


def replay_difference(rollouts: Rollouts, log: Log) -> str | None:
    """Replay the log's first episodes, and say how the system departs from them, if it does."""
    setup = log.setup
    recorded = setup.is_recorded or setup.is_joined
    env_repeats, policy_repeats = setup.reproducible
    if recorded:  # The recorder could try nothing out, and never saw the policy's random numbers.
        actor = rollouts.simulator.actor
        env_repeats, policy_repeats = rollouts.reproducible
        policy_repeats &= not actor.sampled and (actor.pure or not actor.batched)
    if not env_repeats:
        return None
    resets = log.episodes.set_index("episode")["seed"].dropna().head(REPLAY_EPISODES)
    if resets.empty:  # A vector environment seeds its own episodes.
        return None
    steps = parent_steps(log)
    steps = steps[steps["episode"].isin(resets.index)]
    logged = list(
        steps[steps["episode"] <= steps["episode"].iloc[:REPLAY_STEPS].max()].groupby("episode")
    )

    coerce = rollouts.system.default.space.coerce
    # Under one fixed reset, an episode's own seed still sets its disturbances.
    is_fixed = rollouts.system.settings.env_seed is not None
    requests = [
        Request(
            replace(
                setup.episode_seed(int(number)), reset=None if is_fixed else int(resets[number])
            ),
            prefix=list(map(coerce, rows["action"])),
        )
        for number, rows in logged
    ]
    for (number, rows), played in zip(logged, rollouts.here().play(requests), strict=True):
        # In their own loop, users may leave an episode before it ends.
        steps = {name: own[: len(rows) if recorded else None] for name, own in played.steps.items()}
        if departure := _departure(rows, steps, policy_repeats):
            return f"replaying episode {number} gives {departure}"
    return None


def _departure(rows: Any, steps: Mapping[str, Any], policy_repeats: bool) -> str | None:
    if not nearly_equal(steps["reward"], rows["reward"]):
        return "other rewards or another length, so the environment differs"
    if steps["state"].tolist() != rows["state"].to_list():
        return "other states, so the abstraction or the environment differs"
    if policy_repeats and not nearly_equal(steps["policy_action"], rows["policy_action"]):
        return "other actions, so the policy differs"
    return None


def refuse_other_setup(writer: LogWriter, system: SystemSettings, experiment: Experiment) -> None:
    """A log is resumed only by the system and the experiment that began it."""
    logged = writer.setup
    if logged is None:
        return
    if logged.system is None or logged.is_joined or logged.is_recorded != (system.policy is None):
        raise other_settings(writer, "it was made in another way")
    for name, value in logged.experiment.known().items():
        if value != experiment.known()[name]:
            raise other_settings(
                writer, f"its {name} is {value!r}, not {experiment.known()[name]!r}"
            )
    # A file may move, as long as its content stays.
    hashed = logged.system.sha256.keys() & system.sha256.keys()
    # Actions' names are only words for the reader, and a later release may have better ones.
    compared = (name for name in system.known() if name not in {*hashed, "action_names"})
    if difference := logged.system.difference(system, compared):
        raise other_settings(writer, difference)


def other_settings(writer: LogWriter, difference: str) -> InputError:
    return InputError(
        f"{writer.folder} holds a log with other settings: {difference}. Nothing was changed. "
        "Use the same settings to resume it, or name a new folder."
    )
