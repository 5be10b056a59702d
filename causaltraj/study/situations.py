"""A log's states and actions in words and pictures."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.logs.designs import SAMPLED
from causaltraj.logs.log import Log
from causaltraj.logs.observations import feature_names, unflatten
from causaltraj.logs.policy_actions import action_name, action_shares, policy_actions
from causaltraj.logs.schema import POSE_COLUMNS
from causaltraj.logs.settings import default_words, names_a_policy
from causaltraj.models.rules import ONLY_RULE
from causaltraj.pages.blocks import Picture
from causaltraj.pages.figures import chart, frame_file
from causaltraj.pages.maps import Sketch, sketch_figure
from causaltraj.states.abstractions import Exact, MiniGridPose, MiniGridView, StateAbstraction
from causaltraj.states.catalogue import logged_abstraction
from causaltraj.states.rules import Rules
from causaltraj.tasks.words import action_verb, is_view, key_words, view_sketch, view_words

MAX_FEATURES = 8
MOSTLY = 0.7


@dataclass(frozen=True, eq=False)
class Situations:
    log: Log
    frames: Mapping[str, Array]

    @cached_property
    def abstraction(self) -> StateAbstraction | None:
        return logged_abstraction(self.log)

    @cached_property
    def _features(self) -> dict[str, Array]:
        size = sum(math.prod(p["shape"]) for p in self.log.setup.provenance.observation_layout)
        pairs = zip(self.log.states["state"], self.log.states["features"], strict=True)
        return {key: values for key, values in pairs if size and len(values) == size}

    def _observation(self, key: str) -> dict[str, Array]:
        layout = self.log.setup.provenance.observation_layout
        return unflatten(self._features[key], layout) if key in self._features else {}

    @cached_property
    def _poses(self) -> dict[str, Sketch]:
        """In a grid world, where each state was first met."""
        if "layout" not in self.log.episodes or "direction" not in self.log.steps:
            return {}
        first = self.log.steps.drop_duplicates("state")
        layouts = first["episode"].map(self.log.episodes.set_index("episode")["layout"])
        poses = first[list(POSE_COLUMNS)].to_numpy().tolist()
        return {k: Sketch(g, *p) for k, g, p in zip(first["state"], layouts, poses, strict=True)}

    def _view(self, key: str) -> tuple[Array, int | None] | None:
        """What the agent of a grid world saw, and the direction that it faced."""
        parts = self._observation(key) if key in self._poses else {}
        direction = int(parts["direction"]) if "direction" in parts else None
        return next(((image, direction) for image in parts.values() if is_view(image)), None)

    def sketch(self, key: str) -> Sketch | None:
        view = None if isinstance(self.abstraction, MiniGridPose) else self._view(key)
        return view_sketch(*view) if view else self._poses.get(key)

    def image(self, key: str) -> Array | None:
        """A rendered frame, or else the logged observation if that is an image."""
        if key in self.frames:
            return self.frames[key]
        parts = self._observation(key).values() if key not in self._poses else ()
        return next((a for a in parts if a.ndim in (2, 3) and a.size > 4 * MAX_FEATURES), None)

    def picture(self, key: str, name: str) -> Picture | None:
        if (image := self.image(key)) is not None:
            return Picture(name, "state", partial(frame_file, image))
        sketch = self.sketch(key)
        return sketch and chart(name, "state", sketch_figure, sketch)

    def words(self, key: str) -> str:
        """What the key stands for. Empty if it says all that is known."""
        if isinstance(self.abstraction, MiniGridView | Exact) and (view := self._view(key)):
            words = view_words(*view)
            mission = re.fullmatch(r"[0-9a-f]{16} (.+)", key, re.S)
            return f"{words}, asked to {mission[1]}" if mission and words else words
        if isinstance(self.abstraction, Exact):
            return self._exact_words(key)
        if isinstance(self.abstraction, Rules):
            return self.abstraction.band_words(key)
        words = self.abstraction.describe(key) if self.abstraction else ""
        return words.capitalize() if isinstance(self.abstraction, MiniGridPose) else words

    def _exact_words(self, key: str) -> str:
        pose = self._poses.get(key)
        if pose and key == str(pose.y * len(pose.layout.split("/")[0]) + pose.x):
            return f"Row {pose.y}, column {pose.x}"
        system = self.log.setup.system
        return key_words(system.env, key) if system else ""

    def exact(self, key: str) -> str:
        """The whole rule, where the name has only its gist."""
        rules = self.abstraction
        return (
            f"Exactly: {rules.words(key)}." if isinstance(rules, Rules) and rules.gist(key) else ""
        )

    def name(self, key: str) -> str:
        if isinstance(self.abstraction, Rules):
            if gist := self.abstraction.gist(key):
                return f"Mostly when {gist}"
            return self.words(key) or (
                key if key == ONLY_RULE else f"When {self.abstraction.words(key)}"
            )
        return self.words(key) or (key if key[0].isalpha() and " " in key else f"State {key}")

    def numbers(self, key: str) -> str:
        """The small features of the state's first observation, where words do not say more."""
        if isinstance(self.abstraction, Rules):
            return self.abstraction.describe(key)
        parts = {} if self.words(key) or key in self._poses else self._observation(key)
        small = {name: a for name, a in parts.items() if a.ndim < 2 or a.size <= 4 * MAX_FEATURES}
        names = feature_names([{"name": name, "shape": a.shape} for name, a in small.items()])
        values = (number(value) for array in small.values() for value in array.ravel())
        shown = [
            f"{name} = {value}" for name, value in zip(names[:MAX_FEATURES], values, strict=False)
        ]
        if shown in ([], [f"observation = {key}"]):
            return ""
        if len(names) > MAX_FEATURES:
            shown.append(f"\N{HORIZONTAL ELLIPSIS} and {len(names) - MAX_FEATURES:,} more")
        return f"First seen with {', '.join(shown)}."

    @cached_property
    def actions(self) -> dict[str, str]:
        return dict(policy_actions(self.log))

    @cached_property
    def _commonest(self) -> dict[str, tuple[str, float]]:
        first = action_shares(self.log).drop_duplicates("state")
        return {state: (action, share) for state, action, share in first.itertuples(index=False)}

    def verb(self, action: str) -> str:
        system = self.log.setup.system
        if system and (verb := action_verb(action, system.action_names)):
            return verb
        return f"takes action {action}" if action.isdigit() else f"chooses “{action}”"

    def doing(self, key: str) -> str:
        """What the policy does there, if that is known."""
        action, share = self._commonest.get(key, ("", 0.0))
        if share > 0.95:
            return f"it {self.verb(action)}"
        if not (mix := self.actions.get(key)):
            return ""
        if share > MOSTLY:
            return f"it mostly {self.verb(action)} ({mix})"
        return f"its actions are {mix}" if share else f"its action is ({mix})"

    def decision(self, key: str) -> str:
        """The situation, and what the policy does there."""
        return ": ".join(filter(None, [self.name(key), self.doing(key)])) + "."

    @cached_property
    def default(self) -> str:
        """What stands in for the policy, to follow "with"."""
        rule = "random" if self.log.design == SAMPLED else self.log.provenance.default_action
        is_fixed = rule not in (None, "random", "repeat") and not names_a_policy(rule)
        return default_words(action_name(self.log, rule) if is_fixed else rule)
