"""Vector simulators: every lane plays, and the figures are those of independent episodes."""

import gc
from functools import partial

import gymnasium as gym
import numpy as np
import onnx
import pytest
from gymnasium.vector import AutoresetMode
from onnx import TensorProto, helper, numpy_helper

import causaltraj as ct
from causaltraj.logs.settings import SystemOptions
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.rollout.controllers import DEFAULT_ALONE, POLICY_ALONE
from causaltraj.rollout.opening import open_rollouts
from causaltraj.rollout.system import build_system
from tests.lane_worlds import LONG, MEAN_LENGTH, MODES, SHORT, Cues, batched, flawed, follow

evaluate = partial(ct.evaluate, progress=False)


def values(found, side="policy"):
    table = found.to_frame()
    return table[table["policy"] == side].set_index("measure")["value"]


def covers(found, truth):
    own = found.performance()
    return own.return_low <= truth <= own.return_high


def last_step(observation, *_):
    return f"after {observation[1]:.0f}"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("policy", [follow, lambda seen: int(seen[0] > 0)])
def test_short_episodes_and_reset_steps_distort_nothing(mode, policy):
    found = evaluate(partial(Cues, mode=mode), policy, episodes=600, level=0.999)
    failed = values(found)["failed"]
    assert covers(found, MEAN_LENGTH) and failed == pytest.approx(0.5, abs=0.07)
    assert values(found)["return"] == pytest.approx(failed * SHORT + (1 - failed) * LONG)
    assert not found.failed_seeds and "cannot be replayed alone" in " ".join(found.notes)


@pytest.mark.parametrize("mode", MODES)
def test_an_ending_is_read_from_the_last_observation(mode):
    found = evaluate(Cues(mode=mode), follow, episodes=100, ending=last_step, failures=["after 2"])
    assert values(found)["after 2"] + values(found)["after 20"] == pytest.approx(1)


@pytest.mark.parametrize("lanes", [1, 64])
@pytest.mark.parametrize("is_declared", [True, False])
def test_a_lost_last_observation_is_not_replaced_by_the_next_start(is_declared, lanes):
    def make():
        envs = Cues(lanes, AutoresetMode.SAME_STEP, keeps_final=False)
        envs.metadata = envs.metadata if is_declared else {}
        return envs

    with pytest.raises(ct.InputError, match="may have replaced"):
        evaluate(make, follow, episodes=10, ending=last_step)


def test_a_reset_that_ignores_its_mask_is_refused():
    class ResetsAll(Cues):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)

    with pytest.raises(ct.InputError, match="changed lanes that the mask leaves out"):
        evaluate(ResetsAll(mode=AutoresetMode.DISABLED), follow, episodes=50)


@pytest.mark.slow
def test_a_simulator_is_made_once_and_closed_unless_it_is_the_users():
    made = []

    def make():
        made.append(Cues())
        return made[-1]

    first = evaluate(make, flawed, baseline=follow, budget=10_000)
    own = Cues()
    assert evaluate(own, flawed, baseline=follow, budget=10_000).to_frame().equals(first.to_frame())
    gc.collect()
    assert [envs.is_closed for envs in (*made, own)] == [True, False]


def test_every_lane_plays_by_default():
    plain = evaluate(partial(Cues, 2500), lambda seen: int(seen[0] > 0))
    assert plain.performance().episodes == 2500


def test_a_wide_simulator_buys_more_episodes_of_a_batched_policy():
    found = evaluate(partial(Cues, 320), follow, level=0.999)
    assert found.performance().episodes == 20_000 and covers(found, MEAN_LENGTH)


def test_lanes_with_tasks_of_their_own_are_drawn_at_random():
    class Terrains(Cues):
        def pay(self, actions):
            return 1.0 * (np.arange(self.num_envs) >= self.num_envs / 2)

    found = evaluate(Terrains(1000), follow, episodes=200, level=0.999)
    assert covers(found, MEAN_LENGTH / 2)


def poles(limits, vector=gym.vector.SyncVectorEnv):
    return vector([partial(gym.make, "CartPole-v1", max_episode_steps=n) for n in limits])


def test_copies_that_differ_all_play_and_like_ones_keep_their_seeds():
    mixed = evaluate(partial(poles, [2, 4]), lambda _: 0, episodes=40)
    assert values(mixed)["return"] == pytest.approx(3, abs=0.2)
    assert evaluate(partial(poles, [50, 50]), lambda _: 0, episodes=10).failed_seeds


class Doubled(gym.vector.SyncVectorEnv):
    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, 2 * rewards, *rest


def lengthened():
    envs = poles([2, 2], gym.vector.AsyncVectorEnv)
    envs.set_attr("_max_episode_steps", 4)
    return envs


@pytest.mark.parametrize(
    ("make", "wrappers"),
    [
        (partial(poles, [2, 2], Doubled), []),
        (lengthened, []),
        (partial(poles, [2, 2]), [partial(gym.wrappers.vector.ClipReward, min_reward=2)]),
    ],
)
def test_what_was_done_to_a_vector_of_like_copies_counts(make, wrappers):
    assert values(evaluate(make, lambda _: 0, episodes=4, wrappers=wrappers))["return"] == 4


def test_the_same_lane_under_the_same_seed_pairs_two_policies():
    """The draws do not depend on the actions, so a policy ties with its twin in every pair."""
    found = evaluate(Cues, follow, baseline=lambda seen: int(seen[0] > 0))
    assert found.verdict == "no worse"
    assert values(found)["return"] == values(found, "baseline")["return"]
    assert evaluate(Cues, flawed, baseline=follow, budget=10_000).verdict == "worse"


def test_an_episode_keeps_its_lane_and_seed_whatever_is_played_beside_it():
    first = EpisodeSeed(0, Purpose.SEARCH, 0)
    seeds = first.episodes(200)
    system = build_system(Cues, follow, SystemOptions()).without_states()
    with open_rollouts(system, first, None) as rollouts:
        own, random = rollouts.outcomes([POLICY_ALONE, DEFAULT_ALONE], seeds)
        (later,) = rollouts.outcomes([POLICY_ALONE], seeds[:100:-1])
    assert len(set(own.steps)) == 2 and list(own.steps) == list(random.steps)
    assert list(later.steps) == list(own.steps[:100:-1])


class Weather(Cues):
    def draw_lengths(self, count):
        return np.full(count, self.np_random.choice([SHORT, LONG]))


def test_lanes_that_share_their_luck_are_not_counted_as_many_episodes():
    found = evaluate(Weather, follow, episodes=60, level=0.999)
    assert covers(found, MEAN_LENGTH) and 0.25 < values(found)["failed"] < 0.75
    assert "would not be independent" in " ".join(found.notes)


def test_a_shared_draw_is_found_also_where_it_cancels_over_random_actions():
    class Motor(Cues):
        def reset(self, **options):
            start = super().reset(**options)
            self.strength = self.np_random.uniform(0.8, 1.2)
            return start

        def pay(self, actions):
            return (2 * actions - 1) * self.strength

        def draw_lengths(self, count):
            return np.full(count, 3)

    assert "would not be independent" in " ".join(evaluate(Motor, follow, episodes=5).notes)


def test_a_simulator_that_seeds_itself_alike_at_every_reset_is_refused():
    class Reseeded(Cues):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=42)

    with pytest.raises(ct.InputError, match="not from a constant"):
        evaluate(Reseeded, follow)


def test_a_simulator_that_changes_with_use_is_refused():
    class Curriculum(Cues):
        resets = 0

        def reset(self, **options):
            self.resets += 1
            return super().reset(**options)

        def pay(self, actions):
            return super().pay(actions) - (self.resets > 15)

    with pytest.raises(ct.InputError, match="changes as it is used"):
        evaluate(Curriculum, follow, episodes=500)


class Counting:
    """Right only while its count of the steps is."""

    def reset(self):
        self.steps = 0

    def __call__(self, seen):
        self.steps += 1
        return int(seen[0] > 0) if seen[1] == self.steps - 1 else int(seen[0] < 0)


class CountingRows:
    batched = True

    def reset(self):
        self.last = None

    def __call__(self, seen):
        is_next = seen[:, 1] == (0 if self.last is None else self.last + 1)
        self.last = seen[:, 1].copy()
        return 1 * ((seen[:, 0] > 0) == is_next)


@pytest.mark.parametrize(("policy", "note"), [(Counting, "one memory"), (CountingRows, "lanes of")])
@pytest.mark.parametrize("lanes", [1, 16])
def test_a_memory_holds_one_episode(policy, note, lanes):
    found = evaluate(partial(Cues, lanes), policy(), episodes=50)
    failed = values(found)["failed"]
    assert values(found)["return"] == pytest.approx(failed * SHORT + (1 - failed) * LONG)
    assert (note in " ".join(found.notes)) == (lanes > 1)


class Strict(Cues):
    """Only the cue's own action is legal."""

    def masked(self, *signals):
        cues = self.seen[:, 0] > 0
        return *signals[:-1], {**signals[-1], "action_mask": np.column_stack([~cues, cues])}

    def reset(self, **options):
        return self.masked(*super().reset(**options))

    def step(self, actions):
        assert self.pay(actions).all()
        return self.masked(*super().step(actions))


@pytest.mark.parametrize("mode", MODES)
def test_idle_lanes_take_legal_actions(mode):
    found = evaluate(partial(Strict, mode=mode), follow, episodes=30)
    assert "lanes of a vector simulator" in " ".join(found.notes)


def test_a_batched_function_plays_a_scalar_environment_as_a_plain_one_does():
    plain = evaluate("CartPole-v1", lambda seen: int(seen[2] > 0), episodes=40)
    rows = evaluate("CartPole-v1", batched(lambda seen: seen[:, 2] > 0), episodes=40)
    assert rows.to_frame().equals(plain.to_frame())


def test_native_cartpole_agrees_with_the_scalar_one():
    policy = batched(lambda seen: 1 * (seen[:, 2] > 0))
    scalar = evaluate("CartPole-v1", policy, episodes=500).performance()
    native = evaluate(gym.make_vec("CartPole-v1", 256), policy, episodes=500).performance()
    assert native.mean_return == pytest.approx(scalar.mean_return, abs=2)


def test_a_log_of_lanes_is_whole_extends_and_gives_the_true_effect(tmp_path):
    options = {"design": "step", "abstraction": lambda seen: "any", "progress": False}
    ct.collect(Cues, follow, episodes=300, out=tmp_path / "log", **options)
    log = ct.collect(Cues, follow, episodes=600, out=tmp_path / "log", **options)
    lengths = log.steps.groupby("episode").size()
    assert len(lengths) == 600 and set(lengths) == {SHORT, LONG}
    assert (lengths == SHORT).mean() == pytest.approx(0.5, abs=0.07)
    assert log.episodes["seed"].isna().all()
    row = ct.estimate(tmp_path / "log", discount=0, level=0.999).to_frame().iloc[0]
    assert row["ci_low"] < 0.5 < row["ci_high"] < 0.6


def plain_loop(policy):
    envs = Cues(4000)
    seen, _ = envs.reset(seed=5)
    return envs.step(policy(seen.copy()))[1].mean()


@pytest.mark.slow
def test_debug_mends_a_batched_policy_which_stays_batched():
    faults = ct.debug(partial(Cues, 256), flawed, budget=60_000, progress=False)
    assert plain_loop(flawed) < 0.8 and plain_loop(ct.PatchedPolicy(flawed, faults)) > 0.95
    patched = evaluate(Cues, ct.PatchedPolicy(flawed, faults), baseline=flawed)
    assert patched.verdict == "better" and "One lane" not in " ".join(patched.notes)


@pytest.mark.slow
def test_simplify_regularize_and_run_take_lanes(tmp_path):
    make = partial(Cues, 256)
    program = ct.simplify(make, follow, budget=150_000, progress=False)
    assert plain_loop(lambda seen: np.array(list(map(program, seen)))) > 0.95
    assert len(ct.regularize(make, follow, budget=40_000, progress=False).to_frame())
    ct.run(make, follow, episodes=200, eval_episodes=20, out=tmp_path / "study", progress=False)
    assert "lanes of a vector simulator" in (tmp_path / "study" / "report.md").read_text()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ct.explain(Cues, follow), "cannot be replayed or forked"),
        (lambda: ct.collect(Cues, follow, design="branch", abstraction="bins:2"), "or forked"),
        (lambda: evaluate(Cues, follow, env_seed=1), "each lane another start"),
        (lambda: evaluate(Cues, batched(lambda seen: 0)), "a row for each of its 64"),
        (lambda: evaluate(Cues, follow, wrappers=[gym.Wrapper]), "does not take a vector"),
        (lambda: evaluate(Cues(), follow, env_kwargs={"num_envs": 2}), "made already"),
    ],
)
def test_refusals_name_their_cause(call, message):
    with pytest.raises(ct.InputError, match=message):
        call()


def test_an_error_in_the_simulator_is_shown_with_its_traceback():
    class Broken(Cues):
        def pay(self, actions):
            raise ZeroDivisionError("in the physics")

    with pytest.raises(ct.EpisodeError, match=r"(?s)step 0.*in the physics"):
        evaluate(Broken, follow)


def test_a_monitor_under_scaled_rewards_gives_the_return():
    wrappers = [
        gym.wrappers.vector.RecordEpisodeStatistics,
        lambda envs: gym.wrappers.vector.TransformReward(envs, lambda rewards: rewards / 100),
    ]
    assert covers(evaluate(Cues, follow, wrappers=wrappers, episodes=300, level=0.999), MEAN_LENGTH)


def in_a_dict(other_size):
    envs = Cues()
    other = gym.spaces.Box(0, 1, (other_size,))
    space = gym.spaces.Dict(state=envs.single_observation_space, other=other)
    envs.observation_space = gym.vector.utils.batch_space(envs.single_observation_space, 64)
    return gym.wrappers.vector.TransformObservation(
        envs,
        lambda seen: {"other": np.zeros((64, other_size), np.float32), "state": seen},
        single_observation_space=space,
    )


def test_a_graph_for_one_row_gets_the_only_key_that_fits(tmp_path):
    weights = numpy_helper.from_array(np.float32([[-1, 1], [0, 0]]), "weights")
    ports = [[helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, 2])] for n in ("obs", "q")]
    node = helper.make_node("MatMul", ["obs", "weights"], ["q"])
    graph = helper.make_graph([node], "policy", *ports, [weights])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, tmp_path / "policy.onnx")
    found = evaluate(in_a_dict(3), tmp_path / "policy.onnx", episodes=100)
    assert values(found).equals(values(evaluate(Cues, follow, episodes=100)))
    with pytest.raises(ct.InputError, match="Name the inputs after those keys"):
        evaluate(in_a_dict(2), tmp_path / "policy.onnx")


@pytest.mark.sb3
@pytest.mark.parametrize("takes", ["tensors", "arrays"])
def test_a_simulator_of_tensors_needs_no_wrapper(takes):
    torch = pytest.importorskip("torch")

    class Tensors(gym.Env):
        """As Isaac Lab's: no VectorEnv, a dict, unbounded actions, and resets in the last step."""

        num_envs = 64
        single_action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

        def __init__(self):
            self.inner = Cues(mode=AutoresetMode.SAME_STEP)
            self.single_observation_space = gym.spaces.Dict(
                policy=self.inner.single_observation_space
            )

        def reset(self, seed=None, options=None):
            return {"policy": torch.from_numpy(self.inner.reset(seed=seed)[0])}, {}

        def step(self, actions):
            *signals, _ = self.inner.step(actions[:, 0].gt(0).numpy())
            seen, *rest = map(torch.from_numpy, signals)
            return {"policy": seen}, *rest, {"success": torch.tensor(1.0), "log": {"mean": 0.0}}

    def act(seen):
        cues = seen["policy"][:, :1]
        return cues.sign() if takes == "tensors" else cues.astype(float)

    found = evaluate(Tensors, batched(act), episodes=500, level=0.999)
    assert covers(found, MEAN_LENGTH) and "succeeded" not in values(found)
    # Tracing the loss asks the baseline at single steps.
    other = batched(lambda seen: -act(seen))
    assert evaluate(Tensors, other, baseline=batched(act), budget=20_000).verdict == "worse"


@pytest.mark.sb3
def test_a_pruned_policy_takes_and_gives_batches_of_tensors():
    torch = pytest.importorskip("torch")
    options = {"abstraction": "bins:2", "episodes": 40, "progress": False}
    ranking = ct.rank(ct.collect(Cues, follow, **options), method="frequency")
    seen = torch.tensor([[0.5, 3], [-0.5, 3]])
    module = torch.nn.Linear(2, 2, bias=False).requires_grad_(False)
    module.weight[:] = torch.tensor([[-1.0, 0], [1, 0]])
    for policy in (batched(lambda rows: rows[:, 0].gt(0).long()), module):
        whole = ct.PrunedPolicy(policy, ranking, states_fraction=1)
        whole.batched = True
        assert whole(seen).equal(torch.tensor([1, 0]))
    with pytest.raises(ct.InputError, match="one memory"):
        ct.PrunedPolicy(Counting(), ranking, states_fraction=1).batched = True


@pytest.mark.sb3
def test_a_vec_env_plays_all_its_copies_to_their_last_observations():
    vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
    makers = [partial(gym.make, "CartPole-v1", max_episode_steps=limit) for limit in (3, 500)]
    envs = vec_env.VecMonitor(vec_env.DummyVecEnv(makers))

    def ending(seen, reward, terminated, truncated, info):
        return "fell" if terminated and abs(seen[2]) > 0.2 else "out of time" * truncated

    found = evaluate(envs, lambda _: 0, episodes=60, ending=ending, failures=["fell"])
    assert values(found)[["fell", "out of time"]].tolist() == pytest.approx([0.5, 0.5], abs=0.05)
    with pytest.raises(ct.InputError, match="--vec-normalize"):
        evaluate(vec_env.VecNormalize(envs), lambda _: 0)


@pytest.mark.simulators
def test_envpool_agrees_with_gymnasium_and_follows_the_seed():
    pytest.importorskip("envpool")
    policy = batched(lambda seen: 1 * (seen[:, 2] > 0))
    first, again, other = (
        evaluate("envpool:CartPole-v1", policy, episodes=500, seed=seed).performance()
        for seed in (0, 0, 1)
    )
    scalar = evaluate("CartPole-v1", policy, episodes=500).performance()
    assert first.mean_return == again.mean_return != other.mean_return
    assert first.mean_return == pytest.approx(scalar.mean_return, abs=2)
    with pytest.raises(ct.InputError, match="no task"):
        evaluate("envpool:Nothing-v0", policy)


WIDE = partial(Cues, 256)


@pytest.mark.parametrize("episodes", [3, 257, 1001])
def test_a_wide_simulator_plays_as_many_episodes_as_were_asked_for(episodes):
    assert evaluate(WIDE, follow, episodes=episodes).performance().episodes == episodes
    duel = evaluate(WIDE, follow, baseline=follow, episodes=episodes, tolerance=0)
    assert duel.performance().episodes == episodes
    assert duel.to_frame().query("policy == 'difference'")["std"].iloc[0] == 0


def test_a_baseline_with_one_memory_plays_one_lane_and_stays_paired():
    found = evaluate(WIDE, follow, baseline=Counting(), episodes=40, tolerance=0)
    assert values(found, "difference")["return"] == 0 and "one memory" in " ".join(found.notes)


class Marked(Cues):
    """An episode's first reward is a number of its own."""

    def pay(self, actions):
        return self.seen[:, 0].astype(float) * (self.seen[:, 1] == 0)


def test_no_episode_of_a_wide_log_is_played_twice_though_it_is_resumed(tmp_path):
    options = {"abstraction": "bins:2", "mutation_rate": 0.3, "out": tmp_path, "progress": False}
    ct.collect(partial(Marked, 256), follow, episodes=300, **options)
    steps = ct.collect(partial(Marked, 256), follow, episodes=900, **options).steps
    starts = steps[steps["step"] == 0]
    assert starts["episode"].tolist() == list(range(900)) and starts["reward"].is_unique
    assert (steps.groupby(["episode", "state"])["followed_policy"].nunique() == 1).all()
    assert starts["followed_policy"].mean() == pytest.approx(0.7, abs=0.05)
    assert (steps["propensity"] == 0.7).sum() == len(steps.groupby(["episode", "state"]))


@pytest.mark.slow
def test_a_wide_trial_keeps_to_its_budget():
    class Counted(Cues):
        def draw_lengths(self, count):
            return np.full(count, LONG)

    found = evaluate(Counted(4096), follow, budget=1_100_000, episodes=10**6, max_steps=LONG)
    assert 0.9e6 < found.performance().episodes * LONG <= 1.1e6


def test_warning_signs_are_counted_in_every_lane():
    class Doomed(Cues):
        def start(self, lanes):
            super().start(lanes)
            self.length[lanes] = np.where(self.seen[lanes, 0] > 0.6, SHORT, LONG)

        def step(self, actions):
            seen, *rest = super().step(actions)
            return np.where(seen[:, 1:] > 0, [0, 0], seen).astype(np.float32), *rest

    notes = " ".join(evaluate(Doomed(256), follow, episodes=3000).notes)
    assert "observation[0] > 0.6" in notes


def test_many_pairs_are_looked_at_no_more_than_ten_times(monkeypatch):
    looks = []
    monkeypatch.setattr(
        "causaltraj.trials.verdicts.race", lambda *given: looks.extend(given[3]) or 1 / 0
    )
    with pytest.raises((ZeroDivisionError, ct.EpisodeError)):
        evaluate(WIDE, follow, baseline=follow, episodes=3_000_000, tolerance=0)
    assert len(looks) == 10 and looks[-1] == 3_000_000
