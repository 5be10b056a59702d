"""The pilot run on which `bins` is fitted."""

from contextlib import closing
from functools import partial
from typing import Any

from causaltraj.logs.designs import StepDesign
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.engine import Playing, Simulator
from causaltraj.rollout.system import System
from causaltraj.states.abstractions import ONE_STATE
from causaltraj.states.bins import Bins, continuous_names, split_continuous

PILOT_EPISODES = 40


def with_fitted_bins(system: System, seed: int, mutation_rate: float) -> System:
    """The pilot's episodes are mutated, so that the fit covers where mutations lead."""
    bins, design, names = system.abstraction, StepDesign(mutation_rate), list[str]()
    if not isinstance(bins, Bins) or bins.is_fitted:
        return system

    def sample(number: int, env: Any) -> Playing:
        seen: list[list[float]] = []

        def observe(state: str, observation: Any, info: Any, draws: Any) -> None:
            if not names:
                names.extend(continuous_names(observation))
            seen.append(split_continuous(observation)[0])

        start = EpisodeSeed(seed, Purpose.PILOT, number)
        yield from simulator.play(env, start, design.start_episode(), observe=observe)
        return seen

    with closing(Simulator(system.with_abstraction(ONE_STATE))) as simulator:
        episodes = simulator.run(partial(sample, number) for number in range(PILOT_EPISODES))
    names = list(system.observation_names or names)
    if system.features is None:
        names = system.named(names)
    return system.with_abstraction(bins.fit([row for seen in episodes for row in seen], names))
