"""A log's states and actions in words and pictures."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from causaltraj.core.text import number
from causaltraj.core.types import Array
from causaltraj.logs.designs import SAMPLED
from causaltraj.logs.log import Log
from causaltraj.logs.observations import feature_names, unflatten
from causaltraj.logs.policy_actions import action_name, action_shares, policy_actions
from causaltraj.logs.schema import POSE_COLUMNS
from causaltraj.logs.settings import names_a_policy
from causaltraj.models.rules import ONLY_RULE
from causaltraj.pages.blocks import Picture
from causaltraj.pages.figures import chart, frame_file
from causaltraj.pages.maps import Sketch, sketch_figure
from causaltraj.states.abstractions import Exact, MiniGridPose, MiniGridView, StateAbstraction
from causaltraj.states.catalogue import logged_abstraction
from causaltraj.states.rules import Rules
from causaltraj.tasks.words import AGENT, OBJECTS, is_view, key_words, view_words

MAX_FEATURES = 8
MINIGRID_VERBS = {
    "left": "turns left",
    "right": "turns right",
    "forward": "moves forward",
    "pickup": "picks up",
    "drop": "drops",
    "toggle": "opens or toggles",
    "done": "says done",
}
MOSTLY = 0.7
SYMBOLS = np.array(list("?.#.DKOOGLA"))  # of `OBJECTS`
UP = 3


@dataclass(frozen=True, eq=False)
class Situations:
    log: Log
    frames: Mapping[str, Array]

    @cached_property
    def abstraction(self) -> StateAbstraction | None:
        return logged_abstraction(self.log)

    @cached_property
    def _env(self) -> str:
        """The id without its module and version."""
        system = self.log.setup.system
        return re.sub(r".*:|-v\d+$", "", system.env) if system else ""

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

    def _view(self, key: str) -> Array | None:
        parts = self._observation(key).values() if key in self._poses else ()
        return next(filter(is_view, parts), None)

    def sketch(self, key: str) -> Sketch | None:
        view = None if isinstance(self.abstraction, MiniGridPose) else self._view(key)
        if view is None:
            return self._poses.get(key)
        direction = self._observation(key).get("direction")
        return view_sketch(view, None if direction is None else int(direction))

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
        if (
            isinstance(self.abstraction, MiniGridView | Exact)
            and (view := self._view(key)) is not None
        ):
            direction = self._observation(key).get("direction")
            words = view_words(view, None if direction is None else int(direction))
            mission = re.fullmatch(r"[0-9a-f]{16} (.+)", key, re.S)
            return f"{words}, asked to {mission[1]}" if mission and words else words
        if isinstance(self.abstraction, Exact):
            return self._exact_words(key)
        if isinstance(self.abstraction, Rules):
            return self.abstraction.band_words(key)
        words = self.abstraction.describe(key) if self.abstraction else ""
        return words.capitalize() if isinstance(self.abstraction, MiniGridPose) else words

    def _exact_words(self, key: str) -> str:
        if (pose := self._poses.get(key)) and key == str(
            pose.y * len(pose.layout.split("/")[0]) + pose.x
        ):
            return f"Row {pose.y}, column {pose.x}"
        return key_words(self._env, key) if self._env in ("Taxi", "Blackjack") else ""

    def name(self, key: str) -> str:
        if isinstance(self.abstraction, Rules):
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
        rest = f", \N{HORIZONTAL ELLIPSIS} and {len(names) - MAX_FEATURES:,} more" * (
            len(names) > MAX_FEATURES
        )
        return f"First seen with {', '.join(shown)}{rest}."

    @cached_property
    def actions(self) -> dict[str, str]:
        return dict(policy_actions(self.log))

    @cached_property
    def _commonest(self) -> dict[str, tuple[str, float]]:
        first = action_shares(self.log).drop_duplicates("state")
        return {state: (action, share) for state, action, share in first.itertuples(index=False)}

    def verb(self, action: str) -> str:
        system = self.log.setup.system
        is_minigrid = (
            system is not None and list(system.action_names[:3]) == list(MINIGRID_VERBS)[:3]
        )
        if is_minigrid and action in MINIGRID_VERBS:
            return MINIGRID_VERBS[action]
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
        if rule is None or rule in ("random", "repeat"):
            return {"random": "random actions", "repeat": "the last action repeated"}.get(
                rule or "", "the default action"
            )
        if names_a_policy(rule):
            return "the other policy's actions"
        return f"the fixed action {action_name(self.log, rule)}"


def view_sketch(image: Array, direction: int | None) -> Sketch:
    """Of a MiniGrid observation, with north at the top if the agent knows its direction."""
    kinds = image[..., 0].T.astype(int)
    side = len(image)
    if (kinds == AGENT).any():  # A full view of the grid marks the agent itself.
        y, x = np.argwhere(kinds == AGENT)[0].tolist()
        pose = x, y, int(image[x, y, 2])
    else:
        facing = UP if direction is None else direction % 4
        kinds[-1, side // 2] = AGENT  # In its own view it is at the bottom, and faces up.
        kinds = np.rot90(kinds, UP - facing)
        y, x = np.argwhere(kinds == AGENT)[0].tolist()
        pose = x, y, facing
    kinds[pose[1], pose[0]] = OBJECTS.index("empty")
    return Sketch("/".join(map("".join, SYMBOLS[kinds].tolist())), *pose)
