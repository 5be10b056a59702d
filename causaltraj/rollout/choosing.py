"""The choice of one step's action, for the engine, the recorder and deployed policies alike."""

from collections.abc import Callable
from typing import Any

from causaltraj.logs.designs import FOLLOW, Amend, Coin, Override
from causaltraj.logs.streams import DEFAULT_DRAW, POLICY_DRAW
from causaltraj.policies.actors import Actor
from causaltraj.rollout.defaults import DefaultAction

# Takes a controller's decision, the policy's action, the observation, the info, the step's draws
# and the last action. Gives the coin, the policy's action as patched, and the action to take.
Chooser = Callable[[Any, Any, Any, Any, Any, Any], tuple[Coin, Any, Any]]


def action_chooser(
    default: DefaultAction, default_actor: Actor | None = None, context: Any = None
) -> Chooser:
    """`context` is the default's own. Where a step has no draws, its generator supplies them."""

    def ask_default(actor: Actor, observation: Any, info: Any, draws: Any) -> Any:
        context.info = info
        action = actor.outputs([observation], [context])[0]
        if actor.sampled:
            action = actor.pick(action, draws[POLICY_DRAW] if draws else context.rng.random())
        return default.space.coerce(action, "The default policy's action")

    def choose(
        decision: Any, own: Any, observation: Any, info: Any, draws: Any, last: Any
    ) -> tuple[Coin, Any, Any]:
        if type(decision) is Override:
            decision, own = decision
        elif type(decision) is Amend:
            own = decision.change(own, observation, info)
            decision = FOLLOW
        # A default policy with a memory must see every observation.
        if default_actor and not (decision.followed and default_actor.pure):
            other = ask_default(default_actor, observation, info, draws)
            return decision, own, own if decision.followed else other
        if decision.followed:
            return decision, own, own
        draws = draws or context.rng.random(DEFAULT_DRAW + len(default.space.low)).tolist()
        return decision, own, default.draw(draws, last, info)

    return choose
