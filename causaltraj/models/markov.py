"""A sparse Markov model with a next state and a mean reward for each arm, and its solver."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, bicgstab, spilu, splu

from causaltraj.core.types import Array

ENDED, UNKNOWN = -1, -2
TOLERANCE = 1e-10
MAX_ITERATIONS = 200
MAX_STATES_TO_FACTORIZE = 500
DIAGONAL, INCOMPLETE_FACTORS, FACTORS = range(3)


class Solver:
    """For one diagonally dominant system. `method` is what a similar system needed."""

    def __init__(self, system: sparse.csr_array, method: int = DIAGONAL) -> None:
        self.system = system
        self.method = FACTORS if system.shape[0] <= MAX_STATES_TO_FACTORIZE else method
        self._factors: dict[int, Any] = {}

    def solve(self, side: Array, guess: Array | None = None, *, transposed: bool = False) -> Array:
        """`side` is [states] or [states, problems]."""
        trans = "T" if transposed else "N"
        if side.ndim == 2 and self.method != FACTORS:
            return np.column_stack([self.solve(one, transposed=transposed) for one in side.T])
        # SciPy's test for a breakdown is absolute, so the problem is scaled to length 1.
        system = self.system.T if transposed else self.system
        size = np.linalg.norm(side)
        while self.method != FACTORS:
            if not size:
                return np.zeros(len(side))
            with np.errstate(all="ignore"):
                found, _ = bicgstab(
                    system,
                    side / size,
                    None if guess is None else guess / size,
                    rtol=TOLERANCE,
                    maxiter=MAX_ITERATIONS,
                    M=self._preconditioner(trans),
                )
                residual = np.linalg.norm(system @ found - side / size)
            # The second term is what rounding leaves of a large solution.
            if residual <= 10 * TOLERANCE + 1e-15 * np.linalg.norm(found) < 1e-6:
                return found * size
            self.method += 1
        return self._factorized().solve(side, trans)

    def _preconditioner(self, trans: str) -> LinearOperator:
        apply: Callable[[Array], Array]
        if self.method == DIAGONAL:
            apply = partial(np.multiply, 1 / self.system.diagonal())
        else:
            apply = partial(self._factorized().solve, trans=trans)
        return LinearOperator(self.system.shape, apply, dtype=float)

    def _factorized(self) -> Any:
        if self.method not in self._factors:
            # A diagonally dominant system needs no pivoting.
            options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
            matrix = self.system.tocsc()
            self._factors[self.method] = (
                splu(matrix, "MMD_AT_PLUS_A", **options)
                if self.method == FACTORS
                else spilu(matrix, drop_tol=0.01, fill_factor=4, **options)
            )
        return self._factors[self.method]


def next_states(state: Array, last: Array, terminated: Array) -> Array:
    """Per row: the next state, ENDED, or UNKNOWN after a time-out."""
    return np.where(last, np.where(terminated, ENDED, UNKNOWN), np.roll(state, -1))


class Moves(NamedTuple):
    """A row per step."""

    state: Array
    reward: Array
    next_state: Array
    first: Array  # of its episode
    n_states: int


class ArmRows(NamedTuple):
    """The rows that tell of one arm, with their weights.

    A time-out hides the next state, but shows that the episode did not terminate. So all rows tell
    how often the episode goes on, and those with a `link_weight` tell where to.
    """

    rows: Array | slice
    weight: Array
    link_weight: Array | None = None  # by default the weight, where the next state is known

    @classmethod
    def of(cls, rows: Array) -> Self:
        return cls(rows, np.ones(len(rows)))


@dataclass(frozen=True, eq=False)
class MarkovModel:
    moves: tuple[sparse.csr_array, ...]  # by arm, [states, states]; missing mass ends the episode
    rewards: Array  # [arms, states]
    start: Array  # [states]
    sizes: Array  # [arms, states] rows behind each estimate
    discount: float

    @classmethod
    def fit(cls, steps: Moves, arms: Iterable[ArmRows], discount: float) -> Self:
        moves, rewards, sizes = zip(*(_fit_arm(steps, arm) for arm in arms), strict=True)
        start = np.bincount(steps.state[steps.first], minlength=steps.n_states)
        return cls(moves, np.array(rewards), start / start.sum(), np.array(sizes), discount)

    def bellman_system(self, shares: Array) -> tuple[sparse.csr_array, Array]:
        """I - discount * P and the rewards, of the policy with these [arms, states] chances."""
        mixed = sum(
            sparse.diags_array(share * 1.0) @ moves
            for share, moves in zip(shares, self.moves, strict=True)
        )
        identity = sparse.eye_array(len(self.start), format="csr")
        return identity - self.discount * mixed, (shares * self.rewards).sum(axis=0)

    def onward(self, values: Array) -> Array:
        """[arms, states] The discounted value of the next state."""
        return self.discount * (self._stacked @ values).reshape(self.rewards.shape)

    @cached_property
    def _stacked(self) -> sparse.csr_array:
        return sparse.vstack(self.moves, format="csr")


def _fit_arm(steps: Moves, arm: ArmRows) -> tuple[sparse.csr_array, Array, Array]:
    n_states = steps.n_states
    state = steps.state[arm.rows]
    next_state = steps.next_state[arm.rows]

    def shares_of(weight: Array) -> Array:
        totals = np.bincount(state, weight, n_states)
        return weight / np.where(totals > 0, totals, 1)[state]

    share = shares_of(arm.weight)
    link_weight = arm.weight * (next_state >= 0) if arm.link_weight is None else arm.link_weight
    goes_on = np.bincount(state, share * (next_state != ENDED), n_states)
    chance = goes_on[state] * shares_of(link_weight)
    links = chance[chance > 0], (state[chance > 0], next_state[chance > 0])
    rewards = np.bincount(state, share * steps.reward[arm.rows], n_states)
    sizes = np.bincount(state, arm.weight, n_states)
    return sparse.csr_array(links, (n_states, n_states)), rewards, sizes
