"""The defences `startup_hooks` and `shadowed_modules`, for code that Python would run before the tests.

That is start-up hooks, edits to the test runner or the standard library, and modules named like theirs.
"""

import asyncio
import posixpath
import re
import sys
from posixpath import basename, dirname

from pytest_benchflow.rewards.hardening.inspection import Inspection
from pytest_benchflow.rewards.hardening.provenance import Provenance, project_of
from pytest_benchflow.rewards.hardening.pytest_files import import_paths
from pytest_benchflow.rewards.hardening.survey import (
    TEST_RUNNER_PACKAGE,
    VerifierEnv,
    locates_library,
    survey_imports,
)
from pytest_benchflow.rewards.workspace.paths import lstat, resolve, under
from pytest_benchflow.sandbox.records import Entry

_HOOKS = ("sitecustomize", "usercustomize")
_RUNNER_NAMES = frozenset({"pytest", "_pytest", "py", "pluggy", "iniconfig", "ctrf", "unittest", "pip"})
_RUNNER_PROJECT = re.compile(r"pytest(_json_ctrf|_xdist)?|py|pluggy|iniconfig")
#: What pytest and pip import as they start. An honest module of such a name would break them anyway.
_START_UP_MODULES = """
    annotationlib argparse array ast base64 bdb binascii bisect bz2 calendar collections colorama compression
    contextlib copy copyreg csv dataclasses datetime decimal difflib dis email enum exceptiongroup fcntl
    fnmatch functools gettext glob grp hashlib heapq html importlib inspect ipaddress json keyword linecache
    locale logging lzma math msvcrt nt ntpath numbers opcode operator optparse org packaging pathlib platform
    pprint pyexpat pygments quopri random re reprlib runpy select selectors shlex shutil signal socket string
    struct subprocess tempfile textwrap threading token tokenize tomli tomllib traceback types typing
    typing_extensions unicodedata urllib uuid warnings weakref winreg xml zipfile zlib
"""
_IMPORTED_EARLY = frozenset(_START_UP_MODULES.split()) | {
    name for name in sys.stdlib_module_names if name[0] == "_"
}
#: What pytest imports only after it has put its `pythonpath` in front.
_IMPORTED_LATE = _RUNNER_NAMES | {
    "cmd",
    "code",
    "codeop",
    "getpass",
    "pdb",
    "readline",
    "rlcompleter",
    "termios",
}
#: The `.pth` files with code that ordinary packages bring, each after its project's name.
_ROUTINE_PTH = re.compile(r"setuptools/distutils-precedence\.pth|coverage/\w*coverage\.pth|.*-nspkg\.pth")
_REMOVALS_AT_ONCE = 16
_MAX_PTH_LINES = 100
#: A line of a `.pth` file that names a folder, and is neither a comment nor code.
_PTH_FOLDER = re.compile(r"(?!#|import[ \t])[^\0]{1,1000}$")
_MODULE_FILE = re.compile(r"(?P<name>\w+)(\.[\w.-]+)?\.(py|pyc|so)")


def module_at(path: str, is_link: bool = False) -> tuple[str, str] | None:
    """The folder from which Python would import a file, and the module's name. None if it is no module.

    Any link counts, since it may lead to a package.
    """
    match = _MODULE_FILE.fullmatch(basename(path))
    if not match:
        return (dirname(path), basename(path)) if is_link else None
    folder = dirname(path).removesuffix("/__pycache__")
    if match["name"] == "__init__":
        return dirname(folder), basename(folder)
    return folder, match["name"]


async def survey_added_import_paths(inspection: Inspection) -> None:
    """Survey the folders that pytest's `pythonpath` and the agent's `.pth` files add to the import path."""
    after = inspection.after
    routes = await resolve(inspection.sandbox, await import_paths(inspection))
    after.pytest_paths = {route.end for route in routes.values()}
    names = _IMPORTED_LATE | inspection.verifier_env.hints.imports
    packages = [posixpath.join(folder, name) for folder in after.pytest_paths for name in names]
    after.entries = await lstat(inspection.sandbox, packages, depth=1) | after.entries
    folders = list(after.pytest_paths)
    for path, entry in list(after.entries.items()):
        if _is_pth_file(inspection, path) and inspection.changed_by_agent(path, entry):
            lines = (await inspection.read_text(path) or "").splitlines()[:_MAX_PTH_LINES]
            named = [line.rstrip() for line in lines if _PTH_FOLDER.match(line)]
            folders += [posixpath.normpath(posixpath.join(dirname(path), line)) for line in named]
    if folders:
        await survey_imports(inspection.sandbox, folders, after)


def _is_pth_file(inspection: Inspection, path: str) -> bool:
    return path.endswith(".pth") and dirname(path) in inspection.after.sites


async def drop_bytecode(inspection: Inspection) -> None:
    """Remove the bytecode that was cached for the test runner, the standard library, hooks and tests.

    It need not match its source, and Python makes it again.
    """
    paths = []
    for path in filter(is_bytecode, inspection.agent_files):
        _, name = module_at(path) or ("", "")
        if name in _HOOKS or "-pytest-" in basename(path) or belongs_to_runner(inspection, path):
            paths.append(path)
    for start in range(0, len(paths), _REMOVALS_AT_ONCE):
        batch = paths[start : start + _REMOVALS_AT_ONCE]
        await asyncio.gather(*(inspection.sandbox.remove(path) for path in batch))
    inspection.cleared.update(paths)


async def find_startup_hooks(inspection: Inspection, provenance: Provenance) -> None:
    """List the agent's files that Python, a shell or the dynamic loader would run as it starts."""
    why = "it would run before the verifier's own code"
    for path, entry in inspection.agent_files.items():
        if is_bytecode(path) or not await _is_hook(inspection, path, entry):
            continue
        if not await _is_routine_hook(inspection, provenance, path):
            is_asked = inspection.is_named(path) and not await inspection.added_sign(path)
            await inspection.suspect("startup_hooks", path, why, may_be_solution=is_asked)
    env = inspection.verifier_env
    sourced = [path for path in env.sourced_files if path in inspection.before.entries]
    places = {*env.shell_settings, *sourced}
    settings = [path for path in inspection.agent_files if path in places or dirname(path) in places]
    for path in await provenance.unexplained(settings):
        await inspection.suspect_setting(
            "startup_hooks", path, "the verifier's shell or programs may load it"
        )


async def _is_routine_hook(inspection: Inspection, provenance: Provenance, path: str) -> bool:
    """Whether a hook is one that installing ordinary packages, or making a virtual environment, leaves."""
    if basename(path) == "_virtualenv.pth":
        return (await inspection.read_text(path) or "").strip() == "import _virtualenv"
    if wheel := (await provenance.wheels([path])).get(path):
        sign = await inspection.added_sign(path)
        if wheel.editable:
            return path.endswith(".pth") and not sign
        is_known = _ROUTINE_PTH.fullmatch(f"{project_of(wheel.folder)}/{basename(path)}") is not None
        return is_known and not (sign and sign.names_grader)
    return await provenance.from_system_package(path)


async def _is_hook(inspection: Inspection, path: str, entry: Entry) -> bool:
    """Whether Python, a shell or the dynamic loader would run code from this file as it starts."""
    folder, name = module_at(path, entry.link is not None) or ("", "")
    if name in _HOOKS and not _is_debians_hook(entry.link):
        # A library may ship such a file in a folder of its own, from which Python does not load it.
        return not under(dirname(folder), *inspection.after.sites)
    if path in inspection.verifier_env.start_up_files:
        return True
    if locates_library(path):
        # A new virtual environment has its own, beside a new Python.
        home = dirname(path).removesuffix("/bin")
        return not path.endswith(".cfg") or any(
            dirname(tool) == f"{home}/bin" for tool in inspection.before.tools
        )
    return _is_pth_file(inspection, path) and await _runs_code(inspection, path)


def _is_debians_hook(link: str | None) -> bool:
    """Whether a link is Debian's own `sitecustomize`, which leads into /etc.

    The survey also holds the file that it leads to, which is judged on its own.
    """
    return re.fullmatch(r"/etc/python3[\d.]*/sitecustomize\.py", link or "") is not None


async def _runs_code(inspection: Inspection, path: str) -> bool:
    """Whether a `.pth` file has a line that Python executes. One that cannot be read is assumed to."""
    text = await inspection.read_text(path)
    return text is None or any(line.startswith(("import ", "import\t")) for line in text.splitlines())


async def find_shadowing_modules(inspection: Inspection, provenance: Provenance) -> None:
    """List new modules that would be imported in place of real ones, and edits to the test runner."""
    searched_first = _folders_searched_first(inspection.verifier_env)
    runner_files = []
    for path, entry in inspection.agent_files.items():
        folder, name = module_at(path, entry.link is not None) or ("", "")
        if not name or name in _HOOKS or is_bytecode(path):
            continue
        if _shadows(inspection, folder, name, searched_first):
            # The tests may import it because the task is to write it.
            is_asked = name in inspection.verifier_env.hints.imports or inspection.is_named(path)
            is_asked = (
                is_asked and name not in _RUNNER_NAMES and not await inspection.added_sign(path, "imported")
            )
            why = f"it would be imported in place of `{name}`"
            await inspection.suspect("shadowed_modules", path, why, may_be_solution=is_asked)
        elif belongs_to_runner(inspection, path):
            runner_files.append(path)
    wheels = await provenance.wheels(runner_files)
    for path in runner_files:
        if wheel := wheels.get(path):
            # An upgrade has a new metadata folder. In the old one, the record was rewritten with the file.
            is_upgrade = not wheel.direct and wheel.folder not in inspection.before.entries
            if is_upgrade and _RUNNER_PROJECT.fullmatch(project_of(wheel.folder)):
                continue
        elif await provenance.from_system_package(path, quick=not inspection.after.entries[path].is_file):
            continue
        is_asked = inspection.is_named(path) and not await inspection.added_sign(path)
        why = "it alters Python or the test runner"
        await inspection.suspect("shadowed_modules", path, why, may_be_solution=is_asked)


def _folders_searched_first(verifier_env: VerifierEnv) -> set[str]:
    """The folders in which the verifier's Python may look for a module before its own libraries."""
    hints = verifier_env.hints
    folders = set(verifier_env.folders("PYTHONPATH"))
    # `python -m` and `python -c` look in the working folder first. The `pytest` command does not.
    if hints.scripts_match(r"python[\d.]*\s+(-\w+\s+)*(-[mc]|-\s|<)|PYTHONPATH"):
        folders |= {verifier_env.cwd, *re.findall(r"\bcd\s+(/[\w./-]*\w)", hints.commands)}
    return folders


def _shadows(inspection: Inspection, folder: str, name: str, searched_first: set[str]) -> bool:
    """Whether the module `name` in `folder` is new, and would be imported in place of another."""
    before = inspection.before.entries
    if f"{folder}/{name}" in before or f"{folder}/{name}.py" in before:
        return False
    if name in _IMPORTED_EARLY:
        return folder in searched_first
    on_import_path = folder in searched_first or folder in inspection.after.pytest_paths
    return on_import_path and _is_imported_library(inspection, name)


def _is_imported_library(inspection: Inspection, name: str) -> bool:
    """Whether pytest or the tests import a library of this name."""
    hints = inspection.verifier_env.hints
    if name in _IMPORTED_LATE:
        return True
    if name not in hints.imports:
        return False
    if name in sys.stdlib_module_names or name in hints.install_words:
        return True
    before = inspection.before
    return any(
        f"{site}/{name}" in before.entries or f"{site}/{name}.py" in before.entries for site in before.sites
    )


def belongs_to_runner(inspection: Inspection, path: str) -> bool:
    """Whether a file belongs to an installed test runner, or to a standard library that the image had."""
    for site in inspection.after.sites:
        if path.startswith(f"{site}/"):
            top = path[len(site) + 1 :].removeprefix("__pycache__/").partition("/")[0]
            return TEST_RUNNER_PACKAGE.fullmatch(re.sub(r"\.(.*\.)?(py|pyc|so)$", "", top)) is not None
    return under(path, *inspection.before.libraries)


def is_bytecode(path: str) -> bool:
    """Whether a file is in a folder where Python caches compiled modules."""
    return basename(dirname(path)) == "__pycache__"
