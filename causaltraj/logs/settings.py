"""What a log records about its making: the system, the experiment and the provenance."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

import numpy as np

from causaltraj.core.checks import as_list, check_seed
from causaltraj.core.errors import InputError
from causaltraj.logs.designs import DESIGNS, Design, design_named
from causaltraj.logs.streams import EpisodeSeed, Purpose

FORMAT_VERSION = 3
Layout = Sequence[Mapping[str, Any]]  # the name and shape of each part of a row of features
# An option is plain data, which a log can hand back, unless it may be code.
CODE, NOT_LOGGED = {"code": True}, {"logged": False}
POLICY_PREFIX, DEFAULT_POLICY = "policy:", "default policy"  # the latter is a role among the hashes


def names_a_policy(default_action: Any) -> bool:
    """Such a default action is code: a log names it, but never hands it back to be run."""
    return isinstance(default_action, str) and default_action.startswith(POLICY_PREFIX)


def default_words(rule: Any) -> str:
    """What stands in for the policy, to follow "with"."""
    if rule is None:
        return "the default action"
    if rule in ("random", "repeat"):
        return "random actions" if rule == "random" else "the last action repeated"
    return "the other policy's actions" if names_a_policy(rule) else f"the fixed action {rule}"


@dataclass(frozen=True, kw_only=True)
class SystemOptions:
    """The keywords that, with an environment and a policy, make a system."""

    stochastic: bool = False
    abstraction: Any = field(default="auto", metadata=CODE)
    max_steps: int | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    env_seed: int | None = None
    reset_options: Mapping[str, Any] | None = None
    wrappers: Sequence[Any] = field(default_factory=list, metadata=CODE)
    vec_normalize: Any = field(default=None, metadata=CODE)
    features: Any = field(default=None, metadata=CODE)
    feature_names: Sequence[str] | None = None
    action_names: Sequence[str] = field(default=(), metadata=NOT_LOGGED)  # They change nothing.
    default_action: Any = "random"
    action_mask: bool = False
    disturbances: Sequence[str] = field(default_factory=list)
    groups: Mapping[str, str] = field(default_factory=dict)
    fast_path: bool = field(default=True, metadata=NOT_LOGGED)
    max_copies: int | None = field(default=None, metadata=NOT_LOGGED)
    plain_loop: bool = field(default=False, metadata=NOT_LOGGED)
    ending: Any = field(default=None, metadata=NOT_LOGGED)
    failures: Sequence[str] | None = field(default=None, metadata=NOT_LOGGED)


SYSTEM_OPTIONS = tuple(option.name for option in fields(SystemOptions))
PLAIN_OPTIONS = tuple(option.name for option in fields(SystemOptions) if not option.metadata)
CODE_OPTIONS = tuple(option.name for option in fields(SystemOptions) if option.metadata == CODE)
# A Recorder sees only the finished environment and the actions.
HIDDEN_FROM_RECORDER = (
    "policy",
    "stochastic",
    "env_seed",
    "reset_options",
    "wrappers",
    "vec_normalize",
    "disturbances",
    "groups",
)


def given_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The system's options among a verb's arguments, without those left as None."""
    return {name: arguments[name] for name in SYSTEM_OPTIONS if arguments.get(name) is not None}


def changed_options(arguments: Mapping[str, Any]) -> list[str]:
    """The names of the system's options that were given another value than their default."""
    defaults = SystemOptions()
    return [
        name
        for name, value in given_options(arguments).items()
        if not np.array_equal(np.array(value, object), np.array(getattr(defaults, name), object))
    ]


def code_of(options: SystemOptions) -> list[Any]:
    """The options that may be code, each as it was given."""
    named = (options.abstraction, options.vec_normalize, options.features, options.ending)
    return [*named, *as_list(options.wrappers)]


def system_options(verb: str, keywords: Mapping[str, Any]) -> SystemOptions:
    for name in keywords.keys() - set(SYSTEM_OPTIONS):
        raise InputError(f"{verb} has no option {name!r}.")
    return SystemOptions(**given_options(keywords))


@dataclass(frozen=True, kw_only=True)
class SystemSettings(SystemOptions):
    """A system as plain data. Code stands here by its name."""

    env: str
    policy: str | None = None  # None in a Recorder's log
    action_space: Mapping[str, Any]
    sha256: Mapping[str, str]  # of its files, by role
    fitted_abstraction: Mapping[str, Any] = field(default_factory=dict)

    def known(self) -> dict[str, Any]:
        """What tells this system from another, by name."""
        names = ("env", "policy", *PLAIN_OPTIONS, *CODE_OPTIONS, "action_space", "action_names")
        hidden = HIDDEN_FROM_RECORDER if self.policy is None else ()
        return {name: getattr(self, name) for name in names if name not in hidden}

    def names_by_action(self) -> dict[str, str]:
        numbered = enumerate(self.action_names, int(self.action_space["low"][0]))
        return {str(action): name for action, name in numbered}

    def difference(self, other: "SystemSettings", names: Iterable[str]) -> str | None:
        """The first of `names` in which `other` departs from this, or a file that has changed."""
        known = self.known()
        # A file may move, as long as its content stays.
        moved = (
            {"default_action"} if DEFAULT_POLICY in self.sha256.keys() & other.sha256.keys() else ()
        )
        for name in names:
            if name not in moved and name in known and known[name] != getattr(other, name):
                return f"its {name} is {known[name]!r}, not {getattr(other, name)!r}"
        for role, digest in self.sha256.items():
            if other.sha256.get(role, digest) != digest:
                return f"its {role} file had other content"
        return None


@dataclass(frozen=True)
class Experiment:
    design: Design
    seed: int | None = None  # unknown for a user's table
    fork_plan: Mapping[str, Any] | None = None
    actions: int | None = None  # how many there are, in a sampled log

    def known(self) -> dict[str, Any]:
        seeded = {} if self.seed is None else {"seed": self.seed}
        return {"design": self.design.name, "mutation_rate": self.design.mutation_rate} | seeded


def checked_experiment(design: str, mutation_rate: float, seed: int) -> Experiment:
    check_seed(seed)
    return Experiment(design_named(design, mutation_rate), int(seed))


@dataclass(frozen=True)
class Pilot:
    """What was measured before the log, on episodes that are not in it."""

    episodes: int  # behind each mean
    policy_return: float
    default_return: float
    episode_length: float  # the policy's
    gate: Mapping[str, Any] | None = None  # that the log's rules summarize


class Reproducible(NamedTuple):
    """Did the same seed give the same episode, in a probe before the log was collected?"""

    env: bool
    policy: bool


@dataclass(frozen=True)
class LogProvenance:
    observation_layout: Layout = ()
    step_feature_layout: Layout | None = None
    reproducible: Reproducible | None = None  # None where no probe could be run
    format_version: int = FORMAT_VERSION
    pilot: Pilot | None = None
    rules: Mapping[str, Any] | None = None  # learned from a table, which has no system to hold them
    feature_names: Sequence[str] | None = None  # likewise
    action_names: Sequence[str] | None = None


@dataclass(frozen=True)
class Setup:
    system: SystemSettings | None  # None for a user's table
    experiment: Experiment
    provenance: LogProvenance = LogProvenance()

    @property
    def is_recorded(self) -> bool:
        return self.system is not None and self.system.policy is None

    @property
    def is_joined(self) -> bool:
        """Its episodes come from several logs, and so from no one seed."""
        return self.system is not None and self.experiment.seed is None

    def origin(self) -> dict[str, Any]:
        """The system's settings, or as much of them as a table has."""
        if self.system is not None:
            return dict(vars(self.system))
        rules = self.provenance.rules
        return {"abstraction": "rules", "fitted_abstraction": {"rules": rules}} if rules else {}

    @property
    def reproducible(self) -> Reproducible:
        return self.provenance.reproducible or Reproducible(False, False)

    def episode_seed(self, number: int) -> EpisodeSeed:
        """The randomness of one of the log's own episodes."""
        seed = self.experiment.seed or 0
        return EpisodeSeed(seed, Purpose.LOG, number, by_parity=self.provenance.format_version == 1)

    def stream(self, seed: int, purpose: Purpose) -> EpisodeSeed:
        """The first of further episodes. If they judge, the log cannot have used their resets."""
        return replace(self.episode_seed(0), seed=seed, purpose=purpose)

    def to_mapping(self) -> dict[str, Any]:
        """The form that the manifest stores and `Log.settings` shows."""
        system = self.system
        provenance = self.provenance
        stored = self.experiment.known() | (system.known() if system else {})
        optional = {
            "step_features": stored.get("features"),
            "step_feature_layout": provenance.step_feature_layout,
            "sha256": system and system.sha256,
            "recorder": self.is_recorded or None,
            "reproducible": provenance.reproducible and provenance.reproducible._asdict(),
            "fork_plan": self.experiment.fork_plan,
            "actions": self.experiment.actions,
            "rules": provenance.rules,
            "feature_names": stored.pop("feature_names", provenance.feature_names),
            "action_names": stored.get("action_names", provenance.action_names),
            "reset_options": stored.pop("reset_options", None),
            **{name: stored.pop(name, None) or None for name in ("disturbances", "groups")},
            "pilot": provenance.pilot and asdict(provenance.pilot),
        }
        stored |= {"features": list(provenance.observation_layout)}
        stored |= {name: value for name, value in optional.items() if value is not None}
        return stored | dict(system.fitted_abstraction if system else {})

    @classmethod
    def from_mapping(cls, stored: Mapping[str, Any], format_version: int) -> Self:
        rest = dict(stored)
        design = DESIGNS[rest.pop("design")](rest.pop("mutation_rate"))
        experiment = Experiment(
            design, *(rest.pop(n, None) for n in ("seed", "fork_plan", "actions"))
        )
        probe = rest.pop("reproducible", None)
        layouts = rest.pop("features", []), rest.pop("step_feature_layout", None)
        pilot = Pilot(**rest.pop("pilot")) if "pilot" in rest else None
        provenance = LogProvenance(*layouts, probe and Reproducible(**probe), format_version, pilot)
        if "action_space" not in rest:
            named: Any = {n: rest.get(n) for n in ("rules", "feature_names", "action_names")}
            return cls(None, experiment, replace(provenance, **named))
        rest.pop("recorder", None)
        rest["features"] = rest.pop("step_features", None)
        named = {f.name: rest.pop(f.name) for f in fields(SystemSettings) if f.name in rest}
        # What remains is what fitting the abstraction found, under names of its own choosing.
        return cls(SystemSettings(**named, fitted_abstraction=rest), experiment, provenance)
