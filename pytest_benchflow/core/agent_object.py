"""`AgentObject`, which holds an agent's class or object where the rest of the code expects a name."""

import functools
import inspect
import re
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Annotated, Any, Self

from pytest_benchflow.core.names import short_hash, slug

OBJECT_PREFIX = "object"
#: What lies deeper inside an agent than this does not count.
_MAX_DEPTH = 64
_ADDRESS = re.compile(r"\b0x[0-9a-f]+")

#: By `id`, the digest of each living agent, class and function as it first was. Its work may change its data.
_first_digests: dict[int, str] = {}


class AgentObject(str):
    """The text `object:NAME-DIGEST`, which carries the class, object or function that it stands for.

    The digest is of the code and the data, so that two agents of one name never share a score.
    """

    source: Any

    def __new__(cls, source: Any) -> Self:
        name = getattr(source, "name", None)
        if not (isinstance(name, str) and name):
            name = getattr(source, "__name__", type(source).__name__)
        self = super().__new__(cls, f"{OBJECT_PREFIX}:{slug(name)}-{_first_digest(source, {}, 0)}")
        self.source = source
        return self

    def __getnewargs__(self) -> tuple[Any]:
        return (self.source,)

    def __deepcopy__(self, _memo: object) -> Self:
        """A copy of a config has the same agent, which may hold a client or a model that cannot be copied."""
        return self

    @property
    def name(self) -> str:
        """The agent's name in results."""
        return self.removeprefix(f"{OBJECT_PREFIX}:")


def as_agent_spec(value: Any) -> Any:
    """An `AgentObject` for what may be an agent's class, object or function. Anything else stays as it is."""
    is_code = callable(value) or any(hasattr(value, method) for method in ("prompt", "start", "run"))
    return AgentObject(value) if is_code else value


def _validate(value: Any, as_text: Callable[[Any], str]) -> Any:
    value = as_agent_spec(value)
    return value if isinstance(value, AgentObject) else as_text(value)


class _KeepsObjects:
    """Has pydantic validate a field with `_validate`. Scenes use such a field, and must not load pydantic."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Callable[[Any], Any]) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_wrap_validator_function(_validate, handler(source))


if TYPE_CHECKING:
    AgentSpec = str | Any
else:
    #: A field that is given an agent's name, class, object or function, and then holds text.
    AgentSpec = Annotated[str, _KeepsObjects()]


def _first_digest(thing: Any, seen: dict[int, Any], depth: int) -> str:
    from pytest_benchflow.core.code_digest import object_digest

    if known := _first_digests.get(id(thing)):
        return known
    digest = short_hash(ascii([object_digest(thing), _exact_data(thing, seen, depth)]), 8)
    with suppress(TypeError):  # An object with slots may allow no weak reference.
        weakref.finalize(thing, _first_digests.pop, id(thing), None)
        _first_digests[id(thing)] = digest
    return digest


def _exact_data(thing: Any, seen: dict[int, Any], depth: int) -> Any:
    """The data in an object, with the paths, ports and libraries' objects that `object_digest` passes over.

    Those are just what tells one checkpoint, or one model server, from another. `seen` has what was met
    so far, by `id`.
    """
    from pytest_benchflow.core.code_digest import is_users_code
    from pytest_benchflow.core.redact import is_secret

    def inner(item: Any) -> Any:
        if depth >= _MAX_DEPTH or isinstance(item, ModuleType):
            return None
        return (_first_digest if isinstance(item, type | FunctionType) else _exact_data)(
            item, seen, depth + 1
        )

    if thing is None or isinstance(thing, str | bytes | int | float | PurePath):
        return repr(thing)
    if id(thing) in seen:
        return "seen"
    seen[id(thing)] = thing
    if isinstance(thing, list | tuple):
        return [inner(item) for item in thing]
    if isinstance(thing, set | frozenset):
        return sorted(ascii(inner(item)) for item in thing)
    if isinstance(thing, dict):
        return [
            (inner(key), inner(value))
            for key, value in list(thing.items())
            if not (isinstance(value, str) and is_secret(str(key), value))
        ]
    if isinstance(thing, functools.partial):
        return inner([thing.func, thing.args, thing.keywords])
    if isinstance(thing, MethodType):
        return inner([thing.__func__, thing.__self__])
    if isinstance(thing, type | FunctionType):
        return inner(_data_of_code(thing)) if is_users_code(thing) else None
    if is_users_code(type(thing)):
        return inner([type(thing), object.__getstate__(thing)])  # Its `__dict__` and its slots.
    # Of a library's object, such as a client, only what it shows of itself and of its attributes.
    if _has_own_repr(thing):
        return _ADDRESS.sub("", repr(thing))
    attributes = getattr(thing, "__dict__", {})
    return inner({name: each for name, each in attributes.items() if _has_own_repr(each)})


def _has_own_repr(thing: object) -> bool:
    return any("__repr__" in vars(base) for base in type(thing).__mro__[:-1])


def _data_of_code(code: type | FunctionType) -> Any:
    """A class's bases and attributes, or a function's defaults and the values in its closure."""
    if isinstance(code, type):
        members = vars(code).items()
        return code.__bases__, {
            name: each for name, each in members if inspect.isfunction(each) or name[:2] != "__"
        }
    closure = {}
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is still empty.
            closure[name] = cell.cell_contents
    closure.pop("__class__", None)
    return code.__defaults__, code.__kwdefaults__, closure
