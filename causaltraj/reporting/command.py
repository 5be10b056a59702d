"""The command that reproduces a report, as far as a log's settings tell it."""

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from causaltraj.core.results import Result
from causaltraj.logs.log import Log
from causaltraj.logs.settings import SYSTEM_OPTIONS

REPEATED = {f"{flag}s": flag for flag in ("wrapper", "method", "covariate", "state", "ranking")}
REPEATED["curves"] = "curves"


def log_options(log: Log) -> dict[str, Any]:
    """The options of `collect` that the log records."""
    system = log.setup.system.known() if log.setup.system else {}
    options = {n: system[n] for n in ("env", "policy", *SYSTEM_OPTIONS) if n in system}
    if system.get("feature_names"):
        options["feature_names"] = ",".join(system["feature_names"])
    return {n: v for n, v in (options | log.setup.experiment.known()).items() if v is not None}


def command(verb: str, options: Mapping[str, Any]) -> str:
    words = ["causaltraj", *verb.split()]
    for name, value in options.items():
        flag = "--" + REPEATED.get(name, name).replace("_", "-")
        if value is True:
            words.append(flag)
        elif name in REPEATED:
            words += [word for item in value for word in (flag, str(item))]
        elif value is not None and value is not False and value != {}:
            words += [flag, value if isinstance(value, str) else json.dumps(value, default=float)]
    return shlex.join(words)


def separate_commands(
    log: Log, effects: Result, ranking: Result, curves: Sequence[Result]
) -> list[str]:
    """The verbs that lead to a report that was not made by `run`. Capitals are yours to fill in."""
    logged, lines = log_options(log), []
    if "policy" in logged:
        lines.append(command("collect", logged | {"episodes": log.n_episodes, "out": "LOG"}))
    lines.append(command("estimate LOG", {**effects.provenance.options, "out": "effects.csv"}))
    lines.append(command("rank LOG", {**ranking.provenance.options, "out": "ranking.csv"}))
    code = {name: logged.get(name) for name in ("abstraction", "vec_normalize", "features")}
    system = {"env": logged.get("env", "ENV"), "policy": logged.get("policy", "POLICY"), **code}
    files = [f"curves{number or ''}.csv" for number in range(len(curves))]
    for part, file in zip(curves, files, strict=True):
        options = {"wrappers": logged.get("wrappers", []), **part.provenance.options}
        given = range(options.pop("n_rankings", 0))
        rankings = ["OTHER_RANKING" if number else "ranking.csv" for number in given]
        lines.append(command("prune LOG", system | options | {"rankings": rankings, "out": file}))
    inputs = {"effects": "effects.csv", "ranking": "ranking.csv", "curves": files}
    return [*lines, command("report LOG", inputs | {"out": "report.html"})]
