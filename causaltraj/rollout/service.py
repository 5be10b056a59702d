"""The one service that plays episodes.

It alone splits work, counts steps and reuses episodes. What is played never depends on the number
of workers, so neither does any result.
"""

import copy
import math
import sys
from bisect import bisect
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby, islice, takewhile
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from causaltraj.core.errors import InputError, exits_as_errors, warn
from causaltraj.core.moments import Controller
from causaltraj.core.text import listed
from causaltraj.logs.log import cut_note, fixed_reset_note
from causaltraj.logs.settings import Reproducible
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.models.advantages import Batch
from causaltraj.rollout import engine
from causaltraj.rollout.budgets import HORIZON_GROWTH, Budget
from causaltraj.rollout.controllers import POLICY_ALONE, Mutating, Switched
from causaltraj.rollout.fixed_steps import BatchReader, batch_of, play_span, spans_for
from causaltraj.rollout.outcomes import Outcomes
from causaltraj.rollout.requests import EPISODES, OUTCOMES, Episodes, Job, Reader, Request
from causaltraj.rollout.reuse import Known, SwitchReader, play_in_turn, recall
from causaltraj.rollout.simulator import CUT, METERED, REPORTED, STEPS, UNREPORTED, Simulator
from causaltraj.rollout.system import System
from causaltraj.rollout.workers import Runner, Task
from causaltraj.simulators.monitors import MONITORED, PARTLY_MONITORED
from causaltraj.states.abstractions import StateAbstraction

# With fewer seeds than this, their controllers play side by side, which forgoes some reuse.
MIN_SEEDS_TO_SPREAD = 16
# A round of fewer requests would leave workers idle and a network's batches small.
MIN_REQUESTS_PER_ROUND = 32
MIN_JOBS_PER_TASK, MAX_REQUESTS_PER_TASK = 256, 2048
ROUNDS_PER_TASK = 4  # of a vector simulator, after which progress shows
MIN_BUDGET_PER_WIDTH = 250_000  # so that a small budget still buys many seeds
TASKS_PER_WORKER = 3  # to even out their lengths, unless a policy needs large batches
PLAIN_LOOP = (
    "The environment was made once and reset again and again, in one process, since its episodes "
    "do not repeat from their seeds: it ignores the seed, or keeps something across resets. So "
    "policies take turns in random order and are compared without pairing, and no seed is offered."
)
KEEPS_COUNT = (
    "A number in the environment goes on counting across resets, and may change the task. So one "
    "copy played all episodes, in one process. To use workers, clear that number in reset()."
)
OWN_NOISE = (
    "The policy has randomness or memory of its own, so its episodes do not repeat from their "
    "seeds, and no seed is offered."
)


class Unfinished(NamedTuple):
    """An episode that was begun, and was too long for the budget."""

    reset_seed: int
    steps: int

    def words(self, has_seed: bool) -> str:
        seed = f" (seed {self.reset_seed})" * has_seed
        return (
            f"One more episode{seed} was still running after {self.steps:,} steps, when the budget "
            "ended. Raise --budget, or end episodes sooner with --max-steps."
        )


class Groups(NamedTuple):
    results: list[Any]  # of the first groups
    unfinished: Unfinished | None = None  # in the next one


@dataclass(frozen=True, eq=False)
class OtherPolicy:
    """A controller that hands its episodes to a service with the same budget and another policy."""

    rollouts: "Rollouts"

    control = staticmethod(Mutating.control)  # It is never played as it is.


class Rollouts:
    def __init__(
        self,
        simulator: Simulator,
        executor: Executor | None = None,
        budget: Budget | None = None,
        reproducible: Reproducible | None = None,
    ) -> None:
        self.simulator = simulator
        self.system = simulator.system
        self.budget = budget or Budget()
        self.reproducible = reproducible or Reproducible(False, False)
        stays_here = self.system.copies.is_plain_loop or self.system.lanes is not None
        self._runner = Runner(simulator, None if stays_here else executor)
        self._reuses = self.reproducible.policy
        self._known: WeakKeyDictionary[Any, dict[EpisodeSeed, Known]] = WeakKeyDictionary()

    def of(self, system: System) -> "Rollouts":
        """The same copies, workers and budget, for the system with other states or defaults."""
        system = replace(system, copies=self.system.copies)
        simulator = Simulator(system, pool=self.simulator.pool.beside(system))
        return Rollouts(simulator, self._runner.executor, self.budget, self.reproducible)

    def apart(self, system: System) -> "Rollouts":
        """The same workers and budget, for another simulator. Close it after use."""
        system.make_env().close()  # This opens a vector simulator's lanes.
        return Rollouts(Simulator(system), self._runner.executor, self.budget, self.reproducible)

    def reading(self, abstraction: StateAbstraction) -> "Rollouts":
        return self.of(self.system.with_abstraction(abstraction))

    def within(self, steps: float = sys.maxsize, horizon: int = sys.maxsize) -> "Rollouts":
        """With a budget of its own, whose steps count toward this one's too."""
        view = copy.copy(self)
        limit = min(steps, self.budget.left) if self.budget.is_limited else steps
        view.budget = Budget(int(limit), horizon, self.budget)
        return view

    def here(self) -> "Rollouts":
        """In this process, for work that is not worth starting workers for."""
        return Rollouts(self.simulator, None, self.budget, self.reproducible)

    def reusing_only_if_pure(self) -> "Rollouts":
        """For results that must equal those of playing every episode, whatever the probe missed."""
        view = copy.copy(self)
        view._reuses = self._reuses and self.simulator.is_pure
        return view

    def close(self) -> None:
        self.simulator.close()

    @property
    def width(self) -> int:
        """How many episodes a request of a trial should ask for."""
        most = self.system.copies.width if self.simulator.can_interleave else 1
        return max(1, min(most, self.budget.limit // MIN_BUDGET_PER_WIDTH))

    @property
    def round_size(self) -> int:
        """The episodes in one round of such requests. 1 unless they are wide."""
        return self.width * (self.simulator.max_playing // self.width) if self.width > 1 else 1

    def requests(self, seeds: Iterable[EpisodeSeed], episodes: int) -> Iterator[Request]:
        """For so many episodes of the policy alone, each request as wide as it can be."""
        for done, seed in zip(range(0, episodes, self.width), seeds, strict=False):
            yield Request(seed, episodes=min(self.width, episodes - done))

    def caveats(self) -> list[str]:
        """A result's notes on how its episodes were played."""
        tally = self.budget.tally
        notes = []
        if self.system.copies.reason:
            notes.append(self.system.copies.reason)
        elif self.system.copies.is_plain_loop:
            notes.append(KEEPS_COUNT if self.reproducible.env else PLAIN_LOOP)
        notes += [OWN_NOISE] * (self.reproducible == Reproducible(env=True, policy=False))
        if disturbances := self.system.settings.disturbances:
            notes.append(f"All episodes were played with {listed(disturbances)}.")
        notes += [MONITORED] * bool(tally[METERED] or tally[REPORTED])
        if tally[CUT]:
            notes.append(cut_note(self.system.step_limit))
            warn(notes[-1])
        if (seed := self.system.settings.env_seed) is not None:
            notes.append(fixed_reset_note(seed))
        return notes

    def repeats_one(self, outcomes: Outcomes) -> bool:
        """Are these copies of one episode, because `env_seed` leaves nothing to chance?"""
        is_fixed = self.system.settings.env_seed is not None and not self.simulator.actor.sampled
        if not (is_fixed and self.reproducible.env) or self.system.is_disturbed_at_random:
            return False
        return len(set(zip(outcomes.returns, outcomes.steps, strict=True))) == 1 < len(outcomes)

    def plays_again(self, episodes: Sequence[tuple[Request, Outcomes]]) -> bool:
        """Do these repeat, as many as the budget allows? Only then may their seeds be offered."""
        for request, outcome in episodes if self.reproducible.policy else ():
            if (steps := int(outcome.steps[0])) <= self.budget.left:
                (again,) = self.play([request._replace(horizon=steps)], OUTCOMES)
                is_alike = np.allclose(again.returns, outcome.returns, rtol=1e-4)
                ends = ((own.steps, own.terminated, own.given_labels) for own in (again, outcome))
                if not is_alike or next(ends) != next(ends):
                    return False
        return self.reproducible.policy

    def play(self, requests: Sequence[Request], read: Reader = EPISODES) -> list[Any]:
        """What `read` makes of each episode. Under a limited budget, their horizons must fit it."""
        if self.budget.is_limited:
            self._require(sum(self._max_steps(r, self.system.step_limit) for r in requests))
        return self._play(requests, read, None)

    def outcomes(
        self,
        controllers: Sequence[Controller],
        seeds: Sequence[EpisodeSeed],
        advance: Callable[[int], None] = lambda episodes: None,
    ) -> list[Outcomes]:
        """Each controller on the same episodes, which share their resets and random draws."""
        requests = [Request(seed, controller) for seed in seeds for controller in controllers]
        if self.budget.is_limited:
            self._require(len(requests) * self.system.step_limit)
        n_played = n_shown = 0

        def show(count: int) -> None:
            nonlocal n_played, n_shown
            n_played += count
            advance(n_played // len(controllers) - n_shown)
            n_shown = n_played // len(controllers)

        found = self._play(requests, OUTCOMES, None, show)
        if n_shown < len(seeds):
            advance(len(seeds) - n_shown)
        return Outcomes.side_by_side(found[n :: len(controllers)] for n in range(len(controllers)))

    def play_groups(
        self,
        groups: Iterable[Sequence[Request]],
        read: Reader = OUTCOMES,
        allowance: float = math.inf,
    ) -> Groups:
        """Whole groups, in order, until `allowance` steps are spent or the budget could be passed.

        A group that was begun is finished if the budget allows, or long episodes would go missing.
        """
        budget = self.budget
        budget.horizon = min(budget.horizon, self.system.step_limit)
        stop = budget.spent + allowance
        waiting = deque[Sequence[Request]]()
        upcoming = iter(groups)
        results: list[list[Any]] = []
        reserved, used = 1, 1  # steps so far, whose ratio foretells the cost of further groups
        has_rounds = self.system.lanes is not None
        most_episodes = ROUNDS_PER_TASK * self.simulator.max_playing
        if has_rounds and (longest := self.simulator.pool.longest):  # A timid start wastes rounds.
            reserved, used = self.system.step_limit, longest
        while True:
            chosen: list[Sequence[Request]] = []
            worst = n_requests = 0
            room = stop - budget.spent
            horizon = budget.horizon
            while (group := waiting.pop() if waiting else next(upcoming, None)) is not None:
                if not chosen and not self._repeats(group):
                    # A second try would be another episode, and likely a shorter one.
                    horizon = max(horizon, budget.left // sum(r.episodes for r in group))
                costs = [cost for r in group if (cost := self._max_steps(r, horizon))]
                total = worst + sum(costs)
                share = 1 if has_rounds or n_requests < MIN_REQUESTS_PER_ROUND else 0.5
                is_wanted = total <= room or total * used / reserved <= share * room
                is_full = has_rounds and len(chosen) * group[0].episodes >= most_episodes
                if costs and (
                    is_full or total > budget.left or not (is_wanted or (room > 0 and not worst))
                ):
                    waiting.append(group)
                    break
                chosen.append(group)
                worst = total
                n_requests += len(costs)
            if has_rounds and waiting and chosen:
                # A round takes the same time however few of its lanes play, so cut at a whole one.
                per_round = self.simulator.max_playing // chosen[0][0].episodes
                expected = per_round * worst / len(chosen) * used / reserved
                is_spent = len(results) >= per_round and expected > min(room, budget.left)
                for _ in range(len(chosen) % per_round * (is_spent or len(chosen) > per_round)):
                    worst -= sum(self._max_steps(request, horizon) for request in chosen[-1])
                    waiting.append(chosen.pop())
            if not chosen:
                return Groups(results)
            before = budget.spent
            finished, unfinished = self._finish(chosen, read, horizon)
            results += finished
            if unfinished is not None:
                return Groups(results, unfinished)
            reserved += worst
            used += budget.spent - before

    def play_each(
        self, requests: Iterable[Request], read: Reader = OUTCOMES, allowance: float = math.inf
    ) -> list[Any]:
        """The first of these episodes, as many as the steps allow."""
        return self.play_in_order(requests, read, allowance).results

    def play_in_order(
        self, requests: Iterable[Request], read: Reader = OUTCOMES, allowance: float = math.inf
    ) -> Groups:
        """The same, with the episode that was left unfinished, for results that must name it."""
        groups = self.play_groups(([request] for request in requests), read, allowance)
        return groups._replace(results=[result for (result,) in groups.results])

    def play_steps(
        self, controller: Controller, stream: EpisodeSeed, steps: int, episode_length: float
    ) -> Batch:
        """Exactly `steps` steps, in episodes that no earlier call under this budget has played."""
        self._require(steps)
        spans = spans_for(self.budget.spent, steps, episode_length, self.system.copies.max_open)
        job = partial(play_span, controller=controller, stream=stream)
        played = self._run_jobs(job, spans, lambda _: [controller], BatchReader(), None)
        return batch_of(Episodes.joined([episode for own in played for episode in own]))

    def map_spans(
        self,
        task: Callable[["Rollouts", range], Any],
        spans: Sequence[range],
        join: Callable[[Sequence[Any]], Any],
    ) -> Iterator[Any]:
        """Per span of episodes, what `task` makes of it with a service at the worker's side.

        Where spans are fewer than workers they are cut into pieces, whose results `join` unites.
        """
        n_pieces = -(-self._runner.n_workers // max(len(spans), 1))
        pieces = [_split(span, n_pieces) for span in spans]
        found = self._run(partial(_with_service, task, piece) for own in pieces for piece in own)
        for own in pieces:
            yield next(found) if len(own) == 1 else join(list(islice(found, len(own))))

    def _require(self, steps: int) -> None:
        if steps > self.budget.left:
            raise RuntimeError(f"{steps:,} steps were asked of a budget of {self.budget.left:,}.")

    def _max_steps(self, request: Request, horizon: int) -> int:
        if self._recall(request) is not None:
            return 0
        steps = min(request.horizon or horizon, self.system.step_limit) - request.start
        return steps * request.episodes

    def _repeats(self, requests: Sequence[Request]) -> bool:
        return all(self._service(request).reproducible.policy for request in requests)

    def _service(self, request: Request) -> "Rollouts":
        return request.controller.rollouts if isinstance(request.controller, OtherPolicy) else self

    def _finish(self, groups: Sequence[Sequence[Request]], read: Reader, horizon: int) -> Groups:
        """Play under ever longer horizons, and give the groups before the first unfinished one."""
        budget = self.budget
        requests = [request for group in groups for request in group]
        found = self._play(requests, read, horizon)
        while unfinished := [index for index, result in enumerate(found) if result is None]:
            longer = min(HORIZON_GROWTH * horizon, self.system.step_limit)
            costs = accumulate(self._max_steps(requests[index], longer) for index in unfinished)
            affordable = unfinished[: bisect(list(costs), budget.left)]
            budget.horizon = longer
            if not affordable or not self._repeats(requests):
                break
            again = self._play([requests[index] for index in affordable], read, longer)
            for index, result in zip(affordable, again, strict=True):
                found[index] = result
            if any(result is None for result in again):
                horizon = longer
        results = iter(found)
        grouped = (list(islice(results, len(group))) for group in groups)
        whole = list(takewhile(lambda group: all(one is not None for one in group), grouped))
        seeds = self.system.reset_seeds(requests[index].seed for index in unfinished[:1])
        return Groups(whole, Unfinished(seeds[0], horizon) if seeds else None)

    def _play(
        self,
        requests: Sequence[Request],
        read: Reader,
        horizon: int | None,
        advance: Callable[[int], None] | None = None,
    ) -> list[Any]:
        services = list(map(self._service, requests))
        if self.system.copies.is_plain_loop:
            order = _in_random_turns(requests)
        else:
            order = sorted(range(len(requests)), key=lambda index: services[index] is not self)
        results: list[Any] = [None] * len(requests)
        for service, run in groupby(order, services.__getitem__):
            indices = list(run)
            own = [requests[index] for index in indices]
            if service is not self:
                own = [request._replace(controller=POLICY_ALONE) for request in own]
            found = service._play_own(own, read, horizon, advance)
            for index, result in zip(indices, found, strict=True):
                results[index] = result
        return results

    def _play_own(
        self,
        requests: Sequence[Request],
        read: Reader,
        horizon: int | None,
        advance: Callable[[int], None] | None,
    ) -> list[Any]:
        are_outcomes = read is OUTCOMES
        results = [self._recall(request) if are_outcomes else None for request in requests]
        switched = (r.controller for r in requests if isinstance(r.controller, Switched))
        if are_outcomes and self.system.lanes is None and (example := next(switched, None)):
            read = SwitchReader(example)

        def play(chains: Sequence[Sequence[int]]) -> None:
            asked = [[requests[index] for index in chain] for chain in chains]
            found = self._run_jobs(play_in_turn, asked, _controllers_of, read, horizon)
            for chain, own in zip(chains, found, strict=True):
                for index, result in zip(chain, own, strict=True):
                    results[index] = result
                    self._remember(requests[index], result)
                if advance is not None:
                    advance(len(chain))

        by_seed: dict[Any, list[int]] = {}
        for index, request in enumerate(requests):
            if results[index] is None:
                may_share = (
                    are_outcomes and self._reuses and isinstance(request.controller, Switched)
                )
                by_seed.setdefault(request.seed if may_share else index, []).append(index)
        chains = list(by_seed.values())
        if len(chains) >= MIN_SEEDS_TO_SPREAD:
            play(chains)
            return results
        play([chain[:1] for chain in chains])
        rest = [
            index for first, *others in chains if results[first] is not None for index in others
        ]
        for index in rest:
            results[index] = self._recall(requests[index])
        play([[index] for index in rest if results[index] is None])
        return results

    def _recall(self, request: Request) -> Outcomes | None:
        controller = request.controller
        if not isinstance(controller, Switched) or self.system.copies.is_plain_loop:
            return None
        known = self._known.get(controller.family, {}).get(request.seed, [])
        return recall(known, controller.switches, self._reuses)

    def _remember(self, request: Request, result: Any) -> None:
        controller = request.controller
        is_new = isinstance(result, Outcomes) and self._recall(request) is None
        if is_new and isinstance(controller, Switched):
            known = self._known.setdefault(controller.family, {}).setdefault(request.seed, [])
            known.append((controller.switches, result))

    def _run_jobs(
        self,
        job: Callable[[Any], Job],
        items: Sequence[Any],
        controllers_of: Callable[[Any], Sequence[Controller]],
        read: Reader,
        horizon: int | None,
    ) -> Iterator[Any]:
        """Each item's result, from tasks of about equal size for all workers."""
        n_workers = self._runner.n_workers
        longest = max((len(controllers_of(item)) for item in items), default=1)
        max_size = max(MIN_JOBS_PER_TASK, MAX_REQUESTS_PER_TASK // longest)
        if self.system.lanes is not None:  # A round must not be torn apart.
            max_size = max(len(items), 1)
        n_rounds = -(-len(items) // (n_workers * max_size))
        if n_workers > 1 and self.simulator.max_playing == 1:
            n_rounds = max(n_rounds, TASKS_PER_WORKER)
        blocks = _split(items, n_workers * n_rounds)
        play = partial(_run_block, job, controllers_of, read, horizon)
        for results in self._run(partial(play, block) for block in blocks):
            yield from results

    def _run(self, tasks: Iterable[Task]) -> Iterator[Any]:
        for result, tally in self._runner.map(partial(_counted, task) for task in tasks):
            self.budget.spend(tally.pop(STEPS, 0), tally)
            if self.budget.tally[REPORTED] and self.budget.tally[UNREPORTED]:
                raise InputError(PARTLY_MONITORED)
            yield result


def _in_random_turns(requests: Sequence[Request]) -> list[int]:
    """The order of each seed's requests is drawn, so no cycle of starts can favour a policy."""
    order = []
    for seed, run in groupby(range(len(requests)), lambda index: requests[index].seed):
        indices = list(run)
        if len(indices) > 1:
            seed.turns_rng().shuffle(indices)
        order += indices
    return order


def _split(items: Any, count: int) -> list[Any]:
    count = min(count, len(items))
    return [items[len(items) * n // count : len(items) * (n + 1) // count] for n in range(count)]


def _counted(task: Task, simulator: Simulator) -> tuple[Any, Counter[int]]:
    before = simulator.tally.copy()
    try:
        with exits_as_errors():
            result = task(simulator)
    except BaseException:
        simulator.close()  # Episodes that were under way hold copies.
        raise
    return result, simulator.tally - before


def _controllers_of(requests: Sequence[Request]) -> list[Controller]:
    return [request.controller for request in requests]


def _run_block(
    job: Callable[[Any], Job],
    controllers_of: Callable[[Any], Sequence[Controller]],
    read: Reader,
    horizon: int | None,
    items: Sequence[Any],
    simulator: Simulator,
) -> list[Any]:
    distinct = {id(one): one for item in items for one in controllers_of(item)}
    return engine.play(simulator, map(job, items), list(distinct.values()), read, horizon)


def _with_service(task: Callable[[Rollouts, range], Any], span: range, simulator: Simulator) -> Any:
    return task(Rollouts(simulator), span)
