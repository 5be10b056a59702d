"""Pruned policies as controllers, each played at most once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from causaltraj.core.moments import Moment
from causaltraj.core.types import Array
from causaltraj.logs.log import Log
from causaltraj.logs.streams import Purpose
from causaltraj.rollout.controllers import EVERYWHERE, NOWHERE, KeptStates, StateBits
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.parts import first_layouts, poses
from causaltraj.rollout.requests import Episodes, LazyReader, Request
from causaltraj.rollout.service import Rollouts
from causaltraj.stats.recovery import Recovery
from causaltraj.trials.guard import Guard
from causaltraj.trials.result import TrialResult


def kept_bits(positions: Array, n_states: int) -> int:
    flags = np.zeros(n_states + 1, bool)
    flags[positions] = True
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


class Pruning:
    """The outcomes of a log's pruned policies, by their kept states."""

    def __init__(self, log: Log, rollouts: Rollouts, episodes: int, seed: int) -> None:
        self.rollouts = rollouts.reusing_only_if_pure()
        self.n_states = log.rows.n_states
        self.episodes = episodes
        self.outcomes: dict[int, Outcomes] = {}
        self._family = StateBits.of(log.rows.keys)
        self._seeds = log.setup.stream(seed, Purpose.EVALUATION).episodes(episodes)

    def measure(self, policies: Sequence[int], advance: Callable[[int], None]) -> None:
        new = [kept for kept in dict.fromkeys(policies) if kept not in self.outcomes]
        controllers = [KeptStates(self._family, kept) for kept in new]
        found = self.rollouts.outcomes(controllers, self._seeds, advance)
        self.outcomes.update(zip(new, found, strict=True))

    def recovery(self, level: float, seed: int) -> Recovery:
        ends = self.outcomes[EVERYWHERE].returns, self.outcomes[NOWHERE].returns
        return Recovery(*ends, level, seed)

    def guard_notes(self, kept: int, subject: str) -> list[str]:
        """How the endings of that pruned policy compare with the whole one's."""
        guard = Guard.of(self.rollouts, self._seeds[0], self.outcomes[NOWHERE])
        result = TrialResult(self.outcomes[EVERYWHERE], self.outcomes[kept], self._seeds, guard)
        return [result.guard_sentence(subject, False), *result.watch.sentences()]

    def example(self, kept: int) -> dict[str, Any] | None:
        """In a grid world, one episode played by the original and by the pruned policy.

        It is the one whose return and share of policy steps are nearest to those of all.
        """
        if not self.rollouts.system.is_grid:
            return None
        own = self.outcomes[kept]
        returns, steps, policy_steps = own.returns, own.steps, own.policy_steps
        figures = (
            (returns, returns.mean()),
            (policy_steps / steps, policy_steps.sum() / steps.sum()),
        )
        distance = sum(np.abs(own - overall) / (own.std() or 1) for own, overall in figures)
        seed = self._seeds[int(np.argmin(distance))]
        requests = [Request(seed, KeptStates(self._family, bits)) for bits in (EVERYWHERE, kept)]
        original, pruned = self.rollouts.here().play(requests, _PathReader())
        return {"original": original, "pruned": pruned}


class _PathReader(LazyReader):
    def columns(self, moment: Moment) -> dict[str, Any]:
        return {"pose": poses(moment.envs), "layout": first_layouts(moment)}

    def result(self, request: Request, episodes: Episodes, env: Any) -> dict[str, Any]:
        return {
            "layout": episodes.steps["layout"][0],
            "cells": np.vstack([episodes.steps["pose"], poses([env])])[:, :2].tolist(),
            "followed": episodes.steps["followed"].astype(int).tolist(),
            "return": float(episodes.outcomes.returns[0]),
        }
