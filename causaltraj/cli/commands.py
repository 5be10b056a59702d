"""One command for each verb."""

import atexit
import gc
import io
import json
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

import causaltraj as ct
from causaltraj.cli import flags as f
from causaltraj.core.errors import INTERRUPTED, CausalTrajWarning, EpisodeError, InputError
from causaltraj.core.limits import ALLOCATIONS_BETWEEN_COLLECTIONS
from causaltraj.core.text import visible

FAILURE = 1
WRONG_INPUT = 2
INTERRUPTION = 130
VERDICT_CODES = {"worse": 3, "undecided": 4}
CHECK_MARKS = {True: "ok", False: "WARNING", None: "skipped"}

app = typer.Typer(
    help="Find the decisions of a trained RL policy that earn its reward.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def demo(
    task: f.DemoTask = "lava", out: f.OutFolder = Path("causaltraj-demo"), seed: f.Seed = 0
) -> None:
    """Study an agent that ships in the package."""
    _show_study(ct.demo(task, out=out, seed=seed))


@app.command()
@f.with_flags(f.system, f.experiment, f.pruning, f.execution)
def run(
    env: f.Env,
    policy: f.Policy,
    out: f.OutFolder,
    repeats: f.Repeats = 1,
    estimator: f.Estimator = None,
    covariates: f.Covariates = None,
    resamples: f.Resamples = 1000,
    debug_budget: f.DebugBudget = None,
    simplify_budget: f.SimplifyBudget = None,
    **flags: Any,
) -> None:
    """Study a policy from start to end, and write the tables and a report into one folder."""
    _show_study(ct.run(**_given(locals())))


@app.command()
@f.with_flags(f.system, f.execution)
def evaluate(
    env: f.Env,
    policy: f.Policy,
    out: f.OutTableOrPages = None,
    episodes: f.TestEpisodes = None,
    baseline: f.Baseline = None,
    baseline_vec_normalize: f.BaselineVecNormalize = None,
    tolerance: f.ReturnTolerance = None,
    failure_tolerance: f.FailureTolerance = None,
    budget: f.TestBudget = None,
    level: f.Level = 0.95,
    **flags: Any,
) -> None:
    """Measure a policy's return and how it fails, or test whether it is worse than a baseline."""
    verdict = _make_table(ct.evaluate, locals(), ".html", ".md").verdict
    raise typer.Exit(VERDICT_CODES.get(verdict, 0))


@app.command()
@f.with_flags(f.system, f.experiment, f.execution)
def collect(env: f.Env, policy: f.Policy, out: f.OutFolder, **flags: Any) -> None:
    """Log episodes with randomized actions. The same command resumes or extends a log."""
    log = ct.collect(**_given(locals()))
    print(f"{out} holds {log.n_episodes:,} episodes of the {log.design} design.")
    from causaltraj.effects.diagnostics.logged_return import logged_return_check

    if check := logged_return_check(log):
        print(check.verdict)


@app.command()
def convert(
    table: f.Table,
    out: f.OutFolder,
    columns: f.Columns = None,
    design: f.Design = None,
    mutation_rate: f.MutationRate = None,
    features: f.FeatureColumns = None,
    abstraction: f.LearnedAbstraction = None,
    actions: f.Actions = None,
) -> None:
    """Check your own recorded episodes, and store them as a log."""
    print(f"{out} holds a {ct.convert(**_given(locals()))}.")


@app.command()
def estimate(
    log: f.Log,
    estimator: f.Estimator = None,
    covariates: f.Covariates = None,
    states: f.States = None,
    discount: f.Discount = None,
    level: f.Level = 0.95,
    resamples: f.Resamples = 1000,
    diagnostics: f.Diagnostics = False,
    workers: f.Workers = None,
    scheduler: f.Scheduler = None,
    seed: f.Seed = 0,
    out: f.OutTable = None,
) -> None:
    """Estimate each state's causal effect on the return."""
    _make_table(ct.estimate, locals())


@app.command()
def rank(
    log: f.Log,
    method: f.Method = "auto",
    discount: f.Discount = None,
    pass_threshold: f.PassThreshold = None,
    diagnostics: f.Diagnostics = False,
    workers: f.Workers = None,
    scheduler: f.Scheduler = None,
    seed: f.Seed = 0,
    out: f.OutTable = None,
) -> None:
    """Order the states by how much the policy's decision matters."""
    _make_table(ct.rank, locals())


@app.command()
@f.with_flags(f.system, f.pruning, f.execution)
def prune(
    log: f.Log,
    env: f.Env,
    policy: f.Policy,
    allow_mismatch: f.AllowMismatch = False,
    out: f.OutTable = None,
    **flags: Any,
) -> None:
    """Measure the reward that remains when the policy acts only in the top states."""
    _make_table(ct.prune, locals())


@app.command()
@f.with_flags(f.system, f.execution)
def regularize(
    env: f.Env,
    policy: f.Policy,
    out: f.OutTable = None,
    budget: f.Budget = 250_000,
    eval_episodes: f.EvalEpisodes = None,
    level: f.Level = 0.95,
    **flags: Any,
) -> None:
    """Learn in which moments the policy is needed, and how few steps those are."""
    _make_table(ct.regularize, locals())


@app.command()
@f.with_flags(f.system, f.execution)
def debug(
    env: f.Env,
    policy: f.Policy,
    out: f.OutTable = None,
    budget: f.SearchBudget = None,
    reference: f.Reference = None,
    level: f.Level = 0.95,
    export: f.PatchFile = None,
    **flags: Any,
) -> None:
    """Find edits that make the policy better, and confirm them."""
    _make_table(ct.debug, locals(), exports=[".py"])


@app.command()
@f.with_flags(f.system, f.execution)
def simplify(
    env: f.Env,
    policy: f.Policy,
    out: f.OutTable = None,
    recovered: f.Recovered = 0.95,
    leaves: f.Leaves = None,
    budget: f.ProgramBudget = None,
    level: f.Level = 0.95,
    export: f.ProgramFile = None,
    **flags: Any,
) -> None:
    """Find a program of a few lines that earns the reward without the policy."""
    _make_table(ct.simplify, locals(), exports=[".py", ".c", ".onnx"])


@app.command()
@f.with_flags(f.system, f.execution)
def explain(
    env: f.Env,
    policy: f.Policy,
    out: f.OutTableOrPage = None,
    episode_seed: f.EpisodeSeed = None,
    budget: f.StepBudget = None,
    tolerance: f.Tolerance = None,
    discount: f.PlainDiscount = 1.0,
    reference: f.Rescuer = None,
    level: f.Level = 0.95,
    **flags: Any,
) -> None:
    """Find where one episode was lost, and what would have rescued it."""
    _make_table(ct.explain, locals(), ".html")


@app.command()
@f.with_flags(f.system, f.execution)
def interact(
    log: f.Log,
    top: f.Top = 20,
    graph: f.Graph = None,
    env: f.OptionalEnv = None,
    policy: f.OptionalPolicy = None,
    eval_episodes: f.EvalEpisodes = None,
    level: f.Level = 0.95,
    allow_mismatch: f.AllowMismatch = False,
    out: f.OutTable = None,
    figure: f.FigureFile = None,
    **flags: Any,
) -> None:
    """Find pairs of decisions that back each other up, or that need each other."""
    _make_table(ct.interact, locals())


@app.command()
def compare(
    sources: f.Sources,
    estimators: f.Estimators = None,
    covariates: f.Covariates = None,
    discount: f.Discount = None,
    level: f.Level = 0.95,
    resamples: f.Resamples = None,
    seed: f.Seed = 0,
    out: f.OutTable = None,
    figure: f.FigureFile = None,
) -> None:
    """Compare two policies' logs, ranking methods (given curve files) or a log's estimators."""
    _make_table(lambda sources, **options: ct.compare(*sources, **options), locals())


@app.command()
def report(
    log: f.Log,
    out: f.OutPage,
    effects: f.EffectsFile = None,
    ranking: f.RankingFile = None,
    curves: f.CurveFiles = None,
    evaluation: f.EvaluationFile = None,
    gate: f.GateFile = None,
    faults: f.FaultsFile = None,
    program: f.ProgramTable = None,
    interactions: f.InteractionsFile = None,
    comparison: f.ComparisonFile = None,
    env: f.EnvForFrames = None,
    wrappers: f.Wrappers = None,
    seed: f.Seed = 0,
) -> None:
    """Write a report, as one HTML file or as Markdown with figures."""
    print(f"Wrote {ct.report(**_given(locals()))}")


def _given(arguments: dict[str, Any]) -> dict[str, Any]:
    """The flags as keyword arguments. What was left out keeps the function's own default."""
    flat = arguments | arguments.get("flags", {})
    given = {name: value for name, value in flat.items() if value is not None and name != "flags"}
    for switch in ("stochastic", "action_mask", "plain_loop"):
        if given.get(switch) is False:
            del given[switch]
    for name in given.keys() & {"env_kwargs", "reset_options"}:
        try:
            given[name] = json.loads(given[name])
        except ValueError as error:
            example = """'{"is_slippery": false}'"""
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} is not JSON ({error}). Write it as {example}.") from None
    if "columns" in given:
        given["columns"] = _column_map(given["columns"])
    return given


def _column_map(pairs: list[str]) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for pair in pairs:
        ours, _, theirs = pair.partition("=")
        if not theirs:
            raise InputError(f"--column takes OURS=THEIRS, such as state=obs_id, not {pair!r}.")
        columns.setdefault(ours.strip(), []).extend(theirs.split(","))
    return columns


def _make_table(
    verb: Any, arguments: dict[str, Any], *suffixes: str, exports: Sequence[str] = ()
) -> Any:
    from causaltraj.core.files import output_path, write_atomically
    from causaltraj.core.result_files import TABLE_SUFFIXES

    options = _given(arguments)
    out = options.pop("out", None)
    diagnostics = options.pop("diagnostics", False)
    if out is not None:
        inputs = [options.get("log"), *options.get("sources", []), *options.get("rankings", [])]
        if output_path(out, (*TABLE_SUFFIXES, *suffixes)).resolve() in {
            p.resolve() for p in inputs if p
        }:
            raise InputError(f"{out} is also an input. Name another file for --out.")
    if (figure := options.pop("figure", None)) is not None:
        output_path(figure, [".png"])
    if (export := options.pop("export", None)) is not None:
        _refuse_inputs(output_path(export, exports), options)
    result = verb(**options)
    if out is not None:
        result.save(out)
    if figure is not None:
        write_atomically(figure, result.plot()._repr_png_())
    print(result)
    if export is not None:
        result.export(export)
        print(visible(f"Wrote {export}"))
    if diagnostics:
        for check in result.diagnostics:
            print(visible(f"[{CHECK_MARKS[check.passed]}] {check.name}: {check.verdict}"))
    _exit_if_interrupted(result)
    return result


def _refuse_inputs(export: Path, options: dict[str, Any]) -> None:
    specs = [*options.values(), *options.get("wrappers", [])]
    files = (Path(spec.rpartition(":")[0] or spec) for spec in specs if isinstance(spec, str))
    named = [*files, *(Path(spec) for spec in specs if isinstance(spec, str))]
    if export.exists() and any(
        file.suffix and file.resolve() == export.resolve() for file in named
    ):
        raise InputError(f"{export} is also an input. Name another file for --export.")


def _exit_if_interrupted(result: Any) -> None:
    if result is not None and INTERRUPTED in result.notes:
        raise typer.Exit(INTERRUPTION)


def _show_study(study: Any) -> None:
    print(study)
    _exit_if_interrupted(study.faults)
    _exit_if_interrupted(study.program)


def _tell(kind: str, message: object) -> None:
    print(f"{kind}: " + "\n".join(map(visible, str(message).split("\n"))), file=sys.stderr)


def main() -> None:
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # No cycle needs finding on the way out.
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show every key.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", CausalTrajWarning)
        warnings.simplefilter("ignore", SyntaxWarning)  # DoWhy's, when it is first compiled
        warnings.showwarning = lambda message, *args, **kwargs: _tell("Warning", message)
        try:
            app(prog_name="causaltraj")
        except (InputError, EpisodeError) as error:
            _tell("Error", error)
            sys.exit(WRONG_INPUT if isinstance(error, InputError) else FAILURE)
        except OSError as error:
            _tell("Error", f"{error}. Mend that and repeat the command: finished log parts stay.")
            sys.exit(WRONG_INPUT if isinstance(error, PermissionError) else FAILURE)
