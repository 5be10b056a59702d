"""The one loop that steps environments, for collecting, forking and pruning alike.

An episode is a generator that pauses whenever it needs an answer from a policy that takes
batches. `Simulator.run` keeps several such episodes going and answers them together.
"""

import random
import sys
import traceback
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.errors import EpisodeError, InputError, warn
from causaltraj.logs.designs import Override, Toss, always_follow
from causaltraj.logs.streams import COIN, POLICY_DRAW, EpisodeSeed
from causaltraj.policies.actors import BATCH_SIZE, Actor, Context, actor_for
from causaltraj.policies.masks import with_mask
from causaltraj.rollout.envs.environments import is_minigrid, step_cap
from causaltraj.rollout.envs.probes import refuse_old_api
from causaltraj.rollout.envs.signals import as_flag, as_number, nan_test, nan_warning
from causaltraj.rollout.system import System
from causaltraj.states.features import POLICY_OUTPUT, PolicyOutput

NUMBERS = (float, int, np.floating)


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
    cut_short: bool  # by the limit that we impose on environments without one


class Question(NamedTuple):
    observation: Any
    identity: Hashable
    context: Context
    origin: str


Playing = Generator[Question, Any, Any]
Job = Callable[[Any], Playing]  # given an environment to itself, plays one or more episodes
Observer = Callable[[str, Any, dict[str, Any], list[float]], None]  # state, obs, info, draws


class Simulator:
    def __init__(self, system: System, tell: Callable[[str], None] = warn) -> None:
        """`tell` takes warnings, which a worker must hand to its parent."""
        self.system, self._tell = system, tell
        self.actor = actor_for(system.policy, system.default.space, system.settings.stochastic)
        self._key = system.abstraction.key_function()
        self._asks_first = system.needs_policy
        self._answers, self._views = (
            system.caches["answers", self._asks_first],
            system.caches["views"],
        )
        self._envs: list[Any] = []
        self.default_actor = other = system.default.actor(system.settings.stochastic)
        has_memory = other is not None and not (other.pure or other.batched)
        # Episodes that share a memory or a generator cannot take turns.
        self._most_envs = (
            BATCH_SIZE if self.actor.batched and not (has_memory or system.seeds_globally) else 1
        )

    @property
    def is_pure(self) -> bool:
        """Do the actions depend on nothing but the observation and the step's draws?"""
        return self.actor.pure and (self.default_actor is None or self.default_actor.pure)

    def was_stopped(self, episode: Episode, most_steps: int) -> bool:
        """Did `most_steps` end it, before the environment or the system's own limit could?"""
        return len(episode.steps) == most_steps < self.system.step_limit and not episode.terminated

    def warn_once(self, message: str) -> None:
        """Once for the system, since each simulator would find the same again."""
        if not (told := self.system.caches["warnings"]):
            self._tell(told.remember(message, message))

    def inspect(self, read: Callable[[Any], Any]) -> Any:
        """Read something off an environment that has played."""
        return read(self._envs[0])

    def renew_global_noise(self, seed: int) -> None:
        """For an environment that seeds and draws from the global generators."""
        if self.system.seeds_globally:
            np.random.seed(seed)  # noqa: NPY002
            random.seed(seed)

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()

    def play(
        self,
        env: Any,
        seed: EpisodeSeed,
        toss: Toss = always_follow,
        *,
        observe: Observer | None = None,
        script: Sequence[Any] = (),
        lazy: bool = False,
        most_steps: int = sys.maxsize,
    ) -> Playing:
        """Play one episode, whose first actions are those of `script`.

        If `lazy`, a pure policy is not asked for actions that would go unused.
        """
        system, actor, key_of, answers = self.system, self.actor, self._key, self._answers
        function, identify = actor.function, actor.identify
        pure, sampled = actor.pure, actor.sampled
        space, draw_default = system.default.space, system.default.draw
        coerce, is_discrete, scripted = space.coerce, space.is_discrete, len(script)
        asks_first, must_ask = self._asks_first, not (lazy and pure)
        max_steps, env_seed = system.settings.max_steps, system.settings.env_seed
        reset_seed = seed.reset_seed() if env_seed is None else env_seed
        origin = f"{seed.purpose.name.lower()} episode {seed.episode} (reset seed {reset_seed})"
        context = Context(seed.policy_rng, env)
        ask_default = self.default_actor and self._default_asker(self.default_actor, seed, env)
        steps: list[Step] = []
        pack = tuple.__new__  # Step(...) takes three times as long.
        action = identity = None
        is_masked, has_nan = system.default.masked, nan_test(env.observation_space)
        try:
            observation, info = env.reset(seed=reset_seed)
            actor.reset()
            limit = min(max_steps or step_cap(env), most_steps)
            all_draws = seed.step_draws(len(space.low))
            for step, draws in zip(range(limit), all_draws, strict=False):
                chosen = None
                if is_masked:
                    info = with_mask(info, env)
                if has_nan is not None and has_nan(observation):
                    self.warn_once(nan_warning(f"{origin}, step {step}"))
                    has_nan = None
                if asks_first:
                    context.info = info
                    chosen, scores = yield from self._scored(observation, context, origin, draws)
                    info = {**info, POLICY_OUTPUT: PolicyOutput(chosen, scores, action)}
                state = key_of(observation, env, info)
                if observe is not None:
                    observe(state, observation, info, draws)
                coin = toss(step, state, observation, draws[COIN])
                if asks_first:
                    if type(coin) is Override:
                        coin, chosen = coin
                elif function is not None:
                    chosen = coerce(function(observation))
                elif must_ask or (coin.followed and step >= scripted):
                    answer = answers.get(identity := identify(observation)) if pure else None
                    if answer is None:
                        context.info = info
                        answer = yield Question(observation, identity, context, origin)
                    chosen = actor.pick(answer, draws[POLICY_DRAW]) if sampled else answer
                followed, propensity = coin
                if ask_default:
                    default = ask_default(observation, info, draws, not followed)
                if step < scripted:
                    action = script[step]
                elif followed:
                    action = chosen
                else:
                    action = default if ask_default else draw_default(draws, action, info)
                sent = action if is_discrete else action.copy()  # type: ignore[union-attr]
                observation, reward, terminated, truncated, info = env.step(sent)
                reward = float(reward) if isinstance(reward, NUMBERS) else as_number(reward)
                steps.append(pack(Step, (state, followed, propensity, reward, action, chosen)))
                if terminated or truncated:
                    terminated, truncated = as_flag(terminated), as_flag(truncated)
                    if terminated or truncated:  # A list that holds False is true.
                        return Episode(steps, terminated, truncated, reset_seed, False)
        except InputError as error:
            raise InputError(f"{error} Found in {origin}, step {len(steps)}.") from error
        except Exception as error:
            if not steps:
                refuse_old_api(env, reset_seed, stepping=True)
            raise _failure(f"{origin}, step {len(steps)}") from error
        return Episode(steps, False, True, reset_seed, max_steps is None)

    def _default_asker(self, actor: Actor, seed: EpisodeSeed, env: Any) -> Callable[..., Any]:
        """For a default that is a policy. One with a memory sees every observation."""
        context, coerce = Context(seed.policy_rng, env), self.system.default.space.coerce
        actor.reset()

        def ask(observation: Any, info: Any, draws: Sequence[float], is_needed: bool) -> Any:
            if actor.pure and not is_needed:
                return None
            context.info = info
            output = actor.outputs([observation], [context])[0]
            action = actor.pick(output, draws[POLICY_DRAW]) if actor.sampled else output
            return coerce(action, "The default policy's action")

        return ask

    def _scored(self, observation: Any, context: Context, origin: str, draws: Any) -> Playing:
        """The policy's action, and its scores if it shows any."""
        actor = self.actor
        if actor.function is not None:
            return self.system.default.space.coerce(actor.function(observation)), None
        identity = actor.identify(observation) if actor.pure else None
        answer = self._answers.get(identity) if actor.pure else None
        output, scores = answer or (yield Question(observation, identity, context, origin))
        return actor.pick(output, draws[POLICY_DRAW]) if actor.sampled else output, scores

    def run(self, jobs: Iterable[Job]) -> list[Any]:
        """Each job's result, in order."""
        results: list[Any] = []
        idle = list(self._envs)
        waiting: list[tuple[Question, int, Playing, Any]] = []

        def advance(answer: Any, index: int, playing: Playing, env: Any) -> None:
            try:
                waiting.append((playing.send(answer), index, playing, env))
            except StopIteration as stop:
                results[index] = stop.value
                idle.append(env)

        def answer_waiting() -> None:
            asked, waiting[:] = list(waiting), []
            for answer, entry in zip(self._answer([e[0] for e in asked]), asked, strict=True):
                advance(answer, *entry[1:])

        for job in jobs:
            while not idle and not self._add_env(idle):
                answer_waiting()
            results.append(None)
            env = idle.pop()
            advance(None, len(results) - 1, job(env), env)
        while waiting:
            answer_waiting()
        return results

    def _add_env(self, idle: list[Any]) -> bool:
        if len(self._envs) >= self._most_envs:
            return False
        env = self.system.make_env()
        if any(env.unwrapped is other.unwrapped for other in self._envs):
            self._most_envs = len(self._envs)  # The user's function hands out one shared object.
            return False
        if self.system.settings.fast_path and is_minigrid(env):
            from causaltraj.rollout.envs.minigrid_cache import install_view_cache

            install_view_cache(env, self._views)
        self._envs.append(env)
        idle.append(env)
        return True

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
            raise _failure(" or ".join(origins)) from error
        coerce = self.system.default.space.coerce
        if self.actor.sampled:
            return list(outputs)
        return (
            [(coerce(o), s) for o, s in outputs] if self._asks_first else list(map(coerce, outputs))
        )


def _failure(where: str) -> EpisodeError:
    """The traceback goes into the message, which survives any executor."""
    return EpisodeError(f"Your code raised in {where}:\n{traceback.format_exc().rstrip()}")
