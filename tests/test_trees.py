import numpy as np
import pytest
from sklearn.tree import DecisionTreeRegressor

from causaltraj.models.regression_tree import fit_tree
from causaltraj.models.rules import Condition, Rule
from causaltraj.models.splits import Wordiness, best_cut, variance_reduction
from causaltraj.models.trees import Forest, Split, leaves, tree_from_data, tree_to_data
from causaltraj.states.vocabulary import Vocabulary

POINTS = np.random.default_rng(0).normal(0, 1, (2000, 4)).astype(np.float32)


@pytest.mark.parametrize("seed", range(5))
def test_a_plain_cut_is_scikit_learns(seed):
    target = np.sin(POINTS @ np.random.default_rng(seed).normal(0, 1, 4))
    statistics = np.column_stack([np.ones(len(target)), target])
    cut = best_cut(POINTS, statistics, variance_reduction(1), np.zeros(4, bool), Wordiness())
    theirs = DecisionTreeRegressor(max_depth=1).fit(POINTS, target).tree_
    assert cut.terms == ((theirs.feature[0], 1),)
    assert cut.threshold == pytest.approx(theirs.threshold[0], abs=1e-5)


def test_a_slanted_border_takes_one_condition_and_neighbours_that_agree_are_merged():
    target = 1.0 * (POINTS[:, 1] + 0.5 * POINTS[:, 3] > 0.3)
    tree = fit_tree(POINTS, target[:, None], 2, allows_sums=True)
    assert [feature for feature, _ in tree.terms] == [1, 3]
    assert (tree.terms[1][1], tree.threshold) == pytest.approx((0.5, 0.3), abs=0.05)
    faint = (POINTS[:, 0] > 0) + 0.01 * POINTS[:, 2]
    assert len(leaves(fit_tree(POINTS, faint[:, None], 8))) == 2


def leaf_at(tree, values):
    forest = Forest([tree])
    return forest.nodes[forest.leaves_at(values[None], np.zeros(1, int))[0]]


def test_a_rules_words_agree_with_its_members_and_old_rules_keep_theirs():
    at_threshold = np.float32([0.3])
    new = tree_to_data(Vocabulary(["x"]).named_leaves(Split(((0, 1.0),), 0.3, (), ())))
    assert leaf_at(tree_from_data(new), at_threshold) == "x <= 0.3"
    assert leaf_at(tree_from_data([0, 0.3, "below", "above"]), at_threshold) == "above"
    rule = Rule((Condition(0, at_most=0.3),))
    assert rule.holds_in(at_threshold[None]).all()


def test_conditions_are_worded_for_people():
    names = ["left_leg_contact", "weekday", "y_velocity", "angle"]
    values = np.column_stack([np.arange(2000) % 2, np.arange(2000) % 7, POINTS[:, :2]])
    words = Vocabulary.of(names, values, task="LunarLander").condition_words
    assert words(Condition(0, above=0.5)) == "left leg down"
    assert words(Condition(1, 4.5, 5.5)) == "weekday = 5"
    assert words(Condition(2, -0.000003, 0.0001)) == "y_velocity about 0"
    assert words(Condition(3, above=0.1)) == "angle > 0.1 rad (leaning left)"
