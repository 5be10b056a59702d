"""What particular stock tasks need to be played, saved in mid-episode and filmed."""

import os
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any
from weakref import WeakKeyDictionary

from causaltraj.core.caches import BoundedCache
from causaltraj.tasks.recognition import is_atari, is_minigrid, stock_task

# These keep all their state in attributes. Box2D does not, and a user's own code may not.
FAMILIES = (
    *(f"gymnasium.envs.{name}." for name in ("toy_text", "classic_control", "mujoco")),
    *("minigrid.", "ale_py."),
)
# Attributes that no step changes, and that are large or tied to one copy.
FIXED = {
    *("P", "initial_state_distrib", "model", "mujoco_renderer", "ale", "gen_obs", "step"),
    *("spec", "_cached_spec", "metadata", "_saved_kwargs", "screen", "window", "clock"),
}
MISSION_TRIALS = 8
_ONE_OUTCOME: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def import_package_of(env_id: str) -> None:
    """An id is registered only once its package is imported."""
    if env_id.startswith(("MiniGrid-", "BabyAI-")):
        import_module("minigrid")
    if env_id.startswith("ALE/") or "NoFrameskip-" in env_id:
        import_module("ale_py")


def make_repeatable(env: Any) -> None:
    if stock_task(env) == "BipedalWalker":
        env.unwrapped._destroy = partial(_renew_world, env.unwrapped)


def speed_up(env: Any, views: BoundedCache) -> None:
    if is_minigrid(env):
        from causaltraj.tasks.minigrid_cache import install_view_cache

        install_view_cache(env, views)


def frame_limit(env: Any) -> int:
    """An emulator's own. 0 if there is none."""
    return int(env.unwrapped.ale.getInt("max_num_frames_per_episode")) if is_atari(env) else 0


def mission_varies(env: Any) -> bool:
    """Do a MiniGrid environment's first few resets state different missions?"""
    with suppress(Exception):
        resets = (env.reset(seed=seed) for seed in range(MISSION_TRIALS * is_minigrid(env)))
        return len({observation["mission"] for observation, _ in resets}) > 1
    return False


def _renew_world(walker: Any) -> None:
    """A used Box2D world orders its contacts otherwise, so a seed would not repeat an episode."""
    type(walker)._destroy(walker)
    walker.world = type(walker.world)(gravity=tuple(walker.world.gravity))


def can_be_saved(env: Any) -> bool:
    """Atari's saved state lacks the sticky action."""
    return type(env.unwrapped).__module__.startswith(FAMILIES) and not is_sticky(env)


def is_sticky(env: Any) -> bool:
    return is_atari(env) and env.unwrapped.ale.getFloat("repeat_action_probability") > 0


def emulator_state(env: Any) -> Any:
    return env.unwrapped.ale.cloneState(include_rng=True) if is_atari(env) else None


def restore_emulator(env: Any, state: Any, *, only_noise: bool = False) -> None:
    if state is not None:
        ale = env.unwrapped.ale
        game = ale.cloneState(include_rng=False) if only_noise else None
        ale.restoreState(state)
        if only_noise:
            ale.restoreState(game)


def emulator_noise(env: Any, seed: int) -> Any:
    """A state that carries Atari's generator, which only loading the game can seed.

    None if the environment has no sticky actions. This resets it.
    """
    if not is_sticky(env):
        return None
    env.unwrapped.reset(seed=seed)
    return emulator_state(env)


def is_tabular(env: Any) -> bool:
    """Is it a toy text task, whose observation is its whole state?"""
    return hasattr(env.unwrapped, "P") and not getattr(env.unwrapped, "fickle_passenger", False)


def has_one_outcome(core: Any) -> bool:
    if core not in _ONE_OUTCOME:
        outcomes = (own for by_action in core.P.values() for own in by_action.values())
        _ONE_OUTCOME[core] = all(sum(one[0] > 0 for one in own) == 1 for own in outcomes)
    return _ONE_OUTCOME[core]


def whole_state(env: Any) -> Hashable | None:
    core = env.unwrapped
    if is_minigrid(env) and not hasattr(core, "instrs"):  # BabyAI's missions have stages.
        held = core.carrying and core.carrying.encode()
        return core.grid.encode().tobytes(), *core.agent_pos, core.agent_dir, held
    return int(core.s) if hasattr(core, "P") else None


def screen_of(env: Any) -> Callable[[], Any] | None:
    return env.unwrapped.ale.getScreenRGB if is_atari(env) else None


def is_sketched(env: Any) -> bool:
    """MiniGrid's view is a code and no picture, and a sketch of it says more than a frame."""
    return is_minigrid(env)


def needs_display(env: Any) -> bool:
    """MuJoCo can end the whole process when it finds none."""
    return hasattr(env.unwrapped, "mujoco_renderer") and "MUJOCO_GL" not in os.environ
