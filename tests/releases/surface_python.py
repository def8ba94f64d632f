"""The Python names that a release makes public: their members, arguments and values."""

import ast
import functools
import importlib
import inspect
import sys
import textwrap
import typing

import pydantic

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
#: A line that starts with this names another path to the same object.
ALIAS = "is the same as "
#: The attributes of an error class that code branches on.
ERROR_ATTRIBUTES = ("kind", "phase", "retryable", "graded")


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


def public_paths():
    """`MODULE:NAME` for each name that users may import."""
    return [
        f"{module}:{name}" for module in MODULES for name in public_names(importlib.import_module(module))
    ]


@functools.cache
def names_set_by(cls):
    """The names in a class's own body, and those that its methods set on `self`."""
    names = {*vars(cls), *inspect.get_annotations(cls)}
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                names.add(name)
    return names


def members_of(cls):
    """A class's public methods, properties, fields and attributes, without those of other packages' bases."""
    names = {name for base in filter(is_ours, cls.__mro__) for name in names_set_by(base)}
    protocols = {"__aenter__", "__aiter__", "__enter__", "__iter__", "__add__", "__getattr__"}
    machinery = {"model_config", "model_post_init"}
    return sorted(name for name in names - machinery if not name.startswith("_") or name in protocols)


def plain_default(value):
    return repr(value) if value is None or isinstance(value, bool | int | float | str) else None


def async_line(function):
    if inspect.iscoroutinefunction(function):
        return "is async"
    # Unwrapped, so that `@asynccontextmanager` differs from `@contextmanager`.
    return "is an async generator" if inspect.isasyncgenfunction(inspect.unwrap(function)) else "is not async"


def literal_lines(subject, annotation, owner):
    """A line for each value of each `Literal` in an annotation."""
    literals = (each for each in types_in(annotation, owner) if typing.get_origin(each) is typing.Literal)
    return [f"{subject} can be {value!r}" for literal in literals for value in typing.get_args(literal)]


def call_lines(function):
    lines = [async_line(function)]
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
            lines.append(f"demands the argument {each.name}")
        elif default := plain_default(each.default):
            lines.append(f"defaults {each.name} to {default}")
    for name, annotation in inspect.get_annotations(function).items():
        lines += literal_lines(name, annotation, function)
    return lines


def field_lines(model):
    lines = []
    for name, field in model.model_fields.items():
        aliases = getattr(field.validation_alias, "choices", [field.validation_alias])
        lines += [f"takes {spelling} by keyword" for spelling in sorted({name, *filter(None, aliases)})]
        if field.is_required():
            lines.append(f"demands the argument {name}")
        elif default := plain_default(field.default):
            lines.append(f"defaults {name} to {default}")
    return lines


def member_lines(cls, name):
    """How a member is used. A property may become an attribute, and a method a class method."""
    member = getattr(cls, name, None)
    lines = [f"has {name}"]
    if getter := getter_of(member):
        lines.append(f"{name} is awaited" if inspect.iscoroutinefunction(getter) else f"{name} is a value")
    elif inspect.isroutine(member):
        lines.append(f"{name} is a method")
        if isinstance(inspect.getattr_static(cls, name), classmethod | staticmethod):
            lines.append(f"{name} can be called on the class")
    else:
        lines.append(f"{name} is a value")
    return lines + literal_lines(name, *annotation_of(cls, name))


def error_lines(cls):
    """Which `except` clauses catch an error, and which do not. A base that is new to users may be added."""
    lines = [f"is a {base.__name__}" for base in cls.__mro__[1:]]
    lines += [f"is not a {other.__name__}" for other in error_classes() if not issubclass(cls, other)]
    return lines + [f"{name} is {getattr(cls, name)!r}" for name in ERROR_ATTRIBUTES if hasattr(cls, name)]


def error_classes():
    errors = vars(importlib.import_module(f"{PACKAGE}.core.errors")).values()
    return [each for each in errors if inspect.isclass(each) and issubclass(each, Exception)]


def class_lines(cls, *, importable):
    lines = [line for name in members_of(cls) for line in member_lines(cls, name)]
    if issubclass(cls, BaseException):
        lines += error_lines(cls)
    if getattr(cls, "_is_protocol", False):
        return lines + [f"demands the member {name}" for name in members_of(cls)]
    if not importable:
        return lines
    if issubclass(cls, pydantic.BaseModel):
        return lines + field_lines(cls)
    return lines + (call_lines(cls.__init__) if inspect.isfunction(cls.__init__) else [])


def lines_of(thing, *, importable):
    if inspect.isclass(thing):
        return class_lines(thing, importable=importable) if is_ours(thing) else []
    if inspect.isroutine(thing):
        return call_lines(thing)
    is_type_alias = typing.get_origin(thing) is not None
    return literal_lines("its value", thing, None) if is_type_alias else []


@functools.cache
def namespace_of(module_name):
    """A module's names, with those that it imports for annotations alone."""
    module = sys.modules[module_name]
    names = dict(vars(module))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            exec(compile(ast.Module(node.body, []), module_name, "exec"), names)
    return names


def types_in(annotation, owner):
    """An annotation such as `list[Check] | None`, and each one inside it. It is written on `owner`."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str) and owner:
        annotation = eval(annotation, namespace_of(owner.__module__))
    yield annotation
    if typing.get_origin(annotation) is not typing.Literal:
        for inner in typing.get_args(annotation):
            yield from types_in(inner, owner)


def class_in(annotation, owner):
    """The first class of ours in an annotation."""
    return next(
        (each for each in types_in(annotation, owner) if inspect.isclass(each) and is_ours(each)), None
    )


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


def getter_of(member):
    """The function behind a property, or None for any other member."""
    if isinstance(member, functools.cached_property):
        return member.func
    return member.fget if isinstance(member, property) else None


def annotation_of(cls, name):
    """The annotation of a field or a property, and what it is written on."""
    if getter := getter_of(getattr(cls, name, None)):
        return inspect.get_annotations(getter).get("return"), getter
    for base in filter(is_ours, cls.__mro__):
        if name in (annotations := inspect.get_annotations(base)):
            return annotations[name], base
    return None, None


def member_of(cls, name):
    """A method, or the class of ours that a field or a property holds."""
    member = getattr(cls, name, None)
    if inspect.isroutine(member) and not getter_of(member):
        return member
    return class_in(*annotation_of(cls, name))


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
    paths = public_paths() + HANDED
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


def python_lines(path, released_lines):
    """The lines that the object at `path` has now."""
    if released_lines and released_lines[0].startswith(ALIAS):
        return released_lines if find(path) is find(released_lines[0].removeprefix(ALIAS)) else []
    return lines_of(find(path), importable=is_importable(path))
