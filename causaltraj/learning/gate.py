"""Learning a gate for a system: which kind, from what features, within which budget."""

import math
from concurrent.futures import Executor
from contextlib import ExitStack, closing
from typing import NamedTuple

import pandas as pd

from causaltraj.core.progress import progress_bar
from causaltraj.learning.network_gate import learn_network_gate
from causaltraj.learning.play import Player, References, Round
from causaltraj.learning.table_gate import FIRST_CONTROLLER, learn_table_gate
from causaltraj.rollout.engine import Simulator
from causaltraj.rollout.system import System
from causaltraj.rollout.workers import Runner
from causaltraj.states.abstractions import StateAbstraction
from causaltraj.states.gate_models import (
    ActionCode,
    FeatureReader,
    GateController,
    GateModel,
    KeyReader,
)
from causaltraj.states.rules import Rules

REFERENCE_SHARE = 0.03  # of the budget, for the policy alone, and half that for the default alone
# States recur if, in the first tenth of the budget, fewer steps than this are a state's only one.
PROBE_SHARE, MOST_LONE_STEPS = 0.1, 0.3
LENGTH_GUESS = 300


class LearnedGate(NamedTuple):
    model: GateModel
    reader: StateAbstraction  # gives the model's inputs
    names: list[str]  # of the features
    steps: Round  # the last that it learned from


def learn_gate(
    system: System,
    budget: int,
    seed: int,
    pool: Executor | None,
    progress: bool,
    references: References | None = None,
) -> LearnedGate:
    """`budget` counts every step, including those that measure `references` if none are given."""
    with progress_bar("Learning the gate", budget, show=progress) as advance, ExitStack() as stack:
        spent = 0

        def player_with(reader: StateAbstraction) -> Player:
            simulator = stack.enter_context(closing(Simulator(system.with_abstraction(reader))))
            return Player(Runner(simulator, pool), seed, advance, spent)

        if system.features is None and not isinstance(system.abstraction, Rules):
            player = player_with(keys := KeyReader(system.abstraction.name, system.abstraction))
            probe = player.play(FIRST_CONTROLLER, max(1, int(PROBE_SHARE * budget)), LENGTH_GUESS)
            if (pd.Series(probe.inputs).value_counts() == 1).sum() < MOST_LONE_STEPS * player.steps:
                table, played = learn_table_gate(player, probe, budget)
                return LearnedGate(table, keys, [], played)
            spent = player.steps
        reader = feature_reader(system)
        names, player = system.feature_names(reader.features), player_with(reader)
        references = references or _references(player, int(REFERENCE_SHARE * budget))
        is_uniform = system.default.rule == "random" and not system.default.masked
        model, played = learn_network_gate(
            player, reader, is_uniform, references, budget - player.steps, seed
        )
        return LearnedGate(model, reader, names, played)


def feature_reader(system: System) -> FeatureReader:
    features = system.features or system.default_features
    code = ActionCode(system.settings.action_space)
    return FeatureReader("", features, code, system.default.rule == "repeat")


def _references(player: Player, steps: int) -> References:
    policy, default = (
        player.play(GateController(None, offset), max(1, size), math.inf)
        for offset, size in ((math.inf, steps), (-math.inf, steps // 2))
    )
    returns = policy.returns().mean(), default.returns().mean()
    return References(*returns, policy.episode_length, default.episode_length)
