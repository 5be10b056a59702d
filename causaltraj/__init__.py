"""Find the decisions of a trained RL policy that earn its reward, and how sure you can be.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from causaltraj.core.errors import CausalTrajWarning, EpisodeError, InputError
    from causaltraj.effects.estimate import estimate
    from causaltraj.effects.result import Effects
    from causaltraj.evaluation.comparing.compare import compare
    from causaltraj.evaluation.comparing.comparison import Comparison
    from causaltraj.evaluation.curves import Curves
    from causaltraj.evaluation.debugging.debug import debug
    from causaltraj.evaluation.debugging.faults import Faults
    from causaltraj.evaluation.debugging.patched_policy import PatchedPolicy
    from causaltraj.evaluation.explaining.explain import explain
    from causaltraj.evaluation.explaining.explanation import Explanation
    from causaltraj.evaluation.gate import Gate
    from causaltraj.evaluation.interacting.interact import interact
    from causaltraj.evaluation.interacting.interactions import Interactions
    from causaltraj.evaluation.prune import prune
    from causaltraj.evaluation.pruned_policy import PrunedPolicy
    from causaltraj.evaluation.regularize import regularize
    from causaltraj.evaluation.regularized_policy import RegularizedPolicy
    from causaltraj.logs.log import Log
    from causaltraj.logs.tables.convert import convert, read_log
    from causaltraj.policies.load import load_policy
    from causaltraj.policies.protocols import Abstraction, Policy
    from causaltraj.ranking.rank import rank
    from causaltraj.ranking.result import Ranking
    from causaltraj.reporting.report import report
    from causaltraj.rollout.recorder import Recorder
    from causaltraj.study.collect import collect
    from causaltraj.study.demo import demo
    from causaltraj.study.run import Study, run

__version__ = "0.1.0"

__all__ = [
    "Abstraction",
    "CausalTrajWarning",
    "Comparison",
    "Curves",
    "Effects",
    "EpisodeError",
    "Explanation",
    "Faults",
    "Gate",
    "InputError",
    "Interactions",
    "Log",
    "PatchedPolicy",
    "Policy",
    "PrunedPolicy",
    "Ranking",
    "Recorder",
    "RegularizedPolicy",
    "Study",
    "collect",
    "compare",
    "convert",
    "debug",
    "demo",
    "estimate",
    "explain",
    "interact",
    "load_policy",
    "prune",
    "rank",
    "read_log",
    "regularize",
    "report",
    "run",
]

# Imported on first use, which keeps `import causaltraj` and `--help` instant.
_EXPORTS = {
    "core.errors": ("CausalTrajWarning", "EpisodeError", "InputError"),
    "logs.tables.convert": ("convert", "read_log"),
    "logs.log": ("Log",),
    "study.collect": ("collect",),
    "policies.load": ("load_policy",),
    "policies.protocols": ("Abstraction", "Policy"),
    "rollout.recorder": ("Recorder",),
    "effects.estimate": ("estimate",),
    "effects.result": ("Effects",),
    "ranking.rank": ("rank",),
    "ranking.result": ("Ranking",),
    "evaluation.comparing.compare": ("compare",),
    "evaluation.comparing.comparison": ("Comparison",),
    "evaluation.curves": ("Curves",),
    "evaluation.prune": ("prune",),
    "evaluation.pruned_policy": ("PrunedPolicy",),
    "evaluation.gate": ("Gate",),
    "evaluation.regularize": ("regularize",),
    "evaluation.regularized_policy": ("RegularizedPolicy",),
    "evaluation.debugging.debug": ("debug",),
    "evaluation.debugging.faults": ("Faults",),
    "evaluation.debugging.patched_policy": ("PatchedPolicy",),
    "evaluation.explaining.explain": ("explain",),
    "evaluation.explaining.explanation": ("Explanation",),
    "evaluation.interacting.interact": ("interact",),
    "evaluation.interacting.interactions": ("Interactions",),
    "reporting.report": ("report",),
    "study.run": ("Study", "run"),
    "study.demo": ("demo",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _EXPORTS.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
