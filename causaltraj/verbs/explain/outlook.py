"""The outlook: the return still within reach at points of the episode, by the policy or a run.

At each point some forks choose among the runs, and others measure the one that was chosen.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple, cast

import numpy as np
from scipy import special

from causaltraj.core.types import Array
from causaltraj.stats.intervals import NO_INTERVAL, bounded_interval
from causaltraj.stats.paired import Gain
from causaltraj.verbs.explain.forks import Forker, ForkPlan, ForkResult
from causaltraj.verbs.explain.runs import LENGTHS, REFERENCE, TO_THE_END, Run, drawn_run, moves_at
from causaltraj.verbs.explain.stakes import Stakes

WANTED_POINTS, MAX_POINTS = 16, 48
POINTS_PER_BATCH = 3
RIVALS, CHOOSING_REPLICATES, MEASURING_REPLICATES = 3, 2, 5
MAX_EFFORT = 6  # a multiple of those replicates, where forks are cheap
# Replicates with these numbers and above retry a drawn run, measure a point, and confirm a rescue.
RETRYING, MEASURING, CONFIRMING = 1000, 10_000, 20_000
# Shares of the loss that are still within reach where the fall starts, and where it ends.
TOP, FOOT = 0.6, 0.15
VALUE, SCORE = 0, 1
DRAWN_TOGETHER, MAX_DRAWS, RETRIES = 32, 40, 4
# The ends of a fall are measured again, with up to this many replicates, so many times.
SHARP_REPLICATES, SHARPENINGS = 40, 3


class Estimate(NamedTuple):
    value: float
    low: float
    high: float
    # Above the episode's own score, less a standard error, since the highest of many is too high.
    height: float


class Point(NamedTuple):
    """Its returns are the whole episode's. Its gains count from its step on."""

    policy: Estimate
    best: Estimate
    run: Run | None  # None if none beat the policy
    gains: Array  # of the run's score, by replicate

    def of(self, by_policy: bool) -> Estimate:
        return self.policy if by_policy else self.best


class Outlook:
    def __init__(self, forker: Forker, level: float, stakes: Stakes) -> None:
        """Runs are chosen, and the fall is placed, by a score that charges each failure."""
        self.stakes = stakes
        self.points: dict[int, Point] = {}
        self.final = forker.trajectory.value(forker.trajectory.rewards)
        self._forker = forker
        self._trajectory = forker.trajectory
        self._level = level
        self.loop = forker.trajectory.loop(True) if forker.is_deterministic else None
        self._rng = np.random.default_rng(forker.trajectory.seed.seed)
        self._trusts_runs = True
        self._is_refuted = False
        self._leaders: dict[int, list[Run]] = {}
        # By step: the run that was chosen, and [replicates, the policy and that run] forks.
        self._measured: dict[int, tuple[Run | None, Array]] = {}

    def measure(self, until: float) -> None:
        """Over the whole episode first, and then where the outlook falls."""
        forker = self._forker
        per_point = (until - forker.spent) / forker.fork_cost / WANTED_POINTS
        wanted = self._first_steps()
        while wanted and len(self.points) < (MAX_POINTS if self.lost() else WANTED_POINTS):
            batch = wanted[: POINTS_PER_BATCH if self.points else 1]
            if not self._solve(batch, per_point, until):
                return
            wanted = wanted[len(batch) :] or self._next_steps()

    def _first_steps(self) -> list[int]:
        """What ends an episode mostly lies shortly before the end."""
        length = len(self._trajectory)
        halvings = 5 if self._trajectory.is_terminated else 3
        late = [length - math.ceil(length / 2**power) for power in range(1, halvings + 1)]
        entry = [self.loop[0] + offset for offset in range(self.loop[1])] if self.loop else []
        return list(dict.fromkeys([0, *entry[:4], *late, length // 4]))

    def _next_steps(self) -> list[int]:
        """The middles of the gaps in which it falls, and else of the widest."""
        length = len(self._trajectory)
        heights = self._heights()
        own = self._heights(by_policy=True)
        loss = max(heights.values())
        loss = loss if loss > self.stakes.tolerance else math.inf
        scores = {}
        for a, b in pairwise(heights):
            own_fall = (own[a] - own[b]) * min((b - a) * 8 / length, 1)
            fall = max(heights[a] - heights[b], own_fall) / loss
            distance = length - a if self._trajectory.is_terminated else length / 2
            if b - a > 1 and not self._repeats((a + b) // 2):
                scores[(a + b) // 2] = (b - a) / (distance + length / 16) + 3 * fall * (fall > FOOT)
        order = sorted(scores, key=scores.__getitem__, reverse=True)
        # Few at a time where it falls, since each halves a gap.
        return [step for step in order[:POINTS_PER_BATCH] if scores[step] > scores[order[0]] / 2]

    def _runs(self, step: int, forks: float) -> list[Run]:
        """As many as that many forks allow, and those that led at the neighbouring points."""
        forker = self._forker
        moves = moves_at(forker.default, self._trajectory.masks[step], self._rng)
        is_box = forker.default.space.is_continuous
        lengths = [n for n in LENGTHS if n == TO_THE_END or n < forker.step_limit - step]
        lengths = [n for n in lengths if not is_box or n > 2 or len(lengths) < 3]
        runs = []
        if forker.with_reference.policy is not None:
            runs += [Run(REFERENCE, length) for length in lengths[:3]]
        for length in lengths:
            runs += (moves[n]._replace(length=length) for n in self._rng.permutation(len(moves)))
        earlier = [t for t in self._leaders if t < step]
        later = [t for t in self._leaders if t > step]
        near = [*sorted(earlier)[-1:], *sorted(later)[:1], *{step} & self._leaders.keys()]
        leaders = [run for t in near for run in self._leaders[t]]
        count = max(int(forks), min(len(moves), 2 * RIVALS))
        return list(dict.fromkeys([*runs[:count], *leaders]))

    def _solve(self, steps: Sequence[int], per_point: float, until: float) -> bool:
        """False if the budget ended first."""
        if self._forker.is_deterministic:
            return self._solve_exactly(steps, per_point, until)
        fixed = RIVALS * CHOOSING_REPLICATES + 2 * MEASURING_REPLICATES
        runs = {step: self._runs(step, max(per_point - fixed, per_point / 2)) for step in steps}
        effort = int(np.clip(per_point // (fixed + max(map(len, runs.values()))), 1, MAX_EFFORT))
        screened = self._grids(runs, range(effort), until)
        # A point that was begun is finished, or its first forks would be wasted.
        budget = self._forker.budget
        for step, grid in screened.items():
            order = np.argsort(-grid[..., SCORE].mean(axis=0), kind="stable")[:RIVALS]
            self._leaders[step] = [runs[step][index] for index in order]
        rivals = {step: self._leaders[step] for step in screened}
        raced = self._grids(rivals, range(effort, effort * (1 + CHOOSING_REPLICATES)), budget)
        winners = {
            step: [None, rivals[step][grid[..., SCORE].mean(axis=0).argmax()]]
            for step, grid in raced.items()
        }
        replicates = range(MEASURING, MEASURING + effort * MEASURING_REPLICATES)
        for step, grid in self._grids(winners, replicates, budget).items():
            self._measured[step] = winners[step][1], grid
        self.renew_points()
        return all(step in self.points for step in steps)

    def search_later(self, until: float) -> None:
        """Box actions have endless runs. One that the points missed would put the fall later."""
        forker = self._forker
        for draw in range(MAX_DRAWS if forker.default.space.is_continuous else 0):
            if (fall := self.fall()) is None or (room := len(self._trajectory) - fall[0] - 1) < 1:
                return
            steps = fall[0] + 1 + (room * self._rng.random(DRAWN_TOGETHER) ** 2).astype(int)
            plans = [
                self.plan(step, drawn_run(forker.default, self._rng), draw)
                for step in sorted(steps.tolist())
            ]
            # What works at the fall's top may not have been tried after it.
            later = {fall[0] + 1, min(fall[1] + 1, len(self._trajectory) - 1)}
            leaders = self._leaders.get(fall[0], [])[:1]
            plans += (self.plan(step, run, draw) for step in later for run in leaders)
            plans.sort(key=lambda plan: plan.step)
            if not (found := forker.play([[plan] for plan in plans], until)):
                return
            loss = max(self._heights().values())
            hits = [
                plan
                for plan, (own,) in zip(plans, found, strict=False)
                if self._totals(plan.step, self.score(own)) >= self.final + TOP * loss
            ]
            # The latest would move the fall most, and the earliest is least likely to be luck.
            for plan in dict.fromkeys([*hits[-1:], *hits[:1]]):
                if self._holds_up(plan, loss, until):
                    break

    def _holds_up(self, hit: ForkPlan, loss: float, until: float) -> bool:
        """A run that clearly raises its point on further forks is measured in its place."""
        step, run = hit.step, cast(Run, hit.run)
        first = RETRYING + RETRIES * (hit.replicate or 0)
        if not (tried := self._grids({step: [run]}, range(first, first + RETRIES), until)):
            return False
        known = self.points[step].best.height if step in self.points else 0
        if self._totals(step, tried[step][..., SCORE].mean()) < self.final + known + FOOT * loss:
            return False
        replicates = range(MEASURING, MEASURING + 2 * MEASURING_REPLICATES)
        for grid in self._grids({step: [None, run]}, replicates, self._forker.budget).values():
            self._leaders[step] = [run]
            self._measured[step] = run, grid
        self.renew_points()
        return True

    def sharpen(self, until: float) -> None:
        """A fall that a few forks suggest may be their luck, so its ends get more."""
        for _ in range(SHARPENINGS):
            ends = {end for first, last in filter(None, [self.fall()]) for end in (first, last + 1)}
            measured = sorted(ends & self._measured.keys())
            steps = [t for t in measured if len(self._measured[t][1]) < SHARP_REPLICATES]
            for step in steps:
                run, values = self._measured[step]
                forks = (until - self._forker.spent) / self._forker.fork_cost / len(steps)
                count = int(min(forks / 4, SHARP_REPLICATES - len(values)))
                replicates = range(MEASURING + len(values), MEASURING + len(values) + count)
                if replicates and (more := self._grids({step: [None, run]}, replicates, until)):
                    self._measured[step] = run, np.vstack([values, more[step]])
            self.renew_points()

    def _solve_exactly(self, steps: Sequence[int], per_point: float, until: float) -> bool:
        trajectory = self._trajectory
        runs = {step: self._runs(step, per_point) for step in steps}
        for step, grid in self._grids(runs, range(1), until).items():
            values = grid[0, :, VALUE]
            order = sorted(range(len(values)), key=lambda n: (-values[n], runs[step][n].length))
            self._leaders[step] = [runs[step][index] for index in order[:RIVALS]]
            self.add_exact(
                step, runs[step][order[0]], values.max() - trajectory.own_result(step).value
            )
        return all(step in self.points for step in steps)

    def add_exact(self, step: int, run: Run, gain: float) -> None:
        """The better run stays, or of two equal ones the shorter."""
        gain = gain if gain > 1e-9 * max(abs(self.final), 1) else 0.0
        best = self.final + self._trajectory.discount**step * gain
        known = self.points.get(step)
        if known is None or (gain, -run.length) > (known.gains[0], -(known.run or run).length):
            own, rescued = (Estimate(v, v, v, v - self.final) for v in (self.final, best))
            self.points[step] = Point(own, rescued, run if gain else None, np.array([gain]))

    def score(self, result: ForkResult) -> float:
        return result.value + self.stakes.failure_cost * (not result.has_failed)

    def _grid(self, results: Sequence[ForkResult], replicates: int) -> Array:
        return np.reshape([(own.value, self.score(own)) for own in results], (replicates, -1, 2))

    def _grids(
        self, runs: Mapping[int, Sequence[Run | None]], replicates: range, until: float
    ) -> dict[int, Array]:
        """By step, [replicates, runs, 2] returns from there on, and scores."""
        groups = [
            [self.plan(step, run, r) for r in replicates for run in own]
            for step, own in runs.items()
        ]
        return {
            step: self._grid(results, len(replicates))
            for step, results in zip(runs, self._forker.play(groups, until), strict=False)
        }

    def pairs(self, step: int, run: Run, replicates: range, until: float) -> list[list[ForkResult]]:
        """The policy's fork and the run's, for as many of the replicates as the steps allow."""
        return self._forker.play(
            [[self.plan(step, own, r) for own in (None, run)] for r in replicates], until
        )

    def plan(self, step: int, run: Run | None, replicate: int) -> ForkPlan:
        """With no run it is the policy's, as a placebo."""
        has_nudge = self._forker.default.space.is_continuous
        return ForkPlan(step, replicate=replicate, run=run, has_nudge=has_nudge)

    def adopt(self, step: int, run: Run, pairs: Sequence[Sequence[ForkResult]]) -> None:
        """The rescue's own forks give its point, so that a page has one figure for it."""
        self._measured[step] = run, self._grid([own for pair in pairs for own in pair], len(pairs))
        self._trusts_runs, self._is_refuted = True, False
        self.renew_points()

    def renew_points(self) -> None:
        """Their ranges reach as far as any return that is known by now."""
        for step, (run, grid) in self._measured.items():
            gains = grid[:, 1, SCORE] - grid[:, 0, SCORE]
            policy, rescued = (self._estimate(step, grid[:, side]) for side in (0, 1))
            is_better = gains.mean() > 0 and not self._is_refuted
            best = rescued if is_better else policy
            # The other of the two could be the better one after all.
            best = best._replace(high=max(best.high, policy.high))
            self.points[step] = Point(policy, best, run if is_better else None, gains)

    def _estimate(self, step: int, forks: Array) -> Estimate:
        totals, scores = self._totals(step, forks.T)
        lowest, highest = self._forker.known_range(totals)
        bounds = bounded_interval(totals, lowest, highest, self._level)
        bounds = bounds if lowest < highest else NO_INTERVAL
        score = Gain.by_student(scores)
        return Estimate(float(totals.mean()), *bounds, score.mean - score.std_error - self.final)

    def _totals(self, step: int, values: Any) -> Any:
        return self._trajectory.total(step, 0) + self._trajectory.discount**step * values

    def doubt_runs(self, is_refuted: bool) -> None:
        """The best of them was not confirmed, so only the policy's own curve can show a loss."""
        self._trusts_runs = False
        self._is_refuted = is_refuted
        for step, point in self.points.items() if is_refuted else ():
            self.points[step] = point._replace(best=point.policy, run=None)

    def best_from(self, step: int) -> float:
        return max(point.best.value for later, point in self.points.items() if later >= step)

    def _repeats(self, step: int) -> bool:
        return self.loop is not None and step >= sum(self.loop)

    def _heights(self, by_policy: bool = False) -> dict[int, float]:
        """By step, the most above the final return that is within reach there or later.

        A loop is lost on entry, so its later turns do not count.
        """
        heights = {len(self._trajectory): 0.0}
        height = 0.0
        for step in sorted(self.points, reverse=True):
            point = self.points[step]
            if not self._repeats(step):
                height = min(max(height, point.of(by_policy).height), self.stakes.most_loss)
            heights[step] = height
        if self.loop is not None and sum(self.loop) < len(self._trajectory):
            heights[sum(self.loop)] = 0.0
        return dict(sorted(heights.items()))

    def lost(self, by_policy: bool = False) -> tuple[int, int] | None:
        """The first and last step of a stretch over which the outlook was shown to fall.

        It grows until the points at its two ends clearly differ.
        """
        by_policy |= not self._trusts_runs
        if (fall := self.fall(by_policy)) is None or self._forker.is_deterministic:
            return fall
        first, last = fall
        starts = [step for step in self.points if step <= first]
        stops = [step for step in (*self.points, len(self._trajectory)) if step > last]
        stretches = sorted(product(starts, stops), key=lambda ends: (ends[1] - ends[0], ends))
        clear = (ends for ends in stretches if self._clearly_falls(*ends, by_policy))
        return next(((start, stop - 1) for start, stop in clear), None)

    def fall(self, by_policy: bool = False) -> tuple[int, int] | None:
        """The stretch as the points suggest it. Any step of a loop's first turn may be to blame."""
        heights = self._heights(by_policy or not self._trusts_runs)
        if (loss := max(heights.values())) <= self.stakes.tolerance:
            return None
        first = max(step for step, height in heights.items() if height >= TOP * loss)
        last = min(step for step, height in heights.items() if height <= FOOT * loss) - 1
        return min(first, self.loop[0] if self.loop else first), last

    def _clearly_falls(self, start: int, stop: int, by_policy: bool) -> bool:
        """From above the final return, and by more than the two points' ranges allow.

        The two were picked for their difference, so Bonferroni's correction counts all pairs.
        """
        top = self.points[start].of(by_policy)
        if stop == len(self._trajectory):
            return top.low > self.final
        bottom = self.points[stop].of(by_policy)
        ends = [self._forks_at(step, by_policy) for step in (start, stop)]
        # The pooled spread, since a few forks that agree have none of their own.
        error = np.concatenate(ends).std() * math.sqrt(sum(1 / len(end) for end in ends))
        by_choice = -special.ndtri((1 - self._level) / math.comb(len(self.points), 2)) * error
        by_ranges = math.hypot(top.value - top.low, bottom.high - bottom.value)
        return top.low > self.final and top.value - bottom.value > max(by_ranges, by_choice)

    def _forks_at(self, step: int, by_policy: bool) -> Array:
        """The whole returns behind a point's estimate."""
        is_runs = not by_policy and self.points[step].run is not None
        return self._totals(step, self._measured[step][1][:, int(is_runs), VALUE])
