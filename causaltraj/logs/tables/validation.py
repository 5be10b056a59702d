"""The rules that make a user's table a randomized experiment."""

import numpy as np
import pandas as pd

from causaltraj.core.errors import InputError
from causaltraj.core.reading import cells
from causaltraj.core.reading.cells import refuse_first
from causaltraj.core.types import Array
from causaltraj.logs.designs import DESIGNS, FORKING, BranchDesign, first_visits
from causaltraj.logs.schema import ACTION_PROBABILITY, FORK_COLUMNS

# Fresh coins that should differ from the first visit's this often fail to by chance about
# once in a million tables.
PLAINLY_EXPECTED_CHANGES = 14


def refuse_no_rows(steps: pd.DataFrame) -> None:
    if steps.empty:
        raise InputError("The table has no rows.")


def in_step_order(steps: pd.DataFrame) -> pd.DataFrame:
    """Sort, count steps from 0, and refuse duplicate or missing steps."""
    refuse_no_rows(steps)
    trajectory = ["episode", "fork"] if "fork" in steps else ["episode"]
    steps = steps.sort_values([*trajectory, "step"], kind="stable")
    first = steps[trajectory].ne(steps[trajectory].shift()).any(axis=1)
    twice = ~first & (steps["step"] == steps["step"].shift())
    refuse_first(steps["step"], twice, "is a duplicate step in its episode. Each comes once.")
    origin = min(int(steps["step"].min()), 1)
    expected = (steps["step"].shift() + 1).mask(first, origin)
    is_fork_start = first & (steps.get("fork", 0) > 0)
    refuse_first(
        steps["step"],
        (steps["step"] != expected) & ~is_fork_start,
        f"follows a missing step. Each episode needs all its steps, counted from {origin}.",
    )
    for name in ("terminated", "truncated"):
        if name in steps:
            early = steps[name] & ~first.shift(-1, fill_value=True)
            refuse_first(steps[name], early, "ends an episode that goes on. Give each its own id.")
    return steps.assign(step=steps["step"] - origin)


def with_design(
    steps: pd.DataFrame, design: str | None, mutation_rate: float | None
) -> tuple[pd.DataFrame, str]:
    """Build or check the propensities, and name the design that they come from."""
    if design in FORKING or set(FORK_COLUMNS) <= set(steps.columns):
        _check_forks(steps, design)
        return steps, design or BranchDesign.name
    if "fork" in steps and steps["fork"].any():
        raise InputError(f"A table with forks needs the columns {', '.join(FORK_COLUMNS)}.")
    if mutation_rate is None:
        _check_propensities(steps)
    episode = pd.factorize(steps["episode"])[0]
    state = pd.factorize(steps["state"])[0]
    followed = steps["followed_policy"].to_numpy()
    first = first_visits(episode, state)
    if design == "state":
        refuse_first(
            steps["followed_policy"],
            followed != followed[first],
            "differs from the episode's first visit to that state, which the 'state' design "
            "rules out. If a coin was thrown at each step, use --design step.",
        )
    if design is not None:
        chance = steps["propensity"].to_numpy() if mutation_rate is None else 1 - mutation_rate
        tossed = DESIGNS[design]().is_tossed(episode, state)
        steps = steps.assign(propensity=np.where(tossed, chance, followed.astype(float)))
    return steps, _design_shown(steps["propensity"].to_numpy(), followed, first, design)


def with_action_probabilities(steps: pd.DataFrame, n_actions: int | None) -> pd.DataFrame:
    """For the log of a policy that samples. No coin of ours was thrown, so each propensity is 1."""
    if "action" not in steps:
        raise InputError(
            "Action probabilities need the column 'action' too. Name yours with: convert --column "
            "action=NAME"
        )
    chance = steps[ACTION_PROBABILITY]
    meaning = "It is the logger's chance of the action taken, above 0 and at most 1."
    hint = " Take the exponential of a log probability." * bool((chance <= 0).all())
    refuse_first(chance, (chance <= 0) | (chance > 1), f"is out of range. {meaning}{hint}")
    for name in ("action", "policy_action"):
        if name in steps:
            refuse_first(steps[name], steps[name].isna() | steps[name].eq(""), "is empty.")
    seen = cells.keys(steps["action"]).nunique()
    continuous = "Continuous actions have no such number, and need a coin."
    if n_actions is None:
        raise InputError(
            "Say how many actions there are, with convert --actions K. "
            f"The table shows {seen:,}. {continuous}"
        )
    if seen > n_actions:
        raise InputError(
            f"The table shows {seen:,} actions, more than {n_actions:,}. "
            f"Correct --actions. {continuous}"
        )
    if (chance == 1).all():
        raise InputError(
            "Every action had the probability 1, so the logger never tried another. Effects need "
            "a policy that samples, or steps that collect or Recorder has randomized."
        )
    return steps.assign(propensity=1.0)


def _check_propensities(steps: pd.DataFrame) -> None:
    if "propensity" not in steps:
        raise InputError(
            "There is no column 'propensity'. Name yours with convert --column propensity=NAME, "
            "or have it built with convert --design state|step --mutation-rate P."
        )
    propensity = steps["propensity"]
    followed = steps["followed_policy"]
    meaning = "It is the probability of following the policy, from 0 to 1."
    refuse_first(propensity, ~propensity.between(0, 1), f"is out of range. {meaning}")
    impossible = propensity == 1 - followed.astype(int)
    refuse_first(propensity, impossible, f"contradicts followed_policy. {meaning}")


def _design_shown(propensity: Array, followed: Array, first: Array, stated: str | None) -> str:
    randomized = (propensity > 0) & (propensity < 1)
    if not randomized.any():
        raise InputError(
            "The table has no randomized decision: every propensity is 0 or 1. Effects need "
            "steps where a coin chose between the policy and a default action. Record such steps "
            "with collect or Recorder, or, if coins were thrown, give their probability with "
            "convert --design state|step --mutation-rate P."
        )
    repeat = first != np.arange(len(first))
    thrown_again = repeat & randomized
    expected = np.abs(followed[first] - propensity)[thrown_again].sum()
    changes = (followed != followed[first])[thrown_again].sum()
    if expected >= PLAINLY_EXPECTED_CHANGES and changes < 0.02 * expected:
        raise InputError(
            f"The coins stick per state: on {thrown_again.sum():,} repeat visits the flag changed "
            f"{changes:,} times, where the propensities imply about {expected:,.0f}. Counting "
            "those visits as draws would bias the effects. Rebuild the propensities with "
            "convert --design state --mutation-rate P."
        )
    sticks = not thrown_again.any() and (followed == followed[first]).all()
    return stated or ("state" if sticks else "step")


def _check_forks(steps: pd.DataFrame, design: str | None) -> None:
    if design not in (None, *FORKING):
        raise InputError(f"The table has forks, so its design is 'branch', not {design!r}.")
    if not set(FORK_COLUMNS) <= set(steps.columns):
        raise InputError(f"A branch table needs the columns {', '.join(FORK_COLUMNS)}.")
    _check_propensities(steps)
    chance = steps["fork_probability"]
    weight = steps["fork_weight"]
    impossible = ~chance.between(0, 1) | (steps["forked"] & (chance == 0))
    refuse_first(chance, impossible, "is out of range, or contradicts the column 'forked'.")
    refuse_first(weight, ~weight.between(0, 1), "is out of range (0 to 1).")
    visit = pd.MultiIndex.from_frame(steps[["episode", "step"]])
    has_parent = visit.isin(visit[steps["forked"] & (steps["fork"] == 0)])
    starts_fork = (steps["fork"] > 0) & ~steps.duplicated(["episode", "fork"])
    refuse_first(steps["fork"], starts_fork & ~has_parent, "starts at a step that is not forked.")
