"""torch modules and TorchScript files. torch is imported only once there is one."""

import copy
import io
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from causaltraj.core.errors import InputError, import_extra
from causaltraj.core.moments import Observations
from causaltraj.core.specs import file_hash, name_of
from causaltraj.core.types import Array
from causaltraj.policies.actions import ActionSpace
from causaltraj.policies.actors import Actor, Network, cumulative_probabilities, padded
from causaltraj.policies.outputs import check_scores, odds, top_actions, within_bounds

TORCH_SUFFIXES = (".pt", ".pth", ".ts", ".jit")
RANDOM_CALLS = ("rand", "normal", "multinomial", "bernoulli", "uniform")


def is_torch_module(thing: Any) -> bool:
    """One that says how to be asked, or how to forget, is taken as it is."""
    is_module = any(kind.__module__ == "torch.nn.modules.module" for kind in type(thing).__mro__)
    return is_module and not (hasattr(thing, "act_batch") or hasattr(thing, "reset"))


class TorchPolicy(Network):
    """A snapshot in evaluation mode, from a batch to scores, actions or a distribution."""

    is_users_code = True

    def __init__(self, module: Any, stochastic: bool, seed: int) -> None:
        super().__init__(name_of(module), file_hash(module), stochastic, seed)
        torch = import_extra("torch", "sb3")
        self._takes_batches = True
        if isinstance(module, Path):
            self._source = module.read_bytes()
        elif isinstance(module, torch.jit.ScriptModule):  # It cannot be pickled.
            torch.jit.save(module, buffer := io.BytesIO())
            self._source = buffer.getvalue()
        elif type(module).forward is torch.nn.Module.forward and "__call__" not in vars(
            type(module)
        ):
            raise InputError(
                f"{self.name} has no forward method. Pass the part of it that gives the logits or "
                "the action, such as agent.actor."
            )
        else:
            self._source = copy.deepcopy(module).cpu()
        if isinstance(self._module, torch.jit.ScriptModule):
            is_fixed = not any(
                f"aten::{call}" in str(self._module.inlined_graph) for call in RANDOM_CALLS
            )
            is_fixed &= "prim::SetAttr" not in str(self._module.inlined_graph)
        else:
            is_fixed = all(
                type(part).__module__.startswith("torch.nn.") for part in module.modules()
            )
        self._is_pure = is_fixed or getattr(module, "pure", False) is True

    @cached_property
    def _module(self) -> Any:
        if not isinstance(self._source, bytes):
            return self._source.eval()
        try:
            return import_extra("torch", "sb3").jit.load(io.BytesIO(self._source), "cpu").eval()
        except RuntimeError as error:
            raise InputError(
                f"{self.name} is not a TorchScript file. If torch.save wrote it, it holds weights "
                "but not the network's code. Build the network and load them in a .py file, and "
                "name it as file.py:network."
            ) from error

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_module"}

    def doubts(self, space: ActionSpace) -> list[str]:
        *_, last = self._module.modules()
        is_unit = {*space.low} == {-1} and {*space.high} == {1}
        if (
            getattr(last, "original_name", type(last).__name__) != "Tanh"
            or is_unit
            or not space.is_continuous
        ):
            return []
        return [
            f"The last layer of {self.name} is a tanh, and its output is taken as the action of "
            f"{space}. If training stretched it over those bounds, do that in forward too."
        ]

    def _actor(self, space: ActionSpace | None, stochastic: bool) -> Actor:
        if stochastic and not (space is None or space.is_discrete):
            raise InputError(
                f"Sampling from {self.name} needs Discrete actions. Leave out stochastic."
            )

        def scored(observations: Sequence[Any], contexts: Any) -> tuple[Array, Any]:
            values = self._outputs(observations)
            flat = values.reshape(len(values), -1)
            if space is None and values.dtype.kind == "f" and flat.shape[1] > 1 and not stochastic:
                raise InputError(
                    f"Without an environment, it cannot be told whether {self.name} gives scores "
                    "or actions. Call the module itself."
                )
            are_scores = values.dtype.kind == "f" and flat.shape[1] > 1
            if space is not None:
                are_scores = values.dtype.kind == "f" and not space.is_continuous
                are_scores &= space.kind == "MultiBinary" or flat.shape[1] != len(space.low)
            if not are_scores:
                if stochastic:
                    raise InputError(
                        f"{self.name} gives no logits to sample from. Leave out stochastic."
                    )
                return within_bounds(values, space, "action"), None
            check_scores(self.name, flat, space)
            if stochastic:
                return cumulative_probabilities(odds(flat, "scores")), flat
            return top_actions(flat, space, "scores"), flat

        first = space.low[0] if space is not None and space.is_discrete else 0
        return Actor(
            lambda *batch: scored(*batch)[0], self._is_pure, True, stochastic, first, scored=scored
        )

    def _outputs(self, observations: Sequence[Any]) -> Array:
        with import_extra("torch", "sb3").no_grad():
            if self._takes_batches:
                try:
                    return self._batch_outputs(observations)
                except Exception as error:
                    try:  # A module may be written for one raw observation, as a function is.
                        self._module(observations[0])
                    except Exception:
                        raise error from None
                    self._takes_batches = False
            return np.array([_as_array(self._module(observation)) for observation in observations])

    def _batch_outputs(self, observations: Sequence[Any]) -> Array:
        batch = padded(observations)
        values = _as_array(self._module(self._tensors(batch)))
        if len(values) != len(batch):
            raise InputError(f"{self.name} gave {len(values)} outputs for a batch of {len(batch)}.")
        return values[: len(observations)]

    def _tensors(self, observations: Sequence[Any]) -> Any:
        torch = import_extra("torch", "sb3")
        if isinstance(first := observations[0], Mapping):
            names = (name for name, part in first.items() if not isinstance(part, str))
            return {name: self._tensors(Observations.of(observations).part(name)) for name in names}
        batch = torch.as_tensor(np.array(observations))
        is_index = batch.ndim == 1 and not batch.is_floating_point()
        return (
            batch if is_index else batch.to(next(self._module.parameters(), torch.zeros(0)).dtype)
        )


def _as_array(output: Any) -> Array:
    """Of several outputs, the first."""
    if isinstance(output, tuple):
        return _as_array(output[0])
    if hasattr(output, "log_prob"):  # a distribution
        output = output.logits if hasattr(output, "logits") else output.mean
    return np.asarray(output)
