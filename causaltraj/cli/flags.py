"""The command line's arguments and flags, with their help."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

Log = Annotated[Path, Argument(metavar="LOG", help="A log folder, or a table of steps.")]
Table = Annotated[
    list[Path],
    Argument(
        metavar="TABLE...",
        help="CSV, Parquet, JSON Lines or .npz files, Minari datasets or logs, of one system.",
    ),
]
FeatureColumns = Annotated[
    list[str] | None,
    Option("--feature", metavar="COLUMN", help="Numbers known before each action. Repeatable."),
]
LearnedAbstraction = Annotated[
    str | None, Option(metavar="rules[:N]", help="Learn the states from the features.")
]
Actions = Annotated[
    int | None, Option(help="How many actions there are, for a table with action_probability.")
]
Sources = Annotated[
    list[Path],
    Argument(metavar="LOG_A LOG_B|CURVES...|LOG", help="Two logs, curve files, or one log."),
]

OutFolder = Annotated[Path, Option(metavar="DIR", help="The folder to write.")]
OutTable = Annotated[Path | None, Option(metavar="FILE", help="A .csv, .parquet or .json file.")]
OutPage = Annotated[Path, Option(metavar="FILE", help="An .html or .md file.")]
Seed = Annotated[int, Option(help="The seed of every random draw.")]

Env = Annotated[
    str, Option(metavar="ID|SPEC", help="A Gymnasium id, file.py:make_env, or envpool:TASK.")
]
Policy = Annotated[
    str,
    Option(
        metavar="SPEC", help="FILE.onnx[:OUTPUT], an SB3 .zip, a .pt or .npy file, or file.py:name."
    ),
]
Stochastic = Annotated[
    bool, Option("--stochastic", help="Sample the policy's actions instead of taking the top one.")
]
Abstraction = Annotated[
    str | None,
    Option(
        metavar="NAME|SPEC",
        help="auto (the default), rules[:N], exact, round:DIGITS, bins:N, minigrid-view, "
        "minigrid-mission, minigrid-pose, a file that simplify wrote, or file.py:name.",
    ),
]
MaxSteps = Annotated[int | None, Option(help="End episodes after this many steps.")]
EnvKwargs = Annotated[str | None, Option(metavar="JSON", help="Arguments for the environment.")]
ResetOptions = Annotated[str | None, Option(metavar="JSON", help="Options for every reset.")]
EnvSeed = Annotated[int | None, Option(help="Start every episode from this one reset.")]
Wrappers = Annotated[
    list[str] | None,
    Option("--wrapper", metavar="SPEC", help="Wrap the environment. Repeat it, innermost first."),
]
VecNormalize = Annotated[
    Path | None, Option(metavar="FILE", help="The VecNormalize statistics of an SB3 policy.")
]
FastPath = Annotated[bool, Option(help="Remember MiniGrid's views. No result depends on it.")]

MaxCopies = Annotated[
    int | None,
    Option(help="The most copies that a worker may have open, or lanes that play at once."),
]
PlainLoop = Annotated[
    bool,
    Option("--plain-loop", help="Make the environment once, and reset it again and again."),
]
Ending = Annotated[
    str | None,
    Option(
        metavar="SPEC",
        help="file.py:name, a function that names an episode's ending from its last "
        "(observation, reward, terminated, truncated, info).",
    ),
]
Failures = Annotated[
    list[str] | None,
    Option("--failure", metavar="LABEL", help="An ending that counts as a failure. Repeatable."),
]
TestEpisodes = Annotated[
    int | None,
    Option(
        help="How many to play; with a baseline, the most pairs. Default: 2,000, within budget."
    ),
]
Baseline = Annotated[
    str | None,
    Option(metavar="POLICY", help="Test against this policy. Exit 3 if worse, 4 if undecided."),
]
BaselineVecNormalize = Annotated[
    Path | None, Option(metavar="FILE", help="The VecNormalize statistics of an SB3 baseline.")
]
ReturnTolerance = Annotated[
    float | None,
    Option(
        help="The loss that is still no worse. Default: 5% of the lead over random play, if that "
        "is small beside the baseline's own returns."
    ),
]
FailureTolerance = Annotated[
    float | None, Option(help="The rise in the failure rate that is still no worse. Default: 0.02.")
]
TestBudget = Annotated[
    int | None,
    Option(help="The most steps. Default: 300,000, or 3,000,000 with a baseline; less on pixels."),
]
OutTableOrPages = Annotated[
    Path | None,
    Option(metavar="FILE", help="An .html or .md page, or a .csv, .parquet or .json file."),
]
EvaluationFile = Annotated[Path | None, Option(metavar="FILE", help="What evaluate wrote.")]
Episodes = Annotated[
    int | None, Option(help="How many episodes the log should hold. Default: 1,000.")
]
Design = Annotated[
    str | None,
    Option(metavar="NAME", help="state (a coin per state), step (a coin per step) or branch."),
]
MutationRate = Annotated[
    float | None,
    Option(
        help="The chance of the default action; for branch, the share of steps forked. "
        "Default: 0.2, unless a pilot finds that too high or too low."
    ),
]
DefaultAction = Annotated[
    str | None,
    Option(
        metavar="ACTION", help="random (the default), repeat, a fixed action, or policy:POLICY."
    ),
]
ActionMask = Annotated[
    bool, Option("--action-mask", help="Keep default actions to those that the action mask allows.")
]
Workers = Annotated[int | None, Option(help="The number of local processes.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")]
Repeats = Annotated[int, Option(help="Independent runs, each with a log of its own.")]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column",
        metavar="OURS=THEIRS",
        help="Map a column: state=obs_id, state=x,y, mutated=was_random, or outcome=score "
        "for one value an episode. Repeatable.",
    ),
]

ESTIMATORS = "ipw, aipw, paired, markov, regression, forest or dowhy:METHOD"
Estimator = Annotated[
    str | None,
    Option(
        metavar="NAME", help=f"{ESTIMATORS}. Default: ipw (aipw in run); paired for branch logs."
    ),
]
Estimators = Annotated[
    list[str] | None,
    Option("--estimator", metavar="NAME", help=f"{ESTIMATORS}. Two or more for one log."),
]
Covariates = Annotated[
    list[str] | None,
    Option("--covariate", metavar="COLUMN", help="A column known before the decision. Repeatable."),
]
States = Annotated[
    list[str] | None,
    Option("--state", metavar="KEY", help="A state for dowhy:METHOD to check. Repeatable."),
]
Discount = Annotated[float | None, Option(help="Default: 1; the Markov model picks its own.")]
Level = Annotated[float, Option(help="The level of the intervals.")]
Resamples = Annotated[int | None, Option(help="The number of bootstrap resamples.")]
Diagnostics = Annotated[bool, Option("--diagnostics", help="Also run and print the diagnostics.")]

METHODS = (
    "auto, elimination, need, shrunk, effect[:ESTIMATOR], impact[:ESTIMATOR], shapley (needs the "
    "system), frequency, random, or ochiai, tarantula, zoltar or wong2, each [:mutated|:kept]."
)
Method = Annotated[str, Option(metavar="NAME", help=METHODS)]
Methods = Annotated[
    list[str] | None,
    Option("--method", metavar="NAME", help=f"{METHODS} Repeatable. Default: auto and baselines."),
]
Rankings = Annotated[
    list[Path] | None, Option("--ranking", metavar="FILE", help="A saved ranking. Repeatable.")
]
PassThreshold = Annotated[
    float | None, Option(help="SBFL's least passing return. Default: the most even split.")
]
EvalEpisodes = Annotated[int | None, Option(help="New episodes for each point of a curve.")]
AllowMismatch = Annotated[
    bool, Option("--allow-mismatch", help="Go on even if this is not the system that made the log.")
]

EffectsFile = Annotated[Path | None, Option(metavar="FILE", help="What estimate wrote.")]
RankingFile = Annotated[Path | None, Option(metavar="FILE", help="What rank wrote.")]
CurveFiles = Annotated[
    list[Path] | None, Option(metavar="FILE", help="What prune wrote. Repeatable.")
]
EnvForFrames = Annotated[
    str | None, Option(metavar="ID|SPEC", help="The log's environment, to render the top states.")
]


Features = Annotated[
    str | None,
    Option(
        metavar="SPEC",
        help="What gates and rules read, and a log keeps per step: observation, outputs, ram, "
        "thumbnail, or file.py:name.",
    ),
]
FeatureNames = Annotated[str | None, Option(metavar="A,B,...", help="The features' names.")]
AbstractionFrom = Annotated[
    Path | None,
    Option(metavar="LOG", help="Reuse this log's rules or bins, and its mutation rate."),
]
Budget = Annotated[int, Option(help="The environment steps to learn from.")]
StepBudget = Annotated[
    int | None, Option(help="The most environment steps. Default: 600,000, or 100,000 on pixels.")
]
SearchBudget = Annotated[
    int | None,
    Option(help="The most steps. Default: 600,000; up to 2,400,000 on floats; 100,000 on pixels."),
]
Reference = Annotated[
    str | None, Option(metavar="POLICY", help="Try this policy's action as the one alternative.")
]
PatchFile = Annotated[
    Path | None, Option(metavar="FILE", help="Also write the edits as plain Python, to a .py file.")
]
Recovered = Annotated[
    float, Option(help="The share of the policy's lead over random play to keep.")
]
Leaves = Annotated[int | None, Option(help="The most leaves of the program. Default: 128.")]
ProgramBudget = Annotated[int | None, Option(help="The most steps. Default: 2,000,000.")]
ProgramFile = Annotated[
    Path | None, Option(metavar="FILE", help="Also write the program as a .py, .c or .onnx file.")
]
EpisodeSeed = Annotated[int | None, Option(help="The episode's reset. Default: the worst of 36.")]
Tolerance = Annotated[
    float | None,
    Option(help="The least loss that counts. Default: 5% of the gain over the default."),
]
Rescuer = Annotated[
    str | None, Option(metavar="POLICY", help="Also try handing the episode over to this policy.")
]
PlainDiscount = Annotated[float, Option(help="The return's discount per step.")]
OutTableOrPage = Annotated[
    Path | None, Option(metavar="FILE", help="An .html page, or a .csv, .parquet or .json file.")
]
GateFile = Annotated[Path | None, Option(metavar="FILE", help="What regularize wrote.")]
FaultsFile = Annotated[Path | None, Option(metavar="FILE", help="What debug wrote.")]
ProgramTable = Annotated[
    Path | None, Option(metavar="FILE", help="What simplify wrote with --out.")
]
InteractionsFile = Annotated[Path | None, Option(metavar="FILE", help="What interact wrote.")]
ComparisonFile = Annotated[
    Path | None, Option(metavar="FILE", help="What compare wrote for this log and another.")
]
FigureFile = Annotated[
    Path | None, Option(metavar="FILE", help="Also draw the result, as a .png file.")
]
DebugBudget = Annotated[
    int | None, Option(help="Steps for finding faults, or 0. Default: at most 100,000.")
]
SimplifyBudget = Annotated[
    int | None, Option(help="Steps for finding a small program, or 0. Default: at most 150,000.")
]
Top = Annotated[int, Option(help="How many states to pair with each other.")]
Graph = Annotated[str | None, Option(metavar="pc|fci|ges", help="Also search for a causal graph.")]
OptionalEnv = Annotated[
    str | None, Option(metavar="ID|SPEC", help="The log's environment, for fresh episodes.")
]
OptionalPolicy = Annotated[
    str | None, Option(metavar="SPEC", help="The log's policy, for fresh episodes.")
]
DemoTask = Annotated[str, Argument(metavar="[lava|cartpole]", help="Which agent to study.")]


# Flags that several commands share, written as signatures.
def system(
    stochastic: Stochastic = False,
    abstraction: Abstraction = None,
    max_steps: MaxSteps = None,
    env_kwargs: EnvKwargs = None,
    env_seed: EnvSeed = None,
    reset_options: ResetOptions = None,
    wrappers: Wrappers = None,
    vec_normalize: VecNormalize = None,
    default_action: DefaultAction = None,
    action_mask: ActionMask = False,
    features: Features = None,
    feature_names: FeatureNames = None,
    fast_path: FastPath = True,
    max_copies: MaxCopies = None,
    plain_loop: PlainLoop = False,
    ending: Ending = None,
    failures: Failures = None,
) -> None: ...


def experiment(
    episodes: Episodes = None,
    design: Design = "state",
    mutation_rate: MutationRate = None,
    abstraction_from: AbstractionFrom = None,
) -> None: ...


def pruning(
    methods: Methods = None,
    rankings: Rankings = None,
    discount: Discount = None,
    pass_threshold: PassThreshold = None,
    eval_episodes: EvalEpisodes = None,
    level: Level = 0.95,
) -> None: ...


def execution(workers: Workers = None, scheduler: Scheduler = None, seed: Seed = 0) -> None: ...


def with_flags(*groups: Callable[..., None]) -> Callable[[Any], Any]:
    """Show Typer the groups' flags in place of a command's `**flags`."""

    def extend(command: Any) -> Any:
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for source in (command, *groups)
            for parameter in inspect.signature(source).parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return extend
