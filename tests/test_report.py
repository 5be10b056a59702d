import re
from html.parser import HTMLParser

import numpy as np
import pytest
from markdown_it import MarkdownIt

import causaltraj as ct
from tests.browsing import column, cut_off, visit
from tests.helpers import one_step_table

HOSTILE = [
    "</script><script>window.ran=1</script>",
    "<img src=x onerror='window.ran=1'>",
    r"$\frac{$ a|b *c* [d](http://e) `f`",
    "[/bold]\x1b[2J{{ 7 * 7 }}\n# h",
]


@pytest.fixture(scope="module")
def hostile():
    rng = np.random.default_rng(0)
    state, followed = rng.choice(HOSTILE, 800), rng.random(800) < 0.5
    reward = np.where(state == HOSTILE[1], -1, 1) * followed + rng.normal(size=800) / 3
    return ct.read_log(one_step_table(state, followed, reward, policy_action=state))


@pytest.fixture(scope="module")
def study(tmp_path_factory, layout):
    out = tmp_path_factory.mktemp("study")
    options = {"episodes": 300, "eval_episodes": 20, "methods": ["auto", "frequency"]}
    return ct.run(layout.env, layout.policy, out=out, progress=False, **options, **layout.options)


@pytest.mark.slow
def test_a_grid_world_report_has_every_part(study):
    page = study.report.with_suffix(".md").read_text()
    images = re.findall(r"!\[.*?\]\((.*?)\)", page)
    assert all(
        (study.report.parent / image).read_bytes().startswith(b"\x89PNG") for image in images
    )
    for name in ("effects", "map", "episodes", "states_fraction", "steps_fraction", "state-"):
        assert any(name in image for image in images)
    for words in ("forward", "rest of the episode", "Holm", "Placebo", "--env-seed 0", "stability"):
        assert words in page


@pytest.mark.slow
def test_top_states_are_rendered_when_the_environment_is_given(tmp_path, lake, lake_log):
    pictures = []
    for env in (None, lake.env):
        page = ct.report(lake_log, env=env, out=tmp_path / "report.md").read_text()
        assert page.count("![state]") >= 3
        pictures.append(min((tmp_path / "report_figures").glob("state-*.png")).read_bytes())
    assert pictures[0] != pictures[1]


@pytest.mark.slow
def test_the_page_works_offline_on_a_desk_and_a_phone(browser, study):
    for width in (1200, 375):
        page = visit(browser, study.report, width)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        box = page.locator("#summary" if width > 700 else ".answer-top li >> nth=0").bounding_box()
        assert box["y"] + box["height"] < 800
    assert page.pdf().startswith(b"%PDF")


@pytest.mark.slow
def test_the_table_sorts_and_searches_50000_states(browser, tmp_path):
    state = np.arange(100_000) // 2
    table = one_step_table(
        [f"s{n}" for n in state], [True, False] * 50_000, state * np.tile([1, 0], 50_000)
    )
    effects, ranking = ct.estimate(table, resamples=20), ct.rank(table, method="frequency")
    page = visit(
        browser, ct.report(table, effects=effects, ranking=ranking, out=tmp_path / "r.html")
    )
    assert len(column(page, 2)) == 25 and "50,000" in page.text_content("#count")
    for _ in range(2):
        page.click("#all th:has-text('Effect')")
    assert column(page, 2)[:2] == ["s49999", "s49998"]
    page.click("#next")
    assert column(page, 2)[0] == "s49974"
    page.fill("#search", "S31415")
    assert column(page, 2) == ["s31415"]
    rank = column(page, 1)[0]
    for typed in ("  s31415 ", f"{rank}\ts31415", f"#{rank}", f"Situation #{rank}", f"a (#{rank})"):
        page.fill("#search", typed)
        assert column(page, 2)[0] == "s31415"
    page.fill("#search", "s314")
    assert column(page, 2)[0] == "s314" and "of 111" in page.text_content("#count")
    page.fill("#search", "")
    page.click("#all th:has-text('State')")
    assert column(page, 2)[8:12] == ["s8", "s9", "s10", "s11"]
    page.check("#clear")
    assert page.text_content("#count") == "No match"


@pytest.mark.slow
def test_users_text_stays_text_in_the_browser(browser, hostile, tmp_path):
    page = visit(browser, ct.report(hostile, out=tmp_path / "report.html"))
    assert page.evaluate("window.ran") is None
    assert sorted(column(page, 2)) == sorted(HOSTILE)
    assert HOSTILE[1] in page.text_content("#faults .card h4")


def test_users_text_stays_text_in_markdown_plots_notebooks_and_terminals(hostile, tmp_path, capsys):
    effects, tags, texts = ct.estimate(hostile), [], []
    page = ct.report(hostile, effects=effects, out=tmp_path / "a b.md").read_text()
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(MarkdownIt().enable("table").render(page))
    assert not {"script", "a", "em"} & set(tags) and (tags.count("img"), tags.count("h1")) == (1, 1)
    assert set(HOSTILE[:3]) <= set(texts)
    assert "<script>" not in effects._repr_html_()
    print(effects)
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and "[/bold]" in printed


@pytest.mark.slow
def test_every_result_plots(study):
    for result in (study.effects, study.ranking, study.curves, study.comparison):
        assert result.plot()._repr_png_().startswith(b"\x89PNG")
        assert "<table" in result._repr_html_()


@pytest.mark.slow
def test_results_of_another_log_are_refused(study, lake_log, tmp_path):
    with pytest.raises(ct.InputError, match="not in the log"):
        ct.report(lake_log, effects=study.effects, out=tmp_path / "report.html")
    with pytest.raises(ct.InputError, match="measured on this log"):
        ct.report(lake_log, curves=study.curves, out=tmp_path / "report.html")


def test_saved_results_keep_their_checks_and_options(lake, tmp_path):
    log = lake.collect(400, 0, abstraction=lambda state: state % 3)
    ct.estimate(log, estimator="markov", resamples=70, seed=4).save(tmp_path / "effects.csv")
    options = {"effects": tmp_path / "effects.csv", "ranking": ct.rank(log, method="frequency")}
    page = ct.report(log, out=tmp_path / "report.md", **options).read_text()
    assert "Warning: Markov assumption" in page and "--resamples 70 --seed 4" in page


@pytest.mark.slow
def test_the_page_has_one_order_and_every_row_opens_its_picture(browser, study):
    page = visit(browser, study.report, 390)
    cards = page.locator("#top .card code").all_text_contents()
    states = page.locator("#all td code").all_text_contents()
    steps = study.log.steps.drop_duplicates(["episode", "state"])
    gains = study.effects.to_frame().query("clear and effect > 0").set_index("state")["effect"]
    earned = (gains * steps["state"].value_counts()).dropna().sort_values(ascending=False)
    others = [state for state in study.ranking.states if state not in earned]
    order = [*earned.index, *others]
    assert states == order[:25] and cards == order[: len(cards)] and len(cards) > 2
    assert page.locator("#top .rank").all_text_contents() == [
        f"#{n + 1}" for n in range(len(cards))
    ]
    titles = page.locator("#top .card h4").all_text_contents()
    for point, title in zip(page.locator("#summary li").all_text_contents(), titles, strict=False):
        assert point.startswith(title)
    assert cut_off(page) == []
    for link in page.locator("#summary a, nav a").all():
        assert page.locator(link.get_attribute("href")).count() == 1
    page.click("#next")
    page.click("#all tbody tr >> nth=20")
    assert page.locator("#state-picture rect").count() == 81
    assert page.text_content("#state-key") == order[45]


@pytest.mark.slow
def test_the_page_has_a_dark_theme(browser, study):
    shade = "getComputedStyle(document.body).backgroundColor"
    assert visit(browser, study.report).evaluate(shade) == "rgb(255, 255, 255)"
    assert visit(browser, study.report, color_scheme="dark").evaluate(shade) == "rgb(20, 24, 30)"


@pytest.fixture(scope="module")
def episode_page(tmp_path_factory):
    def policy(state):
        return 0 if state in (36, 33) else 2 if state in (21, 35) else 1

    found = ct.explain("CliffWalking-v1", policy, max_steps=150, budget=40_000, progress=False)
    found.save(path := tmp_path_factory.mktemp("episode") / "episode.html")
    return found, path


def shown_step(page):
    step = int(re.match(r"\d+", page.text_content("#step"))[0])
    assert step == int(page.input_value("#slider"))
    return step


def test_an_explanations_page_shows_each_step_and_plays_the_rescue(browser, episode_page):
    found, path = episode_page
    page, frames = visit(browser, path), set()
    assert (
        shown_step(page) == found.lost[0]
        and page.text_content("#margin") == "not sought from step 0 on"
    )
    for step, action in ((0, "up"), (1, "right"), (11, "down")):
        page.fill("#slider", str(step))
        assert page.text_content("#action") == action
        frames.add(page.get_attribute("#frame", "src"))
    assert len(frames) == 3 and page.text_content("#observation") == "row 1, column 9"
    page.fill("#slider", "150")
    assert "has ended" in page.text_content("#step")
    assert page.get_attribute("#frame", "src") != page.get_attribute("#rescued-frame", "src")
    page.click("#play")
    page.wait_for_function("document.getElementById('slider').valueAsNumber % 150 > 2")
    page.click("#to-lost")
    assert shown_step(page) == found.lost[0]


def test_dots_keys_and_the_back_button_select_the_right_step(browser, episode_page):
    page = visit(browser, episode_page[1], 390)
    dot = page.locator("#timeline circle").last
    box = dot.bounding_box()
    page.mouse.click(box["x"] + box["width"] + 1, box["y"] - 5)
    assert shown_step(page) == (step := int(dot.get_attribute("data-step")))
    page.keyboard.press("ArrowLeft")
    assert shown_step(page) == step - 1
    page.goto("about:blank")
    page.go_back()
    shown_step(page)


def test_the_timeline_fits_a_phone_with_its_numbers_and_fits_the_paper(browser, episode_page):
    page = visit(browser, episode_page[1], 390)
    top, bottom = (page.locator(name).bounding_box() for name in ("#frame", "#better"))
    assert top["y"] >= 0 and bottom["y"] + bottom["height"] <= 801
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page = visit(browser, episode_page[1])
    page.emulate_media(media="print")
    page.add_style_tag(content="main { width: 600px }")  # Printing sends no resize event.
    box = page.locator("#timeline circle").last.bounding_box()
    chart = page.locator("#timeline").bounding_box()
    assert box["x"] < chart["x"] + chart["width"]
