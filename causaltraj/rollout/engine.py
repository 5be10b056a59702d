"""The one loop that steps environments. Verbs reach it only through `Rollouts`.

An episode is a generator that pauses whenever it needs an answer from a policy that takes
batches, or a step of a vector simulator. `Simulator.run` keeps several such episodes going and
serves them together.
"""

import math
import traceback
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.errors import EpisodeError, InputError, warn
from causaltraj.logs.designs import Override, Toss, always_follow
from causaltraj.logs.streams import COIN, POLICY_DRAW, EpisodeSeed
from causaltraj.policies.actors import Context, Network, actor_for
from causaltraj.policies.masks import with_mask
from causaltraj.rollout.choosing import action_chooser
from causaltraj.rollout.pool import CopyPool
from causaltraj.rollout.rounds import Move, Rounds, Start
from causaltraj.rollout.system import System
from causaltraj.simulators.endings import CUT_SHORT, Ending
from causaltraj.simulators.monitors import is_same_amount, monitored_layer, reported_return
from causaltraj.simulators.probes import refuse_old_api
from causaltraj.simulators.signals import as_flag, as_number, nan_test, nan_warning, reward_error
from causaltraj.simulators.witness import Witness
from causaltraj.states.abstractions import KeyFunction
from causaltraj.states.features import POLICY_OUTPUT, PolicyOutput

NUMBERS = (float, int, np.floating)
# What a simulator counts: steps, and episodes that we cut, whose rewards a monitor in the wrappers
# corrected, whose return one in the info corrected, and that had no such info.
STEPS, CUT, METERED, REPORTED, UNREPORTED = range(5)


class Step(NamedTuple):
    state: Any  # its key, or a gate's reading of it
    followed: bool
    propensity: float
    reward: float
    action: Any
    policy_action: Any  # None where a lazy episode did not ask for it


class Episode(NamedTuple):
    steps: list[Step]
    terminated: bool
    truncated: bool
    reset_seed: int | None
    cut_short: bool = False  # by the limit that we impose on environments without one
    stopped: bool = False  # by the request's horizon, before its real end
    ending: Ending = Ending()


class Question(NamedTuple):
    observation: Any
    identity: Hashable
    context: Context
    origin: str


Playing = Generator[Any, Any, Any]
Observer = Callable[[str, Any, dict[str, Any], list[float]], None]  # state, obs, info, draws


class Simulator:
    def __init__(
        self, system: System, tell: Callable[[str], None] = warn, pool: CopyPool | None = None
    ) -> None:
        """`tell` takes warnings, which a worker must hand to its parent."""
        self.system = system
        self.pool = pool or CopyPool(system)
        self.actor = actor_for(system.policy, system.default.space, system.settings.stochastic)
        self.default_actor = system.default.actor(system.settings.stochastic)
        self.tally = Counter[int]()
        self._tell = tell
        self._asks_first = system.needs_policy
        self._answers = system.caches["answers", self._asks_first]

    @cached_property
    def _key(self) -> KeyFunction:
        """Late, since an abstraction may still await its pilot."""
        return self.system.abstraction.key_function()

    @property
    def can_interleave(self) -> bool:
        """Episodes that share a memory or a generator cannot take turns."""
        other = self.default_actor
        if self.system.lanes is not None:
            return self.actor.can_play_lanes and not (other and other.has_own_memory)
        has_memory = other is not None and not (other.pure or other.batched)
        return self.actor.batched and not (has_memory or self.system.seeds_globally)

    @property
    def is_pure(self) -> bool:
        """Do the actions depend on nothing but the observation and the step's draws?"""
        return self.actor.pure and (self.default_actor is None or self.default_actor.pure)

    def warn_once(self, message: str) -> None:
        """Once for the system, since each simulator would find the same again."""
        if not (told := self.system.caches["warnings"]):
            self._tell(told.remember(message, message))

    def close(self) -> None:
        self.pool.close()

    def play(
        self,
        env: Any,
        seed: EpisodeSeed,
        toss: Toss = always_follow,
        *,
        observe: Observer | None = None,
        perceive: Callable[[Any], Any] | None = None,
        prefix: Sequence[Any] = (),
        lazy: bool = False,
        horizon: int | None = None,
        start: int = 0,
    ) -> Playing:
        """Play one episode, whose first actions are those of `prefix`.

        If `lazy`, a pure policy is not asked for actions that would go unused. `start` is the step
        at which the environment's reset leaves it. `perceive` edits what the policy is shown,
        where the abstraction has it asked first.
        """
        # Locals, since attribute look-ups would take a tenth of a quick environment's time.
        system = self.system
        actor = self.actor
        key_of = self._key
        answers = self._answers
        asks_first = self._asks_first
        lanes = system.lanes
        function = actor.function
        unflatten = system.default.space.unflatten
        coerce = system.default.space.coerce
        is_discrete = system.default.space.is_discrete
        is_masked = system.default.masked
        must_ask = not (lazy and actor.pure)
        may_skip = lazy and actor.is_stateless
        n_given = len(prefix)
        pack = tuple.__new__  # Step(...) takes three times as long.

        env_seed = system.settings.env_seed
        reset_seed = seed.reset_seed() if env_seed is None else env_seed
        origin = f"{seed.purpose.name.lower()} episode {seed.episode} (reset seed {reset_seed})"
        if lanes is not None:  # No seed of its own repeats a lane's episode.
            origin = f"a lane's {seed.purpose.name.lower()} episode"
        context = Context(seed.policy_rng, env)
        if function is not None and context.tensors is not None:
            function = partial(context.tensors.call, function)
        choose = action_chooser(system.default, self.default_actor, Context(seed.policy_rng, env))
        has_nan = nan_test(env.observation_space)
        end = min(system.step_limit, horizon or system.step_limit)
        all_draws = islice(seed.step_draws(len(system.default.space.low)), start, None)
        steps: list[Step] = []
        action = prefix[start - 1] if start else None
        identity = None
        reward: Any = 0.0
        terminated = truncated = is_metered = False
        meter = Witness.of(monitored_layer(env)) if system.has_meter else None
        try:
            if lanes is None:
                observation, info = env.reset(seed=reset_seed)
            else:
                context.lane, observation, info = yield Start(reset_seed)
            for one in filter(None, (actor, self.default_actor)):
                one.reset()
            for witness in filter(None, (meter, system.endings.witness(env))):
                witness.start_episode()
            for step, draws in zip(range(start, end), all_draws, strict=False):
                own = None
                if is_masked:
                    info = with_mask(info, env, observation)
                if has_nan is not None and has_nan(observation):
                    self.warn_once(nan_warning(f"{origin}, step {step}"))
                    has_nan = None
                if asks_first:
                    context.info = info
                    shown = observation if perceive is None else perceive(observation)
                    own, scores = yield from self._scored(shown, context, origin, draws)
                    info = {**info, POLICY_OUTPUT: PolicyOutput(own, scores, action)}
                state = key_of(observation, env, info)
                if observe is not None:
                    observe(state, observation, info, draws)

                decision = toss(step, state, observation, draws[COIN])
                if asks_first or (may_skip and type(decision) is Override):
                    pass
                elif function is not None:
                    own = coerce(function(observation))
                elif must_ask or (decision.followed and step >= n_given):
                    identity = actor.identify(observation) if actor.pure else None
                    answer = answers.get(identity) if actor.pure else None
                    if answer is None:
                        context.info = info
                        answer = yield Question(observation, identity, context, origin)
                    own = actor.pick(answer, draws[POLICY_DRAW]) if actor.sampled else answer
                (followed, propensity), own, action = choose(
                    decision, own, observation, info, draws, action
                )
                if step < n_given:
                    action = prefix[step]

                sent = action if is_discrete else action.copy()
                observation, reward, terminated, truncated, info = (
                    env.step(sent) if lanes is None else (yield Move(unflatten(sent)))
                )
                reward = float(reward) if isinstance(reward, NUMBERS) else as_number(reward)
                if meter is not None:
                    given, reward = reward, meter.take_reward()
                    is_metered = is_metered or not is_same_amount(given, reward)
                if not math.isfinite(reward):
                    raise InputError(f"{reward_error(reward)}.")
                steps.append(pack(Step, (state, followed, propensity, reward, action, own)))
                if terminated or truncated:
                    terminated = as_flag(terminated)
                    truncated = as_flag(truncated)
                    if terminated or truncated:  # A list that holds False is true.
                        break
            has_ended = bool(terminated or truncated)
            stopped = not has_ended and end < system.step_limit
            cut_short = not (has_ended or stopped) and system.settings.max_steps is None
            ending = Ending(CUT_SHORT * cut_short)
            truncated = truncated if has_ended else True
            if not (stopped or cut_short):
                last = observation, reward, bool(terminated), truncated, info
                ending = system.endings.of(env, last, start + len(steps) == system.step_limit)
            if not (stopped or start or meter) and system.reads_monitors:
                self._settle_return(steps, info)
        except InputError as error:
            raise InputError(f"{error} Found in {origin}, step {start + len(steps)}.") from error
        except (Exception, SystemExit) as error:
            if not steps and isinstance(error, Exception) and lanes is None:
                refuse_old_api(env, reset_seed, stepping=True)
            raise _failure(f"{origin}, step {start + len(steps)}") from error
        finally:
            self.tally[STEPS] += len(steps)
        self.tally[CUT] += cut_short
        self.tally[METERED] += is_metered
        own_seed = reset_seed if lanes is None else None
        return Episode(steps, bool(terminated), truncated, own_seed, cut_short, stopped, ending)

    def _settle_return(self, steps: list[Step], info: Any) -> None:
        """Where the info has another return than the rewards add up to, the last makes it up."""
        if (reported := reported_return(info)) is None:
            self.tally[UNREPORTED] += 1
        elif not is_same_amount(total := sum(step.reward for step in steps), reported):
            if not math.isfinite(reported):
                raise InputError(f"{reward_error(reported)}.")
            steps[-1] = steps[-1]._replace(reward=steps[-1].reward + reported - total)
            self.tally[REPORTED] += 1

    def _scored(self, observation: Any, context: Context, origin: str, draws: Any) -> Playing:
        """The policy's action, and its scores if it shows any."""
        actor = self.actor
        if actor.function is not None:
            return self.system.default.space.coerce(context.call(actor.function, observation)), None
        identity = actor.identify(observation) if actor.pure else None
        answer = self._answers.get(identity) if actor.pure else None
        output, scores = answer or (yield Question(observation, identity, context, origin))
        return actor.pick(output, draws[POLICY_DRAW]) if actor.sampled else output, scores

    def run(self, jobs: Iterable[Playing]) -> list[Any]:
        """Each job's result, in order. A job holds at most one copy of the pool at a time."""
        max_running = self.system.copies.max_open if self.can_interleave else 1
        if (lanes := self.system.lanes) is not None:
            options = self.system.settings.reset_options
            return Rounds(lanes, self.pool.seating, max_running, options, self._answer).run(jobs)
        results: list[Any] = []
        waiting: list[tuple[Question, int, Playing]] = []

        def advance(answer: Any, index: int, job: Playing) -> None:
            try:
                waiting.append((job.send(answer), index, job))
            except StopIteration as stop:
                results[index] = stop.value

        def answer_waiting() -> None:
            asked = waiting.copy()
            waiting.clear()
            answers = self._answer([question for question, _, _ in asked])
            for answer, (_, index, job) in zip(answers, asked, strict=True):
                advance(answer, index, job)

        for job in jobs:
            while len(waiting) >= max_running:
                answer_waiting()
            results.append(None)
            advance(None, len(results) - 1, job)
        while waiting:
            answer_waiting()
        return results

    def _answer(self, questions: Sequence[Question]) -> list[Any]:
        if not self.actor.pure:
            return self._ask(questions)
        distinct = {question.identity: question for question in questions}
        answers = dict(zip(distinct, self._ask(list(distinct.values())), strict=True))
        return [self._answers.remember(q.identity, answers[q.identity]) for q in questions]

    def _ask(self, questions: Sequence[Question]) -> list[Any]:
        observations, _, contexts, origins = zip(*questions, strict=True)
        ask = self.actor.scored_outputs if self._asks_first else self.actor.outputs
        try:
            outputs = ask(observations, contexts)
        except InputError:
            raise
        except Exception as error:
            policy = self.system.policy
            if isinstance(policy, Network) and not policy.is_users_code:
                raise InputError(f"{policy.name} cannot take the observation: {error}") from error
            raise _failure(" or ".join(dict.fromkeys(origins))) from error
        coerce = self.system.default.space.coerce
        if self.actor.sampled:
            return list(outputs)
        return (
            [(coerce(o), s) for o, s in outputs] if self._asks_first else list(map(coerce, outputs))
        )


def _failure(where: str) -> EpisodeError:
    """The traceback goes into the message, which survives any executor."""
    return EpisodeError(f"Your code raised in {where}:\n{traceback.format_exc().rstrip()}")
