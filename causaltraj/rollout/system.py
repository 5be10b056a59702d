"""A system: an environment, a policy, an abstraction and a default action, ready to travel."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

from causaltraj.core.caches import SharedCaches
from causaltraj.core.checks import (
    as_list,
    check_count,
    check_feature_names,
    check_seed,
    distinct_names,
    named_ranges,
)
from causaltraj.core.errors import InputError, exits_as_errors, warn
from causaltraj.core.specs import file_hash, name_of
from causaltraj.core.types import Array
from causaltraj.edits.disturbances import VARY, Disturbance, Written
from causaltraj.edits.targets import Signal, Targets
from causaltraj.logs.observations import Keys
from causaltraj.logs.settings import CODE_OPTIONS, DEFAULT_POLICY, SystemOptions, SystemSettings
from causaltraj.logs.streams import EpisodeSeed
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import BATCH_SIZE, Network, actor_for
from causaltraj.policies.load import load_policy
from causaltraj.policies.on_features import on_features
from causaltraj.rollout.agent_checks import (
    refuse_other_wrappers,
    sb3_model_in,
    tell_of_settings,
    warn_of_doubts,
    warn_of_running_statistics,
)
from causaltraj.rollout.defaults import DefaultAction, default_policy_source
from causaltraj.rollout.pool import Copies
from causaltraj.rollout.signals import targets_of, training_statistics
from causaltraj.simulators.as_trained import (
    ADDED,
    added_hash,
    missing_kwargs,
    with_needed_wrappers,
)
from causaltraj.simulators.endings import Endings, load_endings
from causaltraj.simulators.environments import action_space_of, plain_kwargs, step_cap
from causaltraj.simulators.flat_actions import with_flat_actions
from causaltraj.simulators.lanes import VectorLanes
from causaltraj.simulators.making import EnvMaker, env_maker, with_max_steps
from causaltraj.simulators.monitors import monitored_layer
from causaltraj.simulators.probes import own_global_noise, refuse_old_api, seeds_globally
from causaltraj.simulators.sb3_envs import StackedFrames, frames_to_stack
from causaltraj.simulators.varying import varied
from causaltraj.states.abstractions import ONE_STATE, StateAbstraction, UserCode
from causaltraj.states.catalogue import load_abstraction
from causaltraj.states.choice import choose_abstraction, has_floats, has_images
from causaltraj.states.features import Features, load_features
from causaltraj.states.vocabulary import Vocabulary
from causaltraj.tasks.coded_features import ram
from causaltraj.tasks.grids import grid_world
from causaltraj.tasks.names import (
    action_names,
    observation_names,
    observed_task,
    task_features,
)

MAX_STEP_LIMIT = 10_000_000
MAX_COPIES = 1_000_000
BUDGET = 600_000
IMAGE_BUDGET = 100_000
ONE_OBJECT = (
    "The policy and the default action are one object with one memory, which would see each step "
    "twice. Make a second object for the default action."
)
ONE_RESET = (
    "env_seed would start every episode alike, but a vector simulator's seed gives each lane "
    "another start. Leave it out, or make the environment with one lane."
)


@dataclass(frozen=True, eq=False)
class Interface:
    """How an environment is observed and intervened in, whoever plays it."""

    abstraction: StateAbstraction
    default: DefaultAction
    features: Features | None  # that the log keeps for every step
    is_grid: bool

    @property
    def needs_policy(self) -> bool:
        return self.abstraction.needs_policy or bool(self.features and self.features.needs_policy)


@dataclass(frozen=True, eq=False)
class System(Interface):
    make_env: EnvMaker
    policy: Any
    settings: SystemSettings
    default_features: Features  # that a gate reads, unless others are named
    observation_names: Sequence[str]  # empty unless the environment is a known one
    step_limit: int  # that no episode passes
    endings: Endings = field(default_factory=Endings)
    task_features: Features | None = None  # for rules to read, where the observation is a code
    task: str = ""  # the name of Gymnasium's class, if the observations are that one's own
    has_floats: bool = False  # in its observations
    seeds_globally: Sequence[str] = ()  # the libraries whose global generator its reset seeds
    plays_one_lane: bool = False  # for the sake of a memory that only a probe has shown
    has_meter: bool = False  # a monitor sits under wrappers that may change the rewards
    reads_monitors: bool = True
    targets: Targets = field(default_factory=Targets)
    # By an array's keys, [2, numbers] means and standard deviations by which the policy scales it.
    training: Mapping[Keys, Array] = field(default_factory=dict)
    disturbances: tuple[Disturbance, ...] = ()
    # The unit sd. It is measured once, for this system and all that are made from it.
    spreads: dict[Signal, Array] = field(default_factory=dict)
    copies: Copies = field(default_factory=Copies)  # one at a time, until a probe allows more
    caches: SharedCaches = field(default_factory=SharedCaches)

    @property
    def lanes(self) -> VectorLanes | None:
        """Of a vector simulator."""
        return self.make_env.opened.lanes

    @property
    def n_lanes(self) -> int:
        """That may play in one round of a vector simulator."""
        count = self.lanes.count if self.lanes else 1
        return min(count, self.settings.max_copies or count)

    @property
    def budget_scale(self) -> int:
        """By which default budgets grow. They suit 32 copies, and more lanes buy as much more.

        That holds only where no function of the user's is called lane by lane.
        """
        default = self.default.actor(self.settings.stochastic)
        actors = [actor_for(self.policy, self.default.space, self.settings.stochastic), default]
        takes_batches = all(a is None or a.batched or a.takes_arrays for a in actors)
        has_code = isinstance(self.abstraction, UserCode) or (
            self.features and self.features.function
        )
        is_alone = self.settings.plain_loop or self.plays_one_lane
        is_quick = takes_batches and self.default_features.is_readable and not has_code
        return max(1, self.n_lanes // BATCH_SIZE) if is_quick and not is_alone else 1

    @property
    def default_budget(self) -> int:
        """In steps. Pixels are slow to play."""
        return BUDGET if self.default_features.is_readable else IMAGE_BUDGET

    @property
    def readable_features(self) -> Features | None:
        """Those that a rule for people to read is made of. Raw pixels have none."""
        features = self.features or self.task_features or self.default_features
        return features if features.is_readable else None

    def vocabulary(self, features: Features, names: Sequence[str], values: Array) -> Vocabulary:
        """`values` is a [steps, features] sample. Only stock names have units and directions."""
        is_stock = features.source == "observation" and list(names) == list(self.observation_names)
        return Vocabulary.of(names, values, features.digits, self.task * is_stock)

    def reset_seeds(self, seeds: Iterable[EpisodeSeed]) -> list[int]:
        fixed = self.settings.env_seed
        return [seed.reset_seed() if fixed is None else fixed for seed in seeds]

    def action_words(self, action: int) -> str:
        name = self.settings.names_by_action().get(str(action))
        return f"“{name}”" if name else f"action {action}"

    def ending_options(self) -> dict[str, Any]:
        """As a result records them, since a log does not."""
        options = {"ending": self.settings.ending, "failures": self.endings.failures}
        return {name: value for name, value in options.items() if value is not None}

    def named(self, own: Sequence[str]) -> list[str]:
        given = self.settings.feature_names
        check_feature_names(given or own, own)
        return list(given or own)

    def with_abstraction(self, abstraction: StateAbstraction) -> Self:
        settings = replace(self.settings, fitted_abstraction=abstraction.to_data())
        return replace(self, abstraction=abstraction, settings=settings)

    def without_states(self) -> Self:
        """For episodes of which only observations, actions and rewards are read."""
        return replace(self.with_abstraction(ONE_STATE), features=None)

    def undisturbed(self) -> Self:
        return replace(self, disturbances=())

    @property
    def is_disturbed_at_random(self) -> bool:
        return any(own.is_random for own in self.disturbances)

    def with_rewards_as_given(self) -> Self:
        """As `step` returns them, whatever an episode monitor says."""
        return replace(self, has_meter=False, reads_monitors=False)

    def with_random_default(self) -> Self:
        default = replace(self.default, rule="random", policy=None)
        settings = replace(self.settings, default_action="random")
        return replace(self, default=default, settings=settings)

    def without_policy(self) -> Self:
        """For episodes whose actions are all given, or random."""
        (action,) = self.default.space.rows(self.default.space.lowest(1))
        settings = replace(self.settings, stochastic=False)
        unused = replace(self, policy=lambda _: action, settings=settings, caches=SharedCaches())
        return unused.with_random_default()

    def with_logged_abstraction(self, logged: SystemSettings) -> Self:
        """With another log's built-in abstraction, as it was fitted there."""
        abstraction = load_abstraction(logged.abstraction).with_features(self.features)
        settings = replace(self.settings, abstraction=abstraction.name)
        return replace(self, abstraction=abstraction, settings=settings).fitted_as(logged)

    def fitted_as(self, logged: SystemSettings | None) -> Self:
        """With the abstraction as it was fitted for a log."""
        fitted = logged.fitted_abstraction if logged else {}
        return self.with_abstraction(self.abstraction.with_data(fitted))


@exits_as_errors()
def build_system(
    env: Any,
    policy: Any,
    options: SystemOptions,
    trial_seed: int = 0,
    any_actions: bool = False,
    has_targets: bool = False,
) -> System:
    """The environment is tried out with resets of `trial_seed`.

    `any_actions` admits unbounded and composite actions, which no log can hold. Targets are
    named only where they are needed, or if `has_targets`.
    """
    options = _checked(options)
    make_env = env_maker(env, options.env_kwargs, options.wrappers, None, options.reset_options)
    if any_actions:
        make_env = replace(make_env, own_wrappers=[*make_env.own_wrappers, with_flat_actions])
    loaded = load_policy(policy, stochastic=options.stochastic, vec_normalize=options.vec_normalize)
    loaded = on_features(loaded, load_features(options.features))
    network = loaded if isinstance(loaded, Network) else None
    stochastic = network is not None and (options.stochastic or network.stochastic)
    make_env, options = _as_trained(make_env, options, loaded)
    make_env = with_max_steps(make_env, options.max_steps)
    written = list(map(Written.parse, options.disturbances))
    if not isinstance(env, VectorLanes):  # Those are another system's, and varied already.
        make_env = varied(make_env, {own.target: own.size for own in written if own.kind == VARY})
    with closing(make_env()) as sample:
        has_lanes = make_env.opened.lanes is not None
        if not has_lanes:
            refuse_old_api(sample, trial_seed, stepping=False)
        elif options.env_seed is not None:
            raise InputError(ONE_RESET)
        interface, settings = inspect_env(sample, name_of(env), options, has_policy=True)
        # This also refuses a policy of another action space.
        actor = actor_for(loaded, interface.default.space, stochastic)
        interface.default.actor(stochastic)
        if interface.default.policy == loaded and not actor.can_take_turns:
            raise InputError(ONE_OBJECT)
        facts = env_facts(sample, options.max_steps, shows_scores=actor.scored is not None)
        facts["seeds_globally"] = () if has_lanes else seeds_globally(sample, trial_seed)
        facts["has_meter"] = monitored_layer(sample) is not None
        facts["endings"] = load_endings(sample, options.ending, options.failures)
        facts["training"] = training_statistics(sample, loaded)
        if written or options.groups or has_targets or facts["training"]:
            facts["targets"] = targets = targets_of(
                sample, interface.default.space, loaded, settings
            )
            edits = (Disturbance.of(own, targets) for own in written if own.kind != VARY)
            facts["disturbances"] = tuple(edits)
        warn_of_running_statistics(sample)
        for agent in (loaded, interface.default.policy):
            warn_of_doubts(agent, sample, interface.default.space)
    refuse_other_wrappers(interface.default.policy, make_env)
    hashes = {
        ADDED: added_hash(make_env),
        "policy": (network and network.sha256) or file_hash(policy),
        "vec_normalize": network and network.normalizer_sha256,
        "env": file_hash(env),
        **{f"wrapper {n}": file_hash(wrapper) for n, wrapper in enumerate(options.wrappers, 1)},
    }
    settings = replace(
        settings,
        policy=network.name if network and network is policy else name_of(policy),
        stochastic=bool(stochastic),
        sha256={role: digest for role, digest in {**hashes, **settings.sha256}.items() if digest},
    )
    return System(**vars(interface), make_env=make_env, policy=loaded, settings=settings, **facts)


def _as_trained(
    make_env: EnvMaker, options: SystemOptions, policy: Any
) -> tuple[EnvMaker, SystemOptions]:
    """With the settings, the stack of frames and the action mask that an SB3 model needs."""
    if (policy := sb3_model_in(policy)) is None:
        return make_env, options
    if zoo := policy.zoo:
        kwargs = missing_kwargs(make_env, zoo)
        options = replace(options, env_kwargs=plain_kwargs({**kwargs, **options.env_kwargs}))
        make_env = replace(make_env, kwargs={**kwargs, **make_env.kwargs})
        make_env = with_needed_wrappers(make_env, zoo, policy.observation_space)
        tell_of_settings(zoo, make_env, kwargs)
    with closing(make_env()) as env:
        count = frames_to_stack(env.observation_space, policy.observation_space)
        if count > 1 and make_env.opened.lanes is not None:
            raise InputError(
                f"{policy.name} takes {count} observations at once. Wrap the vector simulator in "
                "VecFrameStack, as it was for training."
            )
        if count > 1 and not has_images(env.observation_space):
            warn(
                f"{policy.name} takes {count} observations, which are stacked as by VecFrameStack."
            )
        if policy.needs_mask and ActionSpace.of(action_space_of(env)).takes_mask:
            options = replace(options, action_mask=True)
    stack = [partial(StackedFrames, count=count)] * (count > 1)
    return replace(make_env, own_wrappers=[*make_env.own_wrappers, *stack]), options


def env_facts(env: Any, max_steps: int | None, shows_scores: bool) -> dict[str, Any]:
    """The fields of a `System` that only a live environment can tell."""
    source = "observation"
    if has_images(env.observation_space):
        # The policy's outputs come first, since a deployed gate can read them with no emulator.
        source = "outputs" if shows_scores else "thumbnail" if ram(env) is None else "ram"
    return {
        "default_features": Features(source),
        "observation_names": observation_names(env),
        "step_limit": max_steps or step_cap(env),
        "task_features": Features(coded) if (coded := task_features(env)) else None,
        "has_floats": has_floats(env.observation_space),
        "task": observed_task(env),
    }


def inspect_env(
    env: Any, name: str, options: SystemOptions, has_policy: bool = False
) -> tuple[Interface, SystemSettings]:
    """The interface that the options give in this environment, and its description."""
    space = ActionSpace.of(action_space_of(env))
    count = space.high[0] - space.low[0] + 1 if space.is_discrete else len(space.low)
    if (names := list(options.action_names)) and len(names) != count:
        raise InputError(
            f"The action space {space} takes {count:,} action names, not {len(names):,}."
        )
    names = names or action_names(env)
    with own_global_noise():
        abstraction = choose_abstraction(options.abstraction, env, has_policy)
    default = DefaultAction.parse(space, options.default_action, bool(options.action_mask), names)
    features = load_features(options.features)
    abstraction = abstraction.with_features(features)
    hashes = {role: file_hash(getattr(options, role)) for role in ("abstraction", "features")}
    source = default_policy_source(options.default_action)
    hashes[DEFAULT_POLICY] = getattr(default.policy, "sha256", None) or file_hash(source)
    described = {
        **vars(options),
        **{option: _named(getattr(options, option)) for option in CODE_OPTIONS},
        "abstraction": abstraction.name,
        "ending": _named(options.ending),
        "default_action": default.rule,
        "action_mask": default.masked,
        "action_names": names,
    }
    settings = SystemSettings(
        **described,
        env=name,
        action_space=space.to_settings(),
        fitted_abstraction=abstraction.to_data() if abstraction.is_fitted else {},
        sha256={role: digest for role, digest in hashes.items() if digest},
    )
    return Interface(abstraction, default, features, grid_world(env) is not None), settings


def _named(code: Any) -> Any:
    if isinstance(code, list):
        return list(map(name_of, code))
    return None if code is None else name_of(code)


def with_listed_names(options: SystemOptions) -> SystemOptions:
    features = options.feature_names
    return replace(
        options,
        feature_names=None if features is None else distinct_names(features, "Feature"),
        action_names=distinct_names(options.action_names, "Action"),
    )


def _checked(options: SystemOptions) -> SystemOptions:
    if options.max_steps is not None:
        check_count("max_steps", options.max_steps, 1, MAX_STEP_LIMIT)
        options = replace(options, max_steps=int(options.max_steps))
    if options.max_copies is not None:
        check_count("max_copies", options.max_copies, 1, MAX_COPIES)
    if options.env_seed is not None:
        check_seed(options.env_seed, "env_seed")
        options = replace(options, env_seed=int(options.env_seed))
    options = with_listed_names(options)
    options = replace(
        options, reset_options=plain_kwargs(options.reset_options, "reset_options") or None
    )
    disturbances = [str(Written.parse(text)) for text in as_list(options.disturbances)]
    keywords = [own.target for own in map(Written.parse, disturbances) if own.kind == VARY]
    if len(set(keywords)) < len(keywords):
        raise InputError("A keyword can be set only once, but two disturbances vary the same.")
    options = replace(
        options, disturbances=disturbances, groups=named_ranges(options.groups, "group")
    )
    wrappers = as_list(options.wrappers)
    return replace(options, env_kwargs=plain_kwargs(options.env_kwargs), wrappers=wrappers)
