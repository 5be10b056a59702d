"""Recordings as other tools write them."""

import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest
from minari.data_collector import EpisodeBuffer

import causaltraj as ct
from tests.helpers import one_step_table

NUMBERS = np.array([[n // 2, n % 2, n % 3, n % 5 > 0, 0.8, n / 4] for n in range(20)])
NAMES = ["episode", "step", "state", "followed_policy", "propensity", "reward"]
CLEAN = pd.DataFrame(NUMBERS, columns=NAMES).astype(
    dict.fromkeys(NAMES[:3], int) | {NAMES[3]: bool}
)


def assert_is_clean(source):
    steps = ct.convert(source).steps
    assert steps[NAMES].equals(ct.convert(CLEAN).steps)


@pytest.mark.parametrize(
    "options",
    [{}, {"delimiter": ","}, {"delimiter": ",", "comments": "", "fmt": "%.8f"}, {"fmt": "%8.3f"}],
)
def test_tables_from_savetxt(tmp_path, options):
    np.savetxt(
        tmp_path / "t.txt", NUMBERS, header=options.get("delimiter", " ").join(NAMES), **options
    )
    assert_is_clean(tmp_path / "t.txt")


@pytest.mark.parametrize("separator", [" ", "\t", ","])
@pytest.mark.parametrize("row_name", ['"{}"', '"row {}"', None])
def test_tables_from_r(tmp_path, separator, row_name):
    lines = [[f'"{name}"' for name in NAMES]]
    for n, row in enumerate(CLEAN.itertuples(index=False), 1):
        lines.append([row_name.format(n)] if row_name else [])
        lines[-1] += [str(cell).upper() for cell in row]
    (tmp_path / "t.txt").write_text("\n".join(map(separator.join, lines)) + "\n")
    assert_is_clean(tmp_path / "t.txt")


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_tables(tmp_path, suffix):
    CLEAN.to_csv(csv := tmp_path / f"t.csv.{suffix}")
    CLEAN.to_json(lines := tmp_path / f"t.jsonl.{suffix}", orient="records", lines=True)
    for path in (csv, lines):
        assert_is_clean(path)
        path.write_bytes(path.read_bytes()[:40])
        with pytest.raises(ct.InputError, match="Cannot unpack"):
            ct.convert(path)


def test_one_decision_an_episode_needs_no_episode_or_step(tmp_path):
    rng = np.random.default_rng(0)
    followed = rng.random(400) < 0.5
    table = one_step_table(rng.integers(3, size=400), followed, followed + rng.normal(size=400))
    wanted = ct.estimate(table).to_frame()
    assert ct.estimate(table.drop(columns="step")).to_frame().equals(wanted)
    with pytest.warns(ct.CausalTrajWarning, match="each row is taken as an episode"):
        log = ct.convert(table.drop(columns=["episode", "step"]))
    for estimator in ("ipw", "aipw", "markov", "regression"):
        assert ct.estimate(log, estimator=estimator).to_frame()["effect"].mean() == pytest.approx(
            1, abs=0.3
        )
    assert ct.report(log, out=tmp_path / "report.html", progress=False).exists()


def test_an_episodes_outcome_counts_once():
    rng, n = np.random.default_rng(0), 1000
    followed = rng.random((n, 10)) < 0.5
    episode, step = np.divmod(np.arange(10 * n), 10)
    table = pd.DataFrame({"episode": episode, "step": step, "state": "s", "propensity": 0.5})
    table = table.assign(
        followed_policy=followed.ravel(), reward=followed.sum(axis=1)[episode] - 5.0
    )
    with pytest.warns(ct.CausalTrajWarning, match="outcome=reward"):
        ct.convert(table)
    blank = table.assign(reward=table["reward"].where(step == 9))
    with pytest.raises(ct.InputError, match=r"Write 0.*outcome=reward"):
        ct.convert(blank)
    for form in (
        table,
        blank,
        blank.fillna(0),
        table.assign(reward=table["reward"].where(step == 0)),
    ):
        log = ct.convert(form, columns={"outcome": "reward"})
        assert log.steps["reward"].equals(blank["reward"].fillna(0))
    assert ct.estimate(log).to_frame()["effect"][0] == pytest.approx(1, abs=0.1)
    with pytest.raises(ct.InputError, match="several outcomes"):
        ct.convert(table.assign(reward=step), columns={"outcome": "reward"})


def test_wrong_propensities_get_their_usual_causes():
    followed = np.random.default_rng(0).random(500) < 0.8
    with pytest.warns(ct.CausalTrajWarning, match="chosen action.*no intervention was available"):
        ct.estimate(one_step_table("s", followed, 1.0 * followed, np.where(followed, 0.8, 0.2)))


@pytest.mark.parametrize("rows", [400, 1000, 5000])
@pytest.mark.parametrize("levels", [[0.8], [0.3, 0.9]])
def test_dowhys_stratification_works_at_any_size(rows, levels):
    rng = np.random.default_rng(0)
    followed = rng.random(rows) < (propensity := rng.choice(levels, rows))
    table = one_step_table("s", followed, followed + 5 * propensity, propensity)
    found = ct.estimate(table, estimator="dowhy:propensity_score_stratification", resamples=20)
    assert found.to_frame()["effect"][0] == pytest.approx(1)


def test_regression_with_as_many_regressors_as_rows():
    rng = np.random.default_rng(0)
    covariates = {f"x{n}": rng.normal(size=20) for n in range(18)}
    table = one_step_table("s", np.arange(20) < 10, rng.normal(size=20), **covariates)
    found = ct.estimate(table, estimator="regression", covariates=covariates, progress=False)
    assert list(found.to_frame()["status"]) == ["too_few_episodes"]


@pytest.fixture(params=["hdf5", "arrow"])
def dataset(request, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def make(episodes, observation_space, action_space=None):
        ends = {"terminations": [False, False, True], "truncations": [False] * 3}
        buffers = [
            EpisodeBuffer(**{"actions": [1, 1, 1], **ends, **episode}) for episode in episodes
        ]
        spaces = {
            "observation_space": observation_space,
            "action_space": action_space or gym.spaces.Discrete(2),
        }
        with pytest.warns(UserWarning):
            minari.create_dataset_from_buffers("t-v0", buffers, data_format=request.param, **spaces)
        return tmp_path / "t-v0"

    return make


def test_minaris_infos_describe_the_situation_before_the_decision(dataset):
    infos = {
        "state": np.array([10, 11, 12, 13]),
        "reward": np.array([0, 7.0, 7.0, 7.0]),
        "robot": {"fuel": np.array([3, 2, 1, 0]), "arm": {"slipped": np.array([0, 0, 1, 0], bool)}},
    }
    path = dataset(
        [{"observations": [0, 1, 2, 3], "rewards": [0, 0.5, 1], "infos": infos}],
        gym.spaces.Discrete(4),
    )
    steps = ct.convert(
        path, columns={"mutated": "robot.arm.slipped"}, design="step", mutation_rate=0.2
    ).steps
    assert list(steps["state"]) == ["10", "11", "12"] and list(steps["robot.fuel"]) == [3, 2, 1]
    assert list(steps["followed_policy"]) == [True, False, True]
    assert list(steps["reward"]) == [0, 0.5, 1] and list(steps["info_reward"]) == [0, 7, 7]


def test_minaris_box_observations_become_features_and_dict_actions_text(dataset):
    rng, episodes = np.random.default_rng(0), []
    for _ in range(20):
        actions = {"move": np.array([1, 1, 0]), "say": np.array([0, 1, 0])}
        episodes.append(
            {
                "observations": rng.random((4, 2), np.float32),
                "actions": actions,
                "rewards": rng.random(3),
                "infos": {"mutated": rng.random(4) < 0.5},
            }
        )
    two = gym.spaces.Discrete(2)
    path = dataset(episodes, gym.spaces.Box(0, 1, (2,)), gym.spaces.Dict(move=two, say=two))
    log = ct.convert(path, design="step", mutation_rate=0.5)
    assert np.array_equal(np.stack(log.steps["features"][:3]), episodes[0]["observations"][:3])
    assert (
        log.steps["action"][0] == "(move=1, say=0)"
        and len(log.settings["step_feature_layout"]) == 1
    )


def test_a_malformed_minari_episode_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    ends = {"rewards": [0, 1], "terminations": [False, True], "truncations": [False] * 2}
    episodes = [
        EpisodeBuffer(observations=seen, actions=[1, 1], **ends) for seen in ([0, 1, 2], [0])
    ]
    with pytest.warns(UserWarning):
        data = minari.create_dataset_from_buffers("t-v0", episodes, env=gym.make("FrozenLake-v1"))
    with pytest.raises(ct.InputError, match=r"Episode 1 .*2 rewards but 1 observations"):
        ct.convert(data)
