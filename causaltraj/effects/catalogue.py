"""The table of estimators, and what each takes."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

from causaltraj.core.checks import check_choice, check_count, check_seed, check_share, names
from causaltraj.core.errors import InputError
from causaltraj.core.limits import MAX_RESAMPLES
from causaltraj.effects.estimators.summed import summed_fit
from causaltraj.effects.fit import Fit, Options
from causaltraj.logs.designs import FORKING, MUTATING, SAMPLED, require_design
from causaltraj.logs.log import Log

MIN_RESAMPLES = 20
SUMMABLE = ("ipw", "aipw")  # The others take a sample of a large log.


class Estimator(NamedTuple):
    module: str  # in estimators/, with a function `(Log, Options) -> Fit` of the same name
    designs: tuple[str, ...]
    takes: tuple[str, ...] = ()  # of the options that not all take
    is_markov: bool = False
    has_test: bool = True  # a randomization test of its own


# A design's default estimator is the first that suits it.
ESTIMATORS = {
    "ipw": Estimator("ipw", (*MUTATING, SAMPLED)),
    "aipw": Estimator("ipw", MUTATING),
    "paired": Estimator("paired", FORKING),
    "markov": Estimator("markov", MUTATING, is_markov=True),
    "regression": Estimator("regression", MUTATING, ("covariates",)),
    "forest": Estimator("forest", MUTATING, ("covariates",), has_test=False),
    "dowhy:METHOD": Estimator("stock_dowhy", MUTATING, ("covariates", "states"), has_test=False),
}


def estimator_named(name: str) -> Estimator:
    listed = "dowhy:METHOD" if str(name).startswith("dowhy:") else name
    check_choice("estimator", listed, ESTIMATORS)
    return ESTIMATORS[listed]


def estimators_for(design: str) -> list[str]:
    return [name for name, estimator in ESTIMATORS.items() if design in estimator.designs]


def study_estimator(design: str) -> str:
    """What `run` uses: the most precise estimator that assumes no more than the default does."""
    return "aipw" if design in ESTIMATORS["aipw"].designs else estimators_for(design)[0]


def check_estimator(name: str, options: Options, design: str | None = None) -> None:
    """Refuse what the estimator cannot do, before any work. The design may not be known yet."""
    estimator = estimator_named(name)
    for option in ("covariates", "states"):
        if getattr(options, option) and option not in estimator.takes:
            able = ", ".join(n for n, other in ESTIMATORS.items() if option in other.takes)
            raise InputError(f"{option.capitalize()} need one of the estimators {able}.")
    if design is not None:
        require_design(f"The estimator {name!r}", design, estimator.designs, estimators_for(design))
    if variant := name.partition(":")[2]:
        _module(estimator).check_variant(variant)


def fit_estimator(log: Log, name: str, options: Options) -> Fit:
    check_estimator(name, options, log.design)
    if name in SUMMABLE:
        is_summed = log.is_large or log.design == SAMPLED
        weighted_fit = summed_fit if is_summed else _module(ESTIMATORS[name]).ipw
        return weighted_fit(log, options, is_adjusted=name == "aipw")
    for key in set(options.states).difference(log.rows.keys):
        raise InputError(f"The log has no state {key!r}. Copy the key from the effects table.")
    estimator = estimator_named(name)
    function = getattr(_module(estimator), estimator.module)
    return function(log, replace(options, variant=name.partition(":")[2]))


def _module(estimator: Estimator) -> Any:
    return import_module(f"{__package__}.estimators.{estimator.module}")


def checked_options(
    discount: float | None,
    level: float,
    resamples: int,
    seed: int,
    covariates: Sequence[str] = (),
    states: Sequence[str] = (),
) -> Options:
    if discount is not None:
        check_share("discount", discount, zero=True, one=True)
    check_share("level", level)
    check_count("resamples", resamples, MIN_RESAMPLES, MAX_RESAMPLES)
    check_seed(seed)
    return Options(discount, level, resamples, seed, names(covariates), names(states))
