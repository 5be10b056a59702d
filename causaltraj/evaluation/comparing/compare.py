"""The verb `compare`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from causaltraj.core.checks import as_list, names
from causaltraj.core.errors import InputError
from causaltraj.effects.catalogue import check_estimator, checked_options
from causaltraj.effects.fit import Options
from causaltraj.evaluation.comparing.compare_estimators import compare_estimators
from causaltraj.evaluation.comparing.compare_methods import compare_methods
from causaltraj.evaluation.comparing.comparison import Comparison
from causaltraj.evaluation.curves import Curves
from causaltraj.logs.log import Log
from causaltraj.logs.tables.convert import read_log

RESAMPLES_FOR_METHODS, RESAMPLES_FOR_ESTIMATORS = 2000, 200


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
    """Compare ranking methods, given curves; or `estimators`, given one log.

    Args:
        sources: `Curves` or their files; or one log.
        estimators: Two or more estimators to compare on the log.
        covariates: Columns for those of the estimators that adjust.
        discount: For the estimators, as in `estimate`.
        level: The confidence level of the intervals.
        resamples: Bootstrap resamples. The default is 2,000 for methods and 200 for estimators.
        seed: The seed of the resampling.
        progress: Show progress on standard error.
    """
    given, estimators = as_list(sources), names(estimators)
    if resamples is None:
        resamples = RESAMPLES_FOR_ESTIMATORS if estimators else RESAMPLES_FOR_METHODS
    options = checked_options(discount, level, resamples, seed, covariates)
    is_log = [isinstance(s, Log) or (isinstance(s, str | Path) and Path(s).is_dir()) for s in given]
    if not given or estimators or any(is_log):
        if len(given) != 1 or len(set(estimators)) < 2:
            raise InputError(
                "Give curve files to compare ranking methods, or one log and at least two "
                "different estimators (--estimator A --estimator B)."
            )
        for estimator in estimators:
            check_estimator(estimator, Options())
        return compare_estimators(read_log(given[0]), estimators, options, progress)
    return compare_methods([Curves.load(source) for source in given], level, resamples, seed)
