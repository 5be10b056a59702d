"""torch modules and TorchScript files. torch is imported only once there is one."""

import copy
import io
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from causaltraj.core.batches import map_leaves
from causaltraj.core.errors import InputError, import_extra
from causaltraj.core.moments import Observations
from causaltraj.core.specs import name_of
from causaltraj.core.types import Array
from causaltraj.policies import torch_modules as modules
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Context, Network, cumulative_probabilities, padded
from causaltraj.policies.memory import own_reset
from causaltraj.policies.outputs import (
    AMOUNT_KINDS,
    SCALED_TANH,
    TANH,
    amount_kind,
    are_alike,
    check_scores,
    n_scores,
    odds,
    score_kind,
    top_actions,
    within_bounds,
)

TORCH_SUFFIXES = (".pt", ".pth", ".ts", ".jit")
# What a module may be written for: many rows, one row, a tensor without rows, or no tensor at all.
BATCH, ROW, TENSOR, RAW = "batch", "row", "tensor", "raw"
CACHED = "_snapshot", "_shared"
REMEDY = 'Say which it is with load_policy(policy, kind="KIND"), or write =KIND after its name.'


class Calling(NamedTuple):
    """What a trial on one observation showed."""

    form: str
    last_operation: str = ""
    may_precede_a_tanh: bool = False


class TorchPolicy(Network):
    """A snapshot in evaluation mode. If it remembers, each episode gets a fresh copy of that."""

    is_users_code = True

    def __init__(
        self, module: Any, method: str, stochastic: bool, seed: int, kind: str | None
    ) -> None:
        """`module` may be a file's path."""
        is_file = isinstance(module, Path)
        self._source = module.read_bytes() if is_file else module
        choice = f"={kind}".encode() * bool(kind)
        digest = sha256(self._source + choice).hexdigest() if is_file else None
        self._is_method = method not in ("__call__", "forward")
        name = name_of(module) + f".{method}" * self._is_method
        super().__init__(name, digest, stochastic, seed)
        self._kind = kind
        self.read_from = [name + choice.decode()] * is_file
        self._calling: Calling | None = None
        if modules.is_script(module):  # It cannot be pickled.
            import_extra("torch", "sb3").jit.save(module, buffer := io.BytesIO())
            self._source = buffer.getvalue()
        elif not is_file:
            self._source = modules.evaluation_copy(module)
        snapshot = self._snapshot
        self._method = method
        if is_file and hasattr(snapshot, "select_action"):
            self._method, self._is_method = "select_action", True
        if modules.is_script(snapshot):
            text = modules.script_text(snapshot, self._method)
            self.has_memory = bool(modules.WRITING_CALL.search(text))
            is_fixed = not (self.has_memory or modules.RANDOM_CALL.search(text))
        else:
            self._refuse_without_forward()
            self.has_memory = False  # until a call changes it
            is_fixed = all(map(modules.is_stock, snapshot.modules()))
        self._is_pure = is_fixed or getattr(module, "pure", False) is True
        self._is_watched = not (self._is_pure or modules.is_script(snapshot))
        own_reset(snapshot)  # It refuses one that cannot be called.

    def _refuse_without_forward(self) -> None:
        kind, base = type(self._snapshot), import_extra("torch", "sb3").nn.Module
        if not self._is_method and (kind.forward, kind.__call__) == (base.forward, base.__call__):
            raise InputError(
                f"{self.name} has no forward method. Pass the method or the part of it that gives "
                "the logits or the action, such as agent.actor."
            )

    @cached_property
    def _snapshot(self) -> Any:
        """It is never called."""
        if not isinstance(self._source, bytes):
            return self._source
        try:
            return import_extra("torch", "sb3").jit.load(io.BytesIO(self._source), "cpu").eval()
        except RuntimeError as error:
            raise InputError(
                f"{self.name} is not a TorchScript file. If torch.save wrote it, it holds weights "
                "but not the network's code. Build the network and load them in a .py file, and "
                "name it as file.py:network."
            ) from error

    def _fresh(self) -> Any:
        module = modules.evaluation_copy(self._snapshot, shares_weights=True)
        with import_extra("torch", "sb3").no_grad():
            # A module's own reset answers for its parts.
            for reset in filter(
                None, map(own_reset, [module] if own_reset(module) else module.modules())
            ):
                reset()
        return module

    @cached_property
    def _shared(self) -> Any:
        return self._fresh()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: own for name, own in vars(self).items() if name not in CACHED}
        return state | {"_memory": {}}

    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor:
        if stochastic and not (space is None or space.is_discrete):
            raise InputError(
                f"Sampling from {self.name} needs Discrete actions. Leave out stochastic."
            )

        def scored(observations: Sequence[Any], contexts: Any) -> tuple[Array, Any]:
            self._calling = self._calling or self._tried(observations[0], space)
            values = self._outputs(observations, contexts, self._calling.form)
            flat = values.reshape(len(values), -1)
            kind = self._reading(flat, space, stochastic, self._calling)
            if kind is None or kind in AMOUNT_KINDS:
                if stochastic:
                    raise InputError(
                        f"{self.name} gives no logits to sample from. Leave out stochastic."
                    )
                return values if kind is None else within_bounds(values, space, kind), None
            check_scores(self.name, flat, space)
            if stochastic:
                return cumulative_probabilities(odds(flat, kind)), flat
            return top_actions(flat, space, kind, self.name, REMEDY), flat

        first = space.low[0] if space is not None and space.is_discrete else 0
        shown = None if self._is_method else scored
        return Actor(
            lambda *batch: scored(*batch)[0], self._is_pure, True, stochastic, first, scored=shown
        )

    def _reading(
        self, flat: Array, space: ActionSpace | None, stochastic: bool, calling: Calling
    ) -> str | None:
        """The kind of the output. None for a finished action, as a function gives one."""
        if self._kind is not None:
            return self._kind
        is_finished = self._is_method or calling.form == RAW
        last = calling.last_operation
        if flat.dtype.kind != "f":
            return None
        if space is None and flat.shape[1] > 1 and not (stochastic or is_finished):
            raise InputError(
                f"Without an environment, it cannot be told whether {self.name} gives scores or "
                "actions. Load it with action_space=env.action_space."
            )
        if space is None:
            return "scores" if stochastic else None
        if space.is_continuous:
            is_mean = calling.may_precede_a_tanh and last not in (TANH, SCALED_TANH)
            is_mean |= flat.shape[1] == 2 * len(space.low)
            return None if is_finished else amount_kind(self.name, last, is_mean, space, REMEDY)
        if flat.shape[1] == len(space.low) and (space.kind != "MultiBinary" or is_finished):
            return None
        return score_kind(self.name, last, space, stochastic, REMEDY)

    def _outputs(
        self, observations: Sequence[Any], contexts: Sequence[Context], form: str
    ) -> Array:
        with import_extra("torch", "sb3").no_grad():
            if not self.has_memory:
                before = self._is_watched and modules.state_of(self._shared)
                found = self._rows(self._shared, observations, form)
                if not before or before == modules.state_of(self._shared):
                    return found
                # Nothing was remembered until now, so fresh copies are where the episodes stand.
                self.has_memory = True
            rows = []
            for observation, context in zip(observations, contexts, strict=True):
                if (module := context.memory.get(__name__)) is None:
                    module = context.memory[__name__] = self._fresh()
                rows.append(self._rows(module, [observation], ROW if form == BATCH else form)[0])
            return np.array(rows)

    def _rows(self, module: Any, observations: Sequence[Any], form: str) -> Array:
        if form != BATCH:
            rows = (self._call(module, [observation], form) for observation in observations)
            return np.array([modules.output_array(row).ravel().copy() for row in rows])
        batch = padded(observations)
        values = modules.output_array(self._call(module, batch, form))
        return values.reshape(len(batch), -1)[: len(observations)]

    def _call(self, module: Any, observations: Sequence[Any], form: str) -> Any:
        given = observations[0] if form == RAW else self._tensors(observations)
        given = map_leaves(lambda rows: rows[0], given) if form == TENSOR else given
        return getattr(module, self._method)(given)

    def _tried(self, observation: Any, space: ActionSpace | None) -> Calling:
        """On copies, since a call that fails halfway may have changed a memory."""
        is_like_a_function = self._is_method or hasattr(self._snapshot, "reset")
        is_like_a_function &= not modules.is_script(self._snapshot)
        forms = [RAW, ROW, TENSOR, BATCH] if is_like_a_function else [ROW, BATCH, RAW, TENSOR]
        widths = space and (len(space.low), 2 * len(space.low), n_scores(space))
        torch = import_extra("torch", "sb3")

        def rows(observations: Sequence[Any], form: str) -> Array:
            with torch.no_grad():
                return self._rows(self._fresh(), copy.deepcopy(observations), form)

        for form in forms:
            with suppress(Exception):
                alone = rows([observation], form)
                if not widths or alone.shape[1] in widths:
                    break
        else:
            return Calling(forms[0])  # The real call will say what is wrong.
        calling = Calling(form)
        with suppress(Exception):
            module = self._fresh()
            given = [copy.deepcopy(observation)] * (1 + (form == BATCH))
            try:
                output, last = modules.traced(partial(self._call, module, given, form))
            except RuntimeError:  # It cannot run with gradients.
                call = torch.no_grad()(partial(self._call, self._fresh(), given, form))
                output, last = modules.traced(call)
            calling = Calling(form, last, modules.may_precede_a_tanh(module, output))
        if form == ROW:
            with suppress(Exception):
                blank = map_leaves(_blank, observation)
                among_others = rows([observation, blank], BATCH)[:1]
                is_random = not are_alike(alone, rows([observation], ROW))
                if are_alike(alone, among_others, by_shape=is_random):
                    return calling._replace(form=BATCH)
        return calling

    def _tensors(self, observations: Sequence[Any]) -> Any:
        torch = import_extra("torch", "sb3")
        if isinstance(first := observations[0], Mapping):
            names = (name for name, part in first.items() if not isinstance(part, str))
            return {name: self._tensors(Observations.of(observations).part(name)) for name in names}
        weights = next(self._snapshot.parameters(), torch.zeros(0))
        batch = torch.as_tensor(np.array(observations), device=weights.device)
        if batch.ndim == 1 and not batch.is_floating_point():  # an index
            return batch
        # With gradients, the trial can see the last operation also where the weights are frozen.
        traced = torch.is_grad_enabled()
        return batch.to(weights.dtype).requires_grad_() * 1 if traced else batch.to(weights.dtype)


def _blank(leaf: Any) -> Any:
    return leaf if isinstance(leaf, str) else np.zeros_like(leaf)
