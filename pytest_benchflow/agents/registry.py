"""Finding the agent that `--agent` names.

The modules of defined, host and Harbor agents are imported only when such an agent is asked for.
"""

import functools
import importlib.util
import inspect
import re
import shlex
import sys
from collections.abc import Callable
from importlib.metadata import entry_points
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, ParamSpec

from pytest_benchflow.agents.controls import Nop, Oracle
from pytest_benchflow.agents.mutants import HarmlessChange, Mutant
from pytest_benchflow.agents.peer_names import advice_for
from pytest_benchflow.agents.protocol import Agent
from pytest_benchflow.agents.script import ScriptAgent
from pytest_benchflow.agents.solutions import StoredSolutionAgent
from pytest_benchflow.core.agent_object import OBJECT_PREFIX, AgentObject
from pytest_benchflow.core.benchflow_imports import add_benchflow_names
from pytest_benchflow.core.benchflow_names import REPLACED_CALLS, not_here
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.registry import Registry, import_object

if TYPE_CHECKING:
    from pytest_benchflow.agents.defined_agent import DefinedAgent
    from pytest_benchflow.agents.definition import AgentDefinition

_CONTROLS: dict[str, Agent] = {"oracle": Oracle(), "nop": Nop()}
#: What `--agent` takes besides a name, as messages put it.
AGENT_FORMS = "script:PATH, acp:COMMAND, python:MODULE:CLASS or the path of a TOML file"
_ENTRY_POINT_GROUP = "pytest_benchflow.agents"
_AGENT_PROPERTIES = ("name", "control", "expected", "uses_model")
_AGENT_METHODS = ("preflight", "mounts", "start")
_CATALOG_NAMES_OF_HARBOR_CLASSES = {"Terminus2": "terminus-2", "MiniSweAgent": "mini-swe-agent"}
_PROTOCOL_PREFIX = re.compile(r"\A(?:acp|acpx|harbor)/")
_CLASS_REFERENCE = re.compile(r"(?:[^\W\d][\w.]*|[^:]+\.py):[^\W\d]\w*")
_registered: dict[str, Agent] = {}
_Arguments = ParamSpec("_Arguments")


def find_agent(spec: str) -> Agent:
    """The agent for a name, `script:PATH`, `acp:COMMAND`, `python:MODULE:CLASS` or a TOML file's path."""
    if isinstance(spec, AgentObject):
        return _as_agent(spec.name, spec.source)
    if agent := _CONTROLS.get(spec) or _registered.get(spec):
        return agent
    prefix, colon, rest = spec.partition(":")
    if colon and prefix in _LOADERS_BY_PREFIX:
        return _LOADERS_BY_PREFIX[prefix](rest)
    if spec.lower().endswith(".toml"):
        return _from_file(Path(spec).expanduser())
    by_name = catalog_by_name()
    # BenchFlow's users may write the protocol before the name, and mean an ACP adapter where there is one.
    name = _PROTOCOL_PREFIX.sub("", spec)
    adapter = by_name.get(f"{name}-acp") if spec.startswith(("acp/", "acpx/")) else None
    if known := adapter or by_name.get(name):
        return known
    if spec in entry_points(group=_ENTRY_POINT_GROUP).names:
        return _as_agent(spec, Registry("agent", "agents", {}).load(spec))
    if reference := class_reference(spec):
        return _from_reference(reference)
    advice = advice_for(name, [*agent_names(), *by_name])
    choices = f"Choose from {', '.join(agent_names())}; or give {AGENT_FORMS}."
    raise ConfigError(" ".join(filter(None, [f"There is no agent {spec!r}.", advice, choices])))


def result_name(spec: str, agent: Agent) -> str:
    """What results call the agent that `find_agent` gave for `spec`."""
    return spec.name if isinstance(spec, AgentObject) else agent.name


def without_alias(name: str) -> str:
    """The own name of the catalog's agent that has this alias. Any other name is returned as it is."""
    known = catalog_by_name().get(name)
    return known.name if known else name


def class_reference(spec: str) -> str | None:
    """The `MODULE:CLASS` or `FILE.py:CLASS` in an agent's spec. Harbor's users write it without `python:`."""
    if spec.startswith("python:"):
        return spec.removeprefix("python:")
    is_reference = spec.partition(":")[0] not in _LOADERS_BY_PREFIX and _CLASS_REFERENCE.fullmatch(spec)
    return spec if is_reference else None


def runs_code_on_host(spec: str) -> bool:
    """Whether an agent's spec has this machine load code that is not ours: a class, or a TOML file's."""
    return bool(class_reference(spec)) or spec.startswith("harbor:") or spec.lower().endswith(".toml")


def _refusing_benchflows_call(register: Callable[_Arguments, Agent]) -> Callable[_Arguments, Agent]:
    @functools.wraps(register)
    def checked(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> Agent:
        if len(arguments) > 2 or {"install_cmd", "launch_cmd"} & keywords.keys():
            call = "register_agent(name, install_cmd, launch_cmd)"
            raise TypeError(not_here(call, REPLACED_CALLS["register_agent"]))
        return register(*arguments, **keywords)

    return checked


@_refusing_benchflows_call
def register_agent(name: str, agent: Any = None, /, **definition: Any) -> Agent:
    """Register an agent under `name` in this process, so that `--agent` can select it, and return it.

    `agent` is an `Agent`, a host agent's class, object or function, or a TOML file's path. Without it, the
    keywords are the keys of such a file. Under xdist, call this from a conftest.py, which each worker loads.
    """
    if name in (*_CONTROLS, "roles") or not name or ":" in name:
        raise ConfigError(f"An agent cannot be called {name!r}. Choose another name, without a colon.")
    if agent is not None and definition:
        raise ConfigError(f"register_agent({name!r}) was given both an agent and a definition. Give one.")
    _registered[name] = _as_agent(name, definition if agent is None else agent)
    return _registered[name]


def agent_names() -> list[str]:
    """The names of the controls, and of the catalog's, registered and installed agents, without aliases."""
    names = [
        *_CONTROLS,
        *(agent.name for agent in catalog()),
        *_registered,
        *entry_points(group=_ENTRY_POINT_GROUP).names,
    ]
    return list(dict.fromkeys(names))


@functools.cache
def catalog() -> list["DefinedAgent"]:
    """The agents that ship with this package, in order of name."""
    files = Path(__file__).with_name("catalog").glob("*.toml")
    return [_from_file(file) for file in sorted(files, key=lambda file: file.stem)]


def catalog_by_name() -> dict[str, "DefinedAgent"]:
    """The catalog's agents, by their own names and by their aliases."""
    return {name: each for each in catalog() for name in (each.name, *each.definition.aliases)}


def _as_agent(name: str, source: Any) -> Agent:
    """The agent for a definition's table, a TOML file's path, a class, an object or a function."""
    if isinstance(source, dict):
        return _from_table({**source, "name": name}, f"The agent {name}")
    if isinstance(source, str | Path):
        return _from_file(Path(source), name)
    if isinstance(source, type):
        return _from_class(name, source)
    if _is_harbors(type(source)):
        raise ConfigError(
            f"The agent {name} is an instance of a Harbor agent, which belongs to one trial. "
            "Give its class, and its keywords as agent_options."
        )
    is_host_agent = inspect.iscoroutinefunction(getattr(source, "prompt", source))
    if is_host_agent and not hasattr(source, "preflight"):
        from pytest_benchflow.agents.host import HostAgent

        return HostAgent(name, source)
    if _has_an_agent_method(source):
        return _checked_agent(name, source)
    raise ConfigError(
        f"The agent {name} is a {type(source).__name__}. "
        "Give an Agent, a class, a table or a TOML file's path; an object with "
        "`async def prompt(self, text, session)`; or an async function of `text` and `session`."
    )


def _is_harbors(agent_class: type) -> bool:
    return any(base.__module__ == "harbor.agents.base" for base in agent_class.__mro__)


def _has_an_agent_method(source: object) -> bool:
    return any(hasattr(source, method) for method in _AGENT_METHODS)


def _checked_agent(name: str, agent: Agent) -> Agent:
    """Return `agent`, or raise a `ConfigError` that names each member of `Agent` that it lacks."""
    agent_class = type(agent)
    missing = [each for each in (*_AGENT_PROPERTIES, *_AGENT_METHODS) if getattr(agent, each, None) is None]
    if getattr(agent_class, "start", None) is Agent.start:  # A subclass inherits one that does nothing.
        missing.append("start")
    if missing:
        members = ", ".join(f"`{each}`" for each in missing)
        raise ConfigError(
            f"The agent {name} is not a whole Agent: {agent_class.__name__} lacks {members}. "
            "Add what is missing."
        )
    if agent.expected not in ("passed", "failed"):
        raise ConfigError(
            f"The agent {name}: {agent_class.__name__}.expected is {agent.expected!r}. "
            "Make it 'passed' or 'failed'."
        )
    return agent


def _from_file(path: Path, name: str | None = None) -> "DefinedAgent":
    from pytest_benchflow.agents.definition import load_definition

    definition = load_definition(path)
    return _from_definition(definition.model_copy(update={"name": name or definition.name}))


def _from_table(table: dict[str, Any], where: str) -> "DefinedAgent":
    from pytest_benchflow.agents.definition import parse_definition

    return _from_definition(parse_definition(table, where, Path.cwd()))


def _from_definition(definition: "AgentDefinition") -> "DefinedAgent":
    from pytest_benchflow.agents.defined_agent import DefinedAgent
    from pytest_benchflow.agents.terminus.agent import TerminusAgent

    return TerminusAgent(definition) if definition.protocol == "terminus" else DefinedAgent(definition)


def _from_class(name: str, agent_class: type) -> Agent:
    """The agent for a subclass of Harbor's `BaseAgent`, a host agent's class or a class of `Agent`."""
    if _is_harbors(agent_class):
        from pytest_benchflow.agents.harbor import HarborAgent

        return HarborAgent(name, agent_class)
    if inspect.iscoroutinefunction(getattr(agent_class, "prompt", None)):
        from pytest_benchflow.agents.host import HostAgent

        return HostAgent(name, agent_class)
    if hasattr(agent_class, "preflight"):
        return _checked_agent(name, agent_class())
    raise ConfigError(
        f"{agent_class.__module__}.{agent_class.__name__} is not an agent. "
        "Give it `async def prompt(self, text, session)`."
    )


def _from_command(command: str) -> Agent:
    """The agent for `acp:COMMAND`, named after the first argument that is a path, or else the program."""
    try:
        words = shlex.split(command)
        paths = [word for word in words[1:] if "/" in word and not word.startswith("-")]
        program = paths[0] if paths else words[0]
    except (ValueError, IndexError):
        raise ConfigError(
            f"acp:{command} is not a command. Give a program of the image's, and close each quote."
        ) from None
    # Claude Code lets root bypass permissions only when told that it is in a sandbox.
    table = {"name": PurePosixPath(program).stem or "acp", "command": words, "env": {"IS_SANDBOX": "1"}}
    return _from_table(table, f"acp:{command}")


def _from_reference(reference: str) -> Agent:
    """The agent that `MODULE:CLASS` or `FILE.py:CLASS` names. A module may also be in the current folder."""
    module, _, name = reference.rpartition(":")
    if not module or not name:
        raise ConfigError(
            f"python:{reference} names no class. Write python:MODULE:CLASS or python:FILE.py:CLASS."
        )
    try:
        findable = module.endswith(".py") or importlib.util.find_spec(module.partition(".")[0])
        if not findable and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        source = import_object(reference)
    except (Exception, SystemExit) as error:
        ours = _CATALOG_NAMES_OF_HARBOR_CLASSES.get(name) if module.startswith("harbor.") else None
        instead = f" --agent {ours} runs this agent with nothing to install." if ours else ""
        raise ConfigError(
            f"python:{reference} cannot be imported ({type(error).__name__}: {error}). "
            f"Check the names, and install what it needs beside pytest.{instead}"
        ) from None
    return _as_agent(name, source)


def _from_harbor_name(name: str) -> Agent:
    """The agent for `harbor:NAME`: the class that Harbor, in this environment, has under that name."""
    if not importlib.util.find_spec("harbor"):
        raise ConfigError(
            f"harbor:{name} needs Harbor. Install `harbor` beside pytest, on Python 3.12 or later."
        )
    try:
        factory = import_object("harbor.agents.factory:AgentFactory")
        agent_class = factory.get_agent_class(import_object("harbor.models.agent.name:AgentName")(name))
    except Exception as error:
        raise ConfigError(
            f"Harbor gives no agent {name!r} ({type(error).__name__}: {error}). Check the name."
        ) from None
    return _from_class(f"harbor-{name}", agent_class)


def _from_cheat_name(name: str) -> Agent:
    cheats: dict[str, Agent] = import_object("pytest_benchflow.agents.cheats:CHEATS")
    if name not in cheats:
        raise ConfigError(f"There is no cheat {name!r}. Choose from: {', '.join(cheats)}.")
    return cheats[name]


def _from_script(path: str) -> Agent:
    return ScriptAgent.from_file(Path(path).expanduser())


def _refuse_stored_object(name: str) -> Agent:
    raise ConfigError(
        f"The agent {name} was given as a Python object, of which only the name is stored. "
        "Pass the object again, as `agent=` in Python."
    )


_LOADERS_BY_PREFIX: dict[str, Callable[[str], Agent]] = {
    "script": _from_script,
    "acp": _from_command,
    "python": _from_reference,
    "harbor": _from_harbor_name,
    "cheat": _from_cheat_name,
    "mutant": Mutant,
    "harmless": HarmlessChange,
    "solution": StoredSolutionAgent,
    OBJECT_PREFIX: _refuse_stored_object,
}

add_benchflow_names(__name__)
