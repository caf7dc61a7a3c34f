"""The public names, parameters, flags, routes, commands and settings of a checkout. At a release, record them:

python tests/surface.py . > tests/released.json
"""

import argparse
import ast
import dataclasses
import importlib
import inspect
import json
import re
import sys
from pathlib import Path
from unittest import mock

MODULES = ("common", "tok", "pretrain", "midtrain", "sft", "rl", "core_eval", "chat")
COMMANDS = ("check", "compare", "export", "write_plain")  # the tools that stages load have no public names


def _parameters(function):
    """As "name", "name=default" or "*name=default" for one that is only a keyword."""
    marks = {
        inspect.Parameter.KEYWORD_ONLY: "*",
        inspect.Parameter.VAR_POSITIONAL: "...",
        inspect.Parameter.VAR_KEYWORD: "**",
    }
    return [
        marks.get(p.kind, "") + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def _defined_names(module):
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (name.id for target in targets for name in ast.walk(target) if isinstance(name, ast.Name))


def _flags(module):
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=EOFError) as parse:
        try:
            module.main([])
        except EOFError:
            return {flag: action for action in parse.call_args.args[0]._actions for flag in action.option_strings}


def _routes(root):
    source = "".join(path.read_text() for path in (root / "chat.py", root / "tools" / "serve.py") if path.exists())
    for method, paths in re.findall(r'case "(GET|POST)", (.*):', source):
        yield from (f"{method} {path}" for path in re.findall(r'"(/[^"]*)"', paths))


def _run_sh(root):
    """Its presets, its other commands and the environment variables that it reads."""
    source = (root / "run.sh").read_text()
    yield from re.findall(r"^preset_(\w+)\(\)", source, re.M)
    for labels in re.findall(r"^    ([a-z |-]+)\)", source.partition("\ncase $PRESET in")[2], re.M):
        yield from labels.split(" | ")
    yield from (f"${name}" for name in re.findall(r"\$\{([A-Z_]+):-", source))


def describe(root):
    """For each name, the parameters that it takes, or else a list of facts that must stay as they are."""
    found = {f"route {route}": [] for route in _routes(root)} | {f"run.sh {word}": [] for word in _run_sh(root)}
    for title in (*MODULES, *(name for name in COMMANDS if (root / "tools" / f"{name}.py").exists())):
        module = importlib.import_module(title)
        for name in (name for name in _defined_names(module) if not name.startswith("_")):
            value, key = getattr(module, name), f"{title}.{name}"
            is_class = inspect.isclass(value) and value.__module__ == module.__name__
            takes = (
                (is_class and not issubclass(value, Exception))
                or hasattr(value, "__wrapped__")
                or inspect.isfunction(value)
            )
            found[key] = _parameters(value) if takes else []
            if is_class and hasattr(value, "_fields"):
                found[f"{key} fields"] = [" ".join(value._fields)]
            for member, inner in vars(value).items() if is_class else ():
                is_field = dataclasses.is_dataclass(value) and member in value.__dataclass_fields__
                if not member.startswith("_") and not is_field and member not in getattr(value, "_fields", ()):
                    found[f"{key}.{member}"] = _parameters(inner) if inspect.isfunction(inner) else []
        for flag, action in _flags(module).items() if title != "common" else ():
            found[f"{title} {flag}"] = [f"takes {action.nargs}"]
            found |= {f"{title} {flag} {choice}": [] for choice in action.choices or ()}
    return found


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    sys.path[:0] = [str(root), str(root / "tools")]
    described = describe(root)
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in described.items()) + "\n}")
