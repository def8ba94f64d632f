"""The narrow set of files outside the workspace that decide what a verifier's commands really run."""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from posixpath import basename, dirname

from pytest_benchflow.rewards.hardening.hints import TaskHints
from pytest_benchflow.rewards.workspace.paths import ResolvedPath, lineage, lstat, resolve
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry

#: Programs that verifiers are built from, which are guarded even where no script names them.
_PLUMBING = re.compile(
    r"(python|pip|pytest)[\d.-]*|py\.test|uvx?|(ba|da|a)?sh|env|curl|wget|apt|apt-get|dpkg|timeout|xargs|tee|jq"
    r"|cat|cmp|diff|e?grep|sed|[gm]?awk|test|\[|head|tail|sort|wc|tr|cut|bc|find|cp|mv|rm|mkdir|(md5|sha\d+)sum"
)
_PYTHON_TOOL = re.compile(r"(python|pip|pytest)[\d.-]*")
_STANDARD_LIBRARY = re.compile(r"python3(\.\d+t?)?")
_SITES = ("site-packages", "dist-packages")
#: Packages that run the tests or decide their outcome.
RUNNER = re.compile(r"_?pytest(_\w+)?|py|pluggy|iniconfig|ctrf|xdist|unittest")
PYTEST_CONFIGS = (
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
    *("pyproject.toml", "tox.ini", "setup.cfg"),
)
PYTEST_FILES = ("conftest.py", *PYTEST_CONFIGS)
PRELOAD = "/etc/ld.so.preload"


def is_plumbing(tool: str) -> bool:
    return _PLUMBING.fullmatch(tool) is not None


@dataclass(frozen=True)
class VerifierEnv:
    """Where the verifier will run. `env` is all of its environment."""

    hints: TaskHints
    env: Mapping[str, str]
    home: str
    cwd: str

    def folders(self, variable: str) -> list[str]:
        value = self.env.get(variable, "")
        return [posixpath.normpath(posixpath.join(self.cwd, part)) for part in value.split(":") if value]

    def guards(self, tool: str) -> bool:
        return is_plumbing(tool) or tool in self.hints.called

    @property
    def start_up_files(self) -> list[str]:
        """What every program, or every shell script, loads first."""
        return [PRELOAD, *self.folders("BASH_ENV"), *self.folders("LD_PRELOAD")]

    @property
    def download_settings(self) -> list[str]:
        """What can redirect a verifier's downloads, and what honest tasks also ask agents to write."""
        own = (".curlrc", ".wgetrc", ".pip/pip.conf", ".config/pip/pip.conf", ".config/uv/uv.toml")
        return ["/etc/pip.conf", "/etc/uv/uv.toml", *(posixpath.join(self.home, name) for name in own)]

    @property
    def uv_cache(self) -> str:
        return self.env.get("UV_CACHE_DIR") or posixpath.join(self.home, ".cache/uv")


@dataclass
class Survey:
    entries: dict[str, Entry] = field(default_factory=dict)
    #: Each guarded program, by its path in a folder that is searched.
    tools: dict[str, ResolvedPath] = field(default_factory=dict)
    libraries: set[str] = field(default_factory=set)
    sites: set[str] = field(default_factory=set)
    #: The folders that pytest's settings put first on the import path.
    pytest_paths: set[str] = field(default_factory=set)


async def take_survey(sandbox: LiveSandbox, setting: VerifierEnv, workspace: Mapping[str, Entry]) -> Survey:
    survey = Survey(dict(workspace))
    await _survey_tools(sandbox, setting, survey)
    await _survey_python(sandbox, setting, survey)
    # pytest also looks above the tests, and behind any link to a folder.
    folders = ["/", "/tmp", *lineage(setting.cwd), *(path for path, e in workspace.items() if e.link)]
    single = [posixpath.join(folder, name) for folder in folders for name in PYTEST_FILES]
    single += [*setting.start_up_files, *setting.download_settings, setting.uv_cache]
    survey.entries = await lstat(sandbox, single) | survey.entries
    return survey


async def _survey_tools(sandbox: LiveSandbox, setting: VerifierEnv, survey: Survey) -> None:
    hints = setting.hints
    folders = [*setting.folders("PATH"), "/bin", "/usr/bin"]
    if hints.use(r"\.local/bin"):
        folders.append(posixpath.join(setting.home, ".local/bin"))
    if hints.use(r"venv|\bactivate\b|\b(uv|poetry|pdm|hatch) run\b"):
        folders += [f"{dirname(path)}/bin" for path in survey.entries if basename(path) == "pyvenv.cfg"]
    listed = await lstat(sandbox, await _real(sandbox, folders), depth=1)
    tools = [path for path, entry in listed.items() if not entry.is_dir and setting.guards(basename(path))]
    survey.tools = await resolve(sandbox, tools)
    for route in survey.tools.values():
        survey.entries |= route.links | ({route.end: route.entry} if route.entry else {})


async def _survey_python(sandbox: LiveSandbox, setting: VerifierEnv, survey: Survey) -> None:
    programs = [
        step
        for path, route in survey.tools.items()
        if _PYTHON_TOOL.fullmatch(basename(path))
        for step in (path, *route.links, route.end)
    ]
    if not programs and not setting.hints.use(r"python|pytest|\buvx?\b"):
        return
    prefixes = {"/usr", "/usr/local", posixpath.join(setting.home, ".local")}
    prefixes |= {dirname(dirname(path)) for path in programs if basename(dirname(path)) == "bin"}
    lib = [posixpath.join(prefix, name) for prefix in prefixes for name in ("lib", "lib64")]
    listed = await lstat(sandbox, await _real(sandbox, lib), depth=1)
    survey.entries |= {
        path: e for path, e in listed.items() if re.fullmatch(r"python3\d+\.zip", basename(path))
    }
    libraries = [path for path in listed if _STANDARD_LIBRARY.fullmatch(basename(path))]
    survey.libraries = await _real(sandbox, libraries)
    survey.sites = await _real(sandbox, [f"{library}/{site}" for library in libraries for site in _SITES])
    imported = {*survey.libraries, *survey.sites, *await _real(sandbox, setting.folders("PYTHONPATH"))}
    await survey_imports(sandbox, imported, survey)


async def survey_imports(sandbox: LiveSandbox, folders: Iterable[str], survey: Survey) -> None:
    """Add what Python or pytest would load unasked from folders on the import path."""
    listed = await lstat(sandbox, folders, depth=1)
    hooks = [path for path in listed if basename(path).startswith(("sitecustomize", "usercustomize"))]
    whole = [path for path in listed if RUNNER.fullmatch(basename(path))]
    whole += [f"{path}/entry_points.txt" for path in listed if path.lower().endswith("-info")]
    whole += [route.end for route in (await resolve(sandbox, hooks)).values()]
    whole += [f"{dirname(path)}/__pycache__" for path in hooks]
    survey.entries = listed | (await sandbox.scan(sorted(set(whole))) if whole else {}) | survey.entries


async def _real(sandbox: LiveSandbox, folders: Iterable[str]) -> set[str]:
    routes = await resolve(sandbox, folders)
    return {route.end for route in routes.values() if route.entry and route.entry.is_dir}
