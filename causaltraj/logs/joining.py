"""Several logs of one system as one, as recorders that run side by side write them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from causaltraj.core.errors import InputError
from causaltraj.logs.log import Log
from causaltraj.logs.parts import Part, part_of, renumbered
from causaltraj.logs.settings import FORMAT_VERSION, Setup

# Settings that may differ between logs of one system.
OWN_SETTINGS = {"seed", "pilot", "reproducible", "action_names"}
REMEDIES = {
    "bin_edges": " Record them with one abstraction, or convert step logs with rules.",
    "rules": " Collect the later ones with --abstraction-from.",
}


def joined_logs(logs: Sequence[Log], keeps_states: bool = True) -> tuple[Setup, Iterator[Part]]:
    if not logs:
        raise InputError("Name at least one log or table.")
    first, *others = logs
    if not others:
        return first.setup, map(part_of, first.chunks())
    ignored = OWN_SETTINGS | (set() if keeps_states else {"abstraction", "bin_names", *REMEDIES})
    for number, log in enumerate(others, 2):
        for name in sorted({*first.settings, *log.settings} - ignored):
            if first.settings.get(name) != log.settings.get(name):
                raise InputError(
                    f"Log {number} is not of the same system and experiment as the first: they "
                    f"differ in {name}.{REMEDIES.get(name, '')}"
                )
    seeds = [log.setup.experiment.seed for log in logs if log.setup.experiment.seed is not None]
    if len(set(seeds)) < len(seeds) or len({log.provenance.log_id for log in logs}) < len(logs):
        raise InputError(
            "Two of the logs are copies, or have the same seed and so the same coins. Their "
            "episodes are not independent: leave one out."
        )
    setup = replace(
        first.setup,
        experiment=replace(first.setup.experiment, seed=None),
        provenance=replace(first.setup.provenance, format_version=FORMAT_VERSION),
    )
    return setup, _parts(logs)


def _parts(logs: Sequence[Log]) -> Iterator[Part]:
    count = 0
    schemas = None
    for number, log in enumerate(logs, 1):
        for part in map(part_of, log.chunks()):
            part = renumbered(part, count)
            schemas = schemas or (part.steps.schema, part.states.schema)
            try:
                steps = part.steps.select(schemas[0].names).cast(schemas[0])
            except (KeyError, ValueError, NotImplementedError) as error:
                raise InputError(
                    f"Log {number} has other columns than the first ({error})."
                ) from error
            yield Part(steps, part.episodes, part.states.cast(schemas[1]))
            count += len(part.episodes)
