"""The whole pipeline, as `run` and `demo` use it."""

import inspect
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from causaltraj.effects.estimate import check_estimator, checked_options, estimate
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.result import Effects
from causaltraj.errors import InputError, check_count
from causaltraj.evaluation.comparison import Comparison
from causaltraj.evaluation.curves import Curves, join_runs
from causaltraj.evaluation.prune import check_evaluation, default_methods, prune
from causaltraj.logs.files import check_folder
from causaltraj.logs.log import Log
from causaltraj.logs.schema import AnyPath
from causaltraj.options import as_list, names
from causaltraj.ranking.rank import rank
from causaltraj.ranking.result import Ranking
from causaltraj.reporting.command import command, log_options
from causaltraj.reporting.findings import Findings
from causaltraj.reporting.pages import write_page
from causaltraj.reporting.report import gather
from causaltraj.rollout.collect import collect
from causaltraj.rollout.protocols import PolicyLike
from causaltraj.rollout.workers import open_executor

MAX_REPEATS = 1000
DEMO_ENV = "MiniGrid-LavaCrossingS9N1-v0"
DEMO_AGENT = Path(__file__).parent / "agents" / "lava-crossing.onnx"
DEMO_EPISODES, DEMO_EVAL_EPISODES = 3000, 100


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """What `run` made. `log`, `effects` and `ranking` are the first repeat's."""

    log: Log
    effects: Effects
    ranking: Ranking
    curves: Curves
    comparison: Comparison | None
    diagnostics: tuple[Diagnostic, ...]
    report: Path
    _findings: Findings

    def __repr__(self) -> str:
        return f"Study({self.log}, report at {self.report})"


def run(
    env: Any,
    policy: PolicyLike | AnyPath,
    *,
    out: AnyPath,
    repeats: int = 1,
    estimator: str | None = None,
    covariates: Sequence[str] = (),
    discount: float | None = None,
    level: float = 0.95,
    resamples: int = 1000,
    methods: Sequence[str] = (),
    rankings: Sequence[Ranking | AnyPath] = (),
    pass_threshold: float | None = None,
    eval_episodes: int = 200,
    seed: int = 0,
    workers: int = 1,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **collecting: Any,
) -> Study:
    """Collect, estimate, rank, prune, compare and report, into the folder `out`.

    Further options are those of `collect`. The first of `methods` gives the saved ranking. Each
    repeat has a log and evaluation episodes of its own. The same call resumes unfinished logs.
    """
    folder = Path(out)
    check_folder(folder)
    check_count("repeats", repeats, 1, MAX_REPEATS)
    check_estimator(estimator, checked_options(discount, level, resamples, seed, covariates))
    check_evaluation(methods, eval_episodes, level, discount, pass_threshold, seed)
    for name in collecting.keys() - inspect.signature(collect).parameters.keys():
        raise InputError(f"run has no option {name!r}.")
    first, *others = names(methods) or default_methods(collecting.get("design", "state"))
    _check_design(collecting.get("design", "state"), estimator, [first, *others])
    given = [Ranking.load(ranking) for ranking in as_list(rankings)]
    estimating: dict[str, Any] = {
        "estimator": estimator,
        "covariates": names(covariates),
        "resamples": resamples,
    }
    ranking_options = {"discount": discount, "pass_threshold": pass_threshold}
    evaluating: dict[str, Any] = {"eval_episodes": eval_episodes, "level": level}
    system = {k: v for k, v in collecting.items() if k in inspect.signature(prune).parameters}

    curves = []
    with open_executor(workers, scheduler, executor) as pool:
        for repeat in range(repeats):
            own_seed = repeat_seed(seed, repeat)
            shared: dict[str, Any] = {"seed": own_seed, "executor": pool, "progress": progress}
            place = folder / "repeats" / str(repeat + 1) if repeat else folder
            log = collect(env, policy, out=place / "log", **collecting, **shared)
            ranking = rank(log, method=first, seed=own_seed, **ranking_options)
            if repeat == 0:
                effects = estimate(log, discount=discount, level=level, seed=seed, **estimating)
                effects.save(folder / "effects.csv")
                ranking.save(folder / "ranking.csv")
                main_log, main_ranking = log, ranking
            ranked = [rank(log, method=m, seed=own_seed, **ranking_options) for m in others]
            options = system | evaluating | shared
            curves.append(prune(log, env, policy, rankings=[ranking, *ranked, *given], **options))
            join_runs(curves).save(folder / "curves.csv")

    asked = (
        estimating | ranking_options | evaluating | {"methods": names(methods), "repeats": repeats}
    )
    files = [str(r) if isinstance(r, str | Path) else "RANKING" for r in as_list(rankings)]
    line = _command(main_log, asked | {"rankings": tuple(files)})
    wrappers = as_list(collecting.get("wrappers"))
    findings = gather(main_log, effects, main_ranking, curves, [line], env, wrappers, seed)
    if findings.comparison is not None:
        findings.comparison.save(folder / "comparison.csv")
    for name in ("report.html", "report.md"):
        write_page(findings, folder / name)
    results = main_log, effects, main_ranking, join_runs(curves), findings.comparison
    return Study(*results, tuple(findings.diagnostics), folder / "report.html", findings)


def _check_design(design: str, estimator: str | None, methods: Sequence[str]) -> None:
    """Refuse now what the verbs would refuse only after the log was collected."""
    for name in (estimator or "auto", *methods):
        needs_forks = name.endswith("paired")
        takes_either = name in ("auto", "effect", "impact", "frequency", "random")
        if not takes_either and needs_forks != (design == "branch"):
            wanted = "branch" if needs_forks else "state or step"
            raise InputError(f"{name!r} needs the design {wanted}, not {design!r}.")


def repeat_seed(seed: int, repeat: int) -> int:
    """Hashed, so that studies with neighbouring seeds share no repeat."""
    return int(np.random.SeedSequence([seed, repeat]).generate_state(1)[0]) if repeat else seed


def _command(log: Log, asked: Mapping[str, Any]) -> str:
    defaults = inspect.signature(run).parameters
    changed = {name: value for name, value in asked.items() if value != defaults[name].default}
    return command(
        "run", log_options(log) | {"episodes": log.n_episodes} | changed | {"out": "DIR"}
    )


def demo(*, out: AnyPath = "causaltraj-demo", seed: int = 0, progress: bool = True) -> Study:
    """Study the neural agent that ships in the package, on MiniGrid's lava crossing."""
    return run(
        DEMO_ENV,
        DEMO_AGENT,
        out=out,
        stochastic=True,
        episodes=DEMO_EPISODES,
        eval_episodes=DEMO_EVAL_EPISODES,
        seed=seed,
        workers=min(2, os.cpu_count() or 1),
        progress=progress,
    )
