"""The strongest pairs again, on fresh episodes that are played in all four ways."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import product
from typing import Any

import numpy as np

from causaltraj.core.moments import Control, Decision, Moment
from causaltraj.core.progress import progress_bar
from causaltraj.core.types import Array
from causaltraj.logs.log import Log
from causaltraj.logs.streams import Purpose
from causaltraj.rollout.service import Rollouts
from causaltraj.stats.intervals import difference_interval
from causaltraj.stats.multiplicity import DISCOVERY_LEVEL, bonferroni
from causaltraj.stats.paired import Gain

MAX_PAIRS = 5


@dataclass(frozen=True)
class SetCoins:
    """The `state` design with some coins set. The others fall alike in every play of an episode."""

    coins: Mapping[str, bool]
    rate: float

    @staticmethod
    def control(controllers: Sequence["SetCoins"]) -> Control:
        def decide(moment: Moment, players: Array) -> Decision:
            own = [controllers[n] for n in np.broadcast_to(players, len(moment.seen)).tolist()]
            rows = own, moment.memories, moment.states, moment.coins.tolist()
            return Decision(np.array(list(map(SetCoins._follows, *rows))))

        return decide

    def _follows(self, settled: dict[Any, Any], state: str, draw: float) -> bool:
        if state not in settled:
            episode = settled.setdefault(None, [draw])
            digest = blake2b(repr((episode, state)).encode(), digest_size=6).digest()
            settled[state] = self.coins.get(state, int.from_bytes(digest) / 2**48 >= self.rate)
        return bool(settled[state])


def confirm_pairs(
    rows: Sequence[dict[str, Any]],
    log: Log,
    rollouts: Rollouts,
    episodes: int,
    level: float,
    seed: int,
    progress: bool,
) -> list[dict[str, Any]]:
    """The rows, of which the first have gained the test, corrected by Bonferroni."""
    tested = rows[:MAX_PAIRS]
    rate = 1 - float(log.rows.propensity[log.rows.randomized].mean())
    controllers = [
        SetCoins({row["state"]: first, row["other"]: second}, rate)
        for row in tested
        for first, second in product((True, False), repeat=2)
    ]
    if not tested:
        return []
    seeds = log.setup.stream(seed, Purpose.PAIRS).episodes(episodes)
    with progress_bar("Confirming pairs", episodes, show=progress) as advance:
        played = rollouts.outcomes(controllers, seeds, advance)
    found = []
    returns = np.reshape([outcomes.returns for outcomes in played], (len(tested), 4, episodes))
    for row, four in zip(tested, returns, strict=True):
        differences = np.array([1, -1, -1, 1]) @ four
        differences *= np.abs(differences) > 1e-11 * np.abs(four).max()
        gain = Gain.of(differences)
        low, high = difference_interval(differences, level)
        q_value = bonferroni(gain.p_value, len(tested))
        confirmed = bool(q_value < DISCOVERY_LEVEL and gain.mean * row["interaction"] > 0)
        fresh = {"fresh_interaction": gain.mean, "fresh_low": low, "fresh_high": high}
        found.append(row | fresh | {"fresh_q_value": q_value, "confirmed": confirmed})
    return [*found, *rows[MAX_PAIRS:]]
