"""Proposing programs by DAgger: the policy labels the steps that the programs themselves reach."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from causaltraj.core.errors import InputError
from causaltraj.core.moments import Controller, Moment
from causaltraj.core.types import Array
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.tree_learning import Learner, summable_features
from causaltraj.models.tree_leaves import Choices, Linear
from causaltraj.models.trees import Tree, nodes, replaced
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.outputs import odds
from causaltraj.rollout.fixed_steps import check_finite
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import Episodes, Reader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System

ROWS_PER_EPISODE = 100  # so that long episodes do not swamp the others
MAX_ROWS = 20_000
MAX_EPISODES = 300
UNPAIRED_MULTIPLE = 2  # of the steps that a narrow simulator would get
MIN_IDLE_TRIES = 10
MIN_WEIGHT = 0.01
TOO_FEW_EPISODES = "The budget allows too few whole episodes. Raise --budget."


class Labelled(NamedTuple):
    """One episode."""

    outcome: Outcomes
    rows: Array  # [steps, the features, the policy's action, the mask and a weight]
    moves: Counter[tuple[int, bool]]  # by action, and whether it changed anything


@dataclass(frozen=True)
class _LabellingReader(Reader):
    layout: "Layout"

    def columns(self, moment: Moment) -> dict[str, Any]:
        layout = self.layout
        count = len(moment.seen)
        masks = moment.masks if layout.is_masked else np.empty((count, 0))
        actions, weights = moment.own, np.ones(count)
        if layout.is_sampled and moment.scores is not None:
            actions, weights = np.transpose(list(map(layout.likeliest, moment.scores, masks)))
        parts = moment.states[:, : layout.n_features], actions.reshape(count, -1), masks
        return {"row": np.concatenate([*parts, weights[:, None]], axis=1, dtype=np.float32)}

    def result(self, request: Request, episodes: Episodes, env: Any) -> Labelled:
        rows = check_finite(episodes.steps["row"])
        moves = self._moves(episodes, rows[:, : self.layout.n_features])
        rows = rows[
            np.sort(np.unique(_as_keys(rows + 0), return_index=True)[1])
        ]  # a loop counts once
        kept = np.linspace(0, len(rows) - 1, min(len(rows), ROWS_PER_EPISODE)).astype(int)
        return Labelled(episodes.outcomes, rows[kept], moves)

    def _moves(self, episode: Episodes, values: Array) -> Counter[tuple[int, bool]]:
        if not (self.layout.is_sampled and self.layout.space.is_discrete):
            return Counter()
        changes = np.r_[(values[1:] != values[:-1]).any(axis=1), episode.outcomes.terminated]
        changes |= episode.steps["reward"] != 0
        return Counter(zip(episode.steps["action"].tolist(), changes.tolist(), strict=True))


def _as_keys(rows: Array) -> Array:
    """Each row as one value, which sorts quickly."""
    return np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}").ravel()


class Layout(NamedTuple):
    n_features: int
    space: ActionSpace
    is_masked: bool
    is_sampled: bool
    # A policy that samples gets past an action that changes nothing, but a program never would.
    idle: frozenset[int] = frozenset()

    @classmethod
    def of(cls, system: System, n_features: int) -> "Layout":
        default = system.default
        return cls(n_features, default.space, default.masked, system.settings.stochastic)

    def likeliest(self, scores: Array, mask: Any) -> tuple[int, float]:
        """That action, and its lead in probability. A toss-up is not worth a program's lines."""
        actions = self.space.low[0] + np.arange(len(scores))
        is_legal = np.asarray(mask, bool) if self.is_masked else np.ones(len(scores), bool)
        is_useful = is_legal & [action not in self.idle for action in actions.tolist()]
        chances = odds(scores[None], "scores")[0] * (is_useful if is_useful.any() else is_legal)
        if not chances.any():
            return actions[is_legal.argmax()], MIN_WEIGHT
        chances = chances / chances.sum()
        second, first = np.sort([0, *chances])[-2:]
        return actions[chances.argmax()], max(first - second, MIN_WEIGHT)

    def parts(self, rows: Array) -> tuple[Array, Choices | Linear]:
        """The features, and the actions to imitate."""
        space = self.space
        values, actions, masks = np.split(
            rows[:, :-1], [self.n_features, self.n_features + len(space.low)], axis=1
        )
        values = np.ascontiguousarray(values)
        if space.is_continuous:
            low, high = np.array([space.low, space.high], np.float32)
            return values, Linear(values, actions.clip(low, high), low, high)
        ranges = [range(low, high + 1) for low, high in zip(space.low, space.high, strict=True)]
        return values, Choices(actions.astype(int), ranges, masks > 0 if self.is_masked else None)


class Dagger:
    """One dataset, which all sizes share. `rollouts` asks the policy first at every step."""

    def __init__(
        self,
        rollouts: Rollouts,
        layout: Layout,
        seeds: Iterator[EpisodeSeed],
        rng: np.random.Generator,
    ) -> None:
        self.layout = layout
        self._rollouts = rollouts
        self._seeds = seeds
        self._rng = rng
        self._rows: list[Array] = []
        self._distinct: tuple[Array, Array] | None = None  # of those, with their counts
        self._moves: Counter[tuple[int, bool]] = Counter()

    def teach(self, controllers: Sequence[Controller], allowance: float) -> list[Outcomes]:
        """Each controller's outcomes on the same new episodes, whose steps join the dataset."""
        seeds = islice(self._seeds, MAX_EPISODES)
        groups = ([Request(seed, controller) for controller in controllers] for seed in seeds)
        if (width := self._rollouts.width) > 1:
            # Sharing seeds would take a round for each controller. More episodes make up for it.
            groups = ([r._replace(seed=next(self._seeds)) for r in group] for group in groups)
            allowance *= min(1, UNPAIRED_MULTIPLE / width)
        read = _LabellingReader(self.layout)
        played = self._rollouts.play_groups(groups, read, allowance).results
        labelled = [episode for group in played for episode in group]
        self._rows += (episode.rows for episode in labelled)
        self._distinct = None
        self._learn_idle_actions(labelled)
        return Outcomes.side_by_side(
            [group[index].outcome for group in played] for index in range(len(controllers))
        )

    def _learn_idle_actions(self, labelled: Sequence[Labelled]) -> None:
        moves = self._moves
        for episode in labelled:
            moves.update(episode.moves)
        idle = {a for (a, _), n in moves.items() if n >= MIN_IDLE_TRIES and not moves[a, True]}
        if idle - self.layout.idle:
            labels = self.layout.n_features
            kept = [rows[~np.isin(rows[:, labels], list(idle))] for rows in self._rows]
            self._rows = kept if any(map(len, kept)) else self._rows
        self.layout = self.layout._replace(idle=frozenset(idle))

    def dataset(self) -> tuple[Array, Array]:
        """The distinct rows, and how much each counts."""
        if not self._rows:
            raise InputError(TOO_FEW_EPISODES)
        if self._distinct is None:
            rows = np.concatenate(self._rows)
            _, firsts, counts = np.unique(_as_keys(rows), return_index=True, return_counts=True)
            self._distinct = rows[firsts], counts
        rows, counts = self._distinct
        kept = self._rng.permutation(len(rows))[:MAX_ROWS]
        return rows[kept], counts[kept] * rows[kept, -1].astype(float)

    def trees(self, sizes: Sequence[int], has_sums: bool) -> list[Tree]:
        with threadpool_limits(1):
            return list(self._learner(has_sums).trees(sizes))

    def grown(self, tree: Tree, has_sums: bool) -> list[Tree]:
        """With one more condition. The old leaf stays on one side of it, or on both."""
        with threadpool_limits(1):
            found = self._learner(has_sums).best_stump(tree)
        if found is None:
            return []
        path, stump = found
        leaf = dict(nodes(tree))[path]
        options = [stump._replace(below=leaf), stump._replace(above=leaf)]
        options += [stump._replace(below=leaf, above=leaf)] * self.layout.space.is_continuous
        return [replaced(tree, path, option) for option in options]

    def _learner(self, has_sums: bool) -> Learner:
        rows, counts = self.dataset()
        values, targets = self.layout.parts(rows)
        return Learner(values, counts, targets, summable_features(values) & has_sums, self._rng)
