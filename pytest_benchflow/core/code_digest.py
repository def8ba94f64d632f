"""Digests of users' Python by its content: of a module with all that it imports, and of a live object.

Both are taken when this process first meets the module or the object. So a user or a rubric that keeps count
of its calls stays the same one.
"""

import ast
import dataclasses
import functools
import inspect
import re
import sys
import sysconfig
import textwrap
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from pytest_benchflow.core.file_hashes import file_hash
from pytest_benchflow.core.identity import digest_of, without_ports
from pytest_benchflow.core.named_files import files_read_by, looks_written, written_words
from pytest_benchflow.core.redact import is_secret

_OUR_PACKAGE = __name__.partition(".")[0]
#: A path in an object's data counts by its file's content if it looks like a prompt or settings.
_INPUT_FILE = re.compile(r".*(\.(md|j2|jinja2?|tmpl|toml|ya?ml)|prompt[\w-]*\.(txt|json))", re.I)
_PLACE_NAME = re.compile(r"(^|_)port$", re.I)
#: What lies deeper inside an object than this counts only by its type.
_MAX_DEPTH = 16
_REMEMBERED_OBJECTS = 4096

#: By `id`, each object and what was made of it. Holding the object keeps its id from being used again.
_first_seen: OrderedDict[int, tuple[object, str]] = OrderedDict()
_lock = threading.RLock()


def module_files(module: ModuleType) -> list[Path]:
    """A module's file, those of the user's that it imports at any depth, and the files that they read."""
    file = getattr(module, "__file__", None)
    if not file or module.__name__.partition(".")[0] == _OUR_PACKAGE:
        return []
    first = Path(file).absolute()
    package = module.__name__.partition(".")[0]
    files, pending = {first}, [first]
    while pending:
        for found in _files_named_in(pending.pop(), package):
            if found not in files:
                files.add(found)
                pending.append(found)
    return sorted(files)


def module_digest(module: ModuleType) -> str:
    """The digest of the content of `module_files`."""
    with _lock:
        return _once(module, lambda: digest_of(sorted(file_hash(f).hex() for f in module_files(module))))


def object_digest(thing: object) -> str:
    """The digest of a function, a class or an instance: its code, its data, and the user's code that it uses.

    Paths, ports and secrets in its data do not count.
    """
    with _lock:
        return digest_of(_describe(thing, ()))


def _once(thing: object, make: Callable[[], str]) -> str:
    if id(thing) not in _first_seen:
        _first_seen[id(thing)] = (thing, make())
    _first_seen.move_to_end(id(thing))
    value = _first_seen[id(thing)][1]
    if len(_first_seen) > _REMEMBERED_OBJECTS:
        _first_seen.popitem(last=False)
    return value


# Modules


def _files_named_in(file: Path, package: str) -> Iterator[Path]:
    """The files that a Python file imports or names, without running it."""
    if file.suffix != ".py":
        return
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _imported_files(alias.name, file, package)
        elif isinstance(node, ast.ImportFrom):
            for name in (node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)):
                if not node.level:
                    yield from _imported_files(name, file, package)
                elif node.level <= len(file.parents):
                    yield from _files_under(file.parents[node.level - 1], name)
    yield from files_read_by(tree, file.parent)


def _imported_files(name: str, importer: Path, package: str) -> list[Path]:
    """The files that importing `name` runs, if they are the user's own or in `package`."""
    top = name.partition(".")[0]
    if top in sys.stdlib_module_names or top == _OUR_PACKAGE:
        return []
    for folder in (importer.parent, *(Path(entry).absolute() for entry in sys.path)):
        if files := _files_under(folder, name):
            return files if top == package or not _is_installed(files[0]) else []
    return []


def _files_under(folder: Path, name: str) -> list[Path]:
    """The file of the module `name` in `folder`, and those of the packages above it."""
    files: list[Path] = []
    for part in filter(None, name.split(".")):
        folder /= part
        files += filter(Path.is_file, (folder / "__init__.py", folder.with_name(f"{part}.py")))
    return files


def _is_installed(file: Path) -> bool:
    is_standard = file.is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def is_users_code(thing: Any) -> bool:
    """Whether a module, a class or a function is the user's own, and not ours or a library's."""
    if isinstance(thing, FunctionType):
        name, file = thing.__module__ or "", thing.__code__.co_filename
    else:
        name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
        file = getattr(sys.modules.get(name), "__file__", None) or ""
    top = name.partition(".")[0]
    is_ours_or_pythons = top == _OUR_PACKAGE or (top in sys.stdlib_module_names and not file)
    return not is_ours_or_pythons and not _is_installed(Path(file))


# Objects


def _describe(thing: Any, within: tuple[int, ...]) -> Any:
    """A JSON value that stands for an object. `within` has the ids of the objects that hold it."""
    if thing is None or isinstance(thing, bool | int | float):
        return thing
    if isinstance(thing, Path) or (isinstance(thing, str) and re.fullmatch(r"/\S+/\S+", thing)):
        return _describe_path(Path(thing)) or str(thing)
    if isinstance(thing, str):
        return without_ports(thing)
    if isinstance(thing, bytes | Enum | re.Pattern):
        return repr(getattr(thing, "pattern", thing))
    if isinstance(thing, ModuleType):
        return module_digest(thing) if is_users_code(thing) else thing.__name__
    if id(thing) in within or len(within) > _MAX_DEPTH:
        return type(thing).__name__
    return _once(thing, lambda: digest_of(_describe_parts(thing, (*within, id(thing)))))


def _describe_path(path: Path) -> str | None:
    """The content of a file that looks like a prompt, and a mere mark for any other place on this machine."""
    with suppress(OSError, ValueError):
        if _INPUT_FILE.fullmatch(path.name) and path.is_file():
            return file_hash(path).hex()
        if path.is_absolute() and len(path.parts) > 2 and path.parent.is_dir():
            return "a path"
    return None


def _describe_parts(thing: Any, within: tuple[int, ...]) -> Any:
    if isinstance(thing, list | tuple):
        return [_describe(item, within) for item in thing]
    if isinstance(thing, set | frozenset):
        return sorted(digest_of(_describe(item, within)) for item in thing)
    if isinstance(thing, dict):
        return _describe_values(thing, within)
    if isinstance(thing, functools.partial):
        return _describe([thing.func, thing.args, thing.keywords], within)
    if isinstance(thing, MethodType):
        return _describe([thing.__func__, thing.__self__], within)
    if isinstance(thing, staticmethod | classmethod | property):
        return _describe(thing.fget if isinstance(thing, property) else thing.__func__, within)
    if isinstance(thing, FunctionType | type):
        if not is_users_code(thing):
            return [thing.__qualname__, _describe(getattr(thing, "__wrapped__", None), within)]
        if isinstance(thing, FunctionType):
            return _describe_function(thing, within)
        members = {name: value for name, value in vars(thing).items() if not _is_pythons_own(name, value)}
        return [_describe(thing.__bases__, within), _describe_values(members, within)]
    return [_describe(type(thing), within), _describe_values(_data_of(thing), within)]


def _is_pythons_own(name: str, value: object) -> bool:
    return name.startswith("__") and not isinstance(value, FunctionType)


def _data_of(thing: Any) -> dict[str, Any]:
    """An instance's attributes. Those of a library's object, such as a client or a logger, do not count."""
    kind = type(thing)
    if not (is_users_code(kind) or kind.__module__.partition(".")[0] == _OUR_PACKAGE):
        return {"wrapped": vars(thing).get("__wrapped__")} if hasattr(thing, "__dict__") else {}
    if dataclasses.is_dataclass(kind):
        return {field.name: getattr(thing, field.name, None) for field in dataclasses.fields(kind)}
    slots = [name for name, value in vars(kind).items() if inspect.ismemberdescriptor(value)]
    return {name: getattr(thing, name, None) for name in slots} | dict(getattr(thing, "__dict__", {}))


def _describe_values(values: dict[Any, Any], within: tuple[int, ...]) -> dict[str, Any]:
    described = {}
    for key, value in list(values.items()):
        name = key if isinstance(key, str) else digest_of(_describe(key, within))
        is_a_key = isinstance(value, str) and is_secret(name, value) and not re.search(r"\s", value)
        if not (is_a_key or (isinstance(value, int | str) and _PLACE_NAME.search(name))):
            described[name] = _describe(value, within)
    return described


def _describe_function(function: FunctionType, within: tuple[int, ...]) -> Any:
    """Its code, its defaults, and the values that it takes from its closure and its module."""
    code = function.__code__
    used = {name: function.__globals__[name] for name in _names_in(code) if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            used[name] = cell.cell_contents
    used = {name: value for name, value in used.items() if name.isidentifier() and name != "__file__"}
    defaults = [function.__defaults__, function.__kwdefaults__]
    described = [_describe_code(code), _describe(defaults, within), _describe_values(used, within)]
    return [*described, sorted(file_hash(file).hex() for file in _files_of_function(code, used))]


def _files_of_function(code: CodeType, used: dict[str, Any]) -> list[Path]:
    """The files that a function reads, by their names in its source or by the paths that it is given."""
    with suppress(OSError, TypeError, SyntaxError):
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
        written = written_words(tree)
        given = [
            value
            for name, value in used.items()
            if isinstance(value, Path) and name not in written and not looks_written(f"{name} {value.name}")
        ]
        return [*files_read_by(tree, Path(code.co_filename).absolute().parent), *filter(Path.is_file, given)]
    return []


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _describe_code(code: CodeType) -> Any:
    """A function's source, which is the same under any Python. Where there is none, its bytecode."""
    with suppress(OSError, TypeError, SyntaxError):
        if code.co_name != "<lambda>":  # A line may hold several of those.
            return without_ports(inspect.cleandoc(inspect.getsource(code)))
    constants = [
        _describe_code(each) if isinstance(each, CodeType) else _describe(each, ()) for each in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]
