import os
import shutil

# Two test processes share two cores; more threads would only fight over them.
for library in ("OMP", "OPENBLAS", "MKL"):
    os.environ.setdefault(f"{library}_NUM_THREADS", "1")

import pytest  # noqa: E402

from benchmarks.cases import lava_case, toy_case  # noqa: E402


@pytest.fixture(scope="session")
def lake():
    return toy_case("FrozenLake-v1")


@pytest.fixture(scope="session")
def lake_log(lake):
    return lake.collect(600, seed=0)


@pytest.fixture(scope="session")
def branch_log(lake):
    return lake.collect(150, seed=0, design="branch")


@pytest.fixture(scope="session")
def layout():
    return lava_case(abstraction="minigrid-pose", env_seed=0)


@pytest.fixture(scope="module")
def browser():
    path = (
        os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    )
    if path is None:
        pytest.skip("no Chromium on PATH or in $CHROMIUM")
    quiet = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    quiet += ["--disable-background-networking", "--disable-component-update"]
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)
