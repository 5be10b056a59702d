"""The verb `demo`."""

import os
from typing import Any

from causaltraj.core.checks import check_choice
from causaltraj.core.types import AnyPath
from causaltraj.study.run import Study, run

DEMOS: dict[str, dict[str, Any]] = {
    "lava": {
        "env": "MiniGrid-LavaCrossingS9N1-v0",
        "policy": "causaltraj.agents:lava",
        "stochastic": True,
        "episodes": 3000,
        "eval_episodes": 60,
        "debug_budget": 40_000,
        "simplify_budget": 80_000,
    },
    "cartpole": {
        "env": "CartPole-v1",
        "policy": "causaltraj.agents:cartpole",
        "episodes": 600,
        "debug_budget": 40_000,
        "simplify_budget": 100_000,
    },
}


def demo(
    task: str = "lava", *, out: AnyPath = "causaltraj-demo", seed: int = 0, progress: bool = True
) -> Study:
    """Study one of the neural agents that ship in the package.

    Args:
        task: `lava` (MiniGrid's lava crossing) or `cartpole`.
        out: The folder to write.
        seed: The seed of every random draw.
        progress: Show progress on standard error.
    """
    check_choice("demo", task, DEMOS)
    workers = min(2, os.cpu_count() or 1)
    return run(**DEMOS[task], out=out, seed=seed, workers=workers, progress=progress)
