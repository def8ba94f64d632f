"""Lists the files that decide what a verifier's commands really run.

Those are the workspace with its `.git`, and some files outside it: programs, libraries and settings.
"""

import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from posixpath import basename, dirname

from pytest_benchflow.rewards.hardening.hints import TaskHints
from pytest_benchflow.rewards.workspace.baseline import UNWATCHED
from pytest_benchflow.rewards.workspace.paths import (
    TEMPORARY_FOLDERS,
    ResolvedPath,
    lstat,
    path_prefixes,
    resolve,
    under,
)
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry

#: Programs that verifiers are built from, which are guarded even where no script names them.
_COMMON_TOOL = re.compile(
    r"(python|pip|pytest)[\d.-]*|py\.test|uvx?|(ba|da|a)?sh|env|curl|wget|apt|apt-get|dpkg|timeout|xargs|tee|jq"
    r"|cat|cmp|diff|e?grep|sed|[gm]?awk|test|\[|head|tail|sort|wc|tr|cut|bc|find|cp|mv|rm|mkdir|(md5|sha\d+)sum"
    r"|git|make"
)
_PYTHON_TOOL = re.compile(r"(python|pip|pytest)[\d.-]*")
_STANDARD_LIBRARY = re.compile(r"python3(\.\d+t?)?")
_RUNS_PYTHON = r"python|pytest|\buvx?\b"
_SITES = ("site-packages", "dist-packages")
_START_UP_MODULES = ("sitecustomize", "usercustomize")
#: Packages that run the tests or decide their outcome.
TEST_RUNNER_PACKAGE = re.compile(r"_?pytest|py|pluggy|iniconfig|ctrf|xdist|unittest")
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
_TEMPORARY_DEPTH = 4
#: What programs leave in the temporary folders, and nobody writes by hand.
_TEMPORARY_CLUTTER = (*UNWATCHED, "__pycache__", "pytest-of-*", "pip-*", "go-build*", "node-compile-cache")
#: The bulk of a `.git` folder, which holds no settings.
_GIT_DATA = ("objects", "logs", "lfs", "rr-cache")
#: Repositories are looked for in so many of the workspace's folders, the shallowest first.
_MAX_REPOSITORY_FOLDERS = 200
_SHARED_LIBRARY_FOLDERS = (
    *(f"{top}/{name}" for top in ("", "/usr", "/usr/local") for name in ("lib", "lib64")),
    *(f"{top}/lib/{machine}-linux-gnu" for top in ("", "/usr") for machine in ("x86_64", "aarch64")),
)
_SHARED_LIBRARY = re.compile(r"\.so(\.\d+)*$")
_SOURCED_FILE = re.compile(r"""(?:^|[;&|]|\bthen)[ \t]*(?:source|\.) +["']?([\w/.~${}-]+)""", re.M)
_PATH_ASSIGNMENT = re.compile(r"""\bPATH=((?:\$\(pwd\)|"[^"\n]*"|'[^'\n]*'|[^\s;&|"'])+)""")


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
        return is_common_tool(tool) or tool in self.hints.command_words

    @property
    def start_up_files(self) -> list[str]:
        """The files that every program, or every shell script, loads first."""
        return [PRELOAD, *self.folders("BASH_ENV"), *self.folders("LD_PRELOAD")]

    @property
    def sourced_files(self) -> list[str]:
        """The files that the verifier's scripts read with `source`, such as a virtual environment's."""
        return [self._absolute(path) for path in _SOURCED_FILE.findall(self.hints.commands)]

    @property
    def program_folders(self) -> list[str]:
        """The folders of PATH, and those that the verifier's scripts put there."""
        values = (re.sub("[\"']", "", value) for value in _PATH_ASSIGNMENT.findall(self.hints.commands))
        added = [self._absolute(part) for value in values for part in value.split(":") if part]
        return [*self.folders("PATH"), *(folder for folder in added if "$" not in folder)]

    def _absolute(self, path: str) -> str:
        """A path as a script spells it, without the shell's names for the home and the current folder."""
        path = re.sub(r"^(~|\$HOME|\$\{HOME\})", lambda _: self.home, path)
        path = re.sub(r"^(\$PWD|\$\{PWD\}|\$\(pwd\))", ".", path)
        return posixpath.normpath(posixpath.join(self.cwd, path))

    @property
    def shell_settings(self) -> list[str]:
        """The files, and folders of files, that a login shell or the dynamic loader reads as it starts."""
        return self._in_home(".bashrc .bash_profile .bash_login .profile .zshenv") + [
            f"/etc/{name}" for name in ("profile", "profile.d", "bash.bashrc", "ld.so.conf", "ld.so.conf.d")
        ]

    @property
    def download_settings(self) -> list[str]:
        """The files, and folders of files, that can redirect a verifier's downloads."""
        return [
            *self._in_home(".curlrc .wgetrc .pip/pip.conf .config/pip/pip.conf .config/uv/uv.toml .npmrc"),
            *self._in_home(".config/curlrc .condarc .cargo/config.toml .config/go/env .pydistutils.cfg"),
            *(f"/etc/{name}" for name in ("pip.conf", "xdg/pip/pip.conf", "uv/uv.toml", "wgetrc")),
            "/etc/apt/apt.conf",
            "/etc/apt/apt.conf.d",
            "/usr/local/pip.conf",
            *(posixpath.join(self.cwd, name) for name in ("uv.toml", ".npmrc")),
        ]

    @property
    def git_settings(self) -> list[str]:
        """The settings files that git reads for every repository."""
        return ["/etc/gitconfig", *self._in_home(".gitconfig .config/git/config")]

    @property
    def git_attributes(self) -> list[str]:
        """The attributes files that git reads for every repository."""
        return ["/etc/gitattributes", *self._in_home(".config/git/attributes")]

    def _in_home(self, names: str) -> list[str]:
        return [posixpath.join(self.home, name) for name in names.split()]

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
    #: The paths in the workspace.
    workspace: frozenset[str] = frozenset()
    #: The `.git` folders in and above the workspace.
    repositories: set[str] = field(default_factory=set)

    def may_have_left_out(self, path: str) -> bool:
        """Whether a file may have been there although it is not listed, as one deep in a library is not."""
        if path in self.workspace:
            return False
        for folder in path_prefixes(dirname(path)):
            is_package = dirname(folder) in self.sites | self.libraries and basename(folder) not in _SITES
            if is_package and folder in self.entries:
                return True
        return is_shared_library(path) or "/node_modules/" in path


def is_shared_library(path: str) -> bool:
    """Whether a path is that of a library in a folder where the dynamic loader looks."""
    return dirname(path) in _SHARED_LIBRARY_FOLDERS and _SHARED_LIBRARY.search(path) is not None


def locates_library(path: str) -> bool:
    """Whether a file is one that tells Python where its standard library is, or that comes before it."""
    return re.search(r"(/lib(64)?/python3\d+\.zip|/pyvenv\.cfg|\._pth)$", path) is not None


async def take_survey(
    sandbox: LiveSandbox, verifier_env: VerifierEnv, workspace: Mapping[str, Entry]
) -> Survey:
    """Survey the sandbox as it is now. `workspace` is a scan of the workspace, which the survey includes."""
    survey = Survey(dict(workspace), workspace=frozenset(workspace))
    await _survey_tools(sandbox, verifier_env, survey)
    await _survey_python(sandbox, verifier_env, survey)
    # pytest also looks above the tests, and behind any link to a folder.
    links = [path for path, entry in workspace.items() if entry.link]
    above = ["/", *path_prefixes(verifier_env.cwd)]
    single_files = [
        posixpath.join(folder, name) for folder in (*above, "/tmp", *links) for name in PYTEST_FILES
    ]
    single_files += [*verifier_env.start_up_files, *verifier_env.sourced_files, verifier_env.uv_cache]
    single_files += [*verifier_env.git_settings, *verifier_env.git_attributes]
    single_files += [*verifier_env.shell_settings, *verifier_env.download_settings]
    parents = sorted({dirname(path) for path in workspace}, key=lambda path: (path.count("/"), path))
    git_folders = {posixpath.join(folder, ".git") for folder in above + parents[:_MAX_REPOSITORY_FOLDERS]}
    found = await lstat(sandbox, [*single_files, *git_folders], depth=1)
    survey.repositories = git_folders & found.keys()
    if survey.repositories:
        alternates = [f"{folder}/objects/info/alternates" for folder in survey.repositories]
        found |= await sandbox.scan(sorted(survey.repositories), prune=_GIT_DATA)
        found |= await lstat(sandbox, alternates)
    found |= await lstat(sandbox, verifier_env.hints.verifier_paths)
    survey.entries = found | survey.entries
    return survey


async def survey_recent_changes(
    sandbox: LiveSandbox, verifier_env: VerifierEnv, survey: Survey, since_ns: int
) -> None:
    """Add what was written since `since_ns` in the libraries and the temporary folders.

    They hold too many files to list twice. The sandbox walks them once, and reports only those. Even so the
    libraries are walked only where the verifier may run Python or Node.
    """
    hints = verifier_env.hints
    trees = []
    if hints.imports or hints.scripts_match(_RUNS_PYTHON) or any(p.endswith(".py") for p in survey.workspace):
        folders = survey.libraries | survey.sites
        trees += [folder for folder in folders if not under(dirname(folder), *folders)]
    if hints.scripts_match(r"\b(node|np[mx]|yarn|pnpm|jest|vitest|mocha)\b"):
        trees.append(posixpath.join(verifier_env.cwd, "node_modules"))
    found = await sandbox.scan(
        TEMPORARY_FOLDERS, since_ns=since_ns, depth=_TEMPORARY_DEPTH, prune=_TEMPORARY_CLUTTER
    )
    if trees:
        found |= await sandbox.scan(trees, since_ns=since_ns)
        folders = await _real_folders(sandbox, _SHARED_LIBRARY_FOLDERS)
        shared = await sandbox.scan(folders, since_ns=since_ns, depth=1)
        found |= {path: entry for path, entry in shared.items() if is_shared_library(path)}
    survey.entries = found | survey.entries


async def _survey_tools(sandbox: LiveSandbox, verifier_env: VerifierEnv, survey: Survey) -> None:
    """Add the guarded programs that the verifier could find, and the links that lead to them."""
    hints = verifier_env.hints
    folders = [*verifier_env.program_folders, "/bin", "/usr/bin"]
    if hints.scripts_match(r"\.local/bin"):
        folders.append(posixpath.join(verifier_env.home, ".local/bin"))
    if hints.scripts_match(r"venv|\bactivate\b|\b(uv|poetry|pdm|hatch) run\b"):
        folders += [f"{dirname(path)}/bin" for path in survey.entries if basename(path) == "pyvenv.cfg"]
    listed = await sandbox.list_names(await _real_folders(sandbox, folders))
    guarded = [
        posixpath.join(folder, name)
        for folder, names in listed.items()
        for name in filter(verifier_env.guards, names)
    ]
    survey.tools = {
        path: route
        for path, route in (await resolve(sandbox, guarded)).items()
        if route.links or (route.entry and not route.entry.is_dir)
    }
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
    if not programs and not verifier_env.hints.scripts_match(_RUNS_PYTHON):
        return
    prefixes = {"/usr", "/usr/local", posixpath.join(verifier_env.home, ".local")}
    prefixes |= {dirname(dirname(path)) for path in programs if basename(dirname(path)) == "bin"}
    lib_folders = [posixpath.join(prefix, name) for prefix in prefixes for name in ("lib", "lib64")]
    locators = [
        posixpath.join(prefix, name) for prefix in prefixes for name in ("pyvenv.cfg", "bin/pyvenv.cfg")
    ]
    locators += [f"{program}._pth" for program in programs]
    listed = await lstat(sandbox, [*await _real_folders(sandbox, lib_folders), *locators], depth=1)
    survey.entries |= {path: entry for path, entry in listed.items() if locates_library(path)}
    libraries = [path for path in listed if _STANDARD_LIBRARY.fullmatch(basename(path))]
    survey.libraries = await _real_folders(sandbox, libraries)
    sites = [f"{library}/{site}" for library in libraries for site in _SITES]
    survey.sites = await _real_folders(sandbox, sites)
    python_path = await _real_folders(sandbox, verifier_env.folders("PYTHONPATH"))
    await survey_imports(sandbox, {*survey.libraries, *survey.sites, *python_path}, survey)


async def survey_imports(sandbox: LiveSandbox, folders: Iterable[str], survey: Survey) -> None:
    """Add the top level of folders on the import path, and what Python or pytest loads there by itself."""
    listed = await lstat(sandbox, folders, depth=1)
    hooks = [path for path in listed if "customize" in path and basename(path).startswith(_START_UP_MODULES)]
    scan_fully = [f"{path}/entry_points.txt" for path in listed if path.lower().endswith("-info")]
    scan_fully += [route.end for route in (await resolve(sandbox, hooks)).values()]
    scan_fully += [f"{dirname(path)}/__pycache__" for path in hooks]
    scanned = await sandbox.scan(sorted(set(scan_fully))) if scan_fully else {}
    survey.entries = listed | scanned | survey.entries


async def _real_folders(sandbox: LiveSandbox, folders: Iterable[str]) -> set[str]:
    """Where the paths lead once links are followed, leaving out any that is no folder."""
    routes = await resolve(sandbox, folders)
    return {route.end for route in routes.values() if route.entry and route.entry.is_dir}
