"""A policy and its baseline share no modules, and the user's code cannot end the job."""

import sys
from functools import partial

import pytest

import causaltraj as ct
from tests.helpers import Chain, Counter, zero

QUIET = {"progress": False}
ENV = partial(Chain, 2, lambda env, step, action: action)
# The files of a checkout, with VALUE for its action, and the one that holds the policy.
CHECKOUTS = {
    "neighbour": {
        "knobs.py": "ACTION = VALUE",
        "policy.py": "import knobs\nact = lambda o: knobs.ACTION",
    },
    "package": {
        "agent/__init__.py": "",
        "agent/net.py": "ACTION = VALUE",
        "policy.py": "import agent.net\nact = lambda o: agent.net.ACTION",
    },
    "own search path": {
        "lib/tuned.py": "ACTION = VALUE",
        "policy.py": "import sys\nsys.path.append(__file__[:-9] + 'lib')\n"
        "import tuned\nact = lambda o: tuned.ACTION",
    },
}


@pytest.fixture(autouse=True)
def restored_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def written(folder, files, value):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text.replace("VALUE", str(value)))
    return f"{folder / 'policy.py'}:act"


def returns(policy, baseline, **options):
    found = ct.evaluate(ENV, policy, baseline=baseline, episodes=40, budget=900, **options, **QUIET)
    return [found.performance(side).mean_return for side in ("policy", "baseline")]


@pytest.mark.slow
@pytest.mark.parametrize("layout", CHECKOUTS)
def test_each_checkout_has_its_own_modules(tmp_path, layout):
    new, old = (written(tmp_path / str(n), CHECKOUTS[layout], n) for n in (0, 1))
    assert returns(new, old, workers=1 + (layout == "neighbour")) == [0, 2]
    assert returns(old, new) == [2, 0]


def test_a_helper_that_both_configure_is_not_shared(tmp_path):
    (tmp_path / "store.py").write_text("STATE = {}\nact = lambda o: STATE['action']")
    for action in (0, 1):
        text = f"from store import STATE, act\nSTATE['action'] = {action}"
        (tmp_path / f"v{action}.py").write_text(text)
    assert returns(f"{tmp_path}/v0.py:act", f"{tmp_path}/v1.py:act") == [0, 2]


def test_a_late_import_that_would_get_the_others_module_is_refused(tmp_path):
    files = {
        "late.py": "ACTION = VALUE",
        "policy.py": "def act(o):\n    import late\n    return late.ACTION",
    }
    new, old = (written(tmp_path / str(n), files, n) for n in (0, 1))
    with pytest.raises(ct.InputError, match="imports 'late' inside a function"):
        returns(new, old)


def leave(*arguments):
    sys.exit()


@pytest.mark.slow
@pytest.mark.parametrize(
    "system",
    [
        {"policy": leave},
        {"baseline": leave},
        {"env": leave},
        {"ending": leave},
        {"policy": type("Batched", (), {"act_batch": lambda *a, **k: leave()})()},
        {"policy": lambda step: leave() if step == 4 else 0, "budget": 1000, "workers": 2},
    ],
)
def test_an_exit_in_the_users_code_is_an_error(system):
    with pytest.raises(ct.EpisodeError, match="SystemExit"):
        ct.evaluate(**{"env": Counter, "policy": zero, "baseline": zero, **system}, **QUIET)


def test_a_file_that_exits_when_it_is_imported_is_refused(tmp_path):
    (tmp_path / "train.py").write_text("import sys\nact = int\nsys.exit(0)")
    with pytest.raises(ct.InputError, match=r"calls sys\.exit when it is imported"):
        ct.evaluate(Counter, f"{tmp_path}/train.py:act", **QUIET)


@pytest.mark.parametrize("folder", ["agent", "scripts"])
def test_a_file_deep_in_a_checkout_gets_that_checkouts_package(tmp_path, folder):
    name = f"{folder}_lib"
    folder = name if folder == "agent" else folder
    files = {
        f"{name}/__init__.py": "",
        f"{name}/knobs.py": "ACTION = VALUE",
        f"{folder}/policy.py": f"from {name} import knobs\nact = lambda o: knobs.ACTION",
    }
    for action in (0, 1):
        written(tmp_path / str(action), files, action)
    sys.path.insert(0, str(tmp_path / "1"))  # as when one is installed, or is the working folder
    new, old = (f"{tmp_path / str(action) / folder / 'policy.py'}:act" for action in (0, 1))
    assert returns(new, old) == [0, 2]
