"""MiniGrid's fast path: draw each view once per layout and pose.

Only the drawing is remembered. The environment's own `step` and all wrappers still run, and the
grid is compared with the remembered one before every use.
"""

from hashlib import blake2b
from operator import attrgetter
from typing import Any

from minigrid.core import world_object as objects
from minigrid.core.grid import Grid
from minigrid.minigrid_env import MiniGridEnv

from causaltraj.core.caches import BoundedCache
from causaltraj.tasks.recognition import layers

DRAWING_METHODS = ("gen_obs", "gen_obs_grid", "get_view_exts")
# Kinds whose look, and whether they block the view, follow from colour and a door's state.
KNOWN_KINDS = {
    getattr(objects, name)
    for name in ("Wall", "Floor", "Lava", "Goal", "Door", "Key", "Ball", "Box")
}
colour_of = attrgetter("color")
kind_of = attrgetter("type")
door_state = attrgetter("is_open", "is_locked")


def install_view_cache(env: Any, views: BoundedCache) -> None:
    """Speed up the environment, unless it draws its observations its own way."""
    core = env.unwrapped
    stock = (getattr(getattr(core, m), "__func__", None) for m in DRAWING_METHODS)
    if list(stock) == [getattr(MiniGridEnv, method) for method in DRAWING_METHODS]:
        core.gen_obs = CachedView(core, views, may_repaint=not all(map(_is_stock, layers(env))))


def _is_stock(layer: Any) -> bool:
    """The libraries' own steps replace objects and work doors, but never change a colour."""
    return str(getattr(layer.step, "__module__", "")).startswith(("minigrid.", "gymnasium."))


class CachedView:
    def __init__(self, core: Any, views: BoundedCache, may_repaint: bool) -> None:
        self.core = core
        self.views = views
        self.may_repaint = may_repaint
        self.cells: list[Any] = []
        self.things: list[Any] = []
        self.doors: list[Any] = []
        self.colours: list[str] = []
        self.door_states: list[tuple[bool, bool]] = []
        self.layout: bytes | None = None

    def __call__(self) -> dict[str, Any]:
        core = self.core
        if (
            core.grid.grid != self.cells
            or (self.may_repaint and list(map(colour_of, self.things)) != self.colours)
            or (self.doors and list(map(door_state, self.doors)) != self.door_states)
        ):
            self._study_grid()
        held = core.carrying
        if self.layout is None or (held is not None and type(held) not in KNOWN_KINDS):
            return MiniGridEnv.gen_obs(core)
        position = core.agent_pos
        optics = core.agent_view_size, core.see_through_walls
        key = (
            self.layout,
            position[0],
            position[1],
            core.agent_dir,
            held and held.encode(),
            optics,
        )
        image = self.views.get(key)
        if image is None:
            image = self.views.remember(key, MiniGridEnv.gen_obs(core)["image"])
        return {"image": image.copy(), "direction": core.agent_dir, "mission": core.mission}

    def _study_grid(self) -> None:
        grid = self.core.grid
        self.cells = list(grid.grid)
        self.things = list(filter(None, self.cells))
        self.doors = [thing for thing in self.things if type(thing) is objects.Door]
        self.colours = list(map(colour_of, self.things))
        self.door_states = list(map(door_state, self.doors))
        self.layout = None
        if type(grid) is Grid and KNOWN_KINDS.issuperset(map(type, self.things)):
            looks = " ".join([*map(kind_of, self.things), *self.colours])
            text = f"{grid.width} {looks} {self.door_states}".encode()
            self.layout = blake2b(text + bytes(map(bool, self.cells)), digest_size=16).digest()
