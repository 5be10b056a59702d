"""Which module may import which, and which libraries wait until they are needed."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

import causaltraj as ct
from tests.helpers import ROOT

PACKAGE = ROOT / "causaltraj"
LOG = ROOT / "data" / "frozen-lake"
FOLDERS = [
    *("agents", "core", "stats", "pages", "logs", "models", "tasks", "states", "policies", "edits"),
    *("simulators", "rollout", "recording", "trials", "effects", "ranking", "deploy", "verbs"),
    *("study", "cli"),
]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}
PUBLIC = {name: f"causaltraj.{module}" for module, names in ct._EXPORTS.items() for name in names}


def import_statements(node, with_type_checking):
    """At any depth, so that late imports count."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    children = (
        node.orelse if is_for_types and not with_type_checking else ast.iter_child_nodes(node)
    )
    for child in children:
        yield from import_statements(child, with_type_checking)


def imported_by(module, with_type_checking):
    """The package's own modules. A public name stands for the module that defines it."""
    found = set()
    for node in import_statements(ast.parse(MODULES[module].read_text()), with_type_checking):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
            continue
        assert not node.level, f"{module} has a relative import"
        for alias in node.names:
            inner = f"{node.module}.{alias.name}"
            if inner in MODULES:
                found.add(inner)
            elif node.module != "causaltraj":
                found.add(node.module)
            elif alias.name != "__version__":
                found.add(PUBLIC[alias.name])
    return found & MODULES.keys()


def place_of(module):
    """The package itself hands out every verb, so it ranks with the commands."""
    folder = module.removeprefix("causaltraj").removeprefix(".").partition(".")[0]
    return FOLDERS.index("cli" if folder in ("", "__main__") else folder)


def test_every_folder_has_its_place():
    folders = {path.relative_to(PACKAGE).parts[0] for path in MODULES.values()}
    assert folders - {"__init__.py", "__main__.py"} == set(FOLDERS)


def test_imports_point_up_the_folders():
    wrong = [
        f"{module} imports {other}"
        for module in MODULES
        for other in imported_by(module, with_type_checking=True)
        if place_of(other) > place_of(module)
    ]
    assert not wrong


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_modules_import_each_other_in_a_circle(folder):
    """The order of the folders leaves no room for a circle through two of them."""
    own = [module for module in MODULES if FOLDERS[place_of(module)] == folder]
    graph = {module: imported_by(module, with_type_checking=False) for module in own}
    TopologicalSorter(graph).prepare()  # It raises an error that lists the circle.


def modules_after(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_the_commands_start_without_numpy():
    assert not {"numpy", "pandas"} & modules_after("import causaltraj.cli")


@pytest.mark.slow
def test_analysing_a_log_imports_no_environments_and_no_forests():
    analysis = f"import causaltraj as ct; ct.estimate({str(LOG)!r}); ct.rank({str(LOG)!r})"
    assert not {"gymnasium", "econml"} & modules_after(analysis)


@pytest.mark.slow
def test_no_public_name_imports_a_library_for_pages_before_it_is_used():
    code = "import causaltraj as ct; [getattr(ct, name) for name in ct.__all__]"
    assert not {"matplotlib", "jinja2"} & modules_after(code)


def test_the_results_of_logs_and_the_deployed_policies_need_no_environments():
    names = "Curves", "Comparison", "Gate", "Program", "PatchedPolicy", "RegularizedPolicy"
    code = f"import causaltraj as ct; [getattr(ct, name) for name in {names}]"
    assert "gymnasium" not in modules_after(code)


@pytest.mark.parametrize("verb", [["rank"], ["interact", "--top", "4"]])
@pytest.mark.slow
def test_verbs_that_only_read_logs_import_no_plots_and_no_environments(verb):
    arguments = [*verb, str(LOG)]
    code = f"from causaltraj.cli import app; app({arguments}, standalone_mode=False)"
    assert not {"gymnasium", "matplotlib"} & modules_after(code)
