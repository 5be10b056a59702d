"""Each kind of agent and environment acts as its own library would have it, or is refused."""

import base64
import json
import pickle
import sys
import types
import zipfile
from functools import partial

import gymnasium as gym
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import causaltraj as ct
from tests.helpers import Counter, zero

FLOAT, INT, node = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, helper.make_node
RAMP = np.float32([-0.5, 0.25, 0.75])
TWO = gym.spaces.Discrete(2)


class Ramp(gym.Env):
    observation_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, action_space=None, info=None):
        self.action_space = action_space or gym.spaces.Box(-2, 2, (1,))
        self.info = info or {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return RAMP[:1], self.info

    def step(self, action):
        self.time += 1
        return RAMP[[self.time % 3]], float(np.sum(action)), self.time == 3, False, self.info


def acted(policy, env=Ramp, **options):
    """The policy's actions, which must be the same in every episode."""
    asked = {"episodes": 40, "mutation_rate": 0.3, "abstraction": "round:2", **options}
    steps = ct.collect(env, policy, progress=False, **asked).steps
    actions = np.array(steps["policy_action"].to_list(), float).reshape(40, -1)
    assert not np.ptp(actions, axis=0).any()
    return pytest.approx(actions[0].tolist(), abs=1e-5)


@pytest.fixture
def model(tmp_path):
    def save(nodes, inputs, outputs, **weights):
        ports = (
            [helper.make_tensor_value_info(*port) for port in side] for side in (inputs, outputs)
        )
        constants = [numpy_helper.from_array(np.float32(v), n) for n, v in weights.items()]
        graph = helper.make_graph(nodes, "agent", *ports, constants)
        whole = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
        onnx.save(whole, tmp_path / "agent.onnx")
        return str(tmp_path / "agent.onnx")

    return save


def column(name, width=1):
    return name, FLOAT, ["n", width]


@pytest.mark.parametrize(
    "names",
    [
        ("h_in", "h_out"),
        ("recurrent_in", "recurrent_out"),
        ("h0", "hn"),
        ("state_in_0", "state_out_0"),
        ("hidden", "77"),
    ],
)
def test_an_onnx_memory_starts_at_zero_in_each_episode(model, names):
    memory = [(name, FLOAT, [1, "n", 1]) for name in names]
    nodes = [
        node("Add", [names[0], "obs"], [names[1]]),
        node("ReduceMax", [names[1]], ["y"], axes=[0], keepdims=0),
    ]
    path = model(nodes, [column("obs"), memory[0]], [column("y"), memory[1]])
    assert acted(path) == np.cumsum(RAMP).tolist()
    forks = ct.collect(Ramp, path, design="branch", episodes=5, abstraction="round:2").steps
    assert np.allclose(np.hstack(forks["policy_action"]), np.cumsum(RAMP)[forks["step"]])


@pytest.mark.parametrize(
    ("info", "wanted"), [({}, [0, 1, 1]), ({"action_mask": [1, 0]}, [0, 0, 0])]
)
def test_an_onnx_mask_and_placeholders_are_filled_in(model, info, wanted):
    nodes = [
        node("MatMul", ["obs_0", "w"], ["scores"]),
        node("Softmax", ["scores"], ["shares"]),
        node("Mul", ["shares", "action_masks"], ["legal"]),
        node("ArgMax", ["legal"], ["best"], axis=1),
    ]
    inputs = [column("obs_0"), column("action_masks", 2), ("unused", FLOAT, [None])]
    path = model(nodes, inputs, [("best", INT, ["n", 1])], w=[[-1, 1]])
    assert acted(path, partial(Ramp, TWO, info)) == wanted


def test_an_input_that_cannot_be_filled_in_is_named(model):
    path = model(
        [node("Add", ["obs", "last_reward"], ["y"])],
        [column("obs"), column("last_reward")],
        [column("y")],
    )
    with pytest.raises(ct.InputError, match="'last_reward' is no memory"):
        acted(path)


def test_a_sampled_output_gives_way_to_its_twin_and_a_constant_is_no_action(model):
    nodes = [node("Identity", ["three"], ["version_number"]), node("Neg", ["obs"], ["top"])]
    nodes += [node("RandomNormalLike", ["top"], ["drawn"])]
    outputs = [("version_number", FLOAT, [1]), column("drawn"), column("top")]
    assert acted(model(nodes, [column("obs")], outputs, three=[3])) == (-RAMP).tolist()


def test_means_and_log_deviations_are_refused_until_their_scaling_is_named(model):
    path = model(
        [node("Gemm", ["obs", "w", "b"], ["y"])],
        [column("obs")],
        [column("y", 2)],
        w=[[1, 0]],
        b=[0, -2],
    )
    with pytest.raises(ct.InputError, match="log standard deviations"):
        acted(path)
    for kind, wanted in {
        "mean": RAMP,
        "unit_mean": 2 * RAMP,
        "tanh_mean": 2 * np.tanh(RAMP),
    }.items():
        assert acted(f"{path}:={kind}") == wanted.tolist()


@pytest.mark.parametrize(("limit", "factor"), [(2, 1), (1, 2)])
def test_a_tanh_that_is_clipped_to_the_bounds_is_not_stretched(model, limit, factor):
    nodes = [node("Tanh", ["obs"], ["t"]), node("Clip", ["t", "low", "high"], ["y"])]
    path = model(nodes, [column("obs")], [column("y")], low=-limit, high=limit)
    assert acted(path) == (factor * np.tanh(RAMP)).tolist()


def test_the_documented_ppo_export_with_one_action_is_not_ambiguous(model):
    nodes = [node("Neg", ["obs"], ["31"]), node("Abs", ["obs"], ["32"])]
    nodes += [node("ReduceMax", ["obs"], ["33"], axes=[1], keepdims=0)]
    outputs = [column("31"), column("32"), ("33", FLOAT, ["n"])]
    assert acted(model(nodes, [column("obs")], outputs)) == (-RAMP).tolist()


class Crowd(Ramp):
    """Shows one more thing at each step."""

    observation_space = gym.spaces.Sequence(gym.spaces.Box(-1, 1, (1,)), stack=True)

    def reset(self, **options):
        return super().reset(**options)[0][:, None], {}

    def step(self, action):
        _, *rest = super().step(action)
        return RAMP[: self.time + 1, None], *rest


def test_observations_whose_size_changes_need_only_fixed_features(model):
    nodes = [node("ReduceMean", ["things"], ["y"], axes=[1], keepdims=0)]
    path = model(nodes, [("things", FLOAT, ["n", "count", 1])], [column("y")])
    assert acted(path, Crowd) == (np.cumsum(RAMP) / [1, 2, 3]).tolist()
    with pytest.raises(ct.InputError, match="size changes"):
        ct.collect(Crowd, path, episodes=50)
    assert ct.collect(Crowd, path, episodes=50, features=len).n_episodes == 50
    assert ct.evaluate(Crowd, path, episodes=10).verdict is None


@pytest.mark.parametrize(
    ("env", "shape"), [("FrozenLake-v1", (16, 4)), ("Blackjack-v1", (32, 11, 2, 2))]
)
def test_a_q_table_takes_its_rows_best_action(env, shape, tmp_path):
    table = np.random.default_rng(0).random(shape)
    np.save(tmp_path / "q.npy", table)
    for policy in (table, tmp_path / "q.npy", table.argmax(axis=-1)):
        steps = ct.collect(env, policy, episodes=20, mutation_rate=0.2).steps
        assert [table[eval(key)].argmax() for key in steps["state"]] == steps[
            "policy_action"
        ].tolist()
    with pytest.raises(ct.InputError, match="no entry for the observation"):
        ct.collect("CartPole-v1", table, episodes=2)


@pytest.mark.parametrize("path", [r"C:\a\agent.pt", r"C:\a\agent.bin"])
def test_a_drive_letter_is_no_module(path):
    with pytest.raises(ct.InputError, match=r"agent\.") as raised:
        ct.load_policy(path)
    assert "import" not in str(raised.value)


@pytest.mark.sb3
def test_torch_networks_act_in_every_form(tmp_path):
    torch = pytest.importorskip("torch")

    class ForOne(torch.nn.Module):
        def forward(self, observation):
            return int(observation[0] > 0)

    amounts, scores = (torch.nn.Linear(1, n, bias=False) for n in (1, 2))
    amounts.weight.data[:] = -1
    scores.weight.data[:, 0] = torch.tensor([-1, 1])
    torch.jit.save(torch.jit.trace(amounts, torch.zeros(1, 1)), tmp_path / "agent.pt")
    training = torch.nn.Sequential(amounts, torch.nn.Dropout(0.5))
    for policy in (training, tmp_path / "agent.pt", lambda seen: amounts(torch.as_tensor(seen))):
        assert acted(policy) == (-RAMP).tolist() and training.training
    for policy in (scores, ForOne()):
        assert acted(policy, partial(Ramp, TWO)) == [0, 1, 1]
    torch.save(amounts.state_dict(), tmp_path / "weights.pt")
    with pytest.raises(ct.InputError, match="not the network's code"):
        ct.load_policy(tmp_path / "weights.pt")


def as_gym_pickle(make):
    """Pickled with spaces whose classes live in a module gym, which is then gone."""
    modules = {name: types.ModuleType(name) for name in ("gym", "gym.spaces", "gym.spaces.box")}
    kind = modules["gym.spaces.box"].Box = type("Box", (), {"__module__": "gym.spaces.box"})

    def old(space):
        box = kind()
        vars(box).update(low=space.low, high=space.high, dtype=space.dtype, shape=space.shape)
        return box

    with pytest.MonkeyPatch.context() as patch:
        for name, module in modules.items():
            patch.setitem(sys.modules, name, module)
        return pickle.dumps(make(old))


@pytest.mark.sb3
def test_an_archive_from_the_days_of_gym_loads_with_the_statistics_beside_it(tmp_path):
    sb3 = pytest.importorskip("stable_baselines3")
    vectors = sb3.common.vec_env
    envs = vectors.VecNormalize(vectors.DummyVecEnv([Ramp]))
    agent = sb3.PPO("MlpPolicy", envs, n_steps=16, batch_size=16, n_epochs=1, seed=0).learn(16)
    agent.save(tmp_path / "new.zip")
    wanted = [
        agent.predict(envs.normalize_obs(RAMP[[n]]), deterministic=True)[0][0] for n in range(3)
    ]
    (tmp_path / "Ramp-v0").mkdir()

    def with_old_space(old):
        envs.observation_space = old(envs.observation_space)
        return envs

    (tmp_path / "Ramp-v0" / "vecnormalize.pkl").write_bytes(as_gym_pickle(with_old_space))
    with (
        zipfile.ZipFile(tmp_path / "new.zip") as new,
        zipfile.ZipFile(tmp_path / "Ramp-v0.zip", "w") as out,
    ):
        data = json.loads(new.read("data"))
        for name in ("observation_space", "action_space"):
            content = as_gym_pickle(lambda old, name=name: old(getattr(agent, name)))
            data[name][":serialized:"] = base64.b64encode(content).decode()
        data["lr_schedule"][":serialized:"] = base64.b64encode(b"other bytecode").decode()
        for name in new.namelist():
            out.writestr(name, json.dumps(data) if name == "data" else new.read(name))
    with pytest.warns(ct.CausalTrajWarning, match="which lie beside"):
        assert acted(tmp_path / "Ramp-v0.zip") == wanted


@pytest.mark.sb3
def test_a_stack_of_normalized_dicts_keeps_its_padding_zero():
    sb3 = pytest.importorskip("stable_baselines3")
    vectors = sb3.common.vec_env

    def make():
        space = gym.spaces.Dict(level=gym.spaces.Box(-9, 9, (1,)))
        return gym.wrappers.TransformObservation(Ramp(), lambda seen: {"level": seen + 3}, space)

    envs = vectors.VecFrameStack(vectors.VecNormalize(vectors.DummyVecEnv([make])), 3)
    agent = sb3.PPO("MultiInputPolicy", envs, n_steps=16, batch_size=16, n_epochs=1, seed=0).learn(
        16
    )
    envs.venv.training = False
    seen = envs.reset()
    wanted = []
    for _ in range(3):
        wanted.append(agent.predict(seen, deterministic=True)[0].item())
        seen = envs.step(np.zeros((1, 1)))[0]
    assert acted(agent, make) == wanted


def test_a_mask_in_the_observation_is_respected():
    def make():
        space = gym.spaces.Dict(step=gym.spaces.Discrete(9), action_mask=gym.spaces.MultiBinary(3))
        return gym.wrappers.TransformObservation(
            Counter(), lambda n: {"step": n, "action_mask": np.int8([1, 1, 0])}, space
        )

    log = ct.collect(make, zero, action_mask=True, episodes=40, mutation_rate=0.5)
    assert set(log.steps["action"]) == {0, 1}


class Started(Counter):
    def reset(self, *, seed=None, options=None):
        self.bonus = (options or {}).pop("bonus", 0)
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + self.bonus, *rest


def test_reset_options_are_passed_logged_and_repeated(tmp_path):
    def own_return(log):
        curves = ct.prune(log, Started, zero, methods=["random"], eval_episodes=3)
        return curves.to_frame()["original_return"][0]

    log = ct.collect(Started, zero, reset_options={"bonus": 7}, episodes=5, out=tmp_path / "log")
    assert log.settings["reset_options"] == {"bonus": 7} and own_return(log.path) == 35
    for name, bonuses in {"same": [3, 3], "varied": [3, 4]}.items():
        with ct.Recorder(Started(length=5), tmp_path / name) as env:
            for bonus in bonuses:
                env.reset(options={"bonus": bonus})
                for _ in range(5):
                    env.step(0)
    assert own_return(tmp_path / "same") == 15
    with pytest.raises(ct.InputError, match="options to reset that changed"):
        own_return(tmp_path / "varied")


def test_a_factory_may_give_a_vector_environment():
    def steps(env):
        log = ct.collect(env, zero, episodes=5, mutation_rate=0.2, abstraction="round:0")
        return log.steps[["state", "action", "reward", "terminated"]].values.tolist()

    def doubled():
        mode = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        return gym.wrappers.vector.TransformReward(
            gym.make_vec("CartPole-v1", 1, "sync", mode), lambda r: 2 * r
        )

    plain = steps("CartPole-v1")
    assert steps(lambda: gym.make_vec("CartPole-v1", 3, "sync")) == plain
    assert steps(doubled) == [[state, action, 2, ended] for state, action, _, ended in plain]
    assert sum(ended for *_, ended in steps(lambda: gym.make_vec("CartPole-v1", 8))) == 5


def test_a_game_for_several_agents_is_refused_with_a_way_on():
    with pytest.raises(ct.InputError, match=r"several agents.*Wrap it"):
        ct.collect(lambda: types.SimpleNamespace(possible_agents=["red", "blue"]), zero)
