"""One command for each verb."""

import atexit
import gc
import io
import json
import sys
import warnings
from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from typing import Any

import typer

import causaltraj as ct
from causaltraj.cli import flags as f
from causaltraj.cli.delivery import deliver, exit_if_interrupted
from causaltraj.cli.flags import argument, file, flag, repeated
from causaltraj.core.errors import CausalTrajWarning, EpisodeError, InputError
from causaltraj.core.limits import ALLOCATIONS_BETWEEN_COLLECTIONS
from causaltraj.core.text import visible

Options = dict[str, Any]

FAILURE = 1
WRONG_INPUT = 2
VERDICT_CODES = {"worse": 3, "undecided": 4}

app = typer.Typer(
    help="Find the decisions of a trained RL policy that earn its reward.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def command(*parameters: Parameter) -> Callable[[Any], None]:
    """Make a command of a function that takes these flags as one dict of the verb's options."""

    def register(function: Any) -> None:
        def parsed(**flags: Any) -> None:
            function(_given(flags))

        parsed.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        parsed.__annotations__ = {one.name: one.annotation for one in parameters}
        app.command(function.__name__, help=function.__doc__)(parsed)

    return register


@command(
    argument("task", str, "Which agent to study.", "[lava|cartpole]", "lava"),
    f.OUT_FOLDER.replace(default=Path("causaltraj-demo")),
    f.SEED,
)
def demo(options: Options) -> None:
    """Study an agent that ships in the package."""
    _show_study(ct.demo(**options))


@command(
    *f.AGENT,
    f.OUT_FOLDER,
    flag("repeats", int, "Independent runs, each with a log of its own.", default=1),
    f.ESTIMATOR,
    f.COVARIATES,
    f.RESAMPLES,
    flag("debug_budget", int, "Steps for finding faults, or 0. Default: at most 100,000."),
    flag(
        "simplify_budget", int, "Steps for finding a small program, or 0. Default: at most 150,000."
    ),
    *f.SYSTEM,
    *f.EXPERIMENT,
    *f.PRUNING,
    *f.EXECUTION,
)
def run(options: Options) -> None:
    """Study a policy from start to end, and write the tables and a report into one folder."""
    _show_study(ct.run(**options))


@command(
    *f.AGENT,
    f.OUT_PAGE,
    flag(
        "episodes",
        int,
        "How many to play; with a baseline, the most pairs. Default: 2,000, within budget.",
    ),
    flag("baseline", str, "Test against this policy. Exit 3 if worse, 4 if undecided.", "POLICY"),
    f.BASELINE_STATISTICS,
    flag(
        "tolerance",
        float,
        "The loss that is still no worse. Default: 5% of the lead over random play, if that "
        "is small beside the baseline's own returns.",
    ),
    flag(
        "failure_tolerance",
        float,
        "The rise in the failure rate that is still no worse. Default: 0.02.",
    ),
    flag(
        "precision",
        float,
        "Play until the failure rate's interval is within this factor on each side.",
        "FACTOR",
    ),
    flag(
        "budget",
        int,
        "The most steps. Default: 300,000, or 3,000,000 with a baseline; less on pixels.",
    ),
    f.LEVEL,
    *f.SYSTEM,
    *f.EXECUTION,
)
def evaluate(options: Options) -> None:
    """Measure a policy's return and how it fails, or test whether it is worse than a baseline."""
    verdict = deliver(ct.evaluate, options, has_page=True).verdict
    raise typer.Exit(VERDICT_CODES.get(verdict, 0))


@command(
    *f.AGENT,
    f.OUT_PAGE,
    repeated("kinds", "noise, bias, gain, delay or dropout. Repeatable. Default: all.", "KIND"),
    repeated(
        "targets",
        "Try only this. Repeatable. Default: the observation and the action, then their parts.",
        "TARGET",
    ),
    repeated(
        "vary",
        "A keyword of the environment, or MuJoCo's mass or friction. Repeatable.",
        "NAME=LOW:HIGH",
    ),
    flag(
        "loss",
        float,
        "The share of its lead lost, or the rise in failures, at which it breaks.",
        default=0.2,
    ),
    flag(
        "baseline",
        str,
        "Compare with this policy. Exit 3 if more brittle, 4 if undecided.",
        "POLICY",
    ),
    f.BASELINE_STATISTICS,
    flag("budget", int, "The most steps. Default: 1,400,000 for each policy; less on pixels."),
    f.LEVEL,
    *f.SYSTEM,
    *f.EXECUTION,
)
def stress(options: Options) -> None:
    """Find what breaks a policy first: which sensor, how much delay, which motor."""
    verdict = deliver(ct.stress, options, has_page=True).verdict
    raise typer.Exit(VERDICT_CODES.get(verdict, 0))


@command(*f.AGENT, f.OUT_FOLDER, *f.SYSTEM, *f.EXPERIMENT, *f.EXECUTION)
def collect(options: Options) -> None:
    """Log episodes with randomized actions. The same command resumes or extends a log."""
    log = ct.collect(**options)
    print(f"{options['out']} holds {log.n_episodes:,} episodes of the {log.design} design.")
    from causaltraj.effects.diagnostics.logged_return import logged_return_check

    if check := logged_return_check(log, estimates=False):
        print(check.verdict)


@command(
    argument(
        "table",
        list[Path],
        "CSV, Parquet, JSON Lines or .npz files, Minari datasets or logs, of one system.",
        "TABLE...",
    ),
    f.OUT_FOLDER,
    repeated(
        "columns",
        "Map a column: state=obs_id, state=x,y, mutated=was_random, or outcome=score "
        "for one value an episode. Repeatable.",
        "OURS=THEIRS",
    ),
    f.DESIGN,
    f.MUTATION_RATE,
    repeated("features", "Numbers known before each action. Repeatable.", "COLUMN"),
    flag("abstraction", str, "Learn the states from the features.", "rules[:N]"),
    flag("actions", int, "How many actions there are, for a table with action_probability."),
    *f.NAMES,
)
def convert(options: Options) -> None:
    """Check your own recorded episodes, and store them as a log."""
    print(f"{options['out']} holds a {ct.convert(**options)}.")


@command(
    f.LOG,
    f.ESTIMATOR,
    f.COVARIATES,
    repeated("states", "A state for dowhy:METHOD to check. Repeatable.", "KEY"),
    f.switch("by_action", "Estimate what each other action gains over the policy's own."),
    f.DISCOUNT,
    f.LEVEL,
    f.RESAMPLES,
    f.DIAGNOSTICS,
    *f.EXECUTION,
    f.OUT_TABLE,
)
def estimate(options: Options) -> None:
    """Estimate each state's causal effect on the return."""
    deliver(ct.estimate, options)


@command(
    f.LOG,
    flag("method", str, f.METHODS, "NAME", "auto"),
    f.DISCOUNT,
    f.PASS_THRESHOLD,
    f.DIAGNOSTICS,
    *f.EXECUTION,
    f.OUT_TABLE,
)
def rank(options: Options) -> None:
    """Order the states by how much the policy's decision matters."""
    deliver(ct.rank, options)


@command(f.LOG, *f.AGENT, f.ALLOW_MISMATCH, f.OUT_TABLE, *f.SYSTEM, *f.PRUNING, *f.EXECUTION)
def prune(options: Options) -> None:
    """Measure the reward that remains when the policy acts only in the top states."""
    deliver(ct.prune, options)


@command(
    *f.AGENT,
    f.OUT_PAGE,
    flag("budget", int, "The environment steps to learn from.", default=250_000),
    f.EVAL_EPISODES,
    f.LEVEL,
    *f.SYSTEM,
    *f.EXECUTION,
)
def regularize(options: Options) -> None:
    """Learn in which moments the policy is needed, and how few steps those are."""
    deliver(ct.regularize, options, has_page=True)


@command(
    argument(
        "log", Path, "A log or a table of steps, in place of --env and --policy.", "[LOG]", None
    ),
    *(own.replace(default=None) for own in f.AGENT),
    f.OUT_PAGE,
    flag(
        "budget",
        int,
        "The most steps. Default: 600,000; up to 2,400,000 on floats; 100,000 on pixels.",
    ),
    flag("reference", str, "Try this policy's action as the one alternative.", "POLICY"),
    flag(
        "trained_in",
        str,
        "Find how the simulator differs from this one, in which the policy works, or from a trace.",
        "ID|SPEC|LOG",
    ),
    f.LEVEL,
    file("export", "Also write the edits as plain Python, to a .py file."),
    *f.SYSTEM,
    *f.EXECUTION,
)
def debug(options: Options) -> None:
    """Find edits that make the policy better, and confirm them, in a simulator or on a log."""
    if options.keys() & {"log", "env", "policy"} not in ({"log"}, {"env", "policy"}):
        raise InputError("Give either a log, or --env and --policy.")
    if "log" in options:
        options["env"] = options.pop("log")
    deliver(ct.debug, options, has_page=True, exports=[".py"])


@command(
    *f.AGENT,
    f.OUT_PAGE,
    flag(
        "recovered", float, "The share of the policy's lead over random play to keep.", default=0.95
    ),
    flag("leaves", int, "The most leaves of the program. Default: 128."),
    flag("budget", int, "The most steps. Default: 2,000,000."),
    f.LEVEL,
    file("export", "Also write the program as a .py, .c or .onnx file."),
    *f.SYSTEM,
    *f.EXECUTION,
)
def simplify(options: Options) -> None:
    """Find a program of a few lines that earns the reward without the policy."""
    deliver(ct.simplify, options, has_page=True, exports=[".py", ".c", ".onnx"])


@command(
    *f.AGENT,
    f.OUT_PAGE,
    flag("episode_seed", int, "The episode's reset. Default: the worst of 36."),
    flag("budget", int, "The most environment steps. Default: 600,000, or 100,000 on pixels."),
    flag(
        "tolerance", float, "The least loss that counts. Default: 5% of the gain over the default."
    ),
    flag("discount", float, "The return's discount per step.", default=1.0),
    flag("reference", str, "Also try handing the episode over to this policy.", "POLICY"),
    f.LEVEL,
    *f.SYSTEM,
    *f.EXECUTION,
)
def explain(options: Options) -> None:
    """Find where one episode was lost, and what would have rescued it."""
    deliver(ct.explain, options, has_page=True)


@command(
    f.LOG,
    flag("top", int, "How many states to pair with each other.", default=20),
    flag("graph", str, "Also search for a causal graph.", "pc|fci|ges"),
    flag("env", str, "The log's environment, for fresh episodes.", "ID|SPEC"),
    flag("policy", str, "The log's policy, for fresh episodes.", "SPEC"),
    f.EVAL_EPISODES,
    f.LEVEL,
    f.ALLOW_MISMATCH,
    f.OUT_TABLE,
    f.FIGURE,
    *f.SYSTEM,
    *f.EXECUTION,
)
def interact(options: Options) -> None:
    """Find pairs of decisions that back each other up, or that need each other."""
    deliver(ct.interact, options)


@command(
    argument(
        "sources", list[Path], "Two logs, curve files, or one log.", "LOG_A LOG_B|CURVES...|LOG"
    ),
    repeated("estimators", f"{f.ESTIMATORS}. Two or more for one log.", "NAME"),
    f.COVARIATES,
    f.DISCOUNT,
    f.LEVEL,
    f.RESAMPLES.replace(default=None),
    f.SEED,
    f.OUT_TABLE,
    f.FIGURE,
)
def compare(options: Options) -> None:
    """Compare two policies' logs, ranking methods (given curve files) or a log's estimators."""
    deliver(lambda sources, **others: ct.compare(*sources, **others), options)


@command(
    f.LOG,
    file("out", "An .html or .md file.", f.REQUIRED),
    file("effects", "What estimate wrote."),
    file("ranking", "What rank wrote."),
    flag("curves", list[Path], "What prune wrote. Repeatable.", "FILE"),
    file("evaluation", "What evaluate wrote."),
    file("gate", "What regularize wrote."),
    file("faults", "What debug wrote."),
    file("program", "What simplify wrote with --out."),
    file("interactions", "What interact wrote."),
    file("comparison", "What compare wrote for this log and another."),
    flag("env", str, "The log's environment, to render the top states.", "ID|SPEC"),
    f.WRAPPERS,
    f.SEED,
)
def report(options: Options) -> None:
    """Write a report, as one HTML file or as Markdown with figures."""
    print(f"Wrote {ct.report(**options)}")


def _given(flags: Options) -> Options:
    given = {name: value for name, value in flags.items() if value is not None}
    for name in given.keys() & {"env_kwargs", "reset_options"}:
        try:
            given[name] = json.loads(given[name])
        except ValueError as error:
            example = """'{"is_slippery": false}'"""
            spelled = "--" + name.replace("_", "-")
            raise InputError(f"{spelled} is not JSON ({error}). Write it as {example}.") from None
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


def _show_study(study: Any) -> None:
    print(study)
    exit_if_interrupted(study.faults, study.program)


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
            for result in vars(error).get("finished", ()):
                print(result, end="\n\n")
            _tell("Error", f"{error}. Mend that and repeat the command. Finished files stay.")
            sys.exit(WRONG_INPUT if isinstance(error, PermissionError) else FAILURE)
