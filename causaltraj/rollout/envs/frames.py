"""Rendered frames of a log's states, found by replaying their first visits."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from causaltraj.core.types import Array
from causaltraj.logs.log import Log, parent_steps
from causaltraj.policies.actions import ActionSpace
from causaltraj.rollout.envs.environments import env_maker, is_minigrid, takes_logged_kwargs


def render_states(
    log: Log, states: Sequence[str], env: Any, wrappers: Sequence[Any]
) -> dict[str, Array]:
    """By state, an RGB frame. Empty if the environment does not render, or cannot be replayed."""
    system = log.setup.system
    if system is None or not log.setup.reproducible.env:
        return {}
    kwargs = system.env_kwargs if takes_logged_kwargs(env, system.env) else {}
    make = env_maker(env, kwargs, wrappers, system.max_steps)
    with closing(make(render_mode="rgb_array") if make.can_render else make()) as instance:
        if instance.render_mode != "rgb_array" or is_minigrid(instance):
            return {}  # In MiniGrid the logged view says more than a frame does.
        steps = parent_steps(log)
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
