"""Archives with the RL Zoo's settings beside them."""

from collections import OrderedDict

import gymnasium as gym
import numpy as np
import pytest
import yaml

import causaltraj as ct
from causaltraj.policies.zoo_settings import settings_beside
from causaltraj.simulators.frames import render_states

TASK = "Pendulum-v1"
TIME = "sb3_contrib.common.wrappers.TimeFeatureWrapper"
SKIP = {"rl_zoo3.wrappers.FrameSkip": {"skip": 2}}
BRIEF = {"episodes": 2, "max_steps": 6, "abstraction": "round:1", "progress": False}
needs_sb3 = pytest.mark.sb3


def write(path, **settings):
    """As the Zoo does, with a tag for the OrderedDict."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.dump(OrderedDict(settings)))


@pytest.mark.parametrize(
    ("archive", "folder"),
    [
        ("Task-v1.zip", "Task-v1"),
        ("best_model.zip", "Task-v1"),
        ("rl_model_500_steps.zip", "Task-v1"),
        ("ppo-Task-v1.zip", "."),
    ],
)
def test_settings_are_found_in_each_layout(tmp_path, archive, folder):
    write(tmp_path / folder / "config.yml", env_wrapper=[SKIP, TIME], env_kwargs="dict(a=1)")
    write(tmp_path / folder / "args.yml", env_kwargs={"b": (2, 3)})
    write(tmp_path / folder / "env_kwargs.yml", c=4, render_mode="human")
    found = settings_beside(tmp_path / archive)
    assert list(map(str, found.wrappers)) == ["FrameSkip(skip=2)", "TimeFeatureWrapper"]
    assert found.env_kwargs == {"a": 1, "b": (2, 3), "c": 4}


def test_quoted_numbers_are_read_and_an_empty_file_is_refused(tmp_path):
    config = tmp_path / "a" / "config.yml"
    write(config, env_wrapper={"utils.FrameSkip": {"skip": "2"}}, frame_stack="3", normalize="true")
    found = settings_beside(tmp_path / "a.zip")
    assert [wrapper.kwargs for wrapper in found.wrappers] == [{"skip": 2}, {"n_stack": 3}]
    assert found.scales_observations
    config.write_text("")
    with pytest.raises(ct.InputError, match="it is empty"):
        settings_beside(tmp_path / "a.zip")


def test_settings_of_others_are_not_taken(tmp_path):
    write(tmp_path / "Other-v1" / "config.yml", env_wrapper=TIME)
    write(tmp_path / ".circleci" / "config.yml", version=2)
    (tmp_path / "Other-v1.zip").touch()
    assert settings_beside(tmp_path / "Task-v1.zip") is None


def test_settings_run_no_code(tmp_path):
    mark = tmp_path / "mark"
    config = tmp_path / "config.yml"
    call = f"!!python/object/apply:os.mkdir [{str(mark)!r}]"
    config.write_text(f"policy_kwargs: {call}\nframe_stack: 3")
    assert settings_beside(tmp_path / "a.zip").wrappers[0].kwargs == {"n_stack": 3}
    for text in (
        f"env_kwargs: {{a: {call}}}",
        f"normalize: dict(norm_obs=__import__('os').mkdir({str(mark)!r}))",
        "env_wrapper: [unclosed",
        "frame_stack: many",
    ):
        config.write_text(text)
        with pytest.raises(ct.InputError, match=r"Cannot read.*config\.yml"):
            settings_beside(tmp_path / "a.zip")
    assert not mark.exists()


@pytest.fixture
def sb3():
    return pytest.importorskip("stable_baselines3", reason="needs the sb3 extra")


@pytest.fixture
def contrib():
    return pytest.importorskip("sb3_contrib", reason="needs the sb3 extra")


@pytest.fixture
def timed():
    return pytest.importorskip("sb3_contrib.common.wrappers").TimeFeatureWrapper


@pytest.fixture
def saved(sb3, tmp_path):
    """Saves a model for that environment, whose actions depend on all its inputs."""

    def save(env, name=TASK, **config):
        model = sb3.PPO("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": []})
        model.policy.action_net.weight.data *= 50
        model.save(tmp_path / f"{name}.zip")
        write(tmp_path / name / "config.yml", n_timesteps=1.0, **config)
        return model, tmp_path / f"{name}.zip"

    return save


def assert_plays_as(model, own, env, archive, **options):
    """The log has the actions and rewards of a plain loop in the environment `own`."""
    log = ct.collect(env, archive, mutation_rate=1e-12, **BRIEF | options)
    for number, steps in log.steps.groupby("episode"):
        seen, _ = own.reset(seed=int(log.episodes["seed"][number]))
        for logged, paid in zip(steps["action"], steps["reward"], strict=True):
            action, _ = model.predict(seen, deterministic=True)
            seen, reward, *_ = own.step(action)
            assert (logged, paid) == (pytest.approx(action, abs=1e-4), pytest.approx(reward, 1e-4))
    return log


class FrameSkip(gym.Wrapper):
    def step(self, action):
        first = self.env.step(action)[1]
        seen, second, *rest = self.env.step(action)
        return seen, first + second, *rest


class Mirror(gym.ObservationWrapper):
    def observation(self, observation):
        return -observation


@needs_sb3
@pytest.mark.parametrize("given", ["nothing", "outer", "inner", "factory", "other names"])
def test_each_wrapper_is_applied_once_and_in_its_place(saved, timed, given):
    def make():
        return timed(FrameSkip(gym.make(TASK, g=4.0)))

    def make_otherwise():
        twice = type("Twice", (gym.Wrapper,), {"step": FrameSkip.step})
        inner = twice(gym.make(TASK, g=4.0))
        outer, hidden = gym.Wrapper(inner), timed(inner)
        outer.reset, outer.step = hidden.reset, hidden.step
        return outer

    delayed = {"utils.wrappers.DelayedRewardWrapper": {"delay": 3}}
    model, archive = saved(make(), env_wrapper=[SKIP, delayed, TIME], env_kwargs={"g": 4.0})
    env = {"factory": make, "other names": make_otherwise}.get(given, TASK)
    wrappers = {"outer": [timed], "inner": [FrameSkip]}.get(given, [])
    words = r"Applied: FrameSkip\(skip=2\), TimeFeatureWrapper, g=4.0" * (given == "nothing")
    with pytest.warns(ct.CausalTrajWarning, match=f"{words}.*training: DelayedReward"):
        assert_plays_as(model, make(), env, archive, wrappers=wrappers)


@needs_sb3
def test_what_cannot_be_applied_is_refused_by_name(saved, timed):
    own = timed(Mirror(FrameSkip(gym.make(TASK))))
    model, archive = saved(own, env_wrapper=[SKIP, "lab.views.Mirror", TIME])
    with pytest.raises(ct.InputError, match=r"--wrapper lab\.views:Mirror"):
        ct.collect(TASK, archive, **BRIEF)
    with pytest.raises(ct.InputError, match=r"FrameSkip\(skip=2\) cannot be put"):
        ct.collect(lambda: Mirror(gym.make(TASK)), archive, **BRIEF)
    assert_plays_as(model, own, TASK, archive, wrappers=[Mirror])
    _, archive = saved(TASK, env_wrapper="lab.FrameSkip")
    with pytest.raises(ct.InputError, match="not one that we know"):
        ct.collect(TASK, archive, **BRIEF)
    _, archive = saved(TASK, env_kwargs={"g": 4.0})
    with pytest.raises(ct.InputError, match=r"'g': 4\.0.*your function"):
        ct.collect(lambda: gym.make(TASK), archive, **BRIEF)


@needs_sb3
def test_arguments_reach_a_class_and_yield_to_the_users(saved):
    model, archive = saved(TASK, env_kwargs={"g": 4.0})
    pendulum = type(gym.make(TASK).unwrapped)
    assert_plays_as(model, pendulum(g=4.0), pendulum, archive)
    assert_plays_as(model, pendulum(g=7.0), TASK, archive, env_kwargs={"g": 7.0})
    with pytest.warns(ct.CausalTrajWarning, match=r"Left to your own code.*'g': 4.0"):
        assert_plays_as(model, pendulum(g=4.0), lambda: pendulum(g=4.0), archive)


@needs_sb3
def test_a_vector_simulator_must_have_its_wrappers(saved, timed):
    _, archive = saved(timed(gym.make("CartPole-v1")), env_wrapper=TIME)
    with pytest.raises(ct.InputError, match="TimeFeatureWrapper cannot be put"):
        ct.evaluate(lambda: gym.make_vec("CartPole-v1", 4), archive)


class SmoothedWithHistory(gym.Wrapper):
    observation_space = gym.spaces.Box(-8, 8, (8,))

    def reset(self, **options):
        self.seen, _ = self.env.reset(**options)
        self.action = self.smoothed = np.zeros(1, np.float32)
        return np.r_[0, 0, 0, self.seen, 0, 0], {}

    def step(self, action):
        self.smoothed = 0.75 * self.smoothed + 0.25 * action
        seen, *rest = self.env.step(self.smoothed)
        shown = np.r_[self.seen, seen, self.action, action]
        self.seen, self.action = seen, action
        return shown, *rest


@needs_sb3
def test_a_history_of_smoothed_actions(saved):
    smoothing = {"utils.wrappers.ActionSmoothingWrapper": {"smoothing_coef": 0.75}}
    own = SmoothedWithHistory(gym.make(TASK))
    model, archive = saved(own, env_wrapper=[smoothing, "rl_zoo3.wrappers.HistoryWrapper"])
    assert_plays_as(model, own, TASK, archive)


@needs_sb3
def test_a_task_without_velocities(saved):
    own = gym.wrappers.TransformObservation(gym.make(TASK), lambda seen: seen * [1, 1, 0], None)
    model, archive = saved(own, name="PendulumNoVel-v1")
    assert_plays_as(model, own, TASK, archive)


@needs_sb3
def test_success_ends_an_episode_and_is_not_paid_for(saved):
    def make():
        env = gym.make(TASK)
        env.step = lambda _: (np.zeros(3, np.float32), -1.0, False, False, {"is_success": True})
        return env

    ending = {"utils.wrappers.DoneOnSuccessWrapper": {"reward_offset": 1.0, "n_successes": 3}}
    _, archive = saved(TASK, env_wrapper=ending)
    assert ct.collect(make, archive, **BRIEF).steps["reward"].tolist() == [-1] * 6


@needs_sb3
def test_frames_are_stacked_also_where_the_bounds_have_changed(saved):
    own = gym.wrappers.FrameStackObservation(gym.make(TASK), 2, padding_type="zero")
    own = gym.wrappers.TransformObservation(own, np.ravel, gym.spaces.Box(-99, 99, (6,)))
    model, archive = saved(own, frame_stack=2)
    assert_plays_as(model, own, TASK, archive)


@needs_sb3
def test_the_settings_tell_whether_statistics_are_needed(sb3, saved, tmp_path):
    statistics = sb3.common.vec_env.VecNormalize(sb3.common.env_util.make_vec_env(TASK))
    statistics.obs_rms.mean[:] = 1
    model, archive = saved(TASK, normalize="dict(norm_obs=True, norm_reward=False)")
    with pytest.raises(ct.InputError, match="no statistics lie beside it"):
        ct.load_policy(archive)
    saved(TASK, normalize="{'norm_obs': False, 'norm_reward': True}")
    assert_plays_as(model, gym.make(TASK), TASK, archive)
    saved(TASK, normalize=True)
    statistics.save(tmp_path / f"{TASK}_vecnormalize.pkl")
    own = gym.wrappers.TransformObservation(gym.make(TASK), lambda seen: seen - 1, None)
    assert_plays_as(model, own, TASK, archive)

    off_policy = sb3.TD3("MlpPolicy", TASK, seed=0, policy_kwargs={"net_arch": []}).learn(2)
    saved(TASK)
    off_policy.save(archive)
    assert_plays_as(off_policy, gym.make(TASK), TASK, archive)


@needs_sb3
def test_other_policies_play_with_their_own_wrappers_or_are_refused(saved):
    _, plain = saved(TASK, name="plain")
    _, skipping = saved(TASK, name="skipping", env_wrapper=SKIP)
    _, light = saved(TASK, name="light", env_kwargs={"g": 4.0})
    options = {"episodes": 4, "tolerance": 1e4, "env_seed": 1, "progress": False}
    alone = ct.evaluate(TASK, skipping, episodes=2, env_seed=1, progress=False)
    both = ct.evaluate(TASK, plain, baseline=skipping, **options)
    assert both.performance("baseline").mean_return == alone.performance().mean_return
    assert both.performance().mean_return != alone.performance().mean_return
    _, timed = saved(
        pytest.importorskip(TIME.rpartition(".")[0]).TimeFeatureWrapper(gym.make(TASK)),
        name="timed",
        env_wrapper=TIME,
    )
    spinning = ct.evaluate(
        TASK, lambda _: [2.0], baseline=timed, tolerance=0, max_steps=2, progress=False
    )
    assert spinning.verdict == "worse" and not spinning.details.losses
    for baseline, limit in ((light, None), (skipping, 5)):
        with pytest.raises(ct.InputError, match="do not compare"):
            ct.evaluate(TASK, plain, baseline=baseline, max_steps=limit, **options)
    for policy, default in ((plain, skipping), (skipping, plain), (plain, light)):
        with pytest.raises(ct.InputError, match="trained alike"):
            ct.collect(TASK, policy, default_action=default, **BRIEF)
    assert ct.collect(TASK, skipping, default_action=skipping, **BRIEF)


@needs_sb3
@pytest.mark.slow
def test_logs_resume_replay_and_travel(saved, timed, tmp_path):
    own = timed(FrameSkip(gym.make(TASK, g=4.0)))
    model, archive = saved(own, env_wrapper=[SKIP, TIME], env_kwargs={"g": 4.0})
    out = tmp_path / "log"
    assert_plays_as(model, own, TASK, archive, out=out)
    log = assert_plays_as(model, own, TASK, archive, out=out, episodes=110, workers=2)
    assert ct.prune(log, TASK, archive, methods=["frequency"], eval_episodes=2, progress=False)
    pruned = ct.PrunedPolicy(archive, ct.rank(log, method="random"), states_fraction=1)
    assert ct.evaluate(TASK, pruned, episodes=2, max_steps=6, progress=False)

    late = log.steps["state"].iloc[[5]].tolist()
    by_hand = ct.collect(
        TASK,
        model,
        wrappers=[FrameSkip, timed],
        env_kwargs={"g": 4.0},
        mutation_rate=1e-12,
        **BRIEF | {"episodes": 110},
    )
    frame = render_states(by_hand, late, TASK, [FrameSkip, timed])[late[0]]
    assert np.array_equal(render_states(log, late, TASK, [])[late[0]], frame)

    write(tmp_path / TASK / "config.yml", env_wrapper=TIME, env_kwargs={"g": 4.0})
    assert not render_states(log, late, TASK, [])
    with pytest.raises(ct.InputError, match="other settings"):
        assert_plays_as(model, own, TASK, archive, out=out, episodes=120)


@needs_sb3
def test_a_linear_ars_archive_from_before_sb3_contrib_1_7(contrib, tmp_path):
    model = contrib.ARS("LinearPolicy", TASK, seed=0, zero_policy=False)
    weights = {"action_net.weight": model.policy.action_net[0].weight.data}
    model.get_parameters = lambda: {"policy": weights}
    model.save(tmp_path / "old.zip", exclude=["get_parameters"])
    assert_plays_as(model, gym.make(TASK), TASK, tmp_path / "old.zip")


@needs_sb3
@pytest.mark.slow
def test_atari_is_scored_by_whole_games_without_clipping(sb3, tmp_path):
    pytest.importorskip("ale_py", reason="needs the simulators extra")
    name = "SpaceInvadersNoFrameskip-v4"
    own = sb3.common.vec_env.VecFrameStack(sb3.common.env_util.make_atari_env(name), 4)
    model = sb3.PPO("CnnPolicy", own, seed=0, n_steps=2, batch_size=2)
    model.policy.action_net.bias.data[1] = 9  # It fires.
    model.save(tmp_path / "pixels.zip")
    atari = "stable_baselines3.common.atari_wrappers.AtariWrapper"
    write(tmp_path / "config.yml", env_wrapper=[atari], frame_stack=4)
    options = {"abstraction": lambda _: 0, "mutation_rate": 1e-12, "progress": False}
    log = ct.collect(name, tmp_path / "pixels.zip", episodes=1, plain_loop=True, **options)
    own.seed(int(log.episodes["seed"][0]))
    own.reset()
    while "episode" not in (info := own.step([1])[3][0]):
        pass
    assert log.steps["reward"].sum() == info["episode"]["r"] > 100
