"""The verb `report`."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from causaltraj.core.checks import as_list, check_seed, refuse_unused
from causaltraj.core.errors import CausalTrajWarning, InputError, warn
from causaltraj.core.files import output_path
from causaltraj.core.inputs import files_behind, refuse_inputs
from causaltraj.core.types import AnyPath
from causaltraj.effects.diagnostics.logged_return import logged_return_check
from causaltraj.effects.diagnostics.rule_fit import rule_fit_check
from causaltraj.effects.estimate import estimate
from causaltraj.effects.fit import Diagnostic
from causaltraj.effects.interactions.factorial import why_not_factorial
from causaltraj.effects.result import Effects
from causaltraj.logs.designs import FORKING
from causaltraj.logs.log import Log, column
from causaltraj.logs.tables.read import LogSource, read_log
from causaltraj.pages.render import PAGE_SUFFIXES
from causaltraj.ranking.rank import STABILITY, rank, ranking_of
from causaltraj.ranking.result import Ranking
from causaltraj.study.command import separate_commands
from causaltraj.study.findings import Findings, Results
from causaltraj.study.story import write_pages
from causaltraj.verbs.compare.compare import compare
from causaltraj.verbs.compare.comparison import Comparison
from causaltraj.verbs.debug.faults import Faults
from causaltraj.verbs.debug.from_log.debug_log import debug_log
from causaltraj.verbs.evaluate.evaluation import Evaluation
from causaltraj.verbs.interact.interact import interact
from causaltraj.verbs.interact.interactions import Interactions
from causaltraj.verbs.prune.curves import Curves, join_runs
from causaltraj.verbs.regularize.gate import Gate
from causaltraj.verbs.simplify.program import Program


def report(
    log: LogSource,
    *,
    out: AnyPath,
    effects: Effects | AnyPath | None = None,
    ranking: Ranking | AnyPath | None = None,
    curves: Curves | AnyPath | Sequence[Curves | AnyPath] | None = None,
    evaluation: Evaluation | AnyPath | None = None,
    gate: Gate | AnyPath | None = None,
    faults: Faults | AnyPath | None = None,
    program: Program | AnyPath | None = None,
    interactions: Interactions | AnyPath | None = None,
    comparison: Comparison | AnyPath | None = None,
    env: Any = None,
    wrappers: Sequence[Any] = (),
    seed: int = 0,
    progress: bool = True,
) -> Path:
    """Write one self-contained `.html` file, or a `.md` file with a folder of figures.

    Args:
        log: A `Log`, or anything that `read_log` opens.
        out: The file to write.
        effects: This log's `Effects`, or their file. By default they are estimated.
        ranking: This log's `Ranking`, or its file. By default it is made.
        curves: `Curves` or their files, of which some must be of this log.
        evaluation: An `Evaluation` of the same policy, or its file.
        gate: A `Gate` of the same policy, or its file.
        faults: `Faults` of the same policy, or their file. By default the log is searched.
        program: A `Program` of the same policy, or its file.
        interactions: This log's `Interactions`, or their file. By default they are estimated, if
            the log's design allows it.
        comparison: The `Comparison` of this log with another policy's, or its file.
        env: The log's environment, to show the top states as rendered frames.
        wrappers: The log's wrappers, for those frames.
        seed: The seed of whatever is computed here.
        progress: Show progress on standard error, if the work takes long.
    """
    inputs = list(files_behind({**locals(), "out": None}))
    path = output_path(out, PAGE_SUFFIXES)
    refuse_inputs(path, inputs)
    if env is None and wrappers:
        refuse_unused(["wrappers"], "without env, no frame is rendered")
    check_seed(seed)
    whole = read_log(log)
    log = whole.sample
    further: dict[str, Any] = {
        "curves": [Curves.load(source) for source in as_list(curves)],
        "evaluation": _loaded(Evaluation, evaluation),
        "gate": _loaded(Gate, gate),
        "faults": _loaded(Faults, faults),
        "program": _loaded(Program, program),
        "changes": _loaded(Comparison, comparison),
    }
    if faults is None:
        further |= _logged_faults(whole, seed, progress)
    asked = _estimating(further["changes"], seed)
    given = _loaded(Effects, effects)
    if given is not None and given._is_by_action:  # The page works out the better actions itself.
        given = None
    estimated = given or estimate(whole, **asked, progress=progress)
    ranked = _loaded(Ranking, ranking) or rank(whole, seed=seed, progress=progress)
    results = Results(
        effects=_of_sample(estimated, log) if whole.is_large else estimated,
        ranking=_of_sample(ranked, log) if whole.is_large else ranked,
        interactions=_loaded(Interactions, interactions) or log_interactions(log, 0.95, seed),
        **further,
    )
    _refuse_foreign_results(log, results)
    commands = separate_commands(log, results, env, as_list(wrappers), seed)
    write_pages(gather(log, results, commands, env, as_list(wrappers), seed), path)
    return path


def _loaded(kind: Any, source: Any) -> Any:
    return None if source is None else kind.load(source)


def _logged_faults(log: Log, seed: int, progress: bool) -> dict[str, Any]:
    try:
        return {"faults": debug_log(log, None, 0.95, seed, progress)}
    except InputError as refusal:
        return {"why_no_faults": str(refusal)}


def _estimating(changes: Comparison | None, seed: int) -> dict[str, Any]:
    """As a comparison estimated its effects, so that the page has one figure for each."""
    asked = changes.provenance.options if changes and changes.is_of_logs else {}
    if not asked.get("estimators"):
        return {"seed": seed}
    names = ("covariates", "discount", "level", "resamples", "seed")
    return {"estimator": asked["estimators"][0], **{name: asked[name] for name in names}}


def _of_sample(result: Any, sample: Log) -> Any:
    """A large log's figures are the whole log's, but only the sample's states can be described."""
    table = result.to_frame()
    is_met = table["state"].isin(sample.rows.keys)
    note = (
        f"The figures are of the whole log. The descriptions and checks rest on its first "
        f"{sample.n_episodes:,} episodes, and {(~is_met).sum():,} states that those lack are "
        "left out."
    )
    return replace(result, _table=table[is_met])._noting(last=[note])


def log_interactions(log: Log, level: float, seed: int) -> Interactions | None:
    if why_not_factorial(log):
        return None
    # `estimate` has warned.
    with warnings.catch_warnings(action="ignore", category=CausalTrajWarning):
        return interact(log, level=level, seed=seed, progress=False)


def gather(
    log: Log,
    results: Results,
    commands: Sequence[str],
    env: Any,
    wrappers: Sequence[Any],
    seed: int,
) -> Findings:
    effects = results.effects.of_log(log.whole or log, estimate)
    diagnostics = *effects.diagnostics, *_ranking_checks(log, results.ranking, seed)
    joined = join_runs(results.curves) if results.curves else None
    findings = Findings(log, results, joined, _tests(joined, seed), (), commands)
    own = findings.own.mean_return if findings.own else math.nan
    further = logged_return_check(log, own, findings.default_return), rule_fit_check(log)
    checks = {check.name: check for check in (*diagnostics, *further) if check}
    findings = replace(findings, diagnostics=list(checks.values()))
    if env is None:
        return findings
    from causaltraj.simulators.frames import render_states

    try:
        frames = render_states(log, findings.states_to_render(), env, wrappers)
        return replace(findings, frames=frames)
    except InputError:
        raise
    except Exception as error:  # Pictures are not worth losing a study over.
        warn(f"The report has no frames, since rendering failed: {error!r}")
        return findings


def _tests(curves: Curves | None, seed: int) -> Comparison | None:
    if curves is None or curves.to_frame()["recovered"].isna().any():
        return None
    return compare(curves, level=curves.provenance.options.get("level", 0.95), seed=seed)


def _ranking_checks(log: Log, ranking: Ranking, seed: int) -> tuple[Diagnostic, ...]:
    if ranking.diagnostics:
        return ranking.diagnostics
    options = {"seed": seed, **ranking.provenance.options}
    asked: dict[str, Any] = {
        name: options.get(name) for name in ("discount", "pass_threshold", "seed")
    }
    try:  # A ranking from a file: its method is run again.
        return ranking_of(log, method=ranking.method, progress=False, **asked).diagnostics
    except InputError:
        return (Diagnostic(STABILITY, None, "The ranking's method cannot be run again."),)


def _refuse_foreign_results(log: Log, results: Results) -> None:
    """Those that belong to another log than the report's."""
    ours = log.provenance
    further: dict[str, Any] = {"gate": results.gate, "search for faults": results.faults}
    further |= {"evaluation": results.evaluation, "program": results.program}
    for name, found in further.items():
        if found is None or log.setup.system is None:
            continue
        theirs = found.provenance
        weights = {side.sha256["policy"] for side in (ours, theirs) if "policy" in side.sha256}
        is_alike = found is not results.gate or ours.default_action == theirs.default_action
        if len(weights) > 1 or not is_alike or ours.action_space != theirs.action_space:
            raise InputError(f"The {name} is of another policy or default action than this log.")
        if found is results.faults and ours.keys_clash_with(theirs):
            raise InputError("The faults were found under other bin edges than this log's.")
    if results.interactions and results.interactions.provenance.log_id not in (None, ours.log_id):
        raise InputError("The interactions came from another log. Give this log's own.")
    if results.changes and ours.log_id not in results.changes.provenance.options.get("logs", ()):
        raise InputError("The comparison must be of this log with another: compare LOG_A LOG_B.")
    for name, result in (("effects", results.effects), ("ranking", results.ranking)):
        remedy = f"Give the {name} that came from this log."
        states = result.to_frame()["state"]
        for state in states[~states.isin(log.rows.keys) | states.duplicated()].head(1):
            raise InputError(
                f"The state {state!r} of the {name} is listed twice or is not in the log. {remedy}"
            )
        if result.provenance.log_id not in (None, ours.log_id):
            raise InputError(
                f"The {name} came from another log, or from this one before it grew. {remedy}"
            )
    if results.effects.provenance.log_id is None and not _counts_match(log, results.effects._table):
        raise InputError(
            "The effects count other episodes than this log has, so they came from another log. "
            "Give the effects that came from this log."
        )
    origins = {part.provenance.log_id for part in results.curves}
    origins.update(*(part.to_frame().get("log_id", ()) for part in results.curves))
    if origins - {None} and ours.log_id not in origins:
        raise InputError(
            "None of the curves was measured on this log. Give the log that prune had."
        )


def _counts_match(log: Log, effects: pd.DataFrame) -> bool:
    """A table that names no log still shows it, in each state's episodes per arm."""
    rows = log.rows
    forked = column(log, "forked") if log.design in FORKING else np.zeros(len(rows.step), bool)
    state = pd.Index(rows.keys).get_indexer(effects["state"])
    arms = {"n_policy": rows.followed, "n_default": ~rows.followed}
    return all(
        np.array_equal(
            effects[name], rows.episodes_per_state(rows.randomized & arm | forked)[state]
        )
        for name, arm in arms.items()
    )
