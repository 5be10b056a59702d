"""An episode's frames. It is played again for them, and only when a page is written."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from causaltraj.core.batches import objects
from causaltraj.core.errors import warn
from causaltraj.core.moments import Moment
from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import Episodes, Reader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.simulator import Simulator
from causaltraj.rollout.system import System
from causaltraj.simulators.frames import frame_of, rendering, without_screen


class Film(NamedTuple):
    frames: Sequence[Array] = ()  # before each action, and of the end; none unless it renders
    outcomes: Outcomes = Outcomes()

    @property
    def words(self) -> str:
        """To follow a colon."""
        own = self.outcomes
        return f"it ends as “{own.labels[0]}” with {number(own.returns[0])}." if len(own) else ""


class _FrameReader(Reader):
    def columns(self, moment: Moment) -> dict[str, Any]:
        (seen,) = moment.seen
        return {"frame": objects([frame_of(moment.envs[0], seen)])}

    def result(self, request: Request, episodes: Episodes, env: Any) -> Film:
        frames = [frame for frame in episodes.steps["frame"] if frame is not None]
        end = frame_of(env, None) if frames else None
        return Film([*frames, *(frames[-1:] if end is None else [end])], episodes.outcomes)


def film_of(system: System, request: Request) -> Film:
    settings = replace(system.settings, fast_path=False)
    filmed = replace(system, make_env=rendering(system.make_env), settings=settings)
    try:
        with without_screen(), closing(Rollouts(Simulator(filmed))) as rollouts:
            return rollouts.play([request], _FrameReader())[0]
    except Exception as error:  # The numbers are worth having without pictures.
        warn(f"The page has no frames, since rendering failed: {error!r}")
        return Film()
