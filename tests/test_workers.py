import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import causaltraj as ct
from causaltraj.logs.settings import SystemOptions
from causaltraj.rollout.simulator import Simulator
from causaltraj.rollout.system import build_system
from causaltraj.rollout.workers import Runner
from tests.helpers import Counter


def assert_same(log, other):
    for table in ("steps", "episodes", "states"):
        pd.testing.assert_frame_equal(getattr(log, table), getattr(other, table))


@pytest.mark.slow
def test_processes_and_threads_give_the_same_log_and_curves(layout):
    log = layout.collect(250, 0)
    assert_same(layout.collect(250, 0, workers=2), log)
    options = {"methods": ["frequency"], "eval_episodes": 20, "progress": False}
    with ThreadPoolExecutor(2) as threads:
        assert_same(layout.collect(250, 0, executor=threads), log)
        spread = ct.prune(log, layout.env, layout.policy, executor=threads, **options)
    alone = ct.prune(log, layout.env, layout.policy, **options)
    pd.testing.assert_frame_equal(spread.to_frame(), alone.to_frame())


@pytest.mark.slow
def test_a_policy_from_a_script_without_a_main_guard(tmp_path):
    (tmp_path / "script.py").write_text(
        "import causaltraj as ct\n"
        "def act(state): return state % 4\n"
        "a, b = (ct.collect('FrozenLake-v1', act, episodes=300, workers=n) for n in (1, 2))\n"
        "assert a.steps.equals(b.steps)\n"
    )
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_dask_needs_no_shared_disk_and_survives_a_killed_worker(tmp_path, lake, lake_log):
    distributed = pytest.importorskip("distributed")
    source = tmp_path / "private" / "slow_policy.py"
    source.parent.mkdir()
    source.write_text(
        f"import time\ndef act(s):\n    time.sleep(2e-4)\n    return {lake.policy.actions}[s]\n"
    )
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_port": 0}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        ThreadPoolExecutor(1) as thread,
    ):
        policy, out = ct.load_policy(f"{source}:act"), tmp_path / "log"
        source.unlink()
        options = {"episodes": 600, "out": out, "scheduler": cluster.scheduler_address}
        running = thread.submit(ct.collect, lake.env, policy, **options)
        while not list(out.glob("steps/[0-9]*")) and not running.done():
            time.sleep(0.01)
        os.kill(next(iter(cluster.workers.values())).pid, signal.SIGKILL)
        assert not running.done()
        assert_same(running.result(timeout=120), lake_log)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_an_exception_arrives_with_its_traceback_and_seed(tmp_path, workers):
    bad_seed = int(ct.collect(Counter, lambda _: 0, episodes=300).episodes["seed"][250])

    class Fragile(Counter):
        def reset(self, *, seed=None, options=None):
            if seed == bad_seed:
                raise KeyError("the simulator broke")
            return super().reset(seed=seed)

    with pytest.raises(ct.EpisodeError) as caught:
        ct.collect(Fragile, lambda _: 0, episodes=900, out=tmp_path, workers=workers)
    for part in ("episode 250", str(bad_seed), "in reset", "KeyError: 'the simulator broke'"):
        assert part in str(caught.value)
    assert ct.read_log(tmp_path).n_episodes == 200


def test_a_worker_keeps_a_systems_caches_under_other_states_but_not_for_another_system():
    def count_visit(simulator):
        seen = simulator.system.caches["visits"]
        return seen.remember("count", seen.get("count", 0) + 1)

    system, other = (build_system("FrozenLake-v1", lambda _: 0, SystemOptions()) for _ in range(2))
    with ThreadPoolExecutor(1) as thread:
        counts = [
            next(Runner(Simulator(one), thread).map([count_visit]))
            for one in (system, system.without_states(), other)
        ]
    assert counts == [1, 2, 1]
