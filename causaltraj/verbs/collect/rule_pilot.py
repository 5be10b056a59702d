"""The pilot that learns a gate, and summarizes it in the rules that become a log's states."""

import numpy as np

from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.controllers import POLICY_ALONE
from causaltraj.rollout.pilots.network_gate import References, feature_reader, learn_network_gate
from causaltraj.rollout.service import Rollouts
from causaltraj.states.gate_models import GateModel
from causaltraj.states.rules import Rules
from causaltraj.verbs.collect.rule_fitting import fit_rules

GATE_SHARE = 0.7  # of the steps that the log will take, which leaves room for the other pilots
MIN_GATE_STEPS = 3
MAX_GATE_STEPS = 250_000
MAX_IMAGE_GATE_STEPS = 60_000
OWN_PLAY_SHARE = 0.04  # of the gate's steps


def learn_rules(
    rollouts: Rollouts,
    rules: Rules,
    references: References,
    log_episodes: int,
    seed: int,
    progress: bool,
) -> tuple[Rules, GateModel]:
    is_readable = rollouts.system.default_features.is_readable
    length = (references.policy_length + references.default_length) / 2
    max_steps = MAX_GATE_STEPS if is_readable else MAX_IMAGE_GATE_STEPS
    gate_steps = int(np.clip(GATE_SHARE * log_episodes * length, MIN_GATE_STEPS, max_steps))
    learning = rollouts.within(gate_steps)
    with learning.budget.shown("Learning the gate", progress):
        learned = learn_network_gate(learning, seed, references)

    own_play = None
    reader = feature_reader(rollouts.system)
    own_steps = int(OWN_PLAY_SHARE * gate_steps)
    # Less than an episode would give its first steps the weight of all.
    if reader.features.is_readable and own_steps >= references.policy_length:
        stream = EpisodeSeed(seed, Purpose.LEARNING, 0)
        reading = rollouts.reading(reader)
        own_play = reading.play_steps(POLICY_ALONE, stream, own_steps, references.policy_length)

    count = rules.argument if ":" in rules.name else None
    fitted = fit_rules(learned, own_play, count, rollouts.system)
    return rules.with_data({"rules": fitted}), learned.model
