"""What particular stock tasks need before they can be played."""

from functools import partial
from importlib import import_module
from typing import Any

from causaltraj.tasks.recognition import stock_task


def import_package_of(env_id: str) -> None:
    """An id is registered only once its package is imported."""
    if env_id.startswith(("MiniGrid-", "BabyAI-")):
        import_module("minigrid")
    if env_id.startswith("ALE/") or "NoFrameskip-" in env_id:
        import_module("ale_py")


def make_repeatable(env: Any) -> None:
    if stock_task(env) == "BipedalWalker":
        env.unwrapped._destroy = partial(_renew_world, env.unwrapped)


def _renew_world(walker: Any) -> None:
    """A used Box2D world orders its contacts otherwise, so a seed would not repeat an episode."""
    type(walker)._destroy(walker)
    walker.world = type(walker.world)(gravity=tuple(walker.world.gravity))
