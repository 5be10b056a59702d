"""Brief runs on real Box2D, MuJoCo and Atari environments."""

import re

import gymnasium as gym
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import causaltraj as ct
from causaltraj.tasks.names import observation_names

for module in ("Box2D", "mujoco", "ale_py", "cv2"):
    pytest.importorskip(module, reason="needs the simulators extra")

pytestmark = pytest.mark.simulators
BRIEF = {"methods": ["auto", "frequency"], "eval_episodes": 3, "progress": False}


def test_box2d(tmp_path):
    from gymnasium.envs.box2d.lunar_lander import heuristic

    env = gym.make("LunarLander-v3")
    study = ct.run(
        "LunarLander-v3", lambda o: heuristic(env, o), out=tmp_path, episodes=40, **BRIEF
    )
    assert any(re.search("altitude|velocity", state) for state in study.ranking.states)
    assert study.gate.to_frame()["mean_return"].max() > 100
    assert "![state]" in (tmp_path / "report.md").read_text()


def test_mujoco(tmp_path):
    study = ct.run(
        "Hopper-v5", lambda o: np.clip(-o[2:5], -1, 1), out=tmp_path, episodes=30, **BRIEF
    )
    names = study.log.settings["rules"]["names"]
    assert names[:3] == ["height", "torso_angle", "thigh_angle"] and len(names) == 11
    assert "\N{PLUS-MINUS SIGN}" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    "name",
    [
        *("Ant-v5", "HalfCheetah-v5", "Humanoid-v5", "HumanoidStandup-v5", "InvertedPendulum-v5"),
        *("InvertedDoublePendulum-v5", "Pusher-v5", "Reacher-v5", "Swimmer-v5", "Walker2d-v5"),
        *("BipedalWalker-v3", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
    ],
)
def test_known_tasks_name_every_number(name):
    env = gym.make(name)
    assert (len(set(observation_names(env))),) == env.observation_space.shape


def pong():
    env = gym.make("ale_py:ALE/Pong-v5", frameskip=1, repeat_action_probability=0)
    return gym.wrappers.FrameStackObservation(gym.wrappers.AtariPreprocessing(env), 4)


def pixel_agent(path):
    """Q-values that are linear in the pixels."""
    weights = np.random.default_rng(0).normal(0, 1e-3, (4 * 84 * 84, 6)).astype(np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("Flatten", ["obs"], ["x"]),
            helper.make_node("MatMul", ["x", "w"], ["logits"]),
        ],
        "pixels",
        [helper.make_tensor_value_info("obs", TensorProto.FLOAT, ["batch", 4, 84, 84])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 6])],
        [numpy_helper.from_array(weights, "w")],
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )
    return path


def test_atari(tmp_path):
    agent, out = pixel_agent(tmp_path / "agent.onnx"), tmp_path / "study"
    study = ct.run(pong, agent, out=out, episodes=6, max_steps=150, **BRIEF | {"methods": ["auto"]})
    assert study.log.settings["rules"]["source"] == "outputs"
    assert "![state]" in (out / "report.md").read_text()
    stored = sum(path.stat().st_size for path in (out / "log").rglob("*.parquet"))
    assert stored < 1000 * len(study.log.steps)


def test_atari_keeps_its_own_time_limit_and_offers_its_ram():
    options = {"env_kwargs": {"frameskip": 1, "max_num_frames_per_episode": 1500}}
    log = ct.collect("ALE/Pong-v5", lambda _: 0, episodes=1, **options)
    assert len(log.steps) > 1400 and not log.episodes["cut_short"].any()
    assert log.settings["rules"]["source"] == "ram"


@pytest.mark.parametrize(
    ("env", "policy", "start"),
    [
        ("Hopper-v5", lambda o: np.clip(-o[2:5], -1, 1), "a snapshot"),
        ("ALE/Pong-v5", lambda _: 2, "a replay"),  # Its snapshots lose the sticky action.
        ("LunarLander-v3", lambda o: 2 * int(o[3] < -0.2), "a replay"),
    ],
)
def test_explain_forks_real_simulators(env, policy, start):
    found = ct.explain(env, policy, episode_seed=0, max_steps=12, budget=2500, progress=False)
    assert f"started from {start}" in str(found.notes) and found.to_frame()["effect"].notna().any()


def test_workers_know_ales_games():
    def make():
        return gym.make("ALE/Pong-v5", obs_type="ram")

    assert ct.collect(make, lambda _: 0, episodes=2, max_steps=5, workers=2).n_episodes == 2


@pytest.mark.parametrize(
    ("env", "policy", "ending"),
    [
        ("LunarLander-v3", lambda o: 0, "crashed"),
        ("BipedalWalker-v3", lambda o: [0, 0, 0, 0], "fell"),
        ("Hopper-v5", lambda o: [0, 0, 0], "fell"),
    ],
)
def test_an_agent_that_does_nothing_fails_by_name(env, policy, ending):
    values = ct.evaluate(env, policy, episodes=4).to_frame().set_index("measure")["value"]
    assert values[ending] == values["failed"] == 1


def test_a_robot_is_said_to_fall_only_by_the_settings_that_it_was_made_with():
    def endings(env, policy, **settings):
        found = ct.evaluate(env, policy, env_kwargs=settings, max_steps=200, episodes=6)
        return found.to_frame().set_index("measure")["value"].drop("return").dropna().to_dict()

    assert set(endings("Ant-v5", lambda o: np.sin(1e3 * o[5:13]))) - {"survived"} == {
        *("failed", "jumped too high")
    }
    lying = endings("Hopper-v5", lambda o: [0, 0, 0], terminate_when_unhealthy=False)
    assert lying == {"timed out": 1}


def test_the_walker_repeats_in_a_used_copy_what_it_plays_in_a_new_one():
    log = ct.collect(
        "BipedalWalker-v3", lambda o: np.tanh(o[4:8]), episodes=4, abstraction="round:0"
    )
    assert log.settings["reproducible"]["env"]
    env = gym.make("BipedalWalker-v3")
    env.reset(seed=int(log.episodes["seed"][3]))
    last = log.steps.query("episode == 3")
    assert [env.step(action)[1] for action in last["action"]] == last["reward"].to_list()
