"""Memories are cleared, modules are left alone, and an output is read as its owner reads it."""

import functools
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from onnx import numpy_helper

import causaltraj as ct
from tests.test_agents_on_disk import FLOAT, RAMP, Ramp, acted, column, model, node  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
TOTALS = np.cumsum(RAMP).tolist()
BUTTONS = partial(Ramp, gym.spaces.MultiBinary(2))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


class Summing:
    total = 9.0

    def reset(self):
        self.total = 0.0

    def select_action(self, observation):
        self.total = self.total + observation
        return self.total


@pytest.mark.parametrize(
    "hand_over",
    [lambda own: own, lambda own: own.select_action, lambda own: partial(own.select_action)],
)
def test_a_memory_is_cleared_however_its_object_is_handed_over(hand_over):
    assert acted(hand_over(Summing())) == TOTALS


def test_a_function_around_an_object_with_a_memory_must_say_what_clears_it():
    summing = Summing()

    def act(observation):
        return summing.select_action(observation)

    with pytest.raises(ct.InputError, match=r"Summing, whose reset\(\) nothing would call"):
        acted(act)
    act.reset = summing.reset
    assert acted(act) == TOTALS


def test_no_memory_is_carried_into_the_next_episode_unasked():
    agents = {"all": [SimpleNamespace(own=Summing())]}
    cached = functools.cache(lambda: Summing())
    totals = [0.0]

    def summing(observation):
        totals[0] += observation
        return totals[0]

    for policy in (
        lambda o: agents["all"][0].own.select_action(o),
        lambda o: cached().select_action(o),
        summing,
    ):
        with pytest.raises(ct.InputError, match="a `reset` attribute"):
            acted(policy)
    summing.reset = None
    assert ct.collect(Ramp, summing, episodes=2, abstraction="exact", progress=False)
    named_otherwise = {"reset_state": Summing.reset, "__call__": Summing.select_action}
    assert acted(type("Agent", (), named_otherwise)()) == TOTALS


@pytest.mark.sb3
def test_an_agents_own_train_is_not_called_and_a_hidden_dropout_is_named(torch):
    class Learner(torch.nn.Sequential):
        def train(self, replay_buffer):
            replay_buffer.sample()

    assert acted(Learner(torch.nn.Dropout(0.5))) == RAMP.tolist()
    network = torch.nn.Dropout(0.5)
    with pytest.warns(ct.CausalTrajWarning, match="Dropout is in training mode"):
        ct.load_policy(lambda seen: network(torch.as_tensor(seen)))


def test_an_environment_is_not_reset_for_the_sake_of_its_method():
    class Taught(Ramp):
        def reset(self, *, seed=None, options=None):
            assert self is not teacher
            return super().reset(seed=seed)

        def advice(self, observation):
            return observation

    teacher = Taught()
    assert acted(teacher.advice, Taught) == RAMP.tolist()


def test_a_reset_that_needs_arguments_is_refused():
    class ByLane(Summing):
        def reset(self, lanes):
            pass

    with pytest.raises(ct.InputError, match="takes arguments"):
        acted(ByLane())


@pytest.mark.sb3
@pytest.mark.parametrize(
    "form", ["module", "no reset", "method", "file", "file, no reset", "script"]
)
def test_a_module_remembers_for_one_episode_and_is_left_as_it_was(torch, form, tmp_path):
    class Unreset(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.noise = torch.nn.Dropout(0.5)
            self.register_buffer("total", torch.zeros(1, 1))

        def forward(self, batch):
            self.total.add_(self.noise(batch))
            return self.total

        @torch.jit.export
        def decide(self, batch):
            return self.forward(batch)

    class Remembering(Unreset):
        @torch.jit.export
        def reset(self):
            self.total.zero_()

    module = Unreset() if "no reset" in form else Remembering()
    before = 0 if "no reset" in form else 5
    module.total += before
    policy = module.decide if form == "method" else module
    if form.startswith("file"):
        torch.jit.script(module).save(policy := tmp_path / "agent.pt")
    if form == "script":
        policy = torch.jit.script(module).decide
    assert acted(policy) == TOTALS
    assert module.noise.training and module.total.item() == before


@pytest.mark.sb3
def test_a_memory_that_is_first_written_late_is_each_episodes_own(torch):
    class Latch(torch.nn.Module):
        has_seen = False

        def forward(self, batch):
            before = self.has_seen
            self.has_seen = before or bool((batch > 0).any())
            return batch + before

    assert acted(Latch()) == (RAMP + np.array([0, 0, 1])).tolist()


@pytest.mark.sb3
def test_a_module_with_act_batch_plays_in_evaluation_mode(torch):
    class Batching(torch.nn.Dropout):
        def act_batch(self, observations, *, rngs, memories):
            return self(torch.as_tensor(np.array(observations)))

    module = Batching(0.5)
    assert acted(module) == RAMP.tolist()
    assert module.training


@pytest.mark.sb3
def test_a_module_that_mixes_the_rows_of_a_batch_gets_one_at_a_time(torch):
    class Sharing(torch.nn.Module):
        def forward(self, batch):
            return 2 * batch * batch.softmax(0)

    assert acted(Sharing()) == (2 * RAMP).tolist()


def module_of(torch, forward, **buffers):
    module = type("Actor", (torch.nn.Module,), {"forward": lambda self, batch: forward(batch)})()
    for name, value in buffers.items():
        module.register_buffer(name, torch.tensor(value))
    return module


@pytest.mark.sb3
def test_a_modules_output_is_read_as_it_shows_or_as_its_owner_says(torch, tmp_path):
    squashed = (2 * np.tanh(RAMP)).tolist()
    for forward, buffers, kind in [
        (lambda x: (x, 0 * x), {"action_scale": 2.0}, "tanh_mean"),
        (lambda x: (x, 0 * x), {"log_std": 0.0}, "tanh_mean"),
        (lambda x: torch.cat([x, 0 * x], 1), {}, "tanh_mean"),
        (torch.no_grad()(lambda x: x.tanh().clamp(-1, 1)), {}, "squashed"),
        (lambda x: {"log_std": 0 * x, "mean": x}, {}, "tanh_mean"),
        (lambda x: x.tanh().reshape(-1, 1), {}, "squashed"),
    ]:
        module = module_of(torch, forward, **buffers)
        with pytest.raises(ct.InputError, match=r"tanh.*kind="):
            acted(module)
        assert acted(ct.load_policy(module, kind=kind)) == squashed
    torch.jit.trace(module, torch.zeros(1, 1)).save(tmp_path / "agent.pt")
    assert acted(f"{tmp_path}/agent.pt=squashed") == squashed
    loaded = ct.load_policy(tmp_path / "agent.pt", kind="squashed")
    ct.debug(Ramp, loaded, budget=1000, progress=False).export(tmp_path / "patch.py")
    assert "'policy': 'agent.pt=squashed'" in (tmp_path / "patch.py").read_text()

    shows = torch.distributions
    squashing = [shows.TanhTransform(), shows.AffineTransform(0, 2)]
    for forward in [
        lambda x: (2 * x.tanh(), 0 * x),
        lambda x: shows.TransformedDistribution(shows.Normal(x, 1), squashing),
    ]:
        assert acted(module_of(torch, forward, log_std=0.0)) == squashed
    with_value = module_of(torch, lambda x: (x, 0 * x), log_std=0.0, value_head=0.0)
    assert acted(with_value) == RAMP.tolist()


@pytest.mark.sb3
def test_buttons_are_pressed_by_logits_or_probabilities_as_the_module_shows(torch):
    line = torch.nn.Linear(1, 2, bias=False).requires_grad_(False)
    line.weight[:, 0] = torch.tensor([0.5, -0.5])
    pressed = [0, 1, 1, 0, 1, 0]
    shows = torch.distributions
    for forward in [
        line,
        lambda x: line(x).sigmoid(),
        lambda x: shows.Independent(shows.Bernoulli(logits=line(x)), 1),
    ]:
        assert acted(module_of(torch, forward), BUTTONS) == pressed
    hidden = module_of(torch, lambda x: 1 / (1 + line(-x).detach().exp()))
    with pytest.raises(ct.InputError, match="logits and probs"):
        acted(hidden, BUTTONS)
    assert acted(ct.load_policy(hidden, kind="probs"), BUTTONS) == pressed


def constant(name, *numbers):
    return node("Constant", [], [name], value=numpy_helper.from_array(np.int64(numbers)))


@pytest.mark.parametrize(
    ("nodes", "rows"),
    [
        ([constant("one", 1, 1), node("Reshape", ["x", "one"], ["y"])], "n"),
        ([constant("row", 1, -1), node("Reshape", ["x", "row"], ["y"])], "n"),
        ([node("Softmax", ["x"], ["share"], axis=0), node("Mul", ["x", "share"], ["y"])], "n"),
        ([node("Identity", ["x"], ["y"])], 5),
        ([constant("four", 4, 1), node("Reshape", ["x", "four"], ["y"])], "n"),
        (
            [node("Constant", [], ["top"], value_float=2.0), node("Clip", ["x", "", "top"], ["y"])],
            1,
        ),
    ],
)
def test_a_graph_acts_as_on_one_observation_whatever_batch_it_holds(model, nodes, rows):  # noqa: F811
    path = model(nodes, [("x", FLOAT, [rows, 1])], [("y", FLOAT, [rows, 1])])
    assert acted(path) == RAMP.tolist()


@pytest.mark.parametrize(
    "other",
    [node("Neg", ["x"], ["log_std"]), node("Tanh", ["x"], ["sample"]), node("Exp", ["x"], ["7"])],
)
def test_a_graphs_mean_beside_a_spread_or_a_tanh_must_be_told_its_kind(model, other):  # noqa: F811
    outputs = [column("mean"), column(other.output[0])]
    path = model([node("Identity", ["x"], ["mean"]), other], [column("x")], outputs) + ":mean"
    with pytest.raises(ct.InputError, match="tanh_mean"):
        acted(path)
    assert acted(path + "=tanh_mean") == (2 * np.tanh(RAMP)).tolist()
    assert acted(path + "=mean") == RAMP.tolist()


def test_by_hand_a_network_acts_as_in_a_verb_or_asks_for_the_bounds(model):  # noqa: F811
    nodes = [node("Tanh", ["x"], ["by_hand"])]
    spec = model(nodes, [column("x")], [column("by_hand")]) + ":=squashed"
    wanted = pytest.approx(2 * np.tanh(RAMP[:1]))
    with pytest.raises(ct.InputError, match="action_space="):
        ct.load_policy(spec)(RAMP[:1])
    assert ct.load_policy(spec, action_space=Ramp().action_space)(RAMP[:1]) == wanted
    acted(spec)
    assert ct.load_policy(spec)(RAMP[:1]) == wanted
    acted(spec, partial(Ramp, gym.spaces.Box(0, 1, (1,))))
    with pytest.raises(ct.InputError, match="action_space="):
        ct.load_policy(spec)(RAMP[:1])
