"""Figure 3 of "Causal policy ranking", on 20 fixed lava layouts. Writes reports/paper.md."""

import warnings
from functools import partial
from itertools import count
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
from loky import ProcessPoolExecutor

import causaltraj as ct
from benchmarks.cases import LAVA, OWN_AGENT, lava_case
from causaltraj.pages.blocks import numbers_table
from causaltraj.pages.figures import new_figure, png
from causaltraj.pages.render import environment
from causaltraj.ranking.catalogue import SBFL_METHODS
from causaltraj.verbs.compare.view import methods_table
from causaltraj.verbs.prune.view import AXES, curves_table, draw_curves

RUNS, STEPS, EVAL_EPISODES = 20, 30_000, 30
THRESHOLDS = (None, 0.8, 0.01)  # the even split, a quick success, any success
OURS, THEIRS = "elimination (ours)", "effect (the paper's)"
REPORTS = Path(__file__).parents[1] / "reports"


def solved_layouts():
    """Reset seeds of distinct layouts, in order, where the agent's top actions reach the goal."""
    env, policy, seen = gym.make(f"minigrid:{LAVA}"), ct.load_policy(OWN_AGENT), set()
    for seed in count():
        (observation, _), done = env.reset(seed=seed), False
        if (layout := env.unwrapped.hash()) in seen:
            continue
        seen.add(layout)
        while not done:
            observation, reward, terminated, truncated, _ = env.step(policy(observation))
            done = terminated or truncated
        if reward > 0:
            yield seed


def log_of_budget(layout, design, seed):
    """As many whole episodes as fit in the budget. A fork's steps count; its replay does not."""
    options = {
        "design": design,
        "mutation_rate": 0.2,
        "env_seed": layout,
        "stochastic": True,
        "seed": seed,
    }
    collect, episodes = partial(ct.collect, LAVA, OWN_AGENT, progress=False, **options), 25
    while len((log := collect(episodes=episodes)).steps) < STEPS:
        episodes = int(1.15 * episodes * STEPS / len(log.steps))
    fitting = int((log.steps.groupby("episode").size().cumsum() <= STEPS).sum())
    return collect(episodes=fitting)


def best_shot(log, method, layout, seed):
    """SBFL at whichever pass threshold gives it the largest exact area."""
    case, shares = lava_case(env_seed=layout), np.linspace(0, 1, 11)
    rankings = [ct.rank(log, method=method, pass_threshold=t, seed=seed) for t in THRESHOLDS]
    return max(rankings, key=lambda ranking: case.curve(ranking.states, shares)[0].sum())


def one_run(seed, layout):
    warnings.filterwarnings("ignore", "The ranking")  # The branch log lacks some states.
    log, forked = (log_of_budget(layout, design, seed) for design in ("state", "branch"))
    ours = ct.rank(log, seed=seed).to_frame().assign(method=OURS)
    theirs = ct.rank(forked, method="effect", seed=seed).to_frame().assign(method=THEIRS)
    sbfl = [best_shot(log, method, layout, seed) for method in SBFL_METHODS]
    options = {"methods": ["frequency", "random"], "eval_episodes": EVAL_EPISODES}
    curves = ct.prune(
        log, LAVA, OWN_AGENT, rankings=[ours, theirs, *sbfl], seed=seed, progress=False, **options
    )
    table = curves.to_frame()
    # The paper's plain ratio, in place of the share of the gain over the default.
    return table.assign(
        recovered=table["mean_return"] / table["original_return"], n_states=log.n_states
    )


def main():
    layouts = [layout for _, layout in zip(range(RUNS), solved_layouts(), strict=False)]
    with ProcessPoolExecutor(2) as pool:
        table = pd.concat(pool.map(one_run, range(RUNS), layouts), ignore_index=True)
    curves = ct.Curves.load(table)
    comparison = ct.compare(curves)

    figure = new_figure(11, 4.6)
    for axes, share in zip(figure.subplots(1, 2), AXES, strict=True):
        draw_curves(axes, table, share)
        axes.set_ylabel("Percent of the original reward")
    REPORTS.mkdir(exist_ok=True)
    (REPORTS / "paper.png").write_bytes(png(figure, dpi=100))

    pairs = comparison.select("pair").query("method == @OURS and summary.str.endswith('90')")
    shown = ["summary", "other", "difference", "ci_low", "ci_high", "p_holm", "prob_improvement"]
    described = comparison.select("method").query("summary == 'area'")
    templates = environment(is_html=False, folder=Path(__file__).parent)
    text = templates.get_template("paper.md.jinja").render(
        layouts=", ".join(map(str, layouts)),
        steps=STEPS,
        eval_episodes=EVAL_EPISODES,
        n_states=int(np.mean(table.groupby("run")["n_states"].first())),
        summaries=curves_table(curves),
        areas=numbers_table(
            described[["method", "mean", "std_error", "iqm", "iqm_low", "iqm_high"]]
        ),
        tests=methods_table(comparison, "area"),
        shares=numbers_table(pairs[shown]),
        notes=comparison.notes,
    )
    (REPORTS / "paper.md").write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
