"""The table of ranking methods, and what each takes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from causaltraj.core.checks import check_choice, check_seed, check_share, refuse_unused
from causaltraj.core.errors import InputError
from causaltraj.effects.catalogue import SUMMABLE, check_estimator
from causaltraj.effects.fit import Options
from causaltraj.logs.designs import DESIGNS, FORKING, MUTATING, require_design
from causaltraj.logs.log import Log
from causaltraj.ranking import baselines, causal
from causaltraj.ranking.elimination import elimination
from causaltraj.ranking.scores import RankOptions, Scores
from causaltraj.states.catalogue import logged_abstraction
from causaltraj.states.rules import Rules


class Method(NamedTuple):
    score: Callable[[Log, RankOptions], Scores]
    designs: tuple[str, ...] = tuple(DESIGNS)
    takes: tuple[str, ...] = ()  # "estimator" or "orientation" after a colon, and `pass_threshold`


def _needs_system(log: Log, options: RankOptions) -> Scores:
    raise InputError(
        "Shapley values are measured on fresh episodes, so they need the environment and the "
        "policy. Use run or prune with --method shapley, or interact with --env and --policy."
    )


SHAPLEY = "shapley"
FORMULAS = (baselines.ochiai, baselines.tarantula, baselines.zoltar, baselines.wong2)
METHODS = {
    "auto": Method(causal.auto),
    "effect": Method(causal.effect, takes=("estimator",)),
    "impact": Method(causal.impact, takes=("estimator",)),
    "elimination": Method(elimination, MUTATING),
    causal.NEED: Method(causal.need),
    "shrunk": Method(causal.shrunk, MUTATING),
    SHAPLEY: Method(_needs_system, MUTATING),
    "frequency": Method(baselines.frequency),
    "random": Method(baselines.random),
    **{
        f.__name__: Method(partial(baselines.sbfl, f), MUTATING, ("orientation", "pass_threshold"))
        for f in FORMULAS
    },
}
SBFL_METHODS = tuple(f"{f.__name__}:{side}" for f in FORMULAS for side in baselines.ORIENTATIONS)


def method_named(method: str) -> Method:
    name = str(method).partition(":")[0]
    check_choice("ranking method", name, METHODS)
    return METHODS[name]


def default_methods(design: str) -> tuple[str, ...]:
    """`auto`, and every baseline that suits the design."""
    wanted = ("auto", "effect", "frequency", "random", *SBFL_METHODS)
    return tuple(method for method in wanted if design in method_named(method).designs)


def is_streamed(log: Log, method: str) -> bool:
    """Can a pass over this large log compute the method? The others take a sample."""
    if not log.is_large or log.design in FORKING:
        return False
    if method == "auto":
        return not isinstance(logged_abstraction(log), Rules)
    name, _, estimator = method.partition(":")
    if name in ("effect", "impact"):
        return estimator in ("", *SUMMABLE) or method == "impact:markov"
    return name in ("elimination", "frequency")


def check_method(method: str, design: str | None = None) -> None:
    """Refuse what the method cannot do, before any work. The design may not be known yet."""
    listed = method_named(method)
    variant = method.partition(":")[2]
    if variant and "estimator" in listed.takes:
        check_estimator(variant, Options(), design)
    elif variant and not ("orientation" in listed.takes and variant in baselines.ORIENTATIONS):
        check_choice("ranking method", method, [*METHODS, *SBFL_METHODS])
    if design is not None:
        others = (name for name, other in METHODS.items() if design in other.designs)
        require_design(f"The method {method!r}", design, listed.designs, others)


def checked_rank_options(
    method: str, discount: float | None, pass_threshold: float | None, seed: int
) -> RankOptions:
    check_method(method)
    if discount is not None:
        check_share("discount", discount, zero=True, one=True)
    if pass_threshold is not None and not math.isfinite(pass_threshold):
        raise InputError(f"pass_threshold must be a finite number, not {pass_threshold}.")
    check_seed(seed)
    variant = method.partition(":")[2]
    return RankOptions(discount, seed=seed, variant=variant, pass_threshold=pass_threshold)


def refuse_unused_rank_options(
    methods: Sequence[str], discount: float | None, pass_threshold: float | None
) -> None:
    takes_threshold = ["pass_threshold" in method_named(method).takes for method in methods]
    if pass_threshold is not None and not any(takes_threshold):
        refuse_unused(["pass_threshold"], "only the SBFL methods split episodes by their return")
    is_baseline = [
        takes or method in ("frequency", "random")
        for method, takes in zip(methods, takes_threshold, strict=True)
    ]
    if discount is not None and all(is_baseline):
        refuse_unused(["discount"], "only the causal methods discount")
