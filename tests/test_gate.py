import builtins
import pickle
import re
import shutil
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from scipy import special

import causaltraj as ct
from benchmarks.cases import balance_pole, toy_case
from causaltraj import agents
from causaltraj.logs.settings import SystemOptions
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.models.advantages import Batch
from causaltraj.models.mlp import MLP
from causaltraj.rollout.pilots.network_gate import LearnedGate, feature_reader
from causaltraj.rollout.system import build_system
from causaltraj.states.gate_models import NetworkGate, TableGate
from causaltraj.verbs.collect.rule_pilot import fit_rules
from tests.helpers import ROOT, Counter, by_state, cli, linear_onnx

regularize = partial(ct.regularize, progress=False)


class Crossing(gym.Env):
    """Ten steps. The right action pays only where `traffic` is above 0.7, in 30% of them."""

    observation_space = gym.spaces.Dict(
        traffic=gym.spaces.Box(0, 1, ()), noise=gym.spaces.Box(0, 1, (2,))
    )

    def __init__(self, action_space=None, best=1):
        self.action_space, self.best = action_space or gym.spaces.Discrete(3), best

    def look(self):
        traffic, *noise = self.np_random.random(3, np.float32)
        self.seen = {"traffic": np.array(traffic), "noise": np.array(noise)}
        return self.seen, {"action_mask": np.array([1, 1, 0])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.look()

    def step(self, action):
        assert self.action_space.contains(action)
        miss = np.abs(np.subtract(action, self.best)).mean()
        reward = float(self.seen["traffic"] > 0.7) * (1 - min(miss, 1))
        self.time += 1
        observation, info = self.look()
        return observation, reward, self.time == 10, False, info


def cross(observation):
    return 1


def situations(*traffic):
    return [{"traffic": np.float32(t), "noise": np.float32([0.5, 0.5])} for t in traffic]


def play(env, policy, episodes):
    """The mean return and the share of steps that the policy chose, in a plain loop."""
    total, followed = 0, []
    for seed in range(episodes):
        (observation, info), done = env.reset(seed=seed), False
        policy.reset()
        while not done:
            action = policy(observation, info=info)
            observation, reward, terminated, truncated, info = env.step(action)
            total, done = total + reward, terminated or truncated
            followed.append(policy.followed)
    return total / episodes, np.mean(followed)


def steps_for_90(gate):
    return gate.summary().set_index("method")["steps_for_90"]


@pytest.fixture(scope="module")
def gate():
    return regularize(Crossing, cross, budget=15_000, eval_episodes=150)


def test_the_gate_finds_the_steps_that_matter(gate):
    # The best gate needs 90% of 30% of the steps.
    assert 0.24 < steps_for_90(gate)["gate"] < 0.4 and steps_for_90(gate)["random"] > 0.8
    quiet, busy = gate.score(situations(0.3, 0.9))
    assert busy > quiet + 2 and "Nothing was learned" not in str(gate.notes)
    table = gate.to_frame()
    assert np.allclose(table["policy_steps"], 10 * table["steps_fraction"])
    assert gate.plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_regularized_policy_keeps_what_it_was_asked_to(gate):
    # The policy earns 3 and the default 1.
    for share in (0.6, 0.9):
        earned, _ = play(Crossing(), ct.RegularizedPolicy(cross, gate, recovered=share), 1500)
        assert (earned - 1) / 2 == pytest.approx(share, abs=0.07)
    _, followed = play(Crossing(), ct.RegularizedPolicy(cross, gate, steps_fraction=0.5), 300)
    assert followed == pytest.approx(0.5, abs=0.04)


@pytest.mark.slow
def test_an_uncertain_curve_makes_the_policy_act_more():
    unsure = regularize(Crossing, cross, budget=15_000, eval_episodes=8)
    earned, followed = play(Crossing(), ct.RegularizedPolicy(cross, unsure, recovered=0.9), 600)
    assert followed > steps_for_90(unsure)["gate"] + 0.2 and (earned - 1) / 2 > 0.85


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_a_saved_gate_scores_and_acts_the_same(gate, tmp_path, suffix):
    gate.save(path := tmp_path / f"gate.{suffix}")
    seen = situations(*np.linspace(0, 1, 60))
    for copy in (ct.Gate.load(path), pickle.loads(pickle.dumps(gate))):
        pd.testing.assert_frame_equal(copy.to_frame(), gate.to_frame())
        assert np.array_equal(copy.score(seen, policy=cross), gate.score(seen))
    if suffix == "csv":
        script = (
            "import sys, numpy as np, causaltraj as ct\n"
            "policy = ct.RegularizedPolicy(lambda _: 1, sys.argv[1], seed=4)\n"
            "seen = [{'traffic': t, 'noise': [0.5, 0.5]} for t in np.linspace(0, 1, 60)]\n"
            "print([policy(observation) for observation in seen])"
        )
        printed = subprocess.check_output([sys.executable, "-c", script, path], text=True)
        assert printed.strip() == str(list(map(ct.RegularizedPolicy(cross, gate, seed=4), seen)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "best", "options"),
    [
        (gym.spaces.Box(-1, 1, (2,)), np.float32([0.5, 0.5]), {}),
        (gym.spaces.MultiDiscrete([3, 2]), np.array([2, 0]), {}),
        (gym.spaces.MultiBinary(2), np.int8([1, 0]), {"default_action": [0, 1]}),
        (gym.spaces.Discrete(3), 1, {"action_mask": True}),
        (gym.spaces.Discrete(3, start=-1), 1, {"default_action": 0}),
    ],
)
def test_every_action_space_and_default(space, best, options):
    env = partial(Crossing, space, best)
    found = regularize(env, lambda _: best, budget=15_000, eval_episodes=30, **options)
    earned, followed = play(env(), ct.RegularizedPolicy(lambda _: best, found), 200)
    assert earned > 2.5 and followed < 0.6


@pytest.mark.slow
def test_a_repeated_action_needs_the_policy_only_when_that_changes():
    class Switch(Crossing):
        def step(self, action):
            reward = float(action == (self.seen["traffic"] > 0.85))
            observation, _, *rest = super().step(action)
            return observation, reward, *rest

    def policy(observation):
        return int(observation["traffic"] > 0.85)

    found = regularize(Switch, policy, budget=15_000, default_action="repeat", eval_episodes=60)
    assert steps_for_90(found)["gate"] < 0.45


def test_the_budget_counts_steps_and_evaluation_has_its_own_resets():
    steps, seeds = {False: 0, True: 0}, {False: set(), True: set()}
    sizes = {Purpose.CONFIRMATION: 15, Purpose.MEASUREMENT: 10}
    fresh = {EpisodeSeed(0, p, n).reset_seed() for p in sizes for n in range(sizes[p])}

    class Spy(Crossing):
        def reset(self, *, seed=None, options=None):
            self.is_fresh = seed in fresh
            seeds[self.is_fresh].add(seed)
            return super().reset(seed=seed)

        def step(self, action):
            steps[self.is_fresh] += 1
            return super().step(action)

    regularize(Spy, cross, budget=1234, eval_episodes=5)
    assert steps[False] == 1234 and seeds[True] == fresh


@pytest.mark.slow
def test_workers_and_dask_give_the_same_gate():
    distributed = pytest.importorskip("distributed")
    learn = partial(
        regularize,
        "CartPole-v1",
        agents.cartpole,
        budget=2500,
        max_steps=40,
        eval_episodes=6,
    )
    alone = learn()
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster:
        others = learn(workers=2), learn(scheduler=cluster.scheduler_address)
    assert set(alone.to_frame()["method"]) == {"gate", "random", "spread"}
    for other in others:
        pd.testing.assert_frame_equal(other.to_frame(), alone.to_frame(), check_exact=True)
        assert other._model.to_data() == alone._model.to_data()


@pytest.mark.slow
def test_it_says_when_nothing_was_learned():
    def noise_only(observation):
        return observation["noise"]

    with pytest.warns(ct.CausalTrajWarning, match="Nothing was learned"):
        blind = regularize(Crossing, cross, budget=2000, features=noise_only, eval_episodes=60)
    with pytest.raises(ct.InputError, match="Name them again"):
        ct.RegularizedPolicy(cross, pickle.loads(pickle.dumps(blind)))
    with pytest.warns(ct.CausalTrajWarning, match="not clearly better"):
        worse = regularize(Crossing, lambda _: 0, budget=1000, eval_episodes=20)
    with pytest.raises(ct.InputError, match="steps_fraction"):
        ct.RegularizedPolicy(cross, worse)


@pytest.mark.slow
def test_recurring_states_get_a_table_that_beats_random_steps_by_exact_value():
    case = toy_case("FrozenLake8x8-v1")
    found = regularize(case.env, case.policy, budget=100_000, eval_episodes=2)
    scores, (default, own) = found.score(range(64)), case.ends

    def steps_needed(scores):
        for offset in np.linspace(-30, 30, 241):
            value, steps = case.task.pruned(case.table, special.expit(scores + offset))
            if value - default >= 0.9 * (own - default):
                return steps

    assert isinstance(found._model, TableGate)
    assert steps_needed(scores) < steps_needed(np.zeros(64)) - 0.08


class Screen(gym.ObservationWrapper):
    """Draws the traffic as the height of a bar."""

    def __init__(self):
        super().__init__(Crossing())
        self.observation_space = gym.spaces.Box(0, 255, (32, 32), np.uint8)

    def observation(self, observation):
        return np.uint8(255 * (np.arange(32)[:, None] < 32 * observation["traffic"]).repeat(32, 1))


@pytest.mark.slow
def test_pixels_become_bands_shown_by_frames(tmp_path):
    study = ct.run(Screen, cross, out=tmp_path, episodes=700, methods=["auto"], progress=False)
    effects = study.effects.to_frame()
    assert len(effects) == 6 and effects["state"][0].startswith(
        ("gate score band 6", "gate score band 5")
    )
    assert effects["clear"][0] and steps_for_90(study.gate)["gate"] < 0.5
    page = (tmp_path / "report.md").read_text()
    assert page.count("![state]") == effects["clear"].sum() and "gate.png" in page
    pruned = ct.PrunedPolicy(cross, tmp_path / "ranking.csv", states_fraction=0.5)
    assert play(Screen(), pruned, 100)[0] > 2.5


@pytest.fixture(scope="module")
def rules_log(tmp_path_factory):
    out = tmp_path_factory.mktemp("rules")
    return ct.collect(
        Crossing, cross, episodes=2000, abstraction="rules:4", out=out, progress=False
    )


@pytest.mark.slow
def test_a_key_is_its_rule_in_names_and_round_numbers(rules_log):
    rules = rules_log.settings["rules"]
    assert rules["names"] == ["noise[0]", "noise[1]", "traffic"] and rules["explained"] > 0.7
    [(feature, _)], threshold = rules["tree"][:2]
    assert feature == 2 and threshold == round(threshold, 2) == pytest.approx(0.7, abs=0.05)
    assert rules_log.n_states == 4
    for key, (*noise, traffic) in zip(
        *(rules_log.states[c] for c in ("state", "features")), strict=True
    ):
        assert eval(key, {"noise": noise, "traffic": traffic}) and not re.search(r"\d{4}", key)
    assert "explain" in ct.estimate(rules_log).notes[0]


def test_rules_weigh_the_policys_own_few_steps_like_the_gates_many():
    rng = np.random.default_rng(0)

    def steps(count, spreads):
        inputs = (rng.normal(size=(count, 3)) * spreads).astype(np.float32)
        return Batch._make([np.arange(count) % 10 == 9] * len(Batch._fields))._replace(
            inputs=inputs
        )

    system = build_system(Crossing, cross, SystemOptions())
    network = MLP(((np.float32([[3], [3], [0]]), np.float32([0])),))
    gate = NetworkGate(network, "observation", quantiles=[-1, 1])
    learned = LearnedGate(gate, feature_reader(system), ["a", "b", "c"], steps(20_000, [0.3, 0, 0]))

    def leading_feature(own_play):
        return fit_rules(learned, own_play, 2, system)["tree"][0][0][0]

    assert leading_feature(None) == 0
    assert leading_feature(steps(500, [0, 1, 0])) == 1


@pytest.mark.slow
def test_rules_are_frozen_resumed_and_reused(rules_log, tmp_path):
    folder = shutil.copytree(rules_log.path, tmp_path / "log")
    longer = ct.collect(Crossing, cross, episodes=2020, abstraction="rules:4", out=folder)
    other = ct.collect(Crossing, cross, episodes=2020, abstraction_from=rules_log)
    pd.testing.assert_frame_equal(longer.steps, other.steps)
    assert other.settings["rules"] == longer.settings["rules"] == rules_log.settings["rules"]
    curves = ct.prune(other, Crossing, cross, rankings=[ct.rank(longer)], eval_episodes=30)
    assert curves.summary()["area"][0] > 0.55
    apart = ct.collect(Crossing, cross, episodes=100, abstraction="rules:4", seed=1)
    with pytest.raises(ct.InputError, match="fitted"):
        ct.prune(apart, Crossing, cross, rankings=[ct.rank(longer)])


def test_auto_chooses_rules_with_a_pilot_no_larger_than_the_log():
    steps = []

    class Spy(gym.Wrapper):
        def step(self, action):
            steps.append(action)
            return super().step(action)

    # No probe is played, and no rate is sought: how many rates are tried is a matter of luck.
    options = {"wrappers": [Spy], "plain_loop": True, "mutation_rate": 0.3}
    log = ct.collect("CartPole-v1", balance_pole, episodes=100, max_steps=60, **options)
    assert log.settings["abstraction"] == "rules" and len(steps) <= 2 * len(log.steps)
    assert all(re.search("pole_|cart_", key) for key in log.states["state"])


def test_own_features_and_names(tmp_path):
    def doubled(observation):
        return [2 * observation["traffic"], 0]

    options = {"features": doubled, "episodes": 300, "abstraction": "rules:2"}
    log = ct.collect(Crossing, cross, feature_names="cars, nothing", **options)
    cut = log.settings["rules"]["tree"][1]
    assert cut == pytest.approx(2 * 0.7, abs=2 * 0.051)
    assert set(log.states["state"]) == {f"cars > {cut}", f"cars <= {cut}"}
    with pytest.raises(ct.InputError, match="Name them again"):
        ct.prune(log, Crossing, cross)
    assert ct.prune(log, Crossing, cross, features=doubled, methods=["auto"], eval_episodes=10)
    with pytest.raises(ct.InputError, match="2 features, but 1"):
        ct.collect(Crossing, cross, feature_names=["cars"], **options)


@pytest.mark.slow
def test_a_log_with_bins_resumes_at_its_own_rate(tmp_path):
    options = {"out": tmp_path, "max_steps": 20, "abstraction": "bins:6"}
    ct.collect("CartPole-v1", balance_pole, episodes=3, mutation_rate=0.3, **options)
    log = ct.collect("CartPole-v1", balance_pole, episodes=5, **options)
    assert (log.settings["abstraction"], log.settings["mutation_rate"]) == ("bins:6", 0.3)
    page = ct.report(log, out=tmp_path / "report.md").read_text()
    assert re.search(r"pole_angle (from|&lt;|&gt;)", page)


class Tightrope(Counter):
    """Pays 1 a step, until `slips` wrong actions end the episode."""

    def __init__(self, slips, length):
        super().__init__(gym.spaces.Discrete(10), length)
        self.slips = slips

    def step(self, action):
        self.wrong = (self.wrong if self.time else 0) + (action != 0)
        observation, _, ended, *rest = super().step(action)
        return observation, 1.0, ended or self.wrong >= self.slips, *rest


@pytest.mark.parametrize(
    ("slips", "length", "least", "most"),
    [(1, 60, 0.002, 0.05), (3, 20, 0.2, 0.2), (9, 20, 0.3, 0.5)],
)
def test_the_rate_moves_only_if_too_little_or_too_much_is_kept(slips, length, least, most):
    log = ct.collect(partial(Tightrope, slips, length), lambda _: 0, episodes=240)
    assert least <= log.settings["mutation_rate"] <= most
    assert log.settings["pilot"]["policy_return"] == length
    assert ct.estimate(log, resamples=20).diagnostics[-1].passed


def test_a_given_rate_stays_and_a_ruined_log_is_noticed():
    log = ct.collect(partial(Tightrope, 1, 60), lambda _: 0, episodes=100, mutation_rate=0.2)
    check = ct.estimate(log, resamples=20).diagnostics[-1]
    assert log.settings["mutation_rate"] == 0.2 and check.passed is False
    assert f"{log.steps['reward'].sum() / 100:.4g}" in check.verdict and "60 for" in check.verdict


def test_a_state_shows_the_mix_of_the_policys_actions(tmp_path):
    log = ct.collect(
        partial(Counter, length=4), lambda o: 2 - (o == 0), abstraction=lambda _: "all", episodes=30
    )
    assert (
        "action 2 in 75%, action 1 in 25%" in ct.report(log, out=tmp_path / "report.md").read_text()
    )


@pytest.mark.slow
def test_the_command_writes_a_gate(tmp_path):
    agent = linear_onnx(tmp_path / "pole.onnx", [[0, 0], [0, 0.05], [0, 1], [0, 0.5]])
    system = ["--env", "CartPole-v1", "--policy", agent, "--max-steps", 60]
    done = cli("regularize", *system, "--budget", 2000, "--out", tmp_path / "gate.csv", cwd=ROOT)
    assert done.returncode == 0 and "where the gate says" in done.stdout, done.stderr
    assert ct.RegularizedPolicy(agent, tmp_path / "gate.csv")(np.zeros(4, np.float32)) in (0, 1)


def crossing_effect(rule):
    """Steps are independent, and the policy gains 2/3 at each of the rule's steps in traffic."""
    traffic, *noise = np.random.default_rng(0).random((3, 1_000_000))
    conditions = re.sub(r"(\S+) < (.+?) <=", r"\1 < \2 and \2 <=", rule).split(" and ")
    is_inside = np.all([eval(one, {"noise": noise, "traffic": traffic}) for one in conditions], 0)
    chance_to_meet = 1 - (1 - is_inside.mean()) ** 10
    return 10 * (is_inside & (traffic > 0.7)).mean() * 2 / 3 / chance_to_meet


@pytest.mark.slow
def test_aipw_on_rules_covers_the_true_effects(rules_log):
    options = {"abstraction_from": rules_log, "progress": False}
    truth = pd.Series({rule: crossing_effect(rule) for rule in rules_log.states["state"]})
    logs = (ct.collect(Crossing, cross, episodes=150, seed=seed, **options) for seed in range(25))
    found = pd.concat(by_state(ct.estimate(log, estimator="aipw", resamples=200)) for log in logs)
    errors = found["effect"] - truth[found.index]
    assert abs(errors.mean()) < 3 * errors.sem()
    assert (
        (found["ci_low"] <= truth[found.index]) & (truth[found.index] <= found["ci_high"])
    ).mean() > 0.9


def test_auto_ranks_rules_by_their_need_per_step(rules_log):
    ranking, effects = ct.rank(rules_log), by_state(ct.estimate(rules_log))
    traffic = rules_log.states.set_index("state")["features"].str[2]
    assert (
        ranking.method == "need" and traffic[ranking.states[0]] > 0.7 > traffic[ranking.states[-1]]
    )
    scores = ranking.to_frame().set_index("state")["score"]
    visits = rules_log.steps["state"].value_counts()
    is_quiet = traffic < 0.6
    assert visits[is_quiet].sum() > visits[~is_quiet].sum()
    assert scores[is_quiet].max() < scores[~is_quiet].max() / 3
    assert ct.rank(rules_log, method="shrunk").states[0] == effects["effect"].idxmax()


@pytest.mark.slow
def test_a_report_on_rules_has_a_map_and_judges_by_steps_alone(rules_log, tmp_path):
    curves = ct.prune(rules_log, Crossing, cross, methods=["auto", "frequency"], eval_episodes=20)
    page = ct.report(rules_log, curves=[curves], out=tmp_path / "report.md").read_text()
    assert "need-map.png" in page and "steps_fraction.png" in page and "Counting steps" in page
    assert not re.search("states_fraction|Counting situations|Area by situations", page)
    drawn = rules_log.settings["rules"]["map"]
    need = np.ma.masked_less(np.reshape(drawn["percent"], (24, 24)), 0)  # cells with no steps
    assert drawn["features"][1] == 2 and need[-4:].mean() > 70 > 40 > need[:12].mean()


def test_the_curves_intervals_cover_the_true_share(gate):
    """Steps handed back at random recover their own share of the reward."""
    random = gate.to_frame().query("method == 'random' and 0 < setting < 1")
    covers = (random["ci_low"] <= random["setting"]) & (random["setting"] <= random["ci_high"])
    assert len(random) == 6 and covers.sum() >= 4
    assert (random["ci_high"] - random["ci_low"]).between(0.03, 0.25).all()


@pytest.mark.slow
def test_the_gate_finds_an_action_that_pays_many_steps_later():
    class Postponed(Crossing):
        """What a step earns is paid ten steps later, and nothing shows it meanwhile."""

        def reset(self, *, seed=None, options=None):
            self.owed = [0.0] * 10
            return super().reset(seed=seed)

        def step(self, action):
            observation, earned, _, _, info = super().step(action)
            self.owed.append(earned)
            ended = self.time == 20
            return observation, sum(self.owed) if ended else self.owed.pop(0), ended, False, info

    found = regularize(Postponed, cross, budget=20_000, eval_episodes=30)
    quiet, busy = found.score(situations(0.3, 0.9))
    assert busy > quiet + 2 and steps_for_90(found)["gate"] < 0.65


def test_a_missing_openmp_library_is_named_with_what_to_install(monkeypatch):
    real_import = builtins.__import__

    def without_libomp(name, *arguments, **options):
        if name == "lightgbm":
            raise OSError("dlopen(lib_lightgbm.dylib): Library not loaded: @rpath/libomp.dylib")
        return real_import(name, *arguments, **options)

    monkeypatch.setattr(builtins, "__import__", without_libomp)
    with pytest.raises(ct.InputError, match="brew install libomp"):
        ct.regularize(Crossing, cross, budget=1000, progress=False)
