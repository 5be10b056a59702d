"""Which input and action of one simulator is which of the other, and with what sign.

This is graph matching by graduated assignment (Gold and Rangarajan, 1996). Scores are about log
likelihoods, so that a change of place or sign can be given a price.
"""

from collections.abc import Iterator
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.optimize import linear_sum_assignment

from causaltraj.core.types import Array
from causaltraj.verbs.debug.mismatch.responses import LAGS, Runs

PRICE = 12.0  # of one changed place, sign, scale or offset
NOISE, STRONG = 2.0, 3.0  # in standard errors: what is ignored, and where a response is compressed
HEAT = np.geomspace(1, 1 / 400, 40)
OWNED = 0.5  # the share of an input's response that ties it to one action
MAX_SWEEPS = 12


class Match(NamedTuple):
    """Matrices with a row for each number where it was trained, and a 1 or -1 at its like here."""

    inputs: Array
    actions: Array


class Matcher:
    def __init__(
        self, trained: Runs, here: Runs, may_move: Array, has_signs: bool, is_trace: bool
    ) -> None:
        """`may_move` is [inputs, inputs]. `has_signs` is of the actions.

        In a trace, the policy tied actions to inputs, so only each input by itself can be matched.
        """
        runs = min(len(trained), len(here))
        rows = runs * trained.actions.shape[1] * (not is_trace)
        delay = _common_delay(trained.responses, here.responses)
        self._responses = [
            _scored(trained.responses[..., : LAGS - delay], rows),
            _scored(here.responses[..., delay:], rows),
        ]
        # Levels hardly change within a run, so they count once for each.
        counts = np.array([min(runs, rows), rows / 3, rows / 3])[:, None, None]
        self._links = [
            _scored(own.links, counts) * ~np.eye(len(may_move), dtype=bool) / 2
            for own in (trained, here)
        ]
        self._own_inputs = _own_scores(trained, here, runs) + _prices(len(may_move))
        self._own_inputs[:, ~may_move] = -1e6
        self._own_actions = _prices(trained.actions.shape[2])
        self._own_actions[1] -= 1e6 * (not has_signs)
        power = (trained.responses**2).sum(axis=2)
        self._is_owned = power > OWNED * power.sum(axis=1, keepdims=True)
        self._is_owned &= (self._responses[0] ** 2).sum(axis=2) > PRICE

    def best(self) -> Match:
        """Of those that a search from several starts ends in."""
        same = Match(*(np.eye(own.shape[1]) for own in (self._own_inputs, self._own_actions)))
        starts = [same, *(self._annealed(weight) for weight in (0.0, 0.1, 1.0))]
        return self._tidied(max(map(self._climbed, starts), key=self.score))

    def _tidied(self, match: Match) -> Match:
        """Inputs that moved, and that nothing tells apart, keep their order among each other."""
        least = self.score(match) - PRICE / 2
        moved = np.flatnonzero(match.inputs.diagonal() == 0)
        is_free = ~self._is_owned[moved].any(axis=1)
        for a, b in combinations(moved[is_free].tolist(), 2):
            if np.abs(match.inputs[a]).argmax() > np.abs(match.inputs[b]).argmax():
                other = match._replace(inputs=match.inputs.copy())
                other.inputs[[a, b]] = match.inputs[[b, a]]
                match = other if self.score(other) > least else match
        return match

    def score(self, match: Match) -> float:
        responses = (self._action_pulls(match.inputs) * match.actions).sum()
        links = (self._links[0] * (match.inputs @ self._links[1] @ match.inputs.T)).sum()
        own = zip((self._own_inputs, self._own_actions), match, strict=True)
        return float(responses + links + sum(s[0][m > 0].sum() + s[1][m < 0].sum() for s, m in own))

    def sign_evidence(self, match: Match) -> list[Array]:
        """By input and by action: how much better its sign fits than the other, at no price."""
        both = self._input_scores(match), self._action_scores(match.inputs)
        pairs = zip(both, match, strict=True)
        return [((scores[0] - scores[1] - PRICE) * own).sum(axis=1) for scores, own in pairs]

    def _action_pulls(self, inputs: Array) -> Array:
        trained, here = self._responses
        return np.tensordot(trained, np.tensordot(inputs, here, 1), ([0, 2], [0, 2]))

    def _input_scores(self, match: Match) -> Array:
        """[signs, inputs, inputs] What each pairing would add, with all others as they are."""
        trained, here = self._responses
        pulls = np.tensordot(match.actions.T @ trained, here, ([1, 2], [1, 2]))
        for ours, theirs in zip(*self._links, strict=True):
            pulls = pulls + ours @ match.inputs @ theirs.T + ours.T @ match.inputs @ theirs
        return self._own_inputs + np.array([pulls, -pulls])

    def _action_scores(self, inputs: Array) -> Array:
        pulls = self._action_pulls(inputs)
        return self._own_actions + np.array([pulls, -pulls])

    def _annealed(self, weight: float) -> Match:
        """A joint fits any other along with its own inputs, so those count by `weight` at first."""
        match = Match(*(np.zeros(own.shape[1:]) for own in (self._own_inputs, self._own_actions)))
        trust = np.where(self._is_owned.any(axis=1), weight, 1)[:, None]
        hottest = float((self._responses[0] ** 2).sum(axis=(0, 2)).mean()) + PRICE
        for heat in HEAT * hottest:
            inputs = _soft(
                self._input_scores(match)
                - self._own_inputs
                + self._own_inputs * max(1, heat / PRICE),
                heat,
            )
            match = Match(inputs, _soft(self._action_scores(inputs * trust), heat))
        return self._settled(Match(match.inputs, _hard(np.array([match.actions, -match.actions]))))

    def _settled(self, match: Match) -> Match:
        for _ in range(4):
            inputs = _hard(self._input_scores(match))
            match = Match(inputs, _hard(self._action_scores(inputs)))
        return match

    def _climbed(self, match: Match) -> Match:
        match = max(match, self._settled(match), key=self.score)
        best = self.score(match)
        for _ in range(MAX_SWEEPS):
            before = best
            for move in self._moves():
                other = Match(move.inputs @ match.inputs, move.actions @ match.actions)
                if (score := self.score(other)) > best + 1e-6:
                    match, best = other, score
            match = max(match, self._settled(match), key=self.score)
            if (best := self.score(match)) <= before + 1e-6:
                break
        return match

    def _moves(self) -> Iterator[Match]:
        """An action is reversed, or two change places, and each takes its own inputs along."""
        n_inputs, n_actions = self._is_owned.shape
        owned = [np.flatnonzero(own) for own in self._is_owned.T]
        pairs = [(a, a) for a in range(n_actions)] + list(combinations(range(n_actions), 2))
        for (a, b), sign in product(pairs, (1, -1)):
            if len(owned[a]) == len(owned[b]) and (a != b or sign < 0):
                move = Match(np.eye(n_inputs), np.eye(n_actions))
                for matrix, ours, theirs in (
                    (move.inputs, owned[a], owned[b]),
                    (move.actions, [a], [b]),
                ):
                    matrix[[*ours, *theirs]] = sign * matrix[[*theirs, *ours]]
                yield move


def _scored(correlations: Array, counts: Array | float) -> Array:
    """In standard errors, compressed.

    Strong responses would else drown the weak ones that tell joints apart.
    """
    scores = np.maximum(np.abs(correlations) * np.sqrt(counts) - NOISE, 0)
    return np.sign(correlations) * STRONG * np.arcsinh(scores / STRONG) / np.sqrt(2)


def _common_delay(trained: Array, here: Array) -> int:
    """By how many steps all responses come later here."""
    ours, theirs = (
        np.sqrt(np.maximum(own**2 - np.median(own**2), 0).sum(axis=(0, 1)))
        for own in (trained, here)
    )
    return int(np.argmax([ours[: LAGS - lag] @ theirs[lag:] for lag in range(LAGS - 1)]))


def _prices(count: int) -> Array:
    moved = -PRICE * (1 - np.eye(count))
    return np.array([moved, moved - PRICE])


def _own_scores(trained: Runs, here: Runs, runs: int) -> Array:
    """[signs, inputs, inputs] From each input by itself: its course, its spread and its mean."""

    def misfit(ours: Array, theirs: Array) -> Array:
        """Heavy-tailed, since other physics change these too."""
        squares = ((ours[:, :, None] - theirs[:, None]) ** 2).sum(axis=0) * runs / 4
        return 2 * PRICE * np.log1p(squares / (2 * PRICE))

    sides = trained, here
    courses = [(own.means - own.centre) / own.spread for own in sides]
    shapes = [np.r_[own.spreads, own.links[2].diagonal()[None]] for own in sides]
    ratios = np.log(here.spread / trained.spread[:, None])
    rescaled = np.minimum(ratios**2 * runs / 2, PRICE)
    scores = []
    for sign in (1, -1):
        gaps = (sign * here.centre / here.spread - (trained.centre / trained.spread)[:, None]) ** 2
        sizes = 1 + (trained.centre / trained.spread)[:, None] ** 2
        shifted = np.minimum(gaps / sizes * runs / 4, PRICE)
        scores.append(-misfit(courses[0], sign * courses[1]) - misfit(*shapes) - rescaled - shifted)
    return np.array(scores)


def _soft(scores: Array, heat: float) -> Array:
    """The expected match, by Sinkhorn's balancing."""
    logs = special.logsumexp(scores / heat, axis=0)
    for _ in range(8):
        logs = logs - special.logsumexp(logs, axis=0)
        logs = logs - special.logsumexp(logs, axis=1, keepdims=True)
    return np.asarray(np.exp(logs) * np.tanh((scores[0] - scores[1]) / heat / 2))


def _hard(scores: Array) -> Array:
    cells = linear_sum_assignment(scores.max(axis=0), maximize=True)
    match = np.zeros(scores.shape[1:])
    match[cells] = np.where(scores[0] >= scores[1], 1, -1)[cells]
    return match
