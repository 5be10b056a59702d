"""The command that reproduces a report, as far as a log's settings tell it."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from causaltraj.logs.log import Log

SYSTEM = ("env", "policy", "stochastic", "abstraction", "max_steps", "env_kwargs", "env_seed")
EXPERIMENT = ("design", "mutation_rate", "default_action", "action_mask", "seed")
REPEATED = {"wrappers": "wrapper", "methods": "method", "covariates": "covariate"}


def log_options(log: Log) -> dict[str, Any]:
    names = (*SYSTEM, "wrappers", "vec_normalize", *EXPERIMENT)
    return {name: log.settings[name] for name in names if log.settings.get(name) is not None}


def command(verb: str, options: Mapping[str, Any]) -> str:
    words = ["causaltraj", *verb.split()]
    for name, value in options.items():
        flag = "--" + REPEATED.get(name, name).replace("_", "-")
        if value is True:
            words.append(flag)
        elif name in REPEATED:
            words += [word for item in value for word in (flag, str(item))]
        elif value is not None and value is not False and value != {}:
            words += [flag, value if isinstance(value, str) else json.dumps(value)]
    return shlex.join(words)


def separate_commands(log: Log, effects: Mapping[str, Any], method: str) -> list[str]:
    """The verbs that lead to a report that was not made by `run`."""
    made = []
    if "policy" in log.settings:
        made.append(
            command("collect", log_options(log) | {"episodes": log.n_episodes, "out": "LOG"})
        )
    estimate = {name: effects[name] for name in ("estimator", "discount", "level")}
    return [
        *made,
        command("estimate LOG", estimate | {"out": "effects.csv"}),
        command("rank LOG", {"method": method, "out": "ranking.csv"}),
        command(
            "report LOG", {"effects": "effects.csv", "ranking": "ranking.csv", "out": "report.html"}
        ),
    ]
