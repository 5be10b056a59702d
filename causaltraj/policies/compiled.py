"""A program that `simplify` exported as C, compiled with the machine's own compiler."""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError
from causaltraj.core.moments import Observations
from causaltraj.core.types import Array
from causaltraj.logs.observations import flatten
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Context, Network, masks_in

SIGNATURE = re.compile(
    r"holds the (?P<inputs>\d+) numbers of the (?P<what>features|observation).*"
    r"act\(const float \*observation(?P<mask>, const unsigned char \*mask)?"
    r"(, (?P<action>float|int) \*action)?\)",
    re.S,
)
# Fused operations would round otherwise than the program does.
FLAGS = "-std=c99", "-ffp-contract=off", "-shared", "-fPIC"


def compiler() -> list[str] | None:
    command = shlex.split(os.environ.get("CC") or "cc")
    return command if shutil.which(command[0]) else None


class CompiledProgram(Network):
    def __init__(self, path: Path, stochastic: bool, seed: int) -> None:
        self._source = path.read_bytes()
        super().__init__(str(path), sha256(self._source).hexdigest(), stochastic, seed)
        text = self._source.decode(errors="replace")
        if stochastic or (found := SIGNATURE.search(text)) is None:
            raise InputError(
                f"{path} can be played only if simplify exported it, and without stochastic."
            )
        self._signature = found.groupdict()
        self.takes_features = found["what"] == "features"
        # No array that it is handed may be shorter than the code expects.
        self._n_parts, self._n_flags = (
            1 + max(map(int, re.findall(pattern, text)), default=0)
            for pattern in (r"\baction\[(\d+)\] =", r"\bmask\[(\d+)\]")
        )
        _ = self._act

    @cached_property
    def _act(self) -> Any:
        if (command := compiler()) is None:
            raise InputError(f"{self.name} needs a C compiler. Install cc, or name one in $CC.")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            source, library = Path(folder, "program.c"), Path(folder, "program.so")
            source.write_bytes(self._source)
            done = subprocess.run(
                [*command, *FLAGS, source, "-o", library], capture_output=True, text=True
            )
            if done.returncode:
                raise InputError(f"{self.name} does not compile: {done.stderr.strip()}")
            return ctypes.CDLL(str(library)).act

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_act"}

    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor:
        return Actor(self._actions, pure=not self._signature["mask"], batched=True)

    def _actions(self, seen: Observations, contexts: Sequence[Context]) -> Array:
        inputs = [np.array(list(map(flatten, seen)))]
        if inputs[0].shape[1] != int(self._signature["inputs"]):
            raise InputError(
                f"{self.name} reads {self._signature['inputs']} numbers, but the observation has "
                f"{inputs[0].shape[1]}."
            )
        if self._signature["mask"]:
            if (masks := masks_in(seen, contexts)) is None or masks.shape[1] < self._n_flags:
                raise InputError(f"{self.name} takes an action mask, and finds none that fits.")
            inputs.append(masks)
        if kind := self._signature["action"]:
            inputs.append(np.zeros((len(seen), self._n_parts), f"{kind}32"))
        returned = [self._act(*(row.ctypes for row in rows)) for rows in zip(*inputs, strict=True)]
        return inputs[-1] if kind else np.array(returned)
