"""Frames of a simulator, and those of a log's states, found by replaying visits to them."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.logs.log import Log, parent_steps
from causaltraj.logs.observations import leaves
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.zoo_settings import settings_beside
from causaltraj.simulators.as_trained import ADDED, added_hash, with_needed_wrappers
from causaltraj.simulators.making import EnvMaker, env_maker, takes_logged_kwargs, with_max_steps
from causaltraj.states.catalogue import logged_abstraction
from causaltraj.states.choice import has_images
from causaltraj.states.features import is_image
from causaltraj.states.rules import Rules
from causaltraj.tasks.quirks import is_sketched, needs_display, screen_of

EXAMPLES = 3  # for a state that holds many different situations
LONGEST_FILM_SIDE = 360


def render_states(
    log: Log, states: Sequence[str], env: Any, wrappers: Sequence[Any]
) -> dict[str, Array]:
    """By state, an image. Empty if the environment shows none, or cannot be replayed."""
    system = log.setup.system
    # A log holds the actions as they were chosen, which repeat no disturbed episode.
    if system is None or system.disturbances or not log.setup.reproducible.env:
        return {}
    kwargs = system.env_kwargs if takes_logged_kwargs(env, system.env) else {}
    make = env_maker(env, kwargs, wrappers, None, system.reset_options)
    if ADDED in system.sha256:
        with suppress(InputError):
            if settings := settings_beside(Path(system.policy or "")):
                make = with_needed_wrappers(make, settings, None)
        if added_hash(make) != system.sha256[ADDED]:
            return {}
    with without_screen(), closing(rendering(with_max_steps(make, system.max_steps))()) as instance:
        if is_sketched(instance):
            return {}
        steps = parent_steps(log)
        space = ActionSpace(**system.action_space)
        seeds = log.episodes.set_index("episode")["seed"]
        visits = _visits(
            steps[steps["state"].isin(states)], isinstance(logged_abstraction(log), Rules)
        )
        frames: dict[str, list[Array]] = {}
        for episode, own in visits.groupby("episode"):
            wanted = dict(zip(own["step"], own["state"], strict=True))
            observation, _ = instance.reset(seed=int(seeds[episode]))
            for step, action in enumerate(
                steps["action"][steps["episode"] == episode][: max(wanted) + 1]
            ):
                if step in wanted:
                    if (frame := frame_of(instance, observation)) is None:
                        return {}
                    frames.setdefault(wanted[step], []).append(frame)
                observation = instance.step(space.coerce(action))[0]
        return {state: _side_by_side(images) for state, images in frames.items()}


def rendering(make: EnvMaker) -> EnvMaker:
    kwargs = {**make.kwargs, "render_mode": "rgb_array"}
    return replace(make, kwargs=kwargs) if make.can_render else make


@contextmanager
def without_screen() -> Iterator[None]:
    """With no screen to find, pygame complains of that on standard error."""
    if is_added := _is_headless() and "SDL_VIDEODRIVER" not in os.environ:
        os.environ["SDL_VIDEODRIVER"] = "dummy"
    try:
        yield
    finally:
        if is_added:
            del os.environ["SDL_VIDEODRIVER"]


def _is_headless() -> bool:
    return sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ)


def _shrunk(frame: Any) -> Array:
    pixels = np.array(frame)
    if pixels.dtype != np.uint8:
        stride = -(-max(pixels.shape) // LONGEST_FILM_SIDE)
        return pixels[::stride, ::stride]
    image = Image.fromarray(pixels)
    image.thumbnail((LONGEST_FILM_SIDE, LONGEST_FILM_SIDE))
    return np.array(image)


def frame_of(env: Any, observation: Any) -> Array | None:
    """A small picture of the moment, if there is any. Some take it from the observation."""
    if screen := screen_of(env):
        return _shrunk(screen())
    if env.render_mode == "rgb_array" and not (_is_headless() and needs_display(env)):
        return _shrunk(env.render())
    is_seen = observation is not None and has_images(env.observation_space) and not is_sketched(env)
    return _shrunk(_newest_image(observation)) if is_seen else None


def _newest_image(observation: Any) -> Array:
    image = next(np.asarray(leaf) for _, leaf in leaves(observation) if is_image(np.shape(leaf)))
    while image.ndim > 2 and image.shape[2:] != (3,):
        image = image.take(-1, axis=0 if image.ndim > 3 else int(np.argmin(image.shape)))
    return image


def _visits(steps: pd.DataFrame, several: bool) -> pd.DataFrame:
    """Each state's first visit, or else its middle visit in each of its first few episodes."""
    if not several:
        return steps.drop_duplicates("state")
    visits = steps.groupby(["state", "episode"])["step"]
    return steps[visits.cumcount() == visits.transform("size") // 2].groupby("state").head(EXAMPLES)


def _side_by_side(images: Sequence[Array]) -> Array:
    gap = np.full_like(images[0][:, : max(2, images[0].shape[1] // 40)], images[0].max())
    return np.concatenate([part for image in images for part in (gap, image)][1:], axis=1)
