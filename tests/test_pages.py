"""Every verb's page: its frame, that its parts tell one story, and that it fits a phone."""

import json
import re
import shlex
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from benchmarks.cases import toy_case
from causaltraj import cli
from causaltraj.core.text import markdown
from causaltraj.models.trees import Split
from causaltraj.states.gists import gists_of
from causaltraj.states.vocabulary import Vocabulary
from causaltraj.verbs.compare.view import method_verdicts
from causaltraj.verbs.explain.sentences import margin_sentence
from causaltraj.verbs.prune.view import dip_sentences
from tests.browsing import cut_off, visit
from tests.helpers import Chain, zero

QUIET = {"progress": False}
TERMS = {
    r"\bforks?\b": "A fork plays",
    "default action": "The default action is",
    r"\d leaves": "leaves are its lines",
    r"\bgate\b": "A gate is",
}


class Bridge(gym.Env):
    """A walker drifts sideways for 12 steps. It can fall off on either side, and is drawn."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = gym.spaces.Box(-9, 9, (2,))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, wind=0.25, render_mode=None):
        self.wind, self.render_mode = wind, render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-0.6, 0.6), 0
        return np.float32([self.x, 0]), {}

    def step(self, action):
        self.time += 1
        self.x += 0.3 * (action - 1) + self.np_random.normal(0, self.wind)
        is_off = bool(abs(self.x) > 1)
        return np.float32([self.x, self.time / 12]), 1.0 - 9 * is_off, is_off, self.time == 12, {}

    def render(self):
        frame = np.zeros((20, 40, 3), np.uint8)
        frame[:, : int(20 + 10 * self.x)] = 200
        return frame


def ending(observation, reward, terminated, truncated, info):
    return "crossed" if not terminated else "<left>" if observation[0] < 0 else "right"


def careful(seen):
    return 1 - int(np.sign(seen[0])) * (abs(seen[0]) > 0.15)


def careless(seen):
    return 1 if seen[0] > 0 else careful(seen)


NAMED = {"ending": ending, "failures": ["<left>", "right"], "feature_names": ["x", "time"], **QUIET}
VERBS = {
    "evaluate": partial(
        ct.evaluate, Bridge, careless, episodes=300, env_kwargs={"wind": 0.3}, seed=5
    ),
    "verdict": partial(ct.evaluate, Bridge, careless, baseline=careful, budget=30_000),
    "explain": partial(ct.explain, Bridge, careless, budget=20_000, episode_seed=6),
    "debug": partial(ct.debug, Bridge, careless, budget=40_000),
    "simplify": partial(ct.simplify, Bridge, careful, budget=30_000, leaves=4),
    "regularize": partial(ct.regularize, Bridge, careful, budget=5000, eval_episodes=30),
    "stress": partial(ct.stress, Bridge, careful, budget=60_000, kinds=["bias"], targets=["x"]),
}
SLOW = ("verdict", "debug", "simplify", "regularize", "stress")
EVERY_VERB = [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in VERBS]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("pages"), {}

    def result_and_page(name):
        if name not in results:
            results[name] = VERBS[name](**NAMED)
            for suffix in ("html", "md"):
                results[name].save(folder / f"{name}.{suffix}")
        return results[name], folder / f"{name}.html"

    return result_and_page


def run(line, monkeypatch):
    monkeypatch.setattr(sys, "argv", shlex.split(line))
    with pytest.raises(SystemExit):
        cli.main()


@pytest.mark.parametrize("name", EVERY_VERB)
def test_a_page_names_its_system_explains_its_words_and_fits_a_phone(name, made, browser):
    result, path = made(name)
    page = visit(browser, path, 390)
    assert cut_off(page) == []
    scope, text = page.inner_text(".scope"), page.inner_text("main")
    assert "Bridge" in scope and ("Baseline: " in scope) == (name == "verdict")
    assert re.search("Policy: .*(careless|careful)", scope)
    assert page.locator("left").count() == 0
    assert all(meaning in text for term, meaning in TERMS.items() if re.search(term, text))
    last = page.locator("section").last.locator("pre").inner_text()
    assert last.startswith(f"causaltraj {result.provenance.call.verb} ") and last.endswith(
        path.name
    )
    plain = path.with_suffix(".md").read_text()
    assert plain.rstrip().endswith(last.replace(".html", ".md"))
    assert all((path.parent / own).exists() for own in re.findall(r"!\[.*?\]\((.*?)\)", plain))


@pytest.mark.parametrize("name", EVERY_VERB)
@pytest.mark.slow
def test_the_command_at_the_end_makes_the_same_page(name, made, tmp_path, monkeypatch):
    result, path = made(name)
    page = path.with_suffix(".md").read_text()
    (tmp_path / "tests").symlink_to(__file__.rpartition("/")[0])
    monkeypatch.chdir(tmp_path)
    run(page.rstrip().splitlines()[-1], monkeypatch)
    again = (tmp_path / f"{name}.md").read_text()
    assert again.splitlines()[0] == page.splitlines()[0] and again.endswith(
        page[page.index("\n## ") :]
    )
    result.save("result.csv")
    type(result).load("result.csv").save(f"{name}.md")
    assert (tmp_path / f"{name}.md").read_text().splitlines()[-1] == page.splitlines()[-1]


def test_an_object_is_left_blank_in_the_command(tmp_path):
    ct.evaluate(Bridge, lambda seen: 1, episodes=5, **QUIET).save(tmp_path / "page.md")
    page = (tmp_path / "page.md").read_text()
    assert "--policy POLICY --episodes 5" in page and "A word in capitals" in page


@pytest.mark.slow
def test_each_kind_of_failure_has_a_film_and_each_episode_a_command_that_plays_it(
    made, browser, tmp_path, monkeypatch
):
    result, path = made("evaluate")
    page = visit(browser, path)
    assert page.locator("#episodes img[alt='A film of the episode']").count() == 2
    counts = result.details.histogram.counts["policy"]
    rates = result.to_frame().set_index("measure")["value"]
    assert {name: sum(own) / 300 for name, own in counts.items()} == pytest.approx(
        rates[2:].to_dict()
    )
    signs = [sign.ending for sign in result.details.signs]
    assert signs[0] == "right" == rates[["<left>", "right"]].idxmax()
    lines = page.locator("#episodes pre").all_inner_texts()
    assert len(lines) == len(result.details.examples) >= 3
    (tmp_path / "tests").symlink_to(__file__.rpartition("/")[0])
    monkeypatch.chdir(tmp_path)
    for line, example in zip(lines[:2], result.details.examples, strict=False):
        run(f"{line} --budget 1500 --out episode.json", monkeypatch)
        episode = ct.Explanation.load("episode.json")
        assert example.words.endswith(
            f"“{episode.episode['ending']}” returns {episode.final_return:g}"
        )


@pytest.mark.slow
def test_a_verdict_says_how_sure_and_why(made):
    worse = made("verdict")[0]
    gap = worse.to_frame().query("policy == 'difference' and measure == 'return'").iloc[0]
    least = re.match(r"Worse: it clearly loses at least ([\d.]+)", worse.notes[0])[1]
    assert float(least) == pytest.approx(-gap["ci_high"], abs=0.06)
    assert f"to -{least})" in str(worse) and "“right”" in worse._notes_on("why")[0]
    better = ct.evaluate(Bridge, careful, baseline=careless, budget=60_000, **NAMED)
    assert better.notes[0].startswith("Better: it clearly gains at least")
    assert better.details.losses[0].clear and better.details.losses[0].cost > 0
    assert re.search("x >.* the difference gains", better._notes_on("why")[1])
    few = ct.evaluate(Bridge, careful, baseline=careless, episodes=200, **NAMED)
    assert re.match(
        "Undecided: it clearly gains at least .*, but a rare disaster is still open", few.notes[0]
    )


def test_headline_band_panel_and_film_point_at_one_step(made, browser):
    result, path = made("explain")
    rescue, page = result.rescue, visit(browser, path, 390)
    data = json.loads(page.text_content("#data"))
    assert (
        rescue.step
        == result.lost[0]
        == data["lost"][0]
        == data["rescue"]
        == int(page.input_value("#slider"))
    )
    headline = page.inner_text("h1")
    assert rescue.words in headline and rescue.words in page.inner_text("#better")
    assert "“right”" in headline and f"saves it in {rescue.saves:.0%}" in headline
    assert f"the return is {page.inner_text('#outlook')}" in page.inner_text("#findings")
    assert "“crossed”" in page.inner_text("#rescued figcaption")
    film, button = (page.locator(name).bounding_box() for name in ("#frame", "#play"))
    assert 0 < film["y"] < button["y"] < 800 - button["height"]


@pytest.mark.parametrize("width", [390, 1200])
def test_the_sliders_thumb_sits_under_the_cursor(width, made, browser):
    page = visit(browser, made("explain")[1], width)
    slider = page.locator("#slider")
    for step in (2, int(slider.get_attribute("max")) - 2):
        slider.fill(str(step))
        cursor = page.locator("#timeline line[transform]").bounding_box()
        slider.fill("0")
        slider.click(position={"x": cursor["x"] - slider.bounding_box()["x"], "y": 5})
        assert page.inner_text("#step").startswith(f"{step} of")


@pytest.mark.slow
def test_the_films_of_a_mend_end_as_a_plain_loop_does(made, browser):
    faults, path = made("debug")
    captions = visit(browser, path).locator("#film figcaption").all_inner_texts()[::2]
    endings = []
    for policy, caption in zip(
        (careless, ct.PatchedPolicy(careless, faults)), captions, strict=True
    ):
        env = Bridge()
        step = env.reset(seed=int(re.search(r"seed (\d+)", caption)[1]))[0], 0, False, False, {}
        total = 0
        while not any(step[2:4]):
            step = env.step(policy(step[0]))
            total += step[1]
        endings.append(ending(*step))
        assert caption.endswith(f"it ends as “{endings[-1]}” with {total:g}.")
    assert endings[0] != endings[1] == "crossed"


@pytest.mark.parametrize("name", EVERY_VERB)
def test_a_saved_result_prints_as_before_and_opens_with_its_pages_answer(name, made, tmp_path):
    result, path = made(name)
    result.save(tmp_path / "result.csv")
    assert str(type(result).load(tmp_path / "result.csv")) == str(result)
    answer = str(result).splitlines()[0]
    assert f"# {markdown(answer)}" == path.with_suffix(".md").read_text().splitlines()[0]
    assert answer.count(". ") <= 1


def test_the_command_at_the_end_has_the_other_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    line = "causaltraj debug --env CartPole-v1 --policy causaltraj.agents:cartpole --budget 1000"
    run(line := f"{line} --max-steps 5 --export patch.py --out page.md", monkeypatch)
    assert (tmp_path / "page.md").read_text().rstrip().endswith(line)


def test_a_page_names_its_disturbances(tmp_path):
    found = ct.evaluate(Bridge, careful, disturbances=["bias:x=0.1"], episodes=5, **NAMED)
    found.save(tmp_path / "page.md")
    assert "- Disturbed by: bias:x=0.1" in (tmp_path / "page.md").read_text()


def test_a_reports_command_keeps_the_actions_names(tmp_path):
    names = {"action_names": ["port", "on", "starboard"], "abstraction": "bins:2"}
    log = ct.collect(Bridge, careful, episodes=20, **names, **QUIET)
    page = ct.report(log, out=tmp_path / "report.md", **QUIET).read_text()
    assert "--action-names port,on,starboard" in page and "careful played 20 episodes" in page


@pytest.mark.slow
def test_a_mend_that_cuts_the_failures_says_so(made):
    assert "The patched policy clearly fails less often" in str(made("debug")[0])


def test_a_rate_of_zero_has_one_wording_for_its_bound():
    found = ct.evaluate(partial(Bridge, wind=0), careful, episodes=900, **NAMED)
    assert len(set(re.findall(r"1 in \d+", str(found)))) == 1 and "0% to 0." not in str(found)


def test_a_rescue_saves_as_often_as_a_plain_loop_finds(made):
    result = made("explain")[0]
    rescue, actions = result.rescue, result.to_frame()["action"]
    saved = []
    for noise in range(1000):
        env = Bridge()
        seen, is_over = env.reset(seed=result.episode_seed)[0], False
        while not is_over:
            if env.time == rescue.step:
                env.np_random = np.random.default_rng(noise)
            action = rescue.action if env.time < rescue.step + rescue.length else careless(seen)
            seen, _, is_off, is_across, _ = env.step(
                int(actions[env.time]) if env.time < rescue.step else action
            )
            is_over = is_off or is_across
        saved.append(not is_off)
    assert abs(np.mean(saved) - rescue.saves) < 3 * 0.5 / np.sqrt(rescue.tries)


def test_the_taxi_drivers_planted_step_is_blamed():
    actions = toy_case("Taxi-v4").policy.actions.copy()
    actions[256] = 0
    found = ct.explain(
        "Taxi-v4", lambda state: actions[state], max_steps=40, budget=20_000, **QUIET
    )
    table = found.to_frame()
    planted = table["step"][table["observation"] == "256"].min()
    assert found.lost == (planted, planted) == (found.rescue.step,) * 2 and found.rescue.length == 1
    assert table["margin"].isna().all() and "no room for error to measure" in str(found)


@pytest.mark.slow
def test_a_gradual_loss_is_not_given_as_half_the_episode():
    found = ct.explain(
        partial(Chain, 40, lambda env, step, action: action), zero, budget=9000, **QUIET
    )
    assert found.is_gradual and found.lost_step is None and "gradual" in found.notes[1]
    assert found.lost[0] == found.rescue.step and found.lost[1] - found.lost[0] < 6


@pytest.mark.slow
def test_slips_on_ice_are_no_loop():
    runs = (
        ct.explain("FrozenLake-v1", lambda _: 3, max_steps=3, episode_seed=n, budget=600, **QUIET)
        for n in range(30)
    )
    stuck = next(found for found in runs if found.to_frame()["observation"].nunique() == 1)
    assert "loop" not in stuck.notes[1]


def test_room_for_error_is_given_in_stretches_or_called_too_little():
    margins = dict(enumerate([16, 16, 16, 4, 1, 0, 16]))
    assert margin_sentence(margins, 7, 7, "random actions").endswith(
        "Tight, at 1 or none: steps 4 to 5. Some: step 3. Wide, at 16 or more: steps 0 to 2 and "
        "step 6."
    )
    assert "only 2 of its 104 steps" in margin_sentence({0: 1, 50: 16}, 104, 104, "random actions")


def test_a_gist_holds_in_most_of_its_rules_steps():
    values = np.random.default_rng(0).normal(0, [1, 1, 0.05, 0.5], (5000, 4)).astype(np.float32)
    names = ["cart_position", "cart_velocity", "pole_angle", "pole_velocity"]
    tree = Split(((2, 10.0), (3, 1.0)), 1.0, Split(((0, 1.0),), 0.0, "a", "b"), "falling")
    gists = gists_of(tree, values, Vocabulary.of(names, values, task="CartPoleEnv"))
    assert re.fullmatch(
        r"the pole is leaning right( \(.*\))? and tipping right( \(.*\))?", gists["falling"]
    )
    assert gists_of(Split(((0, 1.0),), 0.0, "a", "b"), values, Vocabulary.of(names, values)) == {}


def test_no_lead_rests_on_a_line_between_distant_points_and_a_dip_is_told():
    def verdict(shares):
        rng = np.random.default_rng(0)
        curves = [
            pd.DataFrame(
                {"states_fraction": shares, "steps_fraction": shares, "method": method}
            ).assign(recovered=np.power(shares, power + rng.normal(0, 0.001)), run=str(run))
            for run in range(6)
            for method, power in (("a", 0.8), ("b", 1))
        ]
        return method_verdicts(ct.compare(ct.Curves.load(pd.concat(curves))))[0]

    assert "The lead is real" in verdict(np.linspace(0, 1, 11))
    assert "far apart" in verdict(np.array([0, 0.1, 0.2, 1]))
    curve = pd.DataFrame({"states_fraction": [0, 0.3, 0.6, 1], "recovered": [0, 0.8, 0.4, 1]})
    for width, count in ((0.1, 1), (0.3, 0)):
        banded = curve.assign(ci_low=curve["recovered"] - width, ci_high=curve["recovered"] + width)
        assert len(dip_sentences(banded)) == count
