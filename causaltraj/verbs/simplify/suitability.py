"""Which systems a program can stand in for."""

from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.moments import Observations
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.policies.actors import Actor, Context
from causaltraj.rollout.repeatability import Sights, nearly_equal
from causaltraj.rollout.requests import Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.states.features import Features

MEMORY_TEST_STEPS = 100
PIXELS = (
    "A program of a few lines cannot read raw pixels. Name a function that gives a few named "
    "numbers for an observation, with --features file.py:name. Or use regularize, which takes "
    "pixels."
)
MEMORY = (
    "The policy has a memory, and a program sees only the present observation. Put what it must "
    "remember into the observation, as FrameStackObservation does, and pass a policy that reads it "
    "there. Or use regularize, which takes a policy with a memory."
)


def program_features(system: System) -> Features:
    if (features := system.readable_features) is None:
        raise InputError(PIXELS)
    return features


def refuse_memory(rollouts: Rollouts, seed: EpisodeSeed) -> None:
    """Does the policy act otherwise if it is reset before each step?"""
    actor = rollouts.simulator.actor
    if actor.is_stateless or not rollouts.reproducible.policy:
        return
    ((seen, env),) = rollouts.here().play([Request(seed, horizon=MEMORY_TEST_STEPS)], Sights())
    if not nearly_equal(*(_answers(actor, seen, env, forgets) for forgets in (False, True))):
        raise InputError(MEMORY)


def _answers(actor: Actor, seen: Array, env: Any, forgets: bool) -> list[Any]:
    memory: dict[str, Any] = {}
    answers = []
    for step, (observation, info) in enumerate(seen):
        if forgets or not step:
            actor.reset()
            memory = {}
        context = Context(lambda: np.random.default_rng(0), env)
        context.memory = memory
        context.info = info
        answers.append(actor.outputs(Observations.of([observation]), [context])[0])
    return answers
