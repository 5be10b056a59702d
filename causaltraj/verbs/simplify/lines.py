"""How often each line of a program applies, and what it is worth."""

from collections import Counter
from dataclasses import replace
from itertools import islice

from causaltraj.core.caches import SharedCaches
from causaltraj.effects.episode_effects import effects_in
from causaltraj.logs.designs import StateDesign
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.models.trees import leaves, tree_from_data
from causaltraj.rollout.requests import EPISODES, Episodes, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.verbs.simplify.program import Line, Program

MAX_RATE = 0.5
MUTATED_LINES = 1.0  # in an episode, on average
MAX_EPISODES = 3000
MIN_EPISODES = 10
COUNTING_EPISODES, COUNTING_SHARE = 200, 0.15


def measure_lines(
    program: Program, rollouts: Rollouts, first: EpisodeSeed, steps: float, level: float
) -> list[Line]:
    """A study of the program itself, with its lines as the states and a coin for each."""
    rules = program.as_abstraction()
    keys = [key for _, key in leaves(tree_from_data((rules.fitted or {})["tree"]))]
    system = replace(rollouts.system, policy=program).with_abstraction(rules)
    own = rollouts.of(
        replace(system, caches=SharedCaches(), settings=replace(system.settings, stochastic=False))
    )
    seeds = islice(first.stream(Purpose.EVALUATION).replayables(), COUNTING_EPISODES)
    steps /= rollouts.width
    plain = own.play_each(map(Request, seeds), EPISODES, COUNTING_SHARE * steps)
    if not plain:
        return []
    visits = Counter(Episodes.joined(plain).steps["state"])
    lines = {key: Line(visits[key] / visits.total()) for key in keys}
    met = sum(len(set(episode.steps["state"])) for episode in plain) / len(plain)
    design = StateDesign(min(MAX_RATE, MUTATED_LINES / met))
    requests = (Request(s, design) for s in first.stream(Purpose.PAIRS).episodes(MAX_EPISODES))
    episodes = own.play_each(requests, EPISODES, (1 - COUNTING_SHARE) * steps)
    if len(episodes) >= MIN_EPISODES:
        for row in effects_in(Episodes.joined(episodes), design, first.seed, level).itertuples():
            lines[row.state] = Line(lines[row.state].share, row.effect, row.ci_low, row.ci_high)
    return list(lines.values())
