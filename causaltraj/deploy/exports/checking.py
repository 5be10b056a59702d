"""No export is written before it has acted as what was tested."""

import copy
import runpy
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError, warn
from causaltraj.core.files import write_atomically
from causaltraj.core.moments import Observations
from causaltraj.core.specs import load_spec
from causaltraj.deploy.exports.kept_steps import KeptStep, KeptSteps
from causaltraj.deploy.exports.patch_source import PatchScript
from causaltraj.deploy.exports.program_plan import Plan
from causaltraj.deploy.from_tables import table_reader
from causaltraj.deploy.mixed_policy import recorded_reader
from causaltraj.deploy.patched import Patched
from causaltraj.logs.observations import flatten
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Context
from causaltraj.policies.asking import Asker
from causaltraj.policies.compiled import compiler
from causaltraj.policies.load import load_policy
from causaltraj.policies.on_features import on_features
from causaltraj.states.features import Features

# Takes a step, and gives numbers that say what was done in it.
Acting = Callable[[KeptStep], Any]
TOLERANCE = 1e-4  # Single precision, summed in another order.
NO_CODE = "your own {} did not come with the stored result"
NO_STEPS = "the result holds no observations to try it on"


def write_program(
    path: Path, content: bytes, kept: KeptSteps, program: Any, plan: Plan, features: Features | None
) -> None:
    """`features` are the user's own, if they are at hand."""
    obstacle = ""
    if plan.has_own_features and features is None:
        obstacle = NO_CODE.format("features")
    elif path.suffix.lower() == ".c" and compiler() is None:
        obstacle = "this machine has no C compiler"
    tested = partial(_as_policy, program, plan.space)
    exported = partial(_as_policy, space=plan.space, features=features)
    _write_checked(path, content, kept, tested, exported, obstacle)


def write_patch(path: Path, script: PatchScript, kept: KeptSteps, code: Mapping[str, Any]) -> None:
    """`code` has the user's features and abstraction, if they are at hand."""
    space = script.patches.space
    policy = _Recalled()

    def reference(observation: Any) -> Any:
        """Any action will do that is not the policy's."""
        ends = space.rows(space.shaped(np.array([space.low, space.high])))
        return ends[np.array_equal(ends[0], policy.own)]

    def tested() -> Acting:
        origin = replace(script.origin, stochastic=False)
        given = code.get("features"), code.get("abstraction")
        if script.table is None:
            reader = recorded_reader(origin, script.source, *given)
        else:
            reader = table_reader(script.patches, script.table, origin, *given)
        return policy.behind(Patched(policy, script.patches, origin, reader, reference), space)

    def exported(draft: Path) -> Acting:
        given = {**code, "policy": policy, "reference": reference}
        arguments = (given[role] for role in script.arguments)
        loaded = (load_spec(own) if isinstance(own, str) else own for own in arguments)
        return policy.behind(runpy.run_path(str(draft))["patch"](*loaded), space)

    obstacle = NO_CODE.format(script.own_code) * bool(script.own_code and not code)
    _write_checked(path, script.text().encode(), kept, tested, exported, obstacle)


def _write_checked(
    path: Path,
    content: bytes,
    kept: KeptSteps,
    tested: Callable[[], Acting],
    exported: Callable[[Path], Acting],
    obstacle: str,
) -> None:
    """`exported` loads a draft of the file. `obstacle` says why it cannot be run here, if so."""
    if obstacle := obstacle or NO_STEPS * (not kept.steps):
        warn(f"{path} was written without a check of its actions: {obstacle}.")
    elif difference := _difference(path.suffix, content, kept, tested(), exported):
        raise InputError(
            f"{path} was not written, since it would not act as what was tested: {difference} "
            "Use the result itself as the policy, or a PatchedPolicy."
        )
    write_atomically(path, content)


def _difference(
    suffix: str, content: bytes, kept: KeptSteps, tested: Acting, exported: Callable[[Path], Acting]
) -> str:
    wanted = [tested(copy.deepcopy(step)) for step in kept.steps]
    with tempfile.TemporaryDirectory() as folder:
        (draft := Path(folder, f"export{suffix}")).write_bytes(content)
        try:
            act = exported(draft)
            found = [act(copy.deepcopy(step)) for step in kept.steps]
        except Exception as error:
            cause = str(error).replace(str(draft), "it").rstrip(".")
            return f"it raises {type(error).__name__} ({cause})."
    differing = [row for row, pair in enumerate(zip(wanted, found, strict=True)) if _differ(*pair)]
    if not differing:
        return ""
    example = " ".join(str(kept.steps[differing[0]].observation).split())[:120]
    return (
        f"it acts otherwise in {len(differing):,} of {len(found):,} steps from the judging "
        f"episodes, as on the observation {example}."
    )


def _differ(ours: Any, theirs: Any) -> bool:
    left, right = flatten(ours), flatten(theirs)
    return left.shape != right.shape or not np.allclose(left, right, TOLERANCE, TOLERANCE, True)


def _as_policy(policy: Any, space: ActionSpace, features: Features | None = None) -> Acting:
    """As a verb would ask it, so an export that passes is a valid `--policy` too."""
    if isinstance(policy, Path):
        is_python = policy.suffix.lower() == ".py"
        policy = load_policy(runpy.run_path(str(policy))["act"] if is_python else policy)
    ask = Asker(on_features(policy, features), space, stochastic=False)
    context = Context(np.random.default_rng)  # One for all steps, which tries a memory too.

    def act(step: KeptStep) -> Any:
        context.info = step.info
        return ask(Observations.of([step.observation]), [context], None)[0][0]

    return act


class _Recalled:
    """Stands in for the studied policy, with its kept actions. It notes what it is shown."""

    takes_info = True
    own: Any = None

    def __call__(self, observation: Any, info: Mapping[str, Any] | None = None) -> Any:
        self.shown = copy.deepcopy(observation), (info or {}).get("action_mask", 0)
        return copy.copy(self.own)

    def behind(self, mended: Any, space: ActionSpace) -> Acting:
        """What the mended policy does, and what it shows this one."""
        ask = _as_policy(mended, space)

        def act(step: KeptStep) -> Any:
            self.own = step.own
            return ask(step), self.shown

        return act
