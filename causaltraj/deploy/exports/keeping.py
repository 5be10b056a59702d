"""Playing a few judging episodes once more, to keep steps for the check of an export."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice, zip_longest
from typing import Any

import numpy as np

from causaltraj.core.batches import objects
from causaltraj.core.caches import fingerprint
from causaltraj.core.moments import Controller, Moment
from causaltraj.deploy.exports.kept_steps import KeptStep, KeptSteps
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.policies.masks import with_mask
from causaltraj.rollout.requests import Episodes, Reader, Request
from causaltraj.rollout.service import Rollouts

MAX_KEPT = 256
MAX_EPISODES = 64
MAX_STEPS, BUDGET_SHARE = 4000, 0.01


class _Keeping(Reader):
    def columns(self, moment: Moment) -> dict[str, Any]:
        infos = map(with_mask, moment.infos, moment.envs, moment.seen)
        masks = [info.get("action_mask") for info in infos]
        own = moment.own.tolist() if moment.own.ndim == 1 else moment.own
        steps = copy.deepcopy(list(map(KeptStep, moment.seen, masks, own)))
        keys = moment.states if moment.states.ndim == 1 else objects([""] * len(steps))
        return {"kept": objects(steps), "key": keys}


def keep_steps(
    rollouts: Rollouts, controller: Controller, seeds: Iterable[EpisodeSeed]
) -> KeptSteps:
    """Steps take turns by what was done in them, so that rare patches and lines come early."""
    budget = rollouts.budget
    steps = min(MAX_STEPS, BUDGET_SHARE * budget.limit)
    horizon = min(budget.horizon, budget.left, MAX_STEPS)
    if horizon < 1:
        return KeptSteps()
    requests = (Request(seed, controller, horizon=horizon) for seed in islice(seeds, MAX_EPISODES))
    played = Episodes.joined(rollouts.here().play_each(requests, _Keeping(), steps)).steps
    kinds: dict[Any, dict[Any, KeptStep]] = defaultdict(dict)
    for row in np.random.default_rng(0).permutation(len(played.get("kept", ()))):
        step, action = played["kept"][row], played["action"][row]
        is_changed = not np.array_equal(action, step.own)
        kind = is_changed, is_changed and played["key"][row], action.ndim or int(action)
        kinds[kind][fingerprint((step.observation, step.mask))] = step
    in_turn = zip_longest(*(kind.values() for kind in kinds.values()))
    return KeptSteps(list(islice((step for turn in in_turn for step in turn if step), MAX_KEPT)))
