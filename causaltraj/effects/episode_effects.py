"""The effects in an experiment that a verb plays for itself, and keeps no log of."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.errors import CausalTrajWarning
from causaltraj.effects.estimate import estimate
from causaltraj.logs.designs import Design
from causaltraj.logs.log import log_of_steps


def effects_in(episodes: Any, design: Design, seed: int, level: float = 0.95) -> pd.DataFrame:
    """The table of `aipw`, with `met`: the share of the played episodes that reach each state."""
    episode = episodes.episode
    steps = pd.DataFrame(
        {
            "episode": episode,
            "step": np.arange(len(episode)) - episode.searchsorted(episode),
            "followed_policy": episodes.steps["followed"],
            **{name: episodes.steps[name] for name in ("state", "propensity", "reward")},
            "terminated": episodes.is_last & episodes.outcomes.terminated[episode],
        }
    )
    with warnings.catch_warnings(action="ignore", category=CausalTrajWarning):
        log = log_of_steps(steps, design)
        effects = estimate(log, estimator="aipw", level=level, seed=seed, progress=False).to_frame()
    met = steps.groupby("state")["episode"].nunique() / len(episodes.outcomes)
    return effects.assign(met=effects["state"].map(met))
