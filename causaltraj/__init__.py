"""Find the decisions of a trained RL policy that earn its reward, and how sure you can be.

The names in `__all__` are the public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from causaltraj.core.errors import CausalTrajWarning, EpisodeError, InputError
    from causaltraj.deploy.pruned_policy import PrunedPolicy
    from causaltraj.effects.estimate import estimate
    from causaltraj.effects.result import Effects
    from causaltraj.logs.log import Log
    from causaltraj.logs.tables.read import read_log
    from causaltraj.policies.load import load_policy
    from causaltraj.policies.protocols import Abstraction, Policy
    from causaltraj.ranking.rank import rank
    from causaltraj.ranking.result import Ranking
    from causaltraj.recording.recorder import Recorder
    from causaltraj.recording.vector_recorder import VectorRecorder
    from causaltraj.study.demo import demo
    from causaltraj.study.report import report
    from causaltraj.study.run import Study, run
    from causaltraj.verbs.collect.collect import collect
    from causaltraj.verbs.compare.compare import compare
    from causaltraj.verbs.compare.comparison import Comparison
    from causaltraj.verbs.convert.convert import convert
    from causaltraj.verbs.debug.debug import debug
    from causaltraj.verbs.debug.faults import Faults
    from causaltraj.verbs.debug.patched_policy import PatchedPolicy
    from causaltraj.verbs.evaluate.evaluate import evaluate
    from causaltraj.verbs.evaluate.evaluation import Evaluation
    from causaltraj.verbs.explain.explain import explain
    from causaltraj.verbs.explain.explanation import Explanation
    from causaltraj.verbs.interact.interact import interact
    from causaltraj.verbs.interact.interactions import Interactions
    from causaltraj.verbs.prune.curves import Curves
    from causaltraj.verbs.prune.prune import prune
    from causaltraj.verbs.regularize.gate import Gate
    from causaltraj.verbs.regularize.regularize import regularize
    from causaltraj.verbs.regularize.regularized_policy import RegularizedPolicy
    from causaltraj.verbs.simplify.program import Program
    from causaltraj.verbs.simplify.simplify import simplify
    from causaltraj.verbs.stress.limits import Limits
    from causaltraj.verbs.stress.stress import stress

__version__ = "0.1.0"

__all__ = [
    "Abstraction",
    "CausalTrajWarning",
    "Comparison",
    "Curves",
    "Effects",
    "EpisodeError",
    "Evaluation",
    "Explanation",
    "Faults",
    "Gate",
    "InputError",
    "Interactions",
    "Limits",
    "Log",
    "PatchedPolicy",
    "Policy",
    "Program",
    "PrunedPolicy",
    "Ranking",
    "Recorder",
    "RegularizedPolicy",
    "Study",
    "VectorRecorder",
    "collect",
    "compare",
    "convert",
    "debug",
    "demo",
    "estimate",
    "evaluate",
    "explain",
    "interact",
    "load_policy",
    "prune",
    "rank",
    "read_log",
    "regularize",
    "report",
    "run",
    "simplify",
    "stress",
]

# Imported on first use, which keeps `import causaltraj` and `--help` instant.
_EXPORTS = {
    "core.errors": ("CausalTrajWarning", "EpisodeError", "InputError"),
    "logs.tables.read": ("read_log",),
    "verbs.convert.convert": ("convert",),
    "recording.vector_recorder": ("VectorRecorder",),
    "logs.log": ("Log",),
    "verbs.collect.collect": ("collect",),
    "policies.load": ("load_policy",),
    "policies.protocols": ("Abstraction", "Policy"),
    "recording.recorder": ("Recorder",),
    "effects.estimate": ("estimate",),
    "effects.result": ("Effects",),
    "ranking.rank": ("rank",),
    "ranking.result": ("Ranking",),
    "verbs.compare.compare": ("compare",),
    "verbs.compare.comparison": ("Comparison",),
    "verbs.prune.curves": ("Curves",),
    "verbs.prune.prune": ("prune",),
    "deploy.pruned_policy": ("PrunedPolicy",),
    "verbs.regularize.gate": ("Gate",),
    "verbs.regularize.regularize": ("regularize",),
    "verbs.regularize.regularized_policy": ("RegularizedPolicy",),
    "verbs.debug.debug": ("debug",),
    "verbs.debug.faults": ("Faults",),
    "verbs.debug.patched_policy": ("PatchedPolicy",),
    "verbs.evaluate.evaluate": ("evaluate",),
    "verbs.evaluate.evaluation": ("Evaluation",),
    "verbs.explain.explain": ("explain",),
    "verbs.explain.explanation": ("Explanation",),
    "verbs.interact.interact": ("interact",),
    "verbs.interact.interactions": ("Interactions",),
    "verbs.simplify.program": ("Program",),
    "verbs.simplify.simplify": ("simplify",),
    "verbs.stress.stress": ("stress",),
    "verbs.stress.limits": ("Limits",),
    "study.report": ("report",),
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
