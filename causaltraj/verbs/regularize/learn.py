"""Which kind of gate a system gets: a table where states recur, and else a network."""

import pandas as pd

from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.pilots.network_gate import LearnedGate, learn_network_gate
from causaltraj.rollout.service import Rollouts
from causaltraj.states.gate_models import KeyReader
from causaltraj.states.rules import Rules
from causaltraj.verbs.regularize.table_gate import FIRST_CONTROLLER, learn_table_gate

# States recur if, in the first tenth of the budget, fewer steps than this are a state's only one.
PROBE_SHARE, MAX_LONE_STEPS = 0.1, 0.3
LENGTH_GUESS = 300


def learn_gate(rollouts: Rollouts, seed: int) -> LearnedGate:
    """This spends what is left of the budget."""
    system = rollouts.system
    if system.features is None and not isinstance(system.abstraction, Rules):
        reader = KeyReader(system.abstraction.name, system.abstraction)
        keyed = rollouts.reading(reader)
        stream = EpisodeSeed(seed, Purpose.LEARNING, 0)
        steps = max(1, int(PROBE_SHARE * rollouts.budget.limit))
        probe = keyed.play_steps(FIRST_CONTROLLER, stream, steps, LENGTH_GUESS)
        if (pd.Series(probe.inputs).value_counts() == 1).sum() < MAX_LONE_STEPS * steps:
            table, played = learn_table_gate(keyed, stream, probe)
            return LearnedGate(table, reader, [], played)
    return learn_network_gate(rollouts, seed)
