"""The effects in an experiment that a verb plays for itself, and keeps no log of."""

import warnings
from collections.abc import Sequence
from typing import Any

import pandas as pd

from causaltraj.core.errors import CausalTrajWarning
from causaltraj.effects.estimate import estimate
from causaltraj.logs.designs import Design
from causaltraj.logs.log import log_of_steps

COLUMNS = ["episode", "step", "state", "followed_policy", "propensity", "reward", "terminated"]


def effects_in(
    episodes: Sequence[Any], design: Design, seed: int, level: float = 0.95
) -> pd.DataFrame:
    """The table of `aipw`, with `met`: the share of episodes that reach each state."""
    rows = []
    for number, episode in enumerate(episodes):
        for index, step in enumerate(episode.steps):
            has_ended = episode.terminated and index == len(episode.steps) - 1
            rows.append((number, index, *step[:4], has_ended))
    steps = pd.DataFrame(rows, columns=COLUMNS)
    with warnings.catch_warnings(action="ignore", category=CausalTrajWarning):
        log = log_of_steps(steps, design)
        effects = estimate(log, estimator="aipw", level=level, seed=seed, progress=False).to_frame()
    met = steps.groupby("state")["episode"].nunique() / len(episodes)
    return effects.assign(met=effects["state"].map(met))
