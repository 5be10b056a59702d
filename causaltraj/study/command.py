"""The command that reproduces a report, as far as a log's settings tell it."""

from collections.abc import Mapping, Sequence
from typing import Any

from causaltraj.core.calls import WITH_COMMAS, command
from causaltraj.core.specs import name_of
from causaltraj.logs.log import Log
from causaltraj.logs.settings import POLICY_PREFIX, SYSTEM_OPTIONS, names_a_policy
from causaltraj.ranking.catalogue import SHAPLEY
from causaltraj.study.findings import Results


def log_options(log: Log) -> dict[str, Any]:
    """The options of `collect` that the log records."""
    system = log.setup.system.known() if log.setup.system else {}
    options = {n: system[n] for n in ("env", "policy", *SYSTEM_OPTIONS) if n in system}
    options |= {name: ",".join(system.get(name) or ()) or None for name in WITH_COMMAS}
    return {n: v for n, v in (options | log.setup.experiment.known()).items() if v is not None}


def separate_commands(
    log: Log, results: Results, env: Any, wrappers: Sequence[Any], seed: int
) -> list[str]:
    """The verbs that lead to a report that `run` did not write.

    LOG and DIR are folders that they make. Any other word in capitals is yours to fill in.
    """
    logged = log_options(log)
    system = {"env": "ENV", "policy": "POLICY"} | {
        n: v for n, v in logged.items() if n in ("env", "policy", *SYSTEM_OPTIONS)
    }
    further = (*results.curves, results.evaluation, results.gate, results.faults, results.program)
    runs = [r.provenance.options["run"] for r in further if r and "run" in r.provenance.options]
    place = "LOG"
    lines = list(dict.fromkeys(runs))
    if runs:
        place = "DIR/log"
    elif "policy" in logged:
        lines.append(command("collect", logged | {"episodes": log.n_episodes, "out": place}))

    def made(name: str, verb: str, options: Mapping[str, Any]) -> str:
        if "run" in options:
            return f"DIR/{name.rstrip('0123456789')}.csv"
        lines.append(command(verb, {**options, "out": f"{name}.csv"}))
        return f"{name}.csv"

    inputs: dict[str, Any] = {
        "effects": made("effects", f"estimate {place}", results.effects.provenance.options),
        "ranking": "DIR/ranking.csv" if runs else "RANKING",
        "curves": [],
    }
    own = results.ranking.provenance.options
    if results.ranking.provenance.log_id and own.get("method") != SHAPLEY:
        inputs["ranking"] = made("ranking", f"rank {place}", own)
    for number, part in enumerate(results.curves):
        options = dict(part.provenance.options)
        recipes = options.pop("rankings", [None] * options.pop("n_rankings", 0))
        files = [
            "RANKING"
            if recipe is None
            else inputs["ranking"]
            if recipe == own
            else made(f"ranking{number + 1}-{n}", f"rank {place}", recipe)
            for n, recipe in enumerate([] if "run" in options else recipes, 1)
        ]
        inputs["curves"].append(
            made(f"curves{number or ''}", f"prune {place}", system | options | {"rankings": files})
        )
    plain = system | {"abstraction": None, "default_action": None}
    default = results.faults and results.faults.provenance.default_action
    reference = str(default).removeprefix(POLICY_PREFIX) if names_a_policy(default) else None
    has_played = results.interactions and results.interactions.shapley is not None
    debugging = "debug", system | {"default_action": None, "reference": reference}
    if results.faults and results.faults.search.is_from_log:
        debugging = f"debug {place}", {}
    for name, verb, options in (
        ("evaluation", "evaluate", plain),
        ("gate", "regularize", system),
        ("faults", *debugging),
        ("program", "simplify", plain),
        ("interactions", f"interact {place}", system if has_played else {}),
    ):
        if result := getattr(results, name):
            inputs[name] = made(name, verb, options | result.provenance.options)
    if results.changes:
        options = dict(results.changes.provenance.options)
        sides = [place if i == log.provenance.log_id else "OTHER_LOG" for i in options.pop("logs")]
        inputs["comparison"] = made("comparison", f"compare {' '.join(sides)}", options)
    if env is not None:
        inputs |= {"env": name_of(env), "wrappers": list(map(name_of, wrappers))}
    return [*lines, command(f"report {place}", inputs | {"seed": seed, "out": "report.html"})]
