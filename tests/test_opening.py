"""A report's first screen against its tables, and its table of states as people use it."""

import re
import shlex
import sys
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from causaltraj import cli
from causaltraj.core.text import number, percent
from causaltraj.tasks.words import view_sketch
from causaltraj.verbs.compare.view import _lead_sentence
from causaltraj.verbs.interact.view import pair_meaning, pairs_section
from tests.browsing import column, cut_off, visit
from tests.helpers import Counter, one_step_table

UGLY_NUMBER = r"\de[+-]\d|\.\d*0{5}\d|\.\d*9{6}"


def wrong_at_three(step):
    return 2 * (step != 3)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """The reward is the action, so the policy earns 8 of 10, and random play 5."""
    options = {"episodes": 300, "methods": ["auto", "random"], "eval_episodes": 40}
    out = tmp_path_factory.mktemp("study")
    return ct.run(Counter, wrong_at_three, out=out, progress=False, **options)


@pytest.fixture(scope="module")
def lake_page(lake_log, tmp_path_factory):
    return ct.report(lake_log, out=tmp_path_factory.mktemp("lake") / "report.html")


def figures(text):
    return [float(word) for word in re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))]


def test_the_four_answers_say_what_the_tables_hold(study):
    good, which, wrong, simple = study._story.answers
    random = study.curves.to_frame()["default_return"][0]
    assert figures(good.lead) == pytest.approx([8, random], abs=0.01)

    gains = study.effects.to_frame().query("clear and effect > 0").set_index("state")
    assert figures(which.lead) == [len(gains), 5] == [4, 5]
    told = [figures(point) for point, _ in which.points]
    assert [own[0] for own in told] == [1, 2, 3]
    for (_, state, _, *effect, met), named in zip(
        told, gains.nlargest(3, "effect").itertuples(), strict=True
    ):
        assert f"{state:.0f}" == named.Index and met == 100
        assert effect == pytest.approx([named.effect, named.ci_low, named.ci_high], abs=0.05)

    gain = study.faults.return_after - study.faults.return_before
    expected = [1, gain, *study.faults.search.gain_interval]
    assert figures(wrong.lead) == pytest.approx(expected, abs=0.01) and gain == 2 and wrong.is_alert
    assert wrong.detail.startswith("State 3: it takes")

    row = study.program.chosen_row
    assert figures(simple.lead)[:2] == pytest.approx([row.leaves, row.mean_return])
    assert ct.Program.load(study.report.with_name("program.csv")).leaves == row.leaves
    kept = study.curves.to_frame().query("method != 'random' and recovered >= 0.9").iloc[0]
    expected = [kept["states_kept"], 5, kept["mean_return"], 5 * kept["steps_fraction"], 5, 5]
    assert figures(simple.detail) == pytest.approx(expected, abs=0.06)


def test_the_page_the_terminal_and_a_notebook_give_the_same_answers(study):
    markdown = study.report.with_suffix(".md").read_text()
    for text in (str(study), study._repr_html_(), study.report.read_text(), markdown):
        places = [text.index(answer.lead) for answer in study._story.answers]
        assert places == sorted(places)
    assert not re.search(UGLY_NUMBER, re.sub("SHA-256.*", "", markdown))
    assert markdown.index("Can you trust this?") < markdown.index("which ranking is best?")


@pytest.mark.slow
def test_the_searches_can_be_turned_off(tmp_path):
    options = {"episodes": 20, "methods": ["auto"], "eval_episodes": 10}
    off = {"debug_budget": 0, "simplify_budget": 0}
    study = ct.run(Counter, wrong_at_three, out=tmp_path, **options, **off)
    assert study.program is study.faults is None and not (tmp_path / "program.csv").exists()
    assert "No search for faults was run" in str(study)


@pytest.mark.slow
def test_a_system_that_can_have_no_program_still_gets_its_report(tmp_path):
    options = {"episodes": 20, "methods": ["auto"], "eval_episodes": 10, "debug_budget": 0}
    study = ct.run(Counter, lambda _: 0, out=tmp_path, **options)
    assert study.program is None
    assert "no lead for a program to keep" in (tmp_path / "report.md").read_text()


def test_print_shows_what_the_command_line_shows(lake_log, tmp_path, monkeypatch, capsys):
    lake_log.steps.to_parquet(path := tmp_path / "steps.parquet")
    for verb in ("estimate", "rank", "interact"):
        monkeypatch.setattr(sys, "argv", ["causaltraj", verb, str(path)])
        with pytest.raises(SystemExit):
            cli.main()
        result = getattr(ct, verb)(path)
        assert capsys.readouterr().out == f"{result}\n" != f"{result!r}\n"
        assert not re.search(UGLY_NUMBER, str(result))
        assert result._repr_html_().startswith("<div>")


def test_cards_go_to_proven_findings_and_a_caveat_stands_beside_its_answer(tmp_path):
    rng = np.random.default_rng(0)
    state = np.r_[np.arange(3000) // 3, np.full(300, 5000)]
    followed = rng.random(len(state)) < 0.5
    table = one_step_table(
        state, followed, followed * (state == 5000) + rng.normal(size=len(state))
    )
    ranking = ct.rank(table, method="effect")
    rank = ranking.states.index("5000") + 1
    page = ct.report(table, ranking=ranking, out=tmp_path / "r.md").read_text()
    assert rank > 8 and re.findall(r"^\| (\d+) \| State (\d+)", page, re.M) == [("1", "5000")]
    assert re.search(r"earn the reward\?\*\* .*\n.*5000.*\n  - Caveat: The log is too small", page)
    assert "Warning: Enough data" in page and "No check found a problem" not in page


def test_a_passed_check_asks_for_no_more_episodes(lake_log):
    rng = np.random.default_rng(0)
    for episodes, is_enough in ((2000, True), (270, False)):
        followed = np.arange(episodes) % 2 == 0
        table = one_step_table(np.arange(episodes) // 2 % 9, followed, rng.normal(size=episodes))
        (check,) = [c for c in ct.estimate(table).diagnostics if c.name == "Enough data"]
        assert check.passed is is_enough is ("would take about" not in check.verdict)


@pytest.mark.parametrize(
    ("kind", "means", "words"),
    [
        ("substitutes", (439, 281, 312, 100), "overlap"),
        ("substitutes", (439, 430, 425, 100), "either will do"),
        ("substitutes", (0, 100, 100, 0), "in each other's way"),
        ("complements", (400, 105, 110, 100), "need each other"),
        ("complements", (400, 200, 220, 100), "help each other"),
    ],
)
def test_a_pairs_words_follow_its_four_returns(kind, means, words):
    names = ("mean_both", "mean_state_only", "mean_other_only", "mean_neither")
    row = SimpleNamespace(kind=kind, ci_low=-10, ci_high=10, **dict(zip(names, means, strict=True)))
    assert words in pair_meaning(row)


def test_as_many_pairs_are_drawn_as_are_listed(lake_log):
    table = ct.interact(lake_log).to_frame().head(11).assign(kind="complements")
    text, bullets, pictures, *_ = pairs_section(ct.Interactions.load(table), str).blocks
    assert "11 clearly interact. The clearest 8 are" in text.text and len(bullets.lines) == 8
    assert pictures.pictures


def test_a_range_that_leaves_out_zero_beside_chance_is_explained():
    assert "leaves out zero" in _lead_sentence({"difference": 1, "p_holm": 0.2, "ci_low": 0.1})
    assert "leaves out zero" not in _lead_sentence({"difference": 1, "p_holm": 0.2, "ci_low": -1})


@pytest.mark.slow
def test_a_comparisons_report_has_one_figure_for_an_effect(lake, lake_log, tmp_path):
    changes = ct.compare(lake.collect(600, seed=1), lake_log)
    page = ct.report(lake_log, comparison=changes, out=tmp_path / "r.md").read_text()
    assert "estimated by aipw" in page and "The estimator is aipw" in page
    given = {"comparison": changes, "effects": ct.estimate(lake_log)}
    assert "are by ipw, so" in ct.report(lake_log, out=tmp_path / "r.md", **given).read_text()


def test_a_method_has_one_colour_and_the_target_is_marked():
    rng = np.random.default_rng(0)
    methods = [
        "auto",
        *(
            f"{m}:{o}"
            for m in ("ochiai", "wong2", "zoltar", "tarantula")
            for o in ("kept", "mutated")
        ),
    ]
    curves = [
        pd.DataFrame(
            {"states_fraction": [0, a, 1], "steps_fraction": [0, 1 - a, 1], "method": m}
        ).assign(recovered=[0, 0.9, 1], run="1")
        for m, a in zip(methods, rng.random(9), strict=True)
    ]
    colours = []
    for axes in ct.Curves.load(pd.concat(curves)).plot().axes:
        legend = axes.get_legend()
        pairs = zip(legend.get_texts(), legend.get_lines(), strict=True)
        colours.append({text.get_text(): line.get_color() for text, line in pairs})
        assert [text.get_position()[1] for text in axes.texts] == [0.9]
    assert colours[0] == colours[1]


def test_a_view_is_drawn_as_the_agent_stands_on_the_grid():
    env = gym.make("minigrid:MiniGrid-Empty-5x5-v0").unwrapped
    env.reset(seed=0)
    env.agent_pos = (2, 2)  # The goal is one cell east and one south.
    for env.agent_dir in (0, 1):
        sketch = view_sketch(env.gen_obs()["image"], env.agent_dir)
        assert sketch.direction == env.agent_dir
        assert sketch.layout.split("/")[sketch.y + 1][sketch.x + 1] == "G"


@pytest.mark.parametrize(
    ("value", "digits", "text"),
    [(100, 2, "100"), (999.7, 3, "1,000"), (np.float32(1.0000002), 3, "1"), (2e-5, 3, "0.00002")],
)
def test_numbers_are_written_out(value, digits, text):
    assert number(value, digits) == text
    assert percent(0.9996) == "99.9%"


@pytest.mark.slow
def test_the_opening_fits_a_screen_and_a_fault_can_be_searched_for(browser, study):
    page = visit(browser, study.report, 1280)
    box = page.locator("#summary").bounding_box()
    assert page.locator("#summary h2").count() == 4 and box["y"] + box["height"] < 800
    page.fill("#search", "fault")
    assert column(page, 4) == ["confirmed fault"] and "over all episodes" in column(page, 2)[0]
    card = page.text_content("#faults .card")
    assert "gains 2" in card and "in an episode that meets it" in card


@pytest.mark.slow
def test_search_takes_words_and_sorting_follows_what_is_shown(browser, lake_page):
    page = visit(browser, lake_page)
    for typed in ("row 2 column 1", "Row 2, column 1", "column 1 row 2 down"):
        page.fill("#search", typed)
        assert "Row 2, column 1 9" in column(page, 2) and len(column(page, 2)) <= 2
    page.fill("#search", "row 2 column 1")
    assert len(column(page, 2)) == 1
    page.fill("#search", "1 column 2")  # The 1 is no rank.
    assert column(page, 2) == ["Row 1, column 2 6"]
    page.fill("#search", "2")
    page.click("#all th:has-text('Effect')")
    assert len(effects := list(map(float, column(page, 5)))) > 3 and effects == sorted(effects)
    page.fill("#search", "")
    page.click("#all th:has-text('State')")
    assert column(page, 2) == sorted(column(page, 2))


@pytest.mark.slow
def test_filters_apply_after_back(browser, lake_page):
    page = visit(browser, lake_page)
    page.fill("#search", "row 2")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_function("document.querySelectorAll('#all tbody tr').length == 3")
    assert page.input_value("#search") == "row 2"


@pytest.mark.slow
def test_a_phone_shows_whole_verdicts_and_readable_charts(browser, study):
    page = visit(browser, study.report, 390)
    for cell in page.locator("#all td:nth-child(4)").all():
        assert cell.bounding_box()["x"] + cell.bounding_box()["width"] <= 390
    scales = page.evaluate(
        "[...document.querySelectorAll('.panels img')].map(i => i.width / i.naturalWidth)"
    )
    assert min(scales) * 9 / 72 * 130 > 8.9  # the pixels of a 9-point label
    assert cut_off(page) == []


@pytest.mark.slow
def test_whatever_a_card_says_of_a_rule_finds_it(browser, tmp_path):
    options = {"episodes": 150, "eval_episodes": 4, "max_steps": 100, "methods": ["auto"]}
    off = {"debug_budget": 0, "simplify_budget": 0}
    study = ct.run("CartPole-v1", "causaltraj.agents:cartpole", out=tmp_path, **options, **off)
    page = visit(browser, study.report, 390)
    assert cut_off(page) == [] and "it matters most when" in page.inner_text("#summary")
    for card in page.locator("#top .card").all():
        number, title = card.locator("h4").inner_text().split(" ", 1)
        for typed in (
            f"{number} {title}",
            title,
            title.partition(":")[0],
            *card.locator(".exact").all_inner_texts(),
        ):
            page.fill("#search", typed)
            assert number[1:] in column(page, 1), typed


@pytest.mark.slow
def test_the_copied_command_makes_the_same_report(browser, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"episodes": 60, "eval_episodes": 20, "simplify_budget": 4000, "seed": 3}
    study = ct.run("tests.helpers:Counter", f"{__name__}:wrong_at_three", out="first", **options)
    page = visit(
        browser, study.report.absolute(), permissions=["clipboard-read", "clipboard-write"]
    )
    page.click(".commands button")
    page.wait_for_function("document.querySelector('.commands button').textContent == 'Copied'")
    monkeypatch.setattr(sys, "argv", shlex.split(page.evaluate("navigator.clipboard.readText()")))
    with pytest.raises(SystemExit):
        cli.main()
    assert (tmp_path / "DIR" / "report.html").read_text() == study.report.read_text()
