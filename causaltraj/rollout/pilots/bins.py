"""The pilot run on which `bins` is fitted."""

from typing import Any

from causaltraj.core.errors import InputError
from causaltraj.logs.designs import StepDesign
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.engine import Episode
from causaltraj.rollout.fixed_steps import UNEVEN
from causaltraj.rollout.requests import Reader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.states.bins import Bins, continuous_names, split_continuous

PILOT_EPISODES = 40
PILOT_SHARE = 0.1  # of a budget


class _FloatsReader(Reader):
    def __init__(self, request: Request, env: Any) -> None:
        self._names: list[str] = []
        self._rows: list[list[float]] = []

    def observe(self, state: Any, observation: Any, info: Any, draws: Any) -> None:
        self._names = self._names or continuous_names(observation)
        self._rows.append(split_continuous(observation)[0])

    def result(self, episode: Episode) -> tuple[list[str], list[list[float]]]:
        return self._names, self._rows


def with_fitted_bins(rollouts: Rollouts, seed: int, mutation_rate: float) -> System:
    """The pilot's episodes are mutated, so that the fit covers where mutations lead."""
    system = rollouts.system
    bins = system.abstraction
    if not isinstance(bins, Bins) or bins.is_fitted:
        return system
    pilot = rollouts.of(system.without_states()).here().within(PILOT_SHARE * rollouts.budget.limit)
    design = StepDesign(mutation_rate)
    seeds = EpisodeSeed(seed, Purpose.PILOT, 0).episodes(PILOT_EPISODES)
    episodes: list[tuple[list[str], list[list[float]]]] = []
    while len(episodes) < len(seeds) and (left := pilot.budget.left):
        affordable = seeds[len(episodes) :][: max(1, left // system.step_limit)]
        requests = [Request(start, design, horizon=left) for start in affordable]
        episodes += pilot.play(requests, _FloatsReader)
    if len({len(row) for _, rows in episodes for row in rows}) > 1:
        raise InputError(UNEVEN)
    names = list(system.observation_names or episodes[0][0])
    if system.features is None:
        names = system.named(names)
    return system.with_abstraction(bins.fit([row for _, rows in episodes for row in rows], names))
