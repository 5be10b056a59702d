"""The verb `compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from causaltraj.core.checks import as_list, names, refuse_unused
from causaltraj.core.errors import InputError
from causaltraj.core.reading.delimited import plain_name
from causaltraj.core.reading.formats import read_source
from causaltraj.core.stops import verb
from causaltraj.effects.catalogue import check_estimator, checked_options, estimator_named
from causaltraj.effects.fit import Options
from causaltraj.logs.log import Log
from causaltraj.logs.schema import REQUIRED
from causaltraj.logs.tables.read import read_log
from causaltraj.pages.results import Result
from causaltraj.verbs.compare.compare_estimators import compare_estimators
from causaltraj.verbs.compare.compare_logs import compare_logs
from causaltraj.verbs.compare.compare_methods import compare_methods
from causaltraj.verbs.compare.comparison import Comparison
from causaltraj.verbs.prune.curves import Curves

RESAMPLES_FOR_METHODS = 2000
RESAMPLES_FOR_ESTIMATORS = 200
RESAMPLES_FOR_LOGS = 1000


@verb
def compare(
    *sources: Any,
    estimators: Sequence[str] = (),
    covariates: Sequence[str] = (),
    discount: float | None = None,
    level: float = 0.95,
    resamples: int | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Comparison:
    """Compare ranking methods, given curves; `estimators`, given a log; or two policies' logs.

    Args:
        sources: `Curves` or their files; one log; or two logs, the earlier policy's first.
        estimators: Two or more estimators to compare on one log, or the one to use on two.
        covariates: Columns for those of the estimators that adjust.
        discount: For the estimators, as in `estimate`.
        level: The confidence level of the intervals.
        resamples: Bootstrap resamples. By default 2,000 for methods, 200 for estimators and 1,000
            for two logs.
        seed: The seed of the resampling.
        progress: Show progress on standard error.
    """
    given = as_list(sources)
    estimators = names(estimators)
    are_logs = [_is_log(source) for source in given]
    is_pair = are_logs == [True, True] and len(estimators) < 2
    if resamples is None:
        resamples = RESAMPLES_FOR_ESTIMATORS if estimators else RESAMPLES_FOR_METHODS
        resamples = RESAMPLES_FOR_LOGS if is_pair else resamples
    options = checked_options(discount, level, resamples, seed, covariates)
    for estimator in estimators:
        check_estimator(estimator, Options())
    if is_pair:
        first, second = (read_log(source).sample for source in given)
        return compare_logs(first, second, next(iter(estimators), None), options, progress)
    if given and not estimators and not any(are_logs):
        unused = ["covariates"] * bool(options.covariates) + ["discount"] * (discount is not None)
        refuse_unused(unused, "curves are compared as they were measured")
        return compare_methods([Curves.load(source) for source in given], level, resamples, seed)
    if len(given) != 1 or len(set(estimators)) < 2:
        raise InputError(
            "Give curve files to compare ranking methods, two logs to compare policies, or one log "
            "and at least two different estimators (--estimator A --estimator B)."
        )
    if options.covariates and not any("covariates" in estimator_named(e).takes for e in estimators):
        refuse_unused(["covariates"], "none of these estimators adjusts")
    return compare_estimators(read_log(given[0]).sample, estimators, options, progress)


def _is_log(source: Any) -> bool:
    """A table of steps is one too."""
    if isinstance(source, Log | Result):
        return isinstance(source, Log)
    if isinstance(source, str | Path) and Path(source).is_dir():
        return True
    names = {*map(plain_name, read_source(source, (*REQUIRED, *Curves._NEEDED)).columns)}
    return "states_fraction" not in names and bool(names & {"followed_policy", "mutated"})
