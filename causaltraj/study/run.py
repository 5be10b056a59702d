"""The verb `run`."""

import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from causaltraj.core.calls import command
from causaltraj.core.checks import as_list, check_count, names
from causaltraj.core.errors import InputError
from causaltraj.core.executors import open_executor
from causaltraj.core.inputs import files_behind
from causaltraj.core.limits import MAX_BUDGET, MAX_EVAL_EPISODES
from causaltraj.core.reading.delimited import plain_name
from causaltraj.core.specs import name_of
from causaltraj.core.types import AnyPath
from causaltraj.effects.catalogue import (
    check_estimator,
    checked_options,
    study_estimator,
)
from causaltraj.effects.decisions import check_covariate
from causaltraj.effects.estimate import estimate
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.result import Effects
from causaltraj.logs.log import Log
from causaltraj.logs.settings import code_of, system_options
from causaltraj.logs.streams import EpisodeSeed, Purpose
from causaltraj.logs.tables.read import LogSource
from causaltraj.pages.blocks import Block, Heading
from causaltraj.pages.render import blocks_html, blocks_text
from causaltraj.policies.protocols import PolicyLike
from causaltraj.ranking.catalogue import default_methods, refuse_unused_rank_options
from causaltraj.ranking.result import Ranking
from causaltraj.rollout.opening import open_rollouts
from causaltraj.rollout.parts import scalar_columns
from causaltraj.rollout.service import Rollouts
from causaltraj.rollout.system import build_system
from causaltraj.rollout.workers import default_workers
from causaltraj.states.rules import Rules
from causaltraj.study.command import log_options
from causaltraj.study.findings import Results
from causaltraj.study.folder import (
    PAGES,
    check_study_folder,
    hanging_on_errors,
    keeping_on_failure,
    replacing_results,
    save_tables,
)
from causaltraj.study.report import gather, log_interactions
from causaltraj.study.stages import Stages
from causaltraj.study.story import Story, story_blocks, write_pages
from causaltraj.verbs.collect.collect import checked_request, collect_requested
from causaltraj.verbs.compare.comparison import Comparison
from causaltraj.verbs.debug.debug import MIN_BUDGET
from causaltraj.verbs.debug.faults import Faults
from causaltraj.verbs.evaluate.evaluation import Evaluation
from causaltraj.verbs.interact.interactions import Interactions
from causaltraj.verbs.prune.curves import Curves, join_runs
from causaltraj.verbs.prune.prune import measure_curves
from causaltraj.verbs.prune.pruning import Pruning
from causaltraj.verbs.prune.rankings import RankingPlan
from causaltraj.verbs.regularize.gate import Gate
from causaltraj.verbs.simplify.program import Program
from causaltraj.verbs.simplify.simplify import MIN_BUDGET as MIN_SIMPLIFY_BUDGET

MAX_REPEATS = 1000
ESTIMATING = ("covariates", "discount", "level", "resamples")
OF_LOG = ("effects", "ranking")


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
    _story: Story  # only its first screen, which is plain data
    gate: Gate | None = None  # if the states are rules
    faults: Faults | None = None  # unless the search was turned off
    interactions: Interactions | None = None  # if the design is `state`
    evaluation: Evaluation | None = None
    program: Program | None = None  # unless the search was turned off, or cannot suit the system

    def _blocks(self) -> list[Block]:
        return [*story_blocks(self._story), Heading(f"Report: {self.report}")]

    def __str__(self) -> str:
        return blocks_text(self._blocks())

    def _repr_html_(self) -> str:
        return blocks_html(self._blocks())

    def __repr__(self) -> str:
        return f"Study({self.log}, report at {self.report})"


def run(
    env: Any,
    policy: PolicyLike | AnyPath,
    *,
    out: AnyPath,
    episodes: int | None = None,
    design: str = "state",
    mutation_rate: float | None = None,
    abstraction_from: LogSource | None = None,
    repeats: int = 1,
    estimator: str | None = None,
    covariates: Sequence[str] = (),
    discount: float | None = None,
    level: float = 0.95,
    resamples: int = 1000,
    methods: Sequence[str] = (),
    rankings: Sequence[Ranking | AnyPath] = (),
    pass_threshold: float | None = None,
    eval_episodes: int | None = None,
    debug_budget: int | None = None,
    simplify_budget: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    executor: Executor | None = None,
    progress: bool = True,
    **collecting: Any,
) -> Study:
    """Collect, estimate, rank, prune, compare, evaluate, debug, simplify, interact and report.

    The same call resumes unfinished logs. Results are replaced all together at the end, and only
    if `run` wrote them.

    Args:
        env: The environment, as in `collect`.
        policy: The policy, as in `collect`.
        out: The folder to write.
        episodes: How many episodes each log should hold: by default 1,000, or fewer on pixels.
        design: As in `collect`.
        mutation_rate: As in `collect`.
        abstraction_from: As in `collect`.
        repeats: Independent runs, each with a log and evaluation episodes of its own.
        estimator: As in `estimate`, but the default is `aipw`, or `paired` for a branch log.
        covariates: As in `estimate`.
        discount: As in `estimate` and `rank`.
        level: The confidence level of the intervals.
        resamples: As in `estimate`.
        methods: As in `prune`. The first gives the saved ranking.
        rankings: Further rankings to measure, as in `prune`.
        pass_threshold: As in `rank`.
        eval_episodes: New episodes for each pruned policy: by default 200, or fewer under rules
            if episodes are long.
        debug_budget: The steps for finding and confirming faults, or 0 for none. By default twice
            the log's, up to 100,000, or 25,000 on pixels.
        simplify_budget: The steps for finding a small program, or 0 for none. By default twice
            the log's, up to 150,000.
        seed: The seed of every random draw.
        workers: The number of local processes: by default 1, or up to 4 under rules if the
            system is named by ids and files.
        scheduler: The address of a Dask cluster to run on instead.
        executor: Any `concurrent.futures.Executor` to run on instead.
        progress: Show progress on standard error.
        collecting: The other options of `collect`, such as `abstraction` or `max_steps`.
    """
    folder = Path(out)
    options = system_options("run", collecting)
    check_count("repeats", repeats, 1, MAX_REPEATS)
    request = checked_request(episodes, design, mutation_rate, seed, options, abstraction_from)
    estimating = checked_options(discount, level, resamples, seed, covariates)
    chosen = estimator or study_estimator(design)
    check_estimator(chosen, estimating, design)
    if eval_episodes is not None:
        check_count("eval_episodes", eval_episodes, 2, MAX_EVAL_EPISODES)
    if debug_budget not in (0, None):
        check_count("debug_budget", debug_budget, MIN_BUDGET, MAX_BUDGET)
    if simplify_budget not in (0, None):
        check_count("simplify_budget", simplify_budget, MIN_SIMPLIFY_BUDGET, MAX_BUDGET)
    files = [r for r in as_list(rankings) if isinstance(r, str | os.PathLike)]
    check_study_folder(folder, list(files_behind([env, policy, files, collecting])))
    given = [Ranking.load(ranking) for ranking in as_list(rankings)]
    plan = RankingPlan(given, names(methods) or default_methods(design), discount, pass_threshold)
    plan.check(design, seed)
    refuse_unused_rank_options(plan.methods, None, pass_threshold)
    system = build_system(env, policy, options)
    is_refitted = repeats > 1 and not system.abstraction.is_fitted and abstraction_from is None
    if is_refitted and any(ranking.provenance.abstraction for ranking in given):
        raise InputError(
            f"Each repeat fits {system.abstraction.name} anew, so no given ranking can suit them "
            "all. Leave out the rankings or the repeats."
        )
    for covariate in estimating.covariates:
        check_covariate(plain_name(covariate), scalar_columns(system))
    asked: dict[str, Any] = {name: getattr(estimating, name) for name in ESTIMATING}
    found: dict[str, Any] = {}  # the results, by the names of their files
    curves: list[Curves] = []

    def one_repeat(rollouts: Rollouts, repeat: int) -> Stages:
        own_seed = repeat_seed(seed, repeat)
        place = (folder / "repeats" / str(repeat + 1) if repeat else folder) / "log"
        own = replace(request, experiment=replace(request.experiment, seed=own_seed))
        log = collect_requested(rollouts.within(), own, place, progress)
        notes = plan.notes_on_origin(log)
        stages = Stages(rollouts, log, level, own_seed, progress)
        rollouts = stages.as_logged()
        ranked = [*plan.make(log, rollouts, own_seed, progress), *given]
        if not repeat:
            found["effects"] = estimate(
                log, estimator=chosen, seed=seed, progress=progress, **asked
            )
            found["ranking"] = ranked[0]
        count = eval_episodes or stages.pruning_episodes(len(ranked))
        pruning = Pruning(log, rollouts, count, own_seed)
        measured = measure_curves(log, pruning, plan, ranked, level, own_seed, progress)
        curves.append(measured._noting(first=notes))
        found["curves"] = join_runs(curves)
        return stages

    with (
        hanging_on_errors(found),
        replacing_results(folder) as staging,
        keeping_on_failure(folder, found),
    ):
        is_long = isinstance(system.abstraction, Rules)
        usual = default_workers([env, policy, *code_of(options)], math.inf if is_long else 0)
        with (
            open_executor(workers, scheduler, executor, usual) as pool,
            open_rollouts(system, EpisodeSeed(seed, Purpose.LOG, 0), pool) as rollouts,
        ):
            stages = one_repeat(rollouts, 0)
            for repeat in range(1, repeats):
                one_repeat(rollouts, repeat)
            found["evaluation"] = stages.evaluation()
            found["gate"] = stages.gate()
            found["faults"] = stages.faults(debug_budget)
            found["program"], why_no_program = stages.program(simplify_budget)
        log = stages.log
        is_named = isinstance(abstraction_from, str | os.PathLike)
        asked |= {
            "debug_budget": debug_budget,
            "simplify_budget": simplify_budget,
            "estimator": estimator,
            "pass_threshold": pass_threshold,
            "eval_episodes": eval_episodes,
            "methods": names(methods),
            "repeats": repeats,
            "abstraction_from": abstraction_from
            and (name_of(abstraction_from) if is_named else "OTHER_LOG"),
            "rankings": (*map(str, files), *["RANKING"] * (len(given) - len(files))),
        }
        line = _command(log, asked, system.ending_options())
        # No other verb makes quite these results, so they name the command that does.
        made = found | {n: r._noting(run=line) for n, r in found.items() if r and n not in OF_LOG}
        made["interactions"] = log_interactions(log, level, seed)
        by_repeat: dict[str, Any] = made | {"curves": [one._noting(run=line) for one in curves]}
        results = Results(**by_repeat, why_no_program=why_no_program)
        findings = gather(log, results, [line], env, as_list(options.wrappers), seed)
        made["comparison"] = findings.comparison
        save_tables(made, staging)
        story = write_pages(findings, *(staging / name for name in PAGES))
    checks = tuple(findings.diagnostics)
    opening = replace(story, sections=())
    return Study(log, diagnostics=checks, report=folder / PAGES[0], _story=opening, **made)


def repeat_seed(seed: int, repeat: int) -> int:
    """Hashed, so that studies with neighbouring seeds share no repeat."""
    return int(np.random.SeedSequence([seed, repeat]).generate_state(1)[0]) if repeat else seed


def _command(log: Log, asked: Mapping[str, Any], endings: Mapping[str, Any]) -> str:
    defaults = run.__kwdefaults__ or {}
    changed = {name: value for name, value in asked.items() if value != defaults[name]}
    return command(
        "run", log_options(log) | {"episodes": log.n_episodes} | changed | {**endings, "out": "DIR"}
    )
