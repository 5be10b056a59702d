"""A simulator with other values of its keywords, or of its physics."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from gymnasium.envs.registration import EnvSpec

from causaltraj.core.errors import InputError
from causaltraj.simulators.making import EnvMaker, Opened
from causaltraj.simulators.vectors import EnvPoolTask
from causaltraj.tasks.physics import PROPERTIES, with_scaled

IS_MADE = "A simulator that is made already cannot be varied. Give a function that makes it."


def keywords_of(make: EnvMaker) -> dict[str, Any]:
    """Each with its value as it stands."""
    source = make.source
    if isinstance(source, EnvPoolTask):
        return {**source.keywords(), **make.kwargs}
    own = source.kwargs if isinstance(source, EnvSpec) else {}
    maker = (
        (source.entry_point or source.vector_entry_point) if isinstance(source, EnvSpec) else source
    )
    parameters = inspect.signature(maker).parameters.values() if callable(maker) else ()
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
    return {**defaults, **own, **make.kwargs}


def present_value(make: EnvMaker, name: str) -> Any:
    """A property of the physics is a factor, and so stands at 1."""
    if make.is_made:
        raise InputError(IS_MADE)
    keywords = {**dict.fromkeys(PROPERTIES, 1.0), **keywords_of(make)}
    if not _is_number(keywords.get(name)):
        numbers = [key for key, value in keywords_of(make).items() if _is_number(value)]
        raise InputError(
            f"The environment has no keyword {name!r} that holds a number. "
            + f"It has {', '.join(numbers)}. " * bool(numbers)
            + "MuJoCo tasks also have mass and friction. If it takes this one all the same, give "
            "its usual value with --env-kwargs."
        )
    return keywords[name]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def varied(make: EnvMaker, values: Mapping[str, float]) -> EnvMaker:
    if not values:
        return make
    kwargs = dict(make.kwargs)
    scaling: list[Any] = []
    for name, value in values.items():
        is_whole = isinstance(present_value(make, name), int) and not value % 1
        if name in keywords_of(make):
            kwargs[name] = int(value) if is_whole else value
        else:
            scaling.append(partial(with_scaled, name=name, factor=value))
    wrappers = [*scaling, *make.own_wrappers]
    return replace(make, kwargs=kwargs, own_wrappers=wrappers, opened=Opened(), name=uuid4().hex)
