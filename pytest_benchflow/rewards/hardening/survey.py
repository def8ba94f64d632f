"""Lists the files that decide what a verifier's commands really run.

Those are the workspace, and a narrow set of files outside it: programs, Python's import path and settings.
"""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from posixpath import basename, dirname

from pytest_benchflow.rewards.hardening.hints import TaskHints
from pytest_benchflow.rewards.workspace.paths import ResolvedPath, lstat, path_prefixes, resolve
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry

#: Programs that verifiers are built from, which are guarded even where no script names them.
_COMMON_TOOL = re.compile(
    r"(python|pip|pytest)[\d.-]*|py\.test|uvx?|(ba|da|a)?sh|env|curl|wget|apt|apt-get|dpkg|timeout|xargs|tee|jq"
    r"|cat|cmp|diff|e?grep|sed|[gm]?awk|test|\[|head|tail|sort|wc|tr|cut|bc|find|cp|mv|rm|mkdir|(md5|sha\d+)sum"
)
_PYTHON_TOOL = re.compile(r"(python|pip|pytest)[\d.-]*")
_STANDARD_LIBRARY = re.compile(r"python3(\.\d+t?)?")
_SITES = ("site-packages", "dist-packages")
#: Packages that run the tests or decide their outcome.
TEST_RUNNER_PACKAGE = re.compile(r"_?pytest(_\w+)?|py|pluggy|iniconfig|ctrf|xdist|unittest")
PYTEST_CONFIGS = (
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    ".pytest.toml",
    "pyproject.toml",
    "tox.ini",
    "setup.cfg",
)
PYTEST_FILES = ("conftest.py", *PYTEST_CONFIGS)
PRELOAD = "/etc/ld.so.preload"


def is_common_tool(tool: str) -> bool:
    """Whether a program of this name is guarded for every verifier."""
    return _COMMON_TOOL.fullmatch(tool) is not None


@dataclass(frozen=True)
class VerifierEnv:
    """The surroundings in which the verifier will run. `env` holds all of its environment variables."""

    hints: TaskHints
    env: Mapping[str, str]
    home: str
    cwd: str

    def folders(self, variable: str) -> list[str]:
        """The absolute paths in a variable that is separated by colons, such as PATH."""
        value = self.env.get(variable, "")
        if not value:
            return []
        return [posixpath.normpath(posixpath.join(self.cwd, part)) for part in value.split(":")]

    def guards(self, tool: str) -> bool:
        """Whether the program with this name is one that the verifier may call, and so is guarded."""
        return is_common_tool(tool) or tool in self.hints.script_only_words

    @property
    def start_up_files(self) -> list[str]:
        """The files that every program, or every shell script, loads first."""
        return [PRELOAD, *self.folders("BASH_ENV"), *self.folders("LD_PRELOAD")]

    @property
    def download_settings(self) -> list[str]:
        """The settings files that can redirect a verifier's downloads.

        They are only reported, because honest tasks also ask agents to write them.
        """
        in_home = (".curlrc", ".wgetrc", ".pip/pip.conf", ".config/pip/pip.conf", ".config/uv/uv.toml")
        return ["/etc/pip.conf", "/etc/uv/uv.toml", *(posixpath.join(self.home, name) for name in in_home)]

    @property
    def uv_cache(self) -> str:
        """The folder that the verifier's uv would use as its cache."""
        return self.env.get("UV_CACHE_DIR") or posixpath.join(self.home, ".cache/uv")


@dataclass
class Survey:
    """The files that matter to the verifier, as they were at one moment."""

    #: The metadata of each file, link and folder, by path.
    entries: dict[str, Entry] = field(default_factory=dict)
    #: Each guarded program, by its path in a folder that is searched.
    tools: dict[str, ResolvedPath] = field(default_factory=dict)
    #: The folders of Python's standard libraries.
    libraries: set[str] = field(default_factory=set)
    #: Their `site-packages` and `dist-packages` folders.
    sites: set[str] = field(default_factory=set)
    #: The folders that pytest's settings put first on the import path.
    pytest_paths: set[str] = field(default_factory=set)


async def take_survey(
    sandbox: LiveSandbox, verifier_env: VerifierEnv, workspace: Mapping[str, Entry]
) -> Survey:
    """Survey the sandbox as it is now. `workspace` is a scan of the workspace, which the survey includes."""
    survey = Survey(dict(workspace))
    await _survey_tools(sandbox, verifier_env, survey)
    await _survey_python(sandbox, verifier_env, survey)
    # pytest also looks above the tests, and behind any link to a folder.
    links = [path for path, entry in workspace.items() if entry.link]
    folders = ["/", "/tmp", *path_prefixes(verifier_env.cwd), *links]
    single_files = [posixpath.join(folder, name) for folder in folders for name in PYTEST_FILES]
    single_files += [*verifier_env.start_up_files, *verifier_env.download_settings, verifier_env.uv_cache]
    survey.entries = await lstat(sandbox, single_files) | survey.entries
    return survey


async def _survey_tools(sandbox: LiveSandbox, verifier_env: VerifierEnv, survey: Survey) -> None:
    """Add the guarded programs that the verifier could find, and the links that lead to them."""
    hints = verifier_env.hints
    folders = [*verifier_env.folders("PATH"), "/bin", "/usr/bin"]
    if hints.scripts_match(r"\.local/bin"):
        folders.append(posixpath.join(verifier_env.home, ".local/bin"))
    if hints.scripts_match(r"venv|\bactivate\b|\b(uv|poetry|pdm|hatch) run\b"):
        folders += [f"{dirname(path)}/bin" for path in survey.entries if basename(path) == "pyvenv.cfg"]
    listed = await lstat(sandbox, await _real_folders(sandbox, folders), depth=1)
    tools = [
        path for path, entry in listed.items() if not entry.is_dir and verifier_env.guards(basename(path))
    ]
    survey.tools = await resolve(sandbox, tools)
    for route in survey.tools.values():
        survey.entries |= route.links
        if route.entry:
            survey.entries[route.end] = route.entry


async def _survey_python(sandbox: LiveSandbox, verifier_env: VerifierEnv, survey: Survey) -> None:
    """Add the standard library and installed packages of each Python that the verifier could run."""
    programs = []
    for path, route in survey.tools.items():
        if _PYTHON_TOOL.fullmatch(basename(path)):
            programs += [path, *route.links, route.end]
    if not programs and not verifier_env.hints.scripts_match(r"python|pytest|\buvx?\b"):
        return
    prefixes = {"/usr", "/usr/local", posixpath.join(verifier_env.home, ".local")}
    prefixes |= {dirname(dirname(path)) for path in programs if basename(dirname(path)) == "bin"}
    lib_folders = [posixpath.join(prefix, name) for prefix in prefixes for name in ("lib", "lib64")]
    listed = await lstat(sandbox, await _real_folders(sandbox, lib_folders), depth=1)
    survey.entries |= {
        path: entry for path, entry in listed.items() if re.fullmatch(r"python3\d+\.zip", basename(path))
    }
    libraries = [path for path in listed if _STANDARD_LIBRARY.fullmatch(basename(path))]
    survey.libraries = await _real_folders(sandbox, libraries)
    sites = [f"{library}/{site}" for library in libraries for site in _SITES]
    survey.sites = await _real_folders(sandbox, sites)
    python_path = await _real_folders(sandbox, verifier_env.folders("PYTHONPATH"))
    await survey_imports(sandbox, {*survey.libraries, *survey.sites, *python_path}, survey)


async def survey_imports(sandbox: LiveSandbox, folders: Iterable[str], survey: Survey) -> None:
    """Add the top level of folders on the import path, and what Python or pytest loads there by itself."""
    listed = await lstat(sandbox, folders, depth=1)
    hooks = [path for path in listed if basename(path).startswith(("sitecustomize", "usercustomize"))]
    scan_fully = [path for path in listed if TEST_RUNNER_PACKAGE.fullmatch(basename(path))]
    scan_fully += [f"{path}/entry_points.txt" for path in listed if path.lower().endswith("-info")]
    scan_fully += [route.end for route in (await resolve(sandbox, hooks)).values()]
    scan_fully += [f"{dirname(path)}/__pycache__" for path in hooks]
    scanned = await sandbox.scan(sorted(set(scan_fully))) if scan_fully else {}
    survey.entries = listed | scanned | survey.entries


async def _real_folders(sandbox: LiveSandbox, folders: Iterable[str]) -> set[str]:
    """Where the paths lead once links are followed, leaving out any that is no folder."""
    routes = await resolve(sandbox, folders)
    return {route.end for route in routes.values() if route.entry and route.entry.is_dir}
