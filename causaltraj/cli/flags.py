"""The flags that several commands share. Each is a parameter, named as the verbs name it."""

from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

REQUIRED = Parameter.empty


def flag(
    name: str, kind: Any, help: str, metavar: str | None = None, default: Any = None
) -> Parameter:
    """One that is left out and has no default here keeps the verb's own."""
    return _parameter(name, kind, Option(help=help, metavar=metavar), default)


def file(name: str, help: str, default: Any = None) -> Parameter:
    return flag(name, Path, help, "FILE", default)


def switch(name: str, help: str) -> Parameter:
    return _parameter(name, bool, Option("--" + name.replace("_", "-"), help=help), None)


def repeated(name: str, help: str, metavar: str, kind: Any = str) -> Parameter:
    """The flag is the singular of the name."""
    option = Option("--" + name.removesuffix("s"), help=help, metavar=metavar)
    return _parameter(name, list[kind], option, None)


def argument(name: str, kind: Any, help: str, metavar: str, default: Any = REQUIRED) -> Parameter:
    return _parameter(name, kind, Argument(help=help, metavar=metavar), default)


def _parameter(name: str, kind: Any, shown: Any, default: Any) -> Parameter:
    annotation = Annotated[kind, shown]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


LOG = argument("log", Path, "A log folder, or a table of steps.", "LOG")
OUT_FOLDER = flag("out", Path, "The folder to write.", "DIR", REQUIRED)
OUT_TABLE = file("out", "A .csv, .parquet or .json file.")
OUT_PAGE = file("out", "An .html or .md page, or a .csv, .parquet or .json file.")
BASELINE_STATISTICS = file(
    "baseline_vec_normalize", "The VecNormalize statistics of an SB3 baseline."
)
FIGURE = file("figure", "Also draw the result, as a .png file.")
SEED = flag("seed", int, "The seed of every random draw.", default=0)
EXECUTION = (
    flag("workers", int, "The number of local processes."),
    flag("scheduler", str, "Run on this Dask cluster.", "ADDRESS"),
    SEED,
)

AGENT = (
    flag("env", str, "A Gymnasium id, file.py:make_env, or envpool:TASK.", "ID|SPEC", REQUIRED),
    flag(
        "policy",
        str,
        "FILE.onnx[:OUTPUT], an SB3 .zip, a .pt or .npy file, an export, or file.py:name. "
        "Add =KIND to say how a network's output is read.",
        "SPEC",
        REQUIRED,
    ),
)
WRAPPERS = repeated("wrappers", "Wrap the environment. Repeat it, innermost first.", "SPEC")
NAMES = (
    flag("feature_names", str, "The features' names.", "A,B,..."),
    flag("action_names", str, "The actions' names, in the order of their numbers.", "A,B,..."),
)
SYSTEM = (
    switch("stochastic", "Sample the policy's actions instead of taking the top one."),
    flag(
        "abstraction",
        str,
        "auto (the default), rules[:N], exact, round:DIGITS, bins:N, minigrid-view, "
        "minigrid-mission, minigrid-pose, a file that simplify wrote, or file.py:name.",
        "NAME|SPEC",
    ),
    flag("max_steps", int, "End episodes after this many steps."),
    flag("env_kwargs", str, "Arguments for the environment.", "JSON"),
    flag("env_seed", int, "Start every episode from this one reset."),
    flag("reset_options", str, "Options for every reset.", "JSON"),
    WRAPPERS,
    file("vec_normalize", "The VecNormalize statistics of an SB3 policy."),
    flag(
        "default_action",
        str,
        "random (the default), repeat, a fixed action, or policy:POLICY.",
        "ACTION",
    ),
    switch("action_mask", "Keep default actions to those that the action mask allows."),
    flag(
        "features",
        str,
        "What gates and rules read, and a log keeps per step: observation, outputs, ram, "
        "thumbnail, or file.py:name.",
        "SPEC",
    ),
    *NAMES,
    _parameter(
        "disturbances",
        list[str],
        Option(
            "--disturb",
            help="Add noise, bias, gain, delay or dropout, as in delay:action=2. Repeatable.",
            metavar="KIND:TARGET=SIZE",
        ),
        None,
    ),
    repeated("groups", "Name some numbers of the observation. Repeatable.", "NAME=START:STOP"),
    flag("fast_path", bool, "Remember MiniGrid's views. No result depends on it.", default=True),
    flag(
        "max_copies",
        int,
        "The most copies that a worker may have open, or lanes that play at once.",
    ),
    switch("plain_loop", "Make the environment once, and reset it again and again."),
    flag(
        "ending",
        str,
        "file.py:name, a function that names an episode's ending from its last "
        "(observation, reward, terminated, truncated, info).",
        "SPEC",
    ),
    repeated("failures", "An ending that counts as a failure. Repeatable.", "LABEL"),
)
ALLOW_MISMATCH = switch("allow_mismatch", "Go on even if this is not the system that made the log.")

DESIGN = flag("design", str, "state (a coin per state), step (a coin per step) or branch.", "NAME")
MUTATION_RATE = flag(
    "mutation_rate",
    float,
    "The chance of the default action; for branch, the share of steps forked. "
    "Default: 0.2, unless a pilot finds that too high or too low.",
)
EXPERIMENT = (
    flag("episodes", int, "How many episodes the log should hold. Default: 1,000."),
    DESIGN.replace(default="state"),
    MUTATION_RATE,
    flag("abstraction_from", Path, "Reuse this log's rules or bins, and its mutation rate.", "LOG"),
)

ESTIMATORS = "ipw, aipw, paired, markov, regression, forest or dowhy:METHOD"
ESTIMATOR = flag(
    "estimator", str, f"{ESTIMATORS}. Default: ipw (aipw in run); paired for branch logs.", "NAME"
)
COVARIATES = repeated("covariates", "A column known before the decision. Repeatable.", "COLUMN")
DISCOUNT = flag("discount", float, "Default: 1; the Markov model picks its own.")
LEVEL = flag("level", float, "The level of the intervals.", default=0.95)
RESAMPLES = flag("resamples", int, "The number of bootstrap resamples.", default=1000)
DIAGNOSTICS = switch("diagnostics", "Also run and print the diagnostics.")

METHODS = (
    "auto, elimination, need, shrunk, effect[:ESTIMATOR], impact[:ESTIMATOR], shapley (needs the "
    "system), frequency, random, or ochiai, tarantula, zoltar or wong2, each [:mutated|:kept]."
)
PASS_THRESHOLD = flag(
    "pass_threshold", float, "SBFL's least passing return. Default: the most even split."
)
EVAL_EPISODES = flag("eval_episodes", int, "New episodes for each point of a curve.")
PRUNING = (
    repeated("methods", f"{METHODS} Repeatable. Default: auto and baselines.", "NAME"),
    repeated("rankings", "A saved ranking. Repeatable.", "FILE", Path),
    DISCOUNT,
    PASS_THRESHOLD,
    EVAL_EPISODES,
    LEVEL,
)
