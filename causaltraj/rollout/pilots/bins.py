"""The pilot run on which `bins` is fitted."""

from typing import Any

from causaltraj.core.batches import objects
from causaltraj.core.errors import InputError
from causaltraj.core.moments import Moment
from causaltraj.logs.designs import StepDesign
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.first_step import at_first_step
from causaltraj.rollout.requests import Episodes, Reader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.states.abstractions import Bins, continuous_names, split_continuous
from causaltraj.states.features import UNEVEN

PILOT_EPISODES = 40
PILOT_SHARE = 0.1  # of a budget


class _FloatsReader(Reader):
    def columns(self, moment: Moment) -> dict[str, Any]:
        return {"floats": objects([split_continuous(seen)[0] for seen in moment.seen])}


def with_fitted_bins(rollouts: Rollouts, seed: int, mutation_rate: float) -> System:
    """The pilot's episodes are mutated, so that the fit covers where mutations lead."""
    system = rollouts.system
    bins = system.abstraction
    if not isinstance(bins, Bins) or bins.is_fitted:
        return system
    pilot = rollouts.of(system.without_states()).here().within(PILOT_SHARE * rollouts.budget.limit)
    design = StepDesign(mutation_rate)
    seeds = EpisodeSeed(seed, Purpose.PILOT, 0).episodes(PILOT_EPISODES)
    episodes: list[Episodes] = []
    while len(episodes) < len(seeds) and (left := pilot.budget.left):
        affordable = seeds[len(episodes) :][: max(1, left // system.step_limit)]
        requests = [Request(start, design, horizon=left) for start in affordable]
        episodes += pilot.play(requests, _FloatsReader())
    rows = Episodes.joined(episodes).steps["floats"].tolist()
    if len(set(map(len, rows))) > 1:
        raise InputError(UNEVEN)
    names = list(system.observation_names)
    if not names:  # No budget counts this step.
        naming = Rollouts(pilot.simulator)
        names = at_first_step(naming, seeds[0], lambda seen, *_: continuous_names(seen))
    if system.features is None:
        names = system.named(names)
    return system.with_abstraction(bins.fit(rows, names))
