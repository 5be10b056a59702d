"""The array engine, against slow and obvious versions of its parts."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import causaltraj as ct
from causaltraj.core.caches import LaneTables
from causaltraj.core.moments import Moment, Observations
from causaltraj.edits.edits import (
    HOLD_INPUT,
    SCALE_ACTION,
    SHIFT_ACTION,
    SHIFT_INPUT,
    Edit,
    InputEditor,
)
from causaltraj.edits.patches import Patch, Patches, PatchTable
from causaltraj.logs.observations import Place
from causaltraj.logs.streams import EpisodeSeed, Purpose, StepDraws
from causaltraj.models.rules import Condition, Rule
from causaltraj.models.trees import Forest, Split
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.memory import may_remember
from causaltraj.rollout.defaults import DefaultAction

evaluate = partial(ct.evaluate, progress=False)
THREE = ActionSpace.of(gym.spaces.Discrete(3, start=1))
PLANE = ActionSpace.of(gym.spaces.Box(-1, 1, (2,)))


def random_tree(rng, depth):
    if not depth or rng.random() < 0.2:
        return f"leaf {rng.integers(10**6)}"
    terms = tuple((int(f), rng.normal()) for f in rng.choice(4, rng.integers(1, 4), replace=False))
    return Split(terms, rng.normal(), random_tree(rng, depth - 1), random_tree(rng, depth - 1))


def walked(tree, values):
    while type(tree) is Split:
        tree = (
            tree.above if sum(w * values[f] for f, w in tree.terms) > tree.threshold else tree.below
        )
    return tree


def test_each_lane_goes_down_its_own_tree():
    rng = np.random.default_rng(0)
    trees = [random_tree(rng, 5) for _ in range(8)]
    values = rng.normal(size=(300, 4)).astype(np.float32)
    forest = Forest(trees)
    for players in (rng.integers(8, size=300), np.array([3])):
        found = [forest.nodes[leaf] for leaf in forest.leaves_at(values, players)]
        own = np.broadcast_to(players, 300)
        assert found == [walked(trees[n], row) for n, row in zip(own, values, strict=True)]
        assert [forest.nodes[n] for n in forest.leaves_at(values[:5], players[:5])] == found[:5]


def random_patch(rng, space):
    features = rng.choice(4, rng.integers(3), replace=False).tolist()
    rule = Rule(tuple(Condition(f, rng.uniform(-2, 0), rng.uniform(0, 2)) for f in features))
    if space.is_discrete:
        own, better = (rng.choice([None, 1, 2, 3]) for _ in range(2))
        return Patch("", own, better, rule)
    edit = Edit(
        rng.choice([SCALE_ACTION, SHIFT_ACTION]), f"action[{rng.integers(2)}]", rng.normal()
    )
    return Patch("", None, None, rule, edit if rng.random() < 0.8 else None)


def patched(patches, values, own, mask):
    """The action, or None where it is the reference's."""
    found = [
        patch
        for patch in patches
        if all(c.above < values[c.feature] <= c.at_most for c in patch.rule.conditions)
        and (patch.policy_action is None or patch.policy_action == own)
        and (patch.better_action is None or mask[patch.better_action - 1])
    ]
    if not found or found[-1].edit is None:
        return found[-1].better_action if found else own
    action = own.astype(float)
    for kind, target, amount, *_ in filter(None, (patch.edit for patch in found)):
        part = int(target[-2])
        action[part] = action[part] * amount if kind == SCALE_ACTION else action[part] + amount
    return action.clip(-1, 1).astype(np.float32)


@pytest.mark.parametrize("space", [THREE, PLANE])
def test_each_lane_gets_its_own_patches(space):
    rng = np.random.default_rng(1)
    players = [[random_patch(rng, space) for _ in range(count)] for count in (0, 1, 2, 4, 6)]
    table = PatchTable([Patches(own, space, space.is_discrete) for own in players])
    moment = Moment()
    moment.states = rng.normal(size=(400, 4)).astype(np.float32)
    moment.own = space.uniform(rng.random((400, len(space.low))))
    moment.masks = rng.random((400, 3)) < 0.7
    for numbers in (rng.integers(5, size=400), np.array([4])):
        decision = table(moment, numbers)
        actions = decision.amend(moment.own)
        followed = np.broadcast_to(decision.followed, 400)
        for row, number in enumerate(np.broadcast_to(numbers, 400)):
            want = patched(players[number], moment.states[row], moment.own[row], moment.masks[row])
            assert followed[row] == (want is not None)
            assert want is None or np.array_equal(actions[row], want)


def test_inputs_are_edited_by_lane_and_the_simulators_arrays_stay():
    second = Place(("x",), (1,), True)
    edit = InputEditor([[Edit(SHIFT_INPUT, "", 10, second)], [Edit(HOLD_INPUT, "", 7, second)], []])
    whole = {"x": np.arange(8.0).reshape(4, 2), "y": np.arange(4)}
    shown = edit(Observations(np.array([0, 1, 3]), whole=whole), np.array([1, 0, 2]))
    assert shown.whole["x"].tolist() == [[0, 7], [2, 13], [4, 5], [6, 7]]
    assert whole["x"].ravel().tolist() == list(range(8))


def test_a_step_has_the_same_draws_whichever_were_read_before():
    seed = EpisodeSeed(3, Purpose.LOG, 5)
    plain = seed.step_rng(0, 1).random((300, 3))
    draws = StepDraws(2, 1)
    draws.start(1, seed)
    for step in (2, 3, 65, 66, 67, 200, 264, 299):
        assert np.array_equal(draws.at(np.array([1]), np.array([step]))[0], plain[step])


def test_lane_tables_are_a_dict_for_each_episode():
    rng = np.random.default_rng(2)
    tables, plain, steps = LaneTables(), [{} for _ in range(6)], np.zeros(6, int)
    for _ in range(900):
        lanes = np.sort(rng.choice(6, rng.integers(1, 7), replace=False))
        keys = rng.integers(300, size=len(lanes)).astype(str).astype(object)
        values = rng.random(len(lanes))
        plain = [own if step else {} for own, step in zip(plain, steps, strict=True)]
        wanted = list(map(dict.setdefault, [plain[lane] for lane in lanes], keys, values))
        assert tables.setdefault(lanes, steps[lanes], keys, values).tolist() == wanted
        steps[lanes] = (steps[lanes] + 1) * (rng.random(len(lanes)) > 0.005)


def test_default_actions_are_uniform_among_each_lanes_legal_ones():
    masks = np.tile([[True, False, True], [False, True, False]], (3000, 1))
    draws = np.random.default_rng(0).random((6000, 3))
    actions = DefaultAction(THREE, "random", True).draw(draws, None, masks)
    assert set(actions[1::2]) == {2} and set(actions[::2]) == {1, 3}
    assert (actions[::2] == 1).mean() == pytest.approx(0.5, abs=0.03)


def lean(observation):
    return int(observation[2] + 0.02 * observation[3] > 0)


@pytest.mark.slow
def test_copies_side_by_side_log_what_one_copy_does():
    options = {
        "episodes": 20,
        "abstraction": "bins:2",
        "features": "observation",
        "progress": False,
    }
    many = ct.collect("CartPole-v1", lean, mutation_rate=0.02, max_copies=3, **options)
    one = ct.collect("CartPole-v1", lean, mutation_rate=0.02, max_copies=1, **options)
    lengths = many.steps.groupby("episode").size()
    assert lengths.min() < 64 and lengths.max() > 128
    first = many.steps[many.steps["step"] == 0]
    starts = [gym.make("CartPole-v1").reset(seed=int(seed))[0] for seed in many.episodes["seed"]]
    assert np.array_equal(np.stack(first["features"]), starts)
    assert many.steps.astype(str).equals(one.steps.astype(str))


class Recall(gym.Env):
    """Shows a cue at the first step, and pays for it at the last. Most cues are 0."""

    observation_space = gym.spaces.Box(0, 30, (2,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, chance=0.5, length=3):
        self.chance, self.length = chance, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.random() < self.chance)
        self.time = 0
        return np.float32([self.cue, 0]), {}

    def step(self, action):
        self.time += 1
        is_last = self.time == self.length
        return np.float32([0, self.time]), is_last * (action == self.cue), is_last, False, {}


def by_closure():
    cue = 0

    def act(seen):
        nonlocal cue
        cue = cue if seen[1] else int(seen[0])
        return cue

    return act


def by_list():
    cues = []

    def note(cue):
        cues.append(cue)

    return lambda seen: cues[-1] if seen[1] else note(int(seen[0])) or 0


class ByAttribute:
    def act(self, seen):
        if not seen[1]:
            self.cue = int(seen[0])
        return self.cue


@pytest.mark.slow
@pytest.mark.parametrize("make", [by_closure, by_list, lambda: ByAttribute().act])
def test_a_function_that_clears_its_own_memory_plays_one_episode_at_a_time(make):
    """The cue is too rare for the probe to meet."""
    found = evaluate(partial(Recall, 0.05), make(), episodes=200)
    assert found.performance().mean_return == 1
    duel = evaluate(partial(Recall, 0.05), lambda seen: 0, baseline=make(), episodes=200)
    assert duel.to_frame().set_index(["policy", "measure"])["value"]["baseline", "return"] == 1


def smoothing(noise=0.0):
    """Its memory lies in a call that no reading of its code would see."""
    last, rng = np.zeros(2), np.random.default_rng(0)

    def act(seen):
        action = int(last[0] > 0) if seen[1] else 0
        np.add(seen, last * (seen[1] > 0), out=last)
        return action if rng.random() >= noise else 1 - action

    return act


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("side", ["policy", pytest.param("baseline", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_memory_that_only_shows_in_the_actions_is_kept_apart(side, is_vector, noise):
    env = partial(Recall, 0.5, 12)
    env = gym.vector.SyncVectorEnv([env] * 4) if is_vector else env
    sides = {"policy": lambda seen: 0, "baseline": lambda seen: 0, side: smoothing(noise)}
    assert not may_remember(sides[side])
    found = evaluate(env, **sides, episodes=40, tolerance=1).to_frame()
    assert found.set_index(["policy", "measure"])["value"][side, "return"] > 0.85


def test_a_random_function_still_plays_every_lane():
    rng = np.random.default_rng(0)
    found = evaluate(gym.make_vec("CartPole-v1", 16), lambda seen: rng.integers(2), episodes=32)
    assert "One lane" not in " ".join(found.notes)


def test_one_memory_cannot_serve_the_policy_and_the_default():
    act = by_closure()
    with pytest.raises(ct.InputError, match="one object"):
        ct.collect(Recall, act, default_action=act)


def test_code_that_a_function_never_calls_does_not_count_as_memory():
    class Learner(ByAttribute):
        def greedy(self, seen):
            return 0

    learner = Learner()
    assert not any(map(may_remember, (learner.greedy, lambda seen: learner.greedy(seen), lean)))
    assert all(map(may_remember, (learner.act, lambda seen: learner.act(seen), partial(by_list()))))


def test_a_function_that_reads_the_newest_environment_has_only_that_one():
    made = []

    def make():
        made.append(gym.make("CartPole-v1"))
        return made[-1]

    peeking = evaluate(make, lambda _: lean(made[-1].unwrapped.state), episodes=40)
    plain = evaluate("CartPole-v1", lean, episodes=40)
    assert peeking.to_frame().equals(plain.to_frame())


def test_an_error_names_the_episode_that_raised_among_many():
    bad = EpisodeSeed(0, Purpose.EVALUATION, 17).reset_seed()

    class Brittle(Recall):
        def step(self, action):
            if self.np_random_seed == bad and self.time == 1:
                raise ZeroDivisionError
            return super().step(action)

    with pytest.raises(
        ct.EpisodeError, match=rf"in evaluation episode \d+ \(reset seed {bad}\), step 1:"
    ):
        evaluate(Brittle, lambda seen: 0, episodes=100)


def test_a_pure_default_policy_is_not_asked_while_the_policy_plays_alone():
    def never(seen):
        return 0

    never.pure = True
    found = evaluate(partial(Recall, 0), lambda seen: 0, default_action=never, episodes=40)
    assert found.performance().mean_return == 1
