"""The package's public surface as plain data: names, keywords, defaults and flags."""

import inspect

import typer

import causaltraj as ct
from causaltraj.cli import app


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return {p.name: [p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found}


def python_surface():
    surface = {}
    for name in ct.__all__:
        thing = getattr(ct, name)
        if not inspect.isclass(thing):
            surface[name] = parameters(thing)
            continue
        surface[name] = parameters(thing) if name in ("PrunedPolicy", "Recorder") else {}
        for kind in thing.__mro__:
            if kind.__module__.startswith("causaltraj"):
                members = vars(kind) | vars(kind).get("__annotations__", {})
                for member in (m for m in members if not m.startswith("_")):
                    value = getattr(thing, member, None)
                    surface[f"{name}.{member}"] = parameters(value) if callable(value) else {}
    return surface


def command_line_surface():
    return {
        verb: {
            (p.opts + p.secondary_opts)[-1]: [p.required, p.multiple, str(p.default)]
            for p in command.params
        }
        for verb, command in typer.main.get_command(app).commands.items()
    }
