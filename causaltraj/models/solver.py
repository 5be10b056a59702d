"""Solving the Markov model's sparse linear systems, to a checked tolerance.

Factorizing fills in badly where states mix fast, and plain iteration is slow where they do not.
So the methods are tried from the cheapest up, until the residual is small.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, bicgstab, spilu, splu

from causaltraj.core.types import Array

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
