"""Rendered frames of a log's states, found by replaying their first visits."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from causaltraj.logs.log import Log
from causaltraj.logs.schema import Array
from causaltraj.rollout.actions import ActionSpace
from causaltraj.rollout.environments import env_maker, is_minigrid


def render_states(
    log: Log, states: Sequence[str], env: Any, wrappers: Sequence[Any]
) -> dict[str, Array]:
    """By state, an RGB frame. Empty if the environment does not render, or cannot be replayed."""
    settings = log.settings
    if not settings.get("reproducible", {}).get("env"):
        return {}
    make = env_maker(env, settings["env_kwargs"], wrappers, settings["max_steps"])
    with closing(make(render_mode="rgb_array") if make.can_render else make()) as instance:
        if instance.render_mode != "rgb_array" or is_minigrid(instance):
            return {}  # In MiniGrid the logged view says more than a frame does.
        steps = log.steps[log.steps["fork"] == 0] if "fork" in log.steps else log.steps
        seeds, space = (
            log.episodes.set_index("episode")["seed"],
            ActionSpace.of(instance.action_space),
        )
        frames = {}
        for visit in steps[steps["state"].isin(states)].drop_duplicates("state").itertuples():
            instance.reset(seed=int(seeds[visit.episode]))
            for action in steps["action"][steps["episode"] == visit.episode][: visit.step]:
                instance.step(space.coerce(action))
            frames[visit.state] = np.array(instance.render())
        return frames
