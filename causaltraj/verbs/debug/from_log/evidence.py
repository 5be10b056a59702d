"""What the testing half of a log shows of a set of patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from causaltraj.core.types import Array
from causaltraj.edits.patches import Patch
from causaltraj.effects.off_policy.draws import Draws
from causaltraj.effects.off_policy.own_return import MEMORIES, fading_weights
from causaltraj.models.traces import Steps, Values
from causaltraj.verbs.debug.from_log.proposals import changed

MAX_INFLATION = 4  # of a variance, by importance weights


def patched_ratios(
    steps: Steps, draws: Draws, patches: Sequence[Patch], keys: Array
) -> tuple[Array, Array]:
    """Per row: the importance weight of the patched policy, and whether a patch acts."""
    own = draws.unpatched
    actions = own.copy()
    acts = np.zeros(len(own), bool)
    for patch in patches:
        rows = (
            patch.rule.holds_in(steps.inputs) if patch.rule else (keys == patch.state)[steps.inputs]
        )
        rows &= patch.policy_action is None or own == patch.policy_action
        actions[rows] = changed(actions[rows], patch, draws)
        acts |= rows
    if draws.own is not None:
        acts &= (actions != own).reshape(len(own), -1).any(axis=1)
    return np.where(acts, draws.ratios(actions), draws.own_ratios), acts


@dataclass(frozen=True, eq=False)
class Evidence:
    """`whole` has the rows of both halves. All else is of those that test."""

    whole: Steps
    whole_draws: Draws
    keys: Array
    model: Values
    tests: Array
    values: Array  # the policy's, on all rows

    @cached_property
    def steps(self) -> Steps:
        return self.whole.take(self.tests)

    @cached_property
    def draws(self) -> Draws:
        return self.whole_draws.take(self.tests)

    @cached_property
    def _fading(self) -> tuple[float, Array]:
        """The longest memory that is not too noisy, and the weights of the policy's own visits."""
        for memory in MEMORIES:
            weights = fading_weights(self.steps, self.draws.own_ratios, memory).before
            if (weights**2).mean() <= MAX_INFLATION * weights.mean() ** 2:
                break
        return memory, weights

    def _advantages(self, values: Array, ratios: Array) -> Array:
        return self.steps.traced(self.steps.errors(values), (1 - 1 / self._fading[0]) * ratios)

    @cached_property
    def advantages(self) -> Array:
        """Of each action over the policy's, if the policy acts alone afterwards."""
        return self._advantages(self.values[self.tests], self.draws.own_ratios)

    def contrast(self, patches: Sequence[Patch], is_weighted: bool = True) -> Array:
        """Per row, the weight of what was done in the gain of the patches' one step."""
        ratios, acts = patched_ratios(self.steps, self.draws, patches, self.keys)
        visits = self._fading[1] if is_weighted else np.ones(len(acts))
        is_open = acts & self.draws.is_open
        scale = np.zeros(len(acts))
        for patch in reversed(patches):
            # Where a coin has fallen for good, the steps with an open one stand for the others.
            own = patched_ratios(self.steps, self.draws, [patch], self.keys)[1]
            count = self._counted_visits[own].sum() if is_weighted else own.sum()
            scale[own] = count / (visits[own & is_open].sum() or 1)
        return scale * visits * is_open * (ratios - self.draws.own_ratios)

    @cached_property
    def _counted_visits(self) -> Array:
        """Noisier weights, which a count can bear: the latest steps have not faded at all.

        A place that only a random action leads to is then worth nothing to mend.
        """
        memory, weights = self._fading
        ratios, rows = self.draws.own_ratios, np.arange(len(weights))
        since = rows - np.minimum(self.steps.step, memory).astype(int)
        drawn, logs = (
            np.r_[0, np.cumsum(own)] for own in (ratios == 0, np.log(ratios + (ratios == 0)))
        )
        has_followed = drawn[rows] == drawn[since]
        return weights[since] * np.exp(np.where(has_followed, logs[rows] - logs[since], -np.inf))

    @cached_property
    def surplus(self) -> Array:
        """Of each row's return onward over the logger's value, which is known before the draw."""
        values = self.model.copy().fit(np.ones(len(self.values), bool))[self.tests]
        return self.steps.traced(self.steps.errors(values), 1)

    def staying(self, patch: Patch) -> float:
        """The chance that it would act again in the step after its action was tried."""
        ratios, acts = patched_ratios(self.steps, self.draws, [patch], self.keys)
        return float(self.steps.following(acts)[acts & (ratios > 0)].mean())

    def gains(self, patches: Sequence[Patch]) -> tuple[Array, float]:
        """Two estimates that allow for the patches' acting at later steps too.

        One sums each step's gain under the patched policy's values, which by the performance
        difference lemma is the whole gain. The other is the rise in the values of the starts.
        """
        ratios, acts = patched_ratios(self.whole, self.whole_draws, patches, self.keys)
        values = self.model.copy().fit(ratios > 0)[self.tests]
        # A rare draw's whole weight would drown the rest, so the model takes its place.
        traces = np.where(acts, ratios > 0, ratios)[self.tests]
        by_steps = self.steps.by_episode(self.contrast(patches) * self._advantages(values, traces))
        rise = (values - self._refitted)[self.steps.starts].mean()
        return by_steps, float(rise)

    @cached_property
    def _refitted(self) -> Array:
        """The policy's own values after as much further learning, so that they compare."""
        return self.model.copy().fit(self.whole_draws.own_ratios > 0)[self.tests]
