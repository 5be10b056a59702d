"""Proposing programs by DAgger: the policy labels the steps that the programs themselves reach."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from causaltraj.core.errors import InputError
from causaltraj.core.types import Array
from causaltraj.logs.designs import Controller
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.tree_learning import Learner, summable_features
from causaltraj.models.tree_leaves import Choices, Linear
from causaltraj.models.trees import Tree, nodes, replaced
from causaltraj.policies.actions import ActionSpace
from causaltraj.rollout.engine import Episode
from causaltraj.rollout.lanes import checked_rows
from causaltraj.rollout.requests import Outcome, OutcomeReader, Outcomes, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import System
from causaltraj.states.features import POLICY_OUTPUT

ROWS_PER_EPISODE = 100  # so that long episodes do not swamp the others
MAX_ROWS = 20_000
MAX_EPISODES = 300
TOO_FEW_EPISODES = "The budget allows too few whole episodes. Raise --budget."


class Lesson(NamedTuple):
    outcome: Outcome
    rows: Array  # [steps, the features, the policy's action and the mask]


class _LessonReader(OutcomeReader):
    is_lazy = False

    def __init__(self, layout: "Layout", request: Request, env: Any) -> None:
        super().__init__(request, env)
        self._layout = layout
        self._rows: list[Array] = []

    def observe(self, state: Any, observation: Any, info: Any, draws: Any) -> None:
        layout = self._layout
        action, scores, _ = info[POLICY_OUTPUT]
        mask = np.hstack(state.mask) if layout.is_masked else ()
        if layout.is_sampled and scores is not None:  # Its likeliest action has no noise.
            legal = np.where(mask, scores, -np.inf) if layout.is_masked else scores
            action = layout.space.low[0] + legal.argmax()
        self._rows.append(
            np.concatenate([state.inputs[: layout.n_features], np.ravel(action), mask])
        )

    def result(self, episode: Episode) -> Lesson:
        rows = checked_rows(self._rows)
        rows = rows[np.sort(np.unique(rows, axis=0, return_index=True)[1])]  # a loop counts once
        kept = np.linspace(0, len(rows) - 1, min(len(rows), ROWS_PER_EPISODE)).astype(int)
        return Lesson(super().result(episode), rows[kept])


class Layout(NamedTuple):
    n_features: int
    space: ActionSpace
    is_masked: bool
    is_sampled: bool

    @classmethod
    def of(cls, system: System, n_features: int) -> "Layout":
        default = system.default
        return cls(n_features, default.space, default.masked, system.settings.stochastic)

    def parts(self, rows: Array) -> tuple[Array, Choices | Linear]:
        """The features, and the actions to imitate."""
        space = self.space
        values, actions, masks = np.split(
            rows, [self.n_features, self.n_features + len(space.low)], axis=1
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

    def teach(self, controllers: Sequence[Controller], allowance: float) -> list[Outcomes]:
        """Each controller's outcomes on the same new episodes, whose steps join the dataset."""
        seeds = islice(self._seeds, MAX_EPISODES)
        groups = ([Request(seed, controller) for controller in controllers] for seed in seeds)
        read = partial(_LessonReader, self.layout)
        played = self._rollouts.play_groups(groups, read, allowance).results
        self._rows += (lesson.rows for group in played for lesson in group)
        return [
            Outcomes.of([group[index].outcome for group in played])
            for index in range(len(controllers))
        ]

    def dataset(self) -> tuple[Array, Array]:
        """The distinct rows, and how often each came up."""
        if not self._rows:
            raise InputError(TOO_FEW_EPISODES)
        rows = np.concatenate(self._rows)
        keys = np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}").ravel()
        _, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
        kept = self._rng.permutation(len(firsts))[:MAX_ROWS]
        return rows[firsts[kept]], counts[kept].astype(float)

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
