"""Pruning curves of every method on continuous control, with the untuned `bins` abstraction.

The agents are competent controllers written by rule. LunarLander needs the package box2d.
"""

import argparse
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym

import causaltraj as ct
from benchmarks.cases import swing_up_pendulum
from benchmarks.ranking import METHODS
from causaltraj.reporting.style import png

REPORTS = Path(__file__).parents[1] / "reports"


def lander():
    """Gymnasium's own landing rule."""
    from gymnasium.envs.box2d.lunar_lander import heuristic

    return partial(heuristic, SimpleNamespace(unwrapped=SimpleNamespace(continuous=False)))


def main():
    agents = {"Pendulum-v1": lambda: partial(swing_up_pendulum), "LunarLander-v3": lander}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("envs", nargs="*", default=list(agents))
    REPORTS.mkdir(exist_ok=True)
    for env_id in parser.parse_args().envs:
        policy = agents[env_id]()
        policy.pure = True
        log = ct.collect(env_id, policy, episodes=1000)
        curves = ct.prune(log, env_id, policy, methods=METHODS, eval_episodes=30)
        returns = curves.to_frame()[["original_return", "default_return"]].iloc[0].round().to_dict()
        print(env_id, log, log.settings["abstraction"], returns)
        print(curves.summary().drop(columns="run").round(3).to_string(), flush=True)
        (REPORTS / f"{gym.spec(env_id).name.lower()}.png").write_bytes(png(curves.plot(), dpi=80))


if __name__ == "__main__":
    main()
