"""What a torch module shows of itself: its state, its last operation, and what its outputs are."""

import copy
import inspect
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from causaltraj.core.batches import as_array, is_torch_module
from causaltraj.core.errors import InputError, import_extra
from causaltraj.core.specs import name_of
from causaltraj.core.types import Array
from causaltraj.policies.outputs import LINEAR, SCALED_TANH, SIGMOID, SOFTMAX, TANH

RANDOM_CALL = re.compile(r"aten::(rand|normal|multinomial|bernoulli|uniform)")
# An activation may work in place, and changes nothing that lasts.
WRITING_CALL = re.compile(r"prim::SetAttr|aten::(?!\w*(lu|tanh|sigmoid|dropout|clamp)_)\w+_\(")
PASSING_ON = re.compile(
    r"View|Reshape|[Ss]queeze|Clone|ToCopy|Alias|Expand|Select|Slice|Split|Clamp"
)
SCALING = re.compile(r"(Mul|Div|Add|Sub|Rsub|Neg)Backward")
LAST_OPERATIONS = {"Tanh": TANH, "Sigmoid": SIGMOID, "Softmax": SOFTMAX}
LAST_OPERATIONS |= {"Addmm": LINEAR, "Mm": LINEAR, "Mv": LINEAR, "Addmv": LINEAR}
SQUASHING_NAME = re.compile(r"action_(scale|bias)|max_action|act(ion)?_limit|tanh|squash")
SPREAD_NAME = re.compile(r"std|sigma|log_?var", re.I)
VALUE_NAME = re.compile(r"value|critic|\bvf", re.I)
ACTING = "select_action", "act_inference"  # as LeRobot and rsl_rl name theirs
OUTPUT_KEYS = "action", "actions", "logits", "probs", "q_values", "mean", "mu"
LARGEST_COMPARED, DEEPEST_COMPARED = 4096, 6


def is_script(module: Any) -> bool:
    return hasattr(module, "_c")


def module_and_method(policy: Any) -> tuple[Any, str] | None:
    """The module behind a policy, and the name of what is called for an action."""
    if is_torch_module(policy):
        return policy, next((name for name in ACTING if hasattr(policy, name)), "__call__")
    if type(policy).__name__ == "ScriptMethod":
        scripts = import_extra("torch.jit._recursive", "sb3")
        return scripts.wrap_cpp_module(policy.owner), policy.name
    if inspect.ismethod(policy) and is_torch_module(module := policy.__self__):
        kind = type(module)
        names = (name for name in dir(kind) if getattr(kind, name, None) is policy.__func__)
        return module, next(names, policy.__name__)
    return None


def evaluation_copy(module: Any, shares_weights: bool = False) -> Any:
    """In evaluation mode, with a memory of its own."""
    held = (value for part in module.modules() for value in (*vars(part).values(), *part.buffers()))
    # A memory that was last written outside of no_grad cannot be copied as it is.
    known = {id(one): one.detach().clone() for one in _tensors_in(held) if not one.is_leaf}
    known |= {id(weights): weights for weights in module.parameters() if shares_weights}
    try:
        own = copy.deepcopy(module, known)
    except Exception as error:
        raise InputError(
            f"{name_of(module)} cannot be copied ({error!r}), and yours must be left as it is. "
            "Put it in evaluation mode, and pass a function that calls it."
        ) from error
    for ours, theirs in zip(own.parameters(), module.parameters(), strict=True):
        ours.data = theirs.data if shares_weights else ours.data
    # An agent's own `train` may be its learning step.
    trains = (inspect.signature(type(part).train).parameters for part in own.modules())
    if all("mode" in parameters for parameters in trains):
        own.train(False)
    for part in own.modules():
        part.training = False
    return own


def _tensors_in(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, list | tuple | deque):
            yield from _tensors_in(value)
        elif hasattr(value, "is_leaf"):
            yield value


def script_text(module: Any, method: str) -> str:
    return str(getattr(module, "forward" if method == "__call__" else method).inlined_graph)


def is_stock(module: Any) -> bool:
    return type(module).__module__.startswith("torch.nn.")


def state_of(value: Any, depth: int = 0) -> Hashable:
    """Equal before and after a call that remembered nothing."""
    if is_torch_module(value):
        own = {} if is_stock(value) else vars(value)
        held = [part for name, part in own.items() if not name.endswith(("hooks", "_parameters"))]
        return tuple(state_of(part) for part in held or value.children())
    if hasattr(value, "is_leaf") or isinstance(value, np.ndarray):
        is_small = np.prod(value.shape) <= LARGEST_COMPARED
        return id(value), getattr(value, "_version", 0), is_small and repr(value.ravel().tolist())
    if isinstance(value, Mapping):
        value = list(value.values())
    elif hasattr(value, "__dict__") and not (callable(value) or inspect.ismodule(value)):
        value = list(vars(value).values())
    if isinstance(value, list | tuple | set | deque) and depth < DEEPEST_COMPARED:
        return tuple(state_of(part, depth + 1) for part in value)
    return repr(value) if np.isscalar(value) else id(value)


def first_output(output: Any) -> Any:
    """The scores or the action. Of several outputs, the first counts."""
    if isinstance(output, Mapping):
        for key in (key for key in OUTPUT_KEYS if key in output):
            return first_output(output[key])
        raise InputError(
            f"The module gives {', '.join(map(str, output))}, of which none is named as an action. "
            "Pass a function that picks it."
        )
    if isinstance(output, tuple | list) and hasattr(output[0], "log_prob"):
        if all(hasattr(part, "logits") for part in output):  # one for each part of the action
            return import_extra("torch", "sb3").cat([part.logits for part in output], -1)
        return first_output(output[0])
    if isinstance(output, tuple):
        return first_output(output[0])
    if hasattr(output, "base_dist"):
        action = first_output(output.base_dist)
        for transform in getattr(output, "transforms", ()):
            action = transform(action)
        return action
    if hasattr(output, "log_prob"):
        return output.logits if hasattr(output, "logits") else output.mean
    return output


def output_array(output: Any) -> Array:
    return as_array(first_output(output))


def traced(call: Callable[[], Any]) -> tuple[Any, str]:
    """The output, and its last operation. That is empty if neither values nor gradients tell."""
    torch = import_extra("torch", "sb3")
    squashed: list[tuple[str, Array]] = []

    class Watching(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined]
        def __torch_function__(
            self, function: Any, types: Any, given: Any = (), named: Any = None
        ) -> Any:
            result = function(*given, **(named or {}))
            name = getattr(function, "__name__", "").rstrip("_").capitalize()
            if name in (TANH, SIGMOID):
                squashed.append((name, np.array(as_array(result)).ravel()))
            return result

    with torch.enable_grad(), torch.jit.optimized_execution(False), Watching():
        values = output_array(output := call()).ravel()
    last = _last_by_gradients(output)
    for name, own in squashed[-1:]:
        if own.any() and np.array_equal(own, values):
            return output, name
        if not last and name == TANH and own.shape == values.shape:
            return output, SCALED_TANH
    return output, last


def _last_by_gradients(output: Any) -> str:
    while isinstance(output, tuple | list) or hasattr(output, "reinterpreted_batch_ndims"):
        output = output.base_dist if hasattr(output, "base_dist") else output[0]
    if hasattr(output, "logits"):
        return LINEAR
    if hasattr(output, "concentration0"):  # A Beta's mean lies between 0 and 1.
        return SIGMOID
    return _last_node(getattr(first_output(output), "grad_fn", None))


def _last_node(node: Any) -> str:
    name = type(node).__name__
    before = (_last_node(own) for own, _ in getattr(node, "next_functions", ()) if own)
    if PASSING_ON.match(name) or name.startswith("UnsafeView"):
        return next(before, "")
    if SCALING.match(name):
        found = set(before) - {""}
        return SCALED_TANH if found & {TANH, SCALED_TANH} else LINEAR * (found == {LINEAR})
    return LAST_OPERATIONS.get(name.partition("Backward")[0], "")


def may_precede_a_tanh(module: Any, output: Any) -> bool:
    """Is this a Gaussian's mean and spread, or has the module a squashing that it did not apply?"""
    held = " ".join(module.state_dict())
    if is_script(module):
        code, elsewhere = getattr(module, "code", ""), ""
    else:
        kinds = (kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch"))
        methods = {name: own for kind in kinds for name, own in vars(kind).items()}
        codes = {n: inspect.unwrap(m).__code__ for n, m in methods.items() if inspect.isfunction(m)}
        words = {name: " ".join((*own.co_names, *own.co_varnames)) for name, own in codes.items()}
        code = words.pop("forward", "")
        acting = (own for name, own in words.items() if re.search("act|sample|predict", name))
        elsewhere = " ".join([*vars(module), *acting])
    if isinstance(output, Mapping):
        return any(SPREAD_NAME.search(str(key)) for key in output)
    parts = output if isinstance(output, tuple) else ()
    is_pair = len(parts) > 1 and np.shape(parts[1])[-1:] == np.shape(parts[0])[-1:]
    is_gaussian = is_pair or hasattr(output, "log_prob")
    if is_gaussian and SQUASHING_NAME.search(f"{held} {elsewhere}"):
        return True
    # With one number to an action, a value has the shape of a spread, and only names can tell.
    names = f"{held} {code}"
    has_spread = SPREAD_NAME.search(names) and (len(parts) > 2 or not VALUE_NAME.search(names))
    return is_pair and bool(np.shape(parts[0])[-1:] != (1,) or has_spread)
