"""Asking a policy for the actions of many lanes, and remembering a pure one's answers."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from causaltraj.core.caches import BoundedCache
from causaltraj.core.errors import InputError
from causaltraj.core.moments import LazyList, Observations
from causaltraj.core.types import Array
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Context, Network, actor_for


class Asker:
    def __init__(
        self,
        policy: Any,
        space: ActionSpace,
        stochastic: bool,
        *,
        source: str = "The policy's action",
        wants_scores: bool = False,
        answers: BoundedCache | None = None,
    ) -> None:
        """`source` names the action in an error. Without `answers`, nothing is remembered."""
        self.actor = actor_for(policy, space, stochastic)
        self._network = policy if isinstance(policy, Network) else None
        self._space = space
        self._source = source
        self._scored = self.actor.scored if wants_scores else None
        self._answers = answers if self.actor.pure else None

    def __call__(
        self, seen: Observations, contexts: Sequence[Context], draws: Array | None
    ) -> tuple[Array, Any]:
        """The actions, and the scores if those are wanted and shown. Sampling takes `draws`."""
        if self._answers is None or self._is_quicker_to_ask(seen):
            outputs, scores = self._asked(seen, contexts)
        else:
            outputs, scores = self._recalled(self._answers, seen, contexts)
        return outputs if draws is None else self.actor.pick(outputs, draws), scores

    def _is_quicker_to_ask(self, seen: Observations) -> bool:
        """A whole batch takes one call, and floats seldom recur."""
        if seen.whole is not None:
            return self.actor.batched
        first = seen.rows[0]
        return bool(self._network) and isinstance(first, np.ndarray) and first.dtype.kind == "f"

    def _recalled(
        self, answers: BoundedCache, seen: Observations, contexts: Sequence[Context]
    ) -> tuple[Array, Any]:
        identities = list(map(self.actor.identify, seen))
        found = list(map(answers.get, identities))
        if not all(found):
            new = {identities[row]: row for row, answer in enumerate(found) if not answer}
            rows = sorted(new.values())
            own = LazyList(len(rows), lambda: [contexts[row] for row in rows])
            outputs, scores = self._asked(seen.take(rows), own)
            outputs = outputs.tolist() if outputs.ndim == 1 else outputs
            pairs = zip(rows, outputs, repeat(None) if scores is None else scores, strict=False)
            fresh = {identities[r]: answers.remember(identities[r], (o, s)) for r, o, s in pairs}
            found = [one or fresh[key] for one, key in zip(found, identities, strict=True)]
        outputs, scores = zip(*found, strict=True)
        return np.array(outputs), None if scores[0] is None else np.array(scores)

    def _asked(self, seen: Observations, contexts: Sequence[Context]) -> tuple[Array, Any]:
        try:
            if self._scored is None:
                outputs, scores = self.actor.outputs(seen, contexts), None
            else:
                outputs, scores = self._scored(seen, contexts)
        except InputError:
            raise
        except Exception as error:
            if (network := self._network) is None or network.is_users_code:
                raise
            raise InputError(f"{network.name} cannot take the observation: {error}") from error
        if self.actor.sampled:
            return np.asarray(outputs), scores
        return self._space.coerce_all(outputs, seen.lanes, self._source), scores
