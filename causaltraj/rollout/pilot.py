"""The pilot run on which the `bins` abstraction is fitted."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from causaltraj.logs.designs import episode_coins
from causaltraj.rollout.abstractions import fit_edges, split_continuous
from causaltraj.rollout.engine import Playing, Simulator
from causaltraj.rollout.streams import EpisodeSeed, Purpose
from causaltraj.rollout.system import System

PILOT_EPISODES = 40


def pilot_edges(system: System, seed: int, mutation_rate: float) -> list[list[float]]:
    """Bin edges from mutated episodes, so that they cover where mutations lead."""

    def sample(number: int, env: Any) -> Playing:
        seen: list[list[float]] = []
        yield from simulator.play(
            env,
            EpisodeSeed(seed, Purpose.PILOT, number),
            episode_coins("step", mutation_rate),
            observe=lambda state, observation, *_: seen.append(split_continuous(observation)[0]),
        )
        return seen

    with closing(Simulator(replace(system, abstraction=lambda observation: "pilot"))) as simulator:
        episodes = simulator.run(partial(sample, number) for number in range(PILOT_EPISODES))
    return fit_edges([floats for episode in episodes for floats in episode], system.abstraction)
