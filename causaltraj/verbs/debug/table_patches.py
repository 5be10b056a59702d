"""Proposing patches for states that recur, from a Markov model per state and action.

A state is blamed by how much the model's *best* policy gains from another action there. A state
that merely leads into a fault gains nothing once the fault is mended, and so is not proposed.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from causaltraj.core.types import Array
from causaltraj.edits.patches import Fix, Patch, Patches
from causaltraj.effects.markov_model import DECAYS_PER_HORIZON, MIN_HORIZON
from causaltraj.logs.log import Log, column
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.advantages import Batch, discounted_sums
from causaltraj.models.markov import UNKNOWN, ArmRows, MarkovModel, Moves, Solver, next_states
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.rollout.service import Rollouts
from causaltraj.verbs.debug.exploration import Explorer

RATE = 0.15
REFERENCE_RATE = 0.3
BATCHES = 4  # of a round, each aimed at what those before left untried
MAX_CANDIDATES = 24
MAX_HELPERS = 2
MAX_HIDDEN, HIDDEN_ERRORS = 4, 5
MAX_ALTERNATIVES = 100
MAX_AIMED_ACTIONS = 64
MAX_DISCOUNT = 0.997
POLICY_ARM, REFERENCE_ARM = 0, 1  # stand in for actions that are not discrete


class TableProposer:
    def __init__(self, default: DefaultAction, log: Log | None = None) -> None:
        """A `log` of the same system adds its steps, at no cost."""
        self._default = default
        self._length = 100.0
        self._is_discrete = default.space.is_discrete
        self._steps = [_logged_steps(log)] if log is not None and self._is_discrete else []

    def explore(
        self, rollouts: Rollouts, stream: EpisodeSeed, patches: Patches, steps: int
    ) -> None:
        rate = RATE if self._default.policy is None else REFERENCE_RATE
        for _ in range(BATCHES):
            explorer = Explorer(patches, rate, self._untried())
            played = rollouts.play_steps(explorer, stream, max(1, steps // BATCHES), self._length)
            self._steps.append(self._as_steps(played))
            self._length = played.episode_length

    def _as_steps(self, played: Batch) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "state": played.inputs,
                "own": played.own_action if self._is_discrete else POLICY_ARM,
                "action": played.action if self._is_discrete else ~played.followed * REFERENCE_ARM,
                **{name: getattr(played, name) for name in ("reward", "last", "terminated")},
            }
        )

    def _untried(self) -> dict[str, list[int]]:
        space = self._default.space
        is_few = space.high[0] - space.low[0] < MAX_AIMED_ACTIONS
        if not self._steps or self._default.policy is not None or not is_few:
            return {}
        steps = pd.concat(self._steps)
        actions = np.arange(space.low[0], space.high[0] + 1)
        state, keys = pd.factorize(steps["state"])
        is_new = np.ones((len(keys), len(actions)), bool)
        for name in ("action", "own"):
            is_new[state, steps[name] - space.low[0]] = False
        return {keys[s]: actions[is_new[s]].tolist() for s in np.flatnonzero(is_new.any(axis=1))}

    def propose(self, patches: Patches) -> list[Fix]:
        steps = pd.concat(self._steps, ignore_index=True)
        model = _Model.of(steps)
        current = model.choices(patches)
        own, visits = model.evaluate(current)
        nodes = np.arange(len(current))
        best = model.best_values(current, own)
        # Of equally good actions, the one that helps most as things stand.
        better = (best + 1e-6 * own).argmax(axis=1)
        gain = np.where(
            model.tries[nodes, current] > 0, best[nodes, better] - best[nodes, current], 0
        )
        tiny = 1e-6 * np.abs(model.markov.rewards).max()
        blame = np.where((gain > tiny) & (visits > 1e-9), gain * visits, 0)

        def patch(node: int, choices: Array = better) -> Patch:
            state, action = model.nodes[node]
            if not self._is_discrete:
                return Patch(state, None, None)
            return Patch(state, int(action), int(model.actions[choices[node]]))

        fixes = []
        for node in np.argsort(-blame, kind="stable")[: min(MAX_CANDIDATES, (blame > 0).sum())]:
            members = [node]
            if own[node, better[node]] - own[node, current[node]] <= tiny:
                # The better action leads into a further fault, which this one has hidden.
                after = model.evaluate(np.where(nodes == node, better, current))[1]
                hidden = np.where(
                    (visits <= 1e-9) & (after > 1e-9) & (gain > tiny), gain * after, 0
                )
                members += [n for n in np.argsort(-hidden)[:MAX_HELPERS] if hidden[n] > 0]
            fixes.append(tuple(map(patch, members)))
        hidden, errors = _hidden_gains(steps, model, current)
        nodes = np.argsort(-errors, kind="stable")[
            : min(MAX_HIDDEN, (errors > HIDDEN_ERRORS).sum())
        ]
        return fixes + [(patch(node, hidden),) for node in nodes.tolist()]

    def alternatives(self) -> list[Fix]:
        """Every other action, in each state that the exploration met."""
        space = self._default.space
        if self._default.policy is not None or not self._steps:
            return []
        met = pd.concat(self._steps)[["state", "own"]].drop_duplicates()
        if len(met) * (space.high[0] - space.low[0]) > MAX_ALTERNATIVES:
            return []
        return [
            (Patch(state, own, action),)
            for state, own in met.to_numpy().tolist()
            for action in range(space.low[0], space.high[0] + 1)
            if action != own
        ]


def _hidden_gains(steps: pd.DataFrame, model: "_Model", current: Array) -> tuple[Array, Array]:
    """Per node, the action that pays most through what the next state hides, and its z-score.

    The Markov model cannot see such a gain. It shows in later returns, beyond those that are usual
    from the next state.
    """
    last = steps["last"].to_numpy()
    node = model.nodes.get_indexer(pd.MultiIndex.from_frame(steps[["state", "own"]]))
    returns = discounted_sums(steps[["reward"]].to_numpy(), last, model.markov.discount)[:, 0]
    surplus = returns - (np.bincount(node, returns) / np.bincount(node))[node]
    later = np.where(last, 0, np.roll(surplus, -1))
    shape = len(model.nodes), len(model.actions)
    cell = node * shape[1] + model.actions.searchsorted(steps["action"])
    counts, sums, squares = (
        np.bincount(cell, values, shape[0] * shape[1]).reshape(shape)
        for values in (None, later, later**2)
    )
    variance = squares.sum(axis=1) / counts.sum(axis=1) + 1e-12 * returns.var() + 1e-300
    own = np.arange(shape[0]), current
    means = sums / counts.clip(1)
    weights = 1 / counts.clip(1e-9) + 1 / counts[own].clip(1e-9)[:, None]
    scores = (means - means[own][:, None]) / np.sqrt(variance[:, None] * weights)
    return scores.argmax(axis=1), scores.max(axis=1)


def _logged_steps(log: Log) -> pd.DataFrame:
    rows = log.rows
    return pd.DataFrame(
        {
            "state": rows.keys[rows.state],
            "own": column(log, "policy_action"),
            "action": column(log, "action"),
            "reward": rows.reward,
            "last": rows.last,
            "terminated": column(log, "terminated"),
        }
    )


@dataclass(frozen=True, eq=False)
class _Model:
    """A node is a state with the policy's own action, which tells of what the key may hide."""

    nodes: pd.MultiIndex
    actions: Array
    markov: MarkovModel  # with an arm for each action
    reward_squares: Array  # [actions, nodes] means

    @classmethod
    def of(cls, steps: pd.DataFrame) -> Self:
        node, nodes = pd.MultiIndex.from_frame(steps[["state", "own"]]).factorize()
        actions = np.union1d(steps["action"], steps["own"])
        last, ended, reward = (steps[name].to_numpy() for name in ("last", "terminated", "reward"))
        longest = np.diff(np.flatnonzero(last), prepend=-1).max()
        discount = min(1 - DECAYS_PER_HORIZON / max(2 * longest, MIN_HORIZON), MAX_DISCOUNT)
        next_node = next_states(node, last, ended)
        taken = np.where(next_node == UNKNOWN, -1, actions.searchsorted(steps["action"]))
        arms = [ArmRows.of(np.flatnonzero(taken == arm)) for arm in range(len(actions))]
        moves = Moves(node, reward, next_node, np.roll(last, 1), len(nodes))
        markov = MarkovModel.fit(moves, arms, discount)
        squares = MarkovModel.fit(moves._replace(reward=reward**2), arms, discount).rewards
        return cls(nodes, actions, markov, squares)

    @property
    def tries(self) -> Array:
        """[nodes, actions]"""
        return self.markov.sizes.T

    def choices(self, patches: Patches) -> Array:
        """[nodes] The patched policy's action, as a position in `actions`."""
        patched = {
            (p.state, p.policy_action or 0): REFERENCE_ARM
            if p.better_action is None
            else p.better_action
            for p in patches.patches
        }
        return self.actions.searchsorted([patched.get(node, node[1]) for node in self.nodes])

    def _action_values(self, values: Array) -> Array:
        """[nodes, actions] What was never tried counts as the worst that could be."""
        markov = self.markov
        worst = min(markov.rewards.min(), 0) / (1 - markov.discount)
        return np.where(markov.sizes > 0, markov.rewards + markov.onward(values), worst).T

    def evaluate(self, choices: Array) -> tuple[Array, Array]:
        """A policy's [nodes, actions] values, and its discounted visits."""
        shares = choices == np.arange(len(self.actions))[:, None]
        solver = Solver(self.markov.bellman_system(shares)[0])
        rewards = self._action_values(np.zeros(len(choices)))[np.arange(len(choices)), choices]
        visits = solver.solve(self.markov.start, transposed=True)
        return self._action_values(solver.solve(rewards)), visits

    def best_values(self, current: Array, own: Array) -> Array:
        """[nodes, actions] By value iteration, charging a change of action its standard error."""
        markov = self.markov
        nodes = np.arange(len(current))
        values = own[nodes, current]
        value_variance = markov.discount * markov.onward(values**2) - markov.onward(values) ** 2
        variance = (value_variance + self.reward_squares - markov.rewards**2).T
        spare = np.maximum(self.tries - 1, 0)
        pooled = (self.tries * variance)[spare > 0].sum() / max(spare.sum(), 1)
        charge = np.sqrt(max(pooled, 0) / np.maximum(self.tries, 1))
        charge[self.tries == 0] = np.inf
        charge[nodes, current] = 0
        for _ in range(int(15 / (1 - markov.discount))):
            best = self._action_values(values) - charge
            before = values
            values = best.max(axis=1)
            if np.abs(values - before).max() <= 1e-10 * np.abs(values).max():
                break
        return best
