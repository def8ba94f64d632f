"""What a release makes public, as lines of text that a later release must still have.

To record a release, run this with that release on the path: `python surface.py > COMMIT/surface.json`.
With a record's path as its argument, it prints what the installed code no longer has.
"""

import argparse
import ast
import contextlib
import functools
import importlib
import inspect
import io
import json
import re
import sys
import tempfile
import textwrap
import typing
from pathlib import Path
from unittest import mock

import pydantic
import pytest

PACKAGE = "pytest_benchflow"
#: The top level, and the inner modules that the docs of f05847e teach.
MODULES = [
    PACKAGE,
    f"{PACKAGE}.core.backend",
    f"{PACKAGE}.core.errors",
    f"{PACKAGE}.sandbox.live",
    f"{PACKAGE}.sandbox.subprocesses",
    f"{PACKAGE}.sandbox.conformance",
    f"{PACKAGE}.sandbox.context",
    f"{PACKAGE}.sandbox.shim.handover",
    f"{PACKAGE}.tasks.write",
    f"{PACKAGE}.tasks.digest",
]
#: Classes that users are handed by a fixture or a call, and do not import.
HANDED = [
    f"{PACKAGE}.plugin.blocking:Bench",
    f"{PACKAGE}.plugin.blocking:BlockingSandbox",
    f"{PACKAGE}.agents.host:HostSession",
    f"{PACKAGE}.agents.protocol:Seat",
]
#: Arguments and fields whose types are the runner's own machinery. Their members are not promised.
OPAQUE = ("caller", ".channel", ".endpoint", ".redactor", "LLMJudgeRewardFunc.preflight.return")
#: A line that starts with this is a demand on users, so a later release may drop it but not add one.
DEMAND = "demands "
#: A line that starts with this names another path to the same object.
ALIAS = "is the same as "


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith(PACKAGE)


def public_names(module):
    """What a module lists in `__all__`, and what it defines without a leading underscore."""
    names = set(getattr(module, "__all__", ()))
    for node in ast.parse(inspect.getsource(module)).body:
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                names.add(name)
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                names.add(name)
    return sorted(name for name in names if not name.startswith("_") or name == "__version__")


def members_of(cls):
    """A class's public methods, properties, fields and attributes, without those of other packages' bases."""
    names = set()
    for base in filter(is_ours, cls.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    names.add(name)
    protocols = {"__aenter__", "__aiter__", "__enter__", "__iter__", "__add__", "__getattr__"}
    machinery = {"model_config", "model_post_init"}
    return sorted(name for name in names - machinery if not name.startswith("_") or name in protocols)


def plain_default(value):
    return repr(value) if value is None or isinstance(value, bool | int | float | str) else None


def call_lines(function):
    lines = ["is async"] if inspect.iscoroutinefunction(function) else ["is not async"]
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            lines.append(f"takes {each.kind.description} arguments")
            continue
        if each.kind is not each.KEYWORD_ONLY:
            lines.append(f"takes {each.name} at position {position}")
        if each.kind is not each.POSITIONAL_ONLY:
            lines.append(f"takes {each.name} by keyword")
        if each.default is each.empty:
            lines.append(f"{DEMAND}the argument {each.name}")
        elif default := plain_default(each.default):
            lines.append(f"defaults {each.name} to {default}")
    return lines


def field_lines(model):
    lines = []
    for name, field in model.model_fields.items():
        aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
        lines += [f"takes {spelling} by keyword" for spelling in sorted({name, *filter(None, aliases)})]
        if field.is_required():
            lines.append(f"{DEMAND}the argument {name}")
        elif default := plain_default(field.default):
            lines.append(f"defaults {name} to {default}")
    return lines


def class_lines(cls, *, importable):
    lines = [f"has {name}" for name in members_of(cls)]
    if issubclass(cls, BaseException):
        lines += [f"is a {base.__name__}" for base in cls.__mro__[1:]]
    if getattr(cls, "_is_protocol", False):
        return lines + [f"{DEMAND}the member {name}" for name in members_of(cls)]
    if not importable:
        return lines
    if issubclass(cls, pydantic.BaseModel):
        return lines + field_lines(cls)
    return lines + (call_lines(cls.__init__) if inspect.isfunction(cls.__init__) else [])


def lines_of(thing, *, importable):
    if inspect.isclass(thing):
        return class_lines(thing, importable=importable) if is_ours(thing) else []
    return call_lines(thing) if inspect.isroutine(thing) else []


@functools.cache
def namespace_of(module_name):
    """A module's names, with those that it imports for annotations alone."""
    module = sys.modules[module_name]
    names = dict(vars(module))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            exec(compile(ast.Module(node.body, []), module_name, "exec"), names)
    return names


def class_in(annotation, owner):
    """The first class of ours in an annotation such as `list[Check] | None`."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        annotation = eval(annotation, namespace_of(owner.__module__))
    if inspect.isclass(annotation) and is_ours(annotation):
        return annotation
    if typing.get_origin(annotation) is typing.Literal:
        return None
    inner = (class_in(each, owner) for each in typing.get_args(annotation))
    return next(filter(None, inner), None)


def parts_of(thing):
    """What can be reached from a class or a function: methods, and the classes of fields and arguments."""
    if inspect.isroutine(thing):
        annotations = inspect.get_annotations(thing)
        parts = {name: class_in(annotation, thing) for name, annotation in annotations.items()}
    elif inspect.isclass(thing) and is_ours(thing):
        parts = {name: member_of(thing, name) for name in members_of(thing)}
    else:
        parts = {}
    return {name: part for name, part in parts.items() if part is not None}


def member_of(cls, name):
    member = getattr(cls, name, None)
    if isinstance(member, property | functools.cached_property):
        getter = getattr(member, "fget", None) or member.func
        return class_in(inspect.get_annotations(getter).get("return"), getter)
    if inspect.isroutine(member):
        return member
    for base in filter(is_ours, cls.__mro__):
        if name in (annotations := inspect.get_annotations(base)):
            return class_in(annotations[name], base)
    return None


def find(path):
    """The object at `MODULE:NAME`, or the one that `MODULE:NAME.PART.PART` leads to."""
    module, _, rest = path.partition(":")
    name, *parts = rest.split(".")
    thing = getattr(importlib.import_module(module), name)
    for part in parts:
        thing = parts_of(thing)[part]
    return thing


def is_importable(path):
    return "." not in path.partition(":")[2] and path not in HANDED[:-1]


def python_surface():
    """Each public name, and each class that is reached from one. A class is listed at its shortest path."""
    paths = [
        f"{module}:{name}" for module in MODULES for name in public_names(importlib.import_module(module))
    ]
    paths += HANDED
    surface, first_paths = {}, {}
    for path in paths:  # It grows as parts are found.
        thing = find(path)
        first = first_paths.setdefault(thing, path) if is_ours(thing) else path
        if first != path:
            if is_importable(path):
                surface[path] = [f"{ALIAS}{first}"]
            continue
        surface[path] = lines_of(thing, importable=is_importable(path))
        parts = (f"{path}.{name}" for name in parts_of(thing))
        paths += [part for part in parts if not part.endswith(OPAQUE)]
    return surface


def pytest_surface():
    """The options, ini keys, marks, fixtures and hooks, as a real pytest session knows them."""
    surface = {}

    class Reader:
        def pytest_sessionfinish(self, session):
            config = session.config
            options = config._parser.getgroup("benchflow").options
            surface["pytest options"] = [flag for option in options for flag in option.names()]
            surface["pytest ini keys"] = [key for key in config._parser._inidict if key.startswith("bench_")]
            marks = (line.partition(":")[0] for line in config.getini("markers"))
            surface["pytest marks"] = [mark for mark in marks if mark.startswith("bench")]
            surface["pytest hooks"] = [
                f"{name}({argument})"
                for name, hook in vars(config.hook).items()
                if name.startswith("pytest_bench_")
                for argument in hook.spec.argnames
            ]

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as listing:
        words = ["--fixtures", "-v", "-pno:cacheprovider", "-pno:asyncio"]
        pytest.main([folder, *words, "--agent=nop", "--model=any", "--sandbox=local"], plugins=[Reader()])
    surface["pytest fixtures"] = re.findall(rf"^(\w+) -- .*{PACKAGE}/", listing.getvalue(), re.MULTILINE)
    return surface


def parser_for(*words):
    """The parser whose help `pytest-benchflow WORDS --help` would print."""
    from pytest_benchflow.cli.main import main

    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        with contextlib.suppress(SystemExit):
            main([*words, "--help"])
        return print_help.call_args.args[0]


def command_surface(*words):
    """The arguments of a command and of each of its subcommands."""
    surface, lines, position = {}, [], 0
    for action in parser_for(*words)._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name in action.choices:
                surface |= command_surface(*words, name)
            continue
        names = action.option_strings or [f"argument {position}"]
        position += not action.option_strings
        lines += [f"takes {name}" for name in names]
        lines += [f"takes {names[0]}={choice}" for choice in action.choices or ()]
        if action.required and action.nargs not in ("*", "..."):
            lines.append(f"{DEMAND}{names[0]}")
    return {" ".join(["pytest-benchflow", *words]): lines, **surface}


def python_lines(path, released_lines):
    """The lines that the object at `path` has now."""
    if released_lines and released_lines[0].startswith(ALIAS):
        return released_lines if find(path) is find(released_lines[0].removeprefix(ALIAS)) else []
    return lines_of(find(path), importable=is_importable(path))


def breaks(released):
    """Each way in which a program written against the `released` surface could fail now."""
    now = pytest_surface() | command_surface()
    for path, lines in released.items():
        try:
            present = python_lines(path, lines) if ":" in path else now[path]
        except (ImportError, AttributeError, KeyError):
            yield f"{path}: is gone"
            continue
        for line in lines:
            if line not in present and not line.startswith(DEMAND):
                yield f"{path}: lost `{line}`"
        for line in present:
            if line.startswith(DEMAND) and line not in lines:
                yield f"{path}: now {line}"


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*breaks(json.loads(Path(sys.argv[1]).read_bytes())), sep="\n", end="")
    else:
        whole = python_surface() | pytest_surface() | command_surface()
        entries = (f"{json.dumps(path)}: {json.dumps(lines)}" for path, lines in whole.items())
        print("{", ",\n".join(entries), "}", sep="\n")
