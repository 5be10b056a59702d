"""Wirings as lines of Python."""

import json
from collections.abc import Iterator, Sequence

from causaltraj.core.errors import InputError
from causaltraj.deploy.exports.source_text import python_place
from causaltraj.edits.wiring import HOLD, PREDICT, REORDER, SCALE, Wiring, idle_action
from causaltraj.logs.observations import Place
from causaltraj.policies.actions import ActionSpace

NETWORK = '''def network(sizes, float32):
    """Linear layers with ReLUs between them. Each layer's weights are followed by its biases."""
    numbers = np.frombuffer(b64decode(float32), "<f4")
    layers = []
    for inputs, outputs in zip(sizes, sizes[1:]):
        layer, numbers = np.split(numbers, [(inputs + 1) * outputs])
        layers.append(layer.reshape(inputs + 1, outputs))

    def outputs(values):
        for layer in layers[:-1]:
            values = np.maximum(values @ layer[:-1] + layer[-1], 0)
        return values @ layers[-1][:-1] + layers[-1][-1]

    return outputs'''


def wired_line(wiring: Wiring, name: str) -> str:
    columns = list(wiring.columns)
    is_range = columns == list(range(columns[0], columns[-1] + 1))
    place = f"{name}[{columns[0]}:{columns[-1] + 1}]" if is_range else f"{name}[{columns}]"
    if wiring.verb == REORDER:
        return f"{place} = {name}[{list(map(int, wiring.values))}]"
    if wiring.verb == PREDICT:
        return (
            f"{place} = sum(net(np.hstack([{name}, *pending.get(lane, idle)])) for net in NETWORKS)"
        )
    values = wiring.values[0] if len(set(wiring.values)) == 1 else list(wiring.values)
    return f"{place} {({SCALE: '*=', HOLD: '='}).get(wiring.verb, '+=')} {values!r}"


def flattening(wirings: Sequence[Wiring], lines: Sequence[str]) -> Iterator[str]:
    """Around the lines that edit `values`. All these wirings have one layout."""
    layout = wirings[0].layout or ()
    if any(isinstance(key, int) for keys in layout for key in keys):
        raise InputError("Plain code cannot change an array in a tuple. Use PatchedPolicy.")
    parts = [python_place("seen", Place(keys, (), True)) for keys in layout]
    yield f"parts = [{', '.join(parts)}]"
    yield "values = np.array([number for part in parts for number in part.ravel().tolist()])"
    yield from lines
    yield "for part in parts:"
    yield "    own, values = np.split(values, [len(part.ravel())])"
    yield '    part[...] = getattr(part, "new_tensor", np.array)(own.reshape(part.shape))'


def remembering(wiring: Wiring, space: ActionSpace) -> tuple[list[str], list[str], list[str]]:
    """A prediction's lines: at the start of `patch`, at that of `mend`, and after all else."""
    start = [
        "pending = {}  # by lane, the policy's last actions",
        f"idle = [{idle_action(space).tolist()}] * {wiring.depth}",
        "",
    ]
    coded = f"np.ravel(own).clip({space.low}, {space.high})"
    if space.is_discrete:
        coded = f"np.arange({space.low[0]}, {space.high[0] + 1}) == own"
    networks = [f"    network(**{json.loads(text)!r})," for text in wiring.networks]
    return (
        start,
        [f"pending[lane] = [*pending.get(lane, idle)[1:], {coded}]"],
        [NETWORK, "\n".join(["NETWORKS = [", *networks, "]"])],
    )
