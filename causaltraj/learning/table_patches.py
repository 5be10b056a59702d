"""Proposing patches for states that recur, from a Markov model per state and action.

A state is blamed by how much the model's *best* policy gains from another action there. A state
that merely leads into a fault gains nothing once the fault is mended, and so is not proposed.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse

from causaltraj.core.types import Array
from causaltraj.effects.markov_model import DECAYS_PER_HORIZON, LEAST_HORIZON
from causaltraj.effects.solver import Solver
from causaltraj.learning.exploration import Explorer
from causaltraj.learning.play import Player, Round
from causaltraj.logs.log import Log, column
from causaltraj.rollout.defaults import DefaultAction
from causaltraj.states.patches import Fix, Patch, Patches

RATE, REFERENCE_RATE = 0.15, 0.3
BATCHES = 4  # of a round, each aimed at what those before left untried
MOST_CANDIDATES, MOST_HELPERS, MOST_AIMED_ACTIONS = 24, 2, 64
MOST_DISCOUNT = 0.997
POLICY_ARM, REFERENCE_ARM = 0, 1  # stand in for actions that are not discrete


class TableProposer:
    def __init__(self, default: DefaultAction, log: Log | None = None) -> None:
        """A `log` of the same system adds its steps, at no cost."""
        self._default, self._length = default, 100.0
        self._is_discrete = default.space.is_discrete
        self._steps = [_logged_steps(log)] if log is not None and self._is_discrete else []

    def explore(self, player: Player, patches: Patches, steps: int) -> None:
        rate = RATE if self._default.policy is None else REFERENCE_RATE
        for _ in range(BATCHES):
            explorer = Explorer(patches, rate, self._untried())
            played = player.play(explorer, max(1, steps // BATCHES), self._length)
            self._steps.append(self._as_steps(played))
            self._length = played.episode_length

    def _as_steps(self, played: Round) -> pd.DataFrame:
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
        is_few = space.high[0] - space.low[0] < MOST_AIMED_ACTIONS
        if not self._steps or self._default.policy is not None or not is_few:
            return {}
        steps, actions = pd.concat(self._steps), np.arange(space.low[0], space.high[0] + 1)
        state, keys = pd.factorize(steps["state"])
        is_new = np.ones((len(keys), len(actions)), bool)
        for name in ("action", "own"):
            is_new[state, steps[name] - space.low[0]] = False
        return {keys[s]: actions[is_new[s]].tolist() for s in np.flatnonzero(is_new.any(axis=1))}

    def propose(self, patches: Patches) -> list[Fix]:
        model = _Model.of(pd.concat(self._steps, ignore_index=True))
        current = model.choices(patches)
        own, visits = model.evaluate(current)
        nodes = np.arange(len(current))
        best = model.best_values(current, own)
        # Of equally good actions, the one that helps most as things stand.
        better = (best + 1e-6 * own).argmax(axis=1)
        gain = np.where(
            model.counts[nodes, current] > 0, best[nodes, better] - best[nodes, current], 0
        )
        tiny = 1e-6 * np.abs(model.rewards).max()
        blame = np.where((gain > tiny) & (visits > 1e-9), gain * visits, 0)

        def patch(node: int) -> Patch:
            state, action = model.nodes[node]
            if not self._is_discrete:
                return Patch(state, None, None)
            return Patch(state, int(action), int(model.actions[better[node]]))

        fixes = []
        for node in np.argsort(-blame, kind="stable")[: min(MOST_CANDIDATES, (blame > 0).sum())]:
            members = [node]
            if own[node, better[node]] - own[node, current[node]] <= tiny:
                # The better action leads into a further fault, which this one has hidden.
                after = model.evaluate(np.where(nodes == node, better, current))[1]
                hidden = np.where(
                    (visits <= 1e-9) & (after > 1e-9) & (gain > tiny), gain * after, 0
                )
                members += [n for n in np.argsort(-hidden)[:MOST_HELPERS] if hidden[n] > 0]
            fixes.append(tuple(map(patch, members)))
        return fixes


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
    moves: sparse.csr_array  # [nodes * actions, nodes], discounted
    rewards: Array  # [nodes, actions]
    counts: Array
    reward_squares: Array
    start: Array
    discount: float

    @classmethod
    def of(cls, steps: pd.DataFrame) -> Self:
        node, nodes = pd.MultiIndex.from_frame(steps[["state", "own"]]).factorize()
        actions = np.union1d(steps["action"], steps["own"])
        last, ended = steps["last"].to_numpy(), steps["terminated"].to_numpy()
        longest = np.diff(np.flatnonzero(last), prepend=-1).max()
        discount = min(1 - DECAYS_PER_HORIZON / max(2 * longest, LEAST_HORIZON), MOST_DISCOUNT)
        cell, size = (
            node * len(actions) + actions.searchsorted(steps["action"]),
            len(nodes) * len(actions),
        )
        known = ~last | ended  # A time-out hides where the step led.
        counts = np.bincount(cell, known, size)
        share, reward = known / np.maximum(counts, 1)[cell], steps["reward"].to_numpy()
        links = discount * share[~last], (cell[~last], np.roll(node, -1)[~last])
        means, squares = (np.bincount(cell, share * reward**power, size) for power in (1, 2))
        start = np.bincount(node[np.roll(last, 1)], minlength=len(nodes))
        rewards, counts, squares = (a.reshape(len(nodes), -1) for a in (means, counts, squares))
        moves = sparse.csr_array(links, (size, len(nodes)))
        return cls(nodes, actions, moves, rewards, counts, squares, start / start.sum(), discount)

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
        """What was never tried counts as the worst that could be."""
        worst = min(self.rewards.min(), 0) / (1 - self.discount)
        onward = (self.moves @ values).reshape(self.rewards.shape)
        return np.where(self.counts > 0, self.rewards + onward, worst)

    def evaluate(self, choices: Array) -> tuple[Array, Array]:
        """A policy's [nodes, actions] values, and its discounted visits."""
        cells = np.arange(len(choices)) * len(self.actions) + choices
        solver = Solver(sparse.eye_array(len(choices), format="csr") - self.moves[cells])
        values = solver.solve(self._action_values(np.zeros(len(choices))).ravel()[cells])
        return self._action_values(values), solver.solve(self.start, transposed=True)

    def best_values(self, current: Array, own: Array) -> Array:
        """[nodes, actions] By value iteration, charging a change of action its standard error."""
        nodes = np.arange(len(current))
        values = own[nodes, current]
        onward, squares = self.moves @ values, self.discount * (self.moves @ values**2)
        variance = (squares - onward**2).reshape(own.shape) + self.reward_squares - self.rewards**2
        spare = np.maximum(self.counts - 1, 0)
        pooled = (self.counts * variance)[spare > 0].sum() / max(spare.sum(), 1)
        charge = np.sqrt(max(pooled, 0) / np.maximum(self.counts, 1)) + np.where(
            self.counts, 0, np.inf
        )
        charge[nodes, current] = 0
        for _ in range(int(15 / (1 - self.discount))):
            best = self._action_values(values) - charge
            before, values = values, best.max(axis=1)
            if np.abs(values - before).max() <= 1e-10 * np.abs(values).max():
                break
        return best
