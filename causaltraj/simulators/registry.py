"""Carrying Gymnasium's registry to workers, where the user's code may call `gym.make`."""

import pickle
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import load_env_creator


def packed_registry(is_users: Callable[[str], bool]) -> bytes:
    """The installed packages that have registered ids here, and each registration that pickles."""
    packages = set()
    specs = {}
    for name, spec in gym.registry.items():
        module = spec.entry_point.partition(":")[0] if isinstance(spec.entry_point, str) else ""
        with suppress(Exception):  # It matters only if it is used, and gym.make then says so.
            if module == "__main__" or is_users(module):
                creator: Any = load_env_creator(str(spec.entry_point))
                spec = replace(spec, entry_point=creator)
            elif (package := module.partition(".")[0]) in sys.modules:
                packages.add(package)
            specs[name] = cloudpickle.dumps(spec)
    return zlib.compress(pickle.dumps((sorted(packages), specs)))


def restore_registry(packed: bytes) -> None:
    packages, specs = pickle.loads(zlib.decompress(packed))
    for package in packages:  # First, or they would complain of ids that are there already.
        with suppress(ImportError):
            import_module(package)
    for name, content in specs.items():
        with suppress(Exception):
            gym.registry[name] = cloudpickle.loads(content)
