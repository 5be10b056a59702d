"""The verb `demo`."""

import os
from pathlib import Path

from causaltraj.core.types import AnyPath
from causaltraj.study.run import Study, run

DEMO_ENV = "MiniGrid-LavaCrossingS9N1-v0"
DEMO_AGENT = Path(__file__).parents[1] / "agents" / "lava-crossing.onnx"
DEMO_EPISODES, DEMO_EVAL_EPISODES = 3000, 100


def demo(*, out: AnyPath = "causaltraj-demo", seed: int = 0, progress: bool = True) -> Study:
    """Study the neural agent that ships in the package, on MiniGrid's lava crossing.

    Args:
        out: The folder to write.
        seed: The seed of every random draw.
        progress: Show progress on standard error.
    """
    return run(
        DEMO_ENV,
        DEMO_AGENT,
        out=out,
        stochastic=True,
        episodes=DEMO_EPISODES,
        eval_episodes=DEMO_EVAL_EPISODES,
        seed=seed,
        workers=min(2, os.cpu_count() or 1),
        progress=progress,
    )
