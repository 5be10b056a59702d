"""A result's table is the truth: an edit takes effect, or is refused by name."""

import numpy as np
import pandas as pd
import pytest

import causaltraj as ct
from tests.helpers import ROOT, Counter

STORED = ROOT / "tests" / "fixtures" / "release-bc27a6e"


def policy(step):
    return 2 * (step not in (1, 3))


def as_text(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("faults") / "faults.csv"
    ct.debug(Counter, policy, budget=8000, progress=False).save(path)
    return as_text(path).query("confirmed == 'True'").sort_values("state")


@pytest.mark.parametrize(
    ("edit", "actions"),
    [
        (lambda table: table, [2, 2]),
        (lambda table: table.assign(better_action=["1", "2"]), [1, 2]),
        (lambda table: table.assign(confirmed=["True", ""]), [2, 0]),
        (lambda table: table.assign(state=["0", "3"]), [0, 2]),
        (lambda table: table.iloc[1:], [0, 2]),
        (lambda table: table.iloc[:1], [2, 0]),
    ],
)
def test_edits_of_faults_take_effect(table, tmp_path, edit, actions):
    edit(table).to_csv(path := tmp_path / "edited.csv", index=False)
    assert list(map(ct.PatchedPolicy(policy, path), (1, 3))) == actions
    assert ("edited" in ct.Faults.load(path).notes[0]) == (actions != [2, 2])


@pytest.mark.parametrize(
    ("name", "column", "value"),
    [
        ("state-faults.csv", "better_action", "7"),
        ("state-faults.csv", "better_action", ""),
        ("state-faults.csv", "policy_action", "sideways"),
        ("rule-faults.csv", "state", "pole_angle > 9"),
        ("network-gate.csv", "setting", "0.5"),
        ("explanation.csv", "step", "1"),
    ],
)
def test_other_edits_are_refused_by_name(name, column, value):
    kind = {"network-gate.csv": ct.Gate, "explanation.csv": ct.Explanation}.get(name, ct.Faults)
    with pytest.raises(ct.InputError, match=column):
        kind.load(as_text(STORED / name).assign(**{column: value}))


def damaged(table):
    yield from (table.iloc[1:], table.head(3))
    for column in {"provenance", "options", "search", "model", "episode", "further"} & set(table):
        cell = table[column][0]
        wrong_types = [cell.replace(f'": {old}', f'": {new}, "x": {old}') for old, new in SWAPS]
        for text in ("", "[" * 30_000, "{}", "[1]", "3", cell[:-9], *wrong_types):
            yield table.assign(**{column: [text] + [""] * (len(table) - 1)})


SWAPS = [("[", '"text"'), ("[", "[]"), ("{", "[1]"), ('"', "5")]
POINT = np.zeros(4, np.float32)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("rule-faults.csv", lambda file: ct.PatchedPolicy(lambda _: 0, file)(POINT)),
        ("state-faults.csv", lambda file: ct.PatchedPolicy(lambda _: 0, file)(3)),
        ("network-gate.csv", lambda file: ct.RegularizedPolicy(lambda _: 0, file)(POINT)),
        ("explanation.csv", lambda file: repr(ct.Explanation.load(file))),
        ("interactions.csv", lambda file: ct.Interactions.load(file).shapley),
    ],
)
def test_damage_never_gives_a_raw_traceback(name, use):
    refused = 0
    for table in damaged(as_text(STORED / name)):
        try:
            use(table)
        except ct.InputError:
            refused += 1
    assert refused > 10
