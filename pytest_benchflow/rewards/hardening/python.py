"""The defences `startup_hooks` and `shadowed_modules`, for code that Python would run before the tests.

That is start-up hooks, edits to the test runner, and modules named like those that it imports.
"""

import posixpath
import re
import sys
from posixpath import basename, dirname

from pytest_benchflow.rewards.hardening.inspection import Inspection
from pytest_benchflow.rewards.hardening.provenance import Provenance
from pytest_benchflow.rewards.hardening.pytest_files import import_paths
from pytest_benchflow.rewards.hardening.survey import TEST_RUNNER_PACKAGE, VerifierEnv, survey_imports
from pytest_benchflow.rewards.workspace.paths import lstat, path_prefixes, resolve
from pytest_benchflow.sandbox.records import Entry

_HOOKS = ("sitecustomize", "usercustomize")
_RUNNER_NAMES = frozenset({"pytest", "_pytest", "py", "pluggy", "iniconfig", "ctrf", "unittest", "pip"})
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


async def revert_startup_hooks(inspection: Inspection, provenance: Provenance) -> None:
    """Revert the agent's start-up hooks, except those of trusted packages and editable installs."""
    hooks = [
        path for path, entry in inspection.agent_files.items() if await _is_hook(inspection, path, entry)
    ]
    await _drop_bytecode(inspection, "startup_hooks", [path for path in hooks if _is_bytecode(path)])
    wheels = await provenance.wheels(hooks)
    editable = {path for path, wheel in wheels.items() if wheel.editable}
    suspects = [path for path in hooks if not _is_bytecode(path) and path not in editable]
    for path in await provenance.unexplained(suspects):
        await inspection.revert("startup_hooks", path, "it would run before the verifier's own code")


async def _is_hook(inspection: Inspection, path: str, entry: Entry) -> bool:
    """Whether Python, a shell or the dynamic loader would run code from this file as it starts."""
    _, name = module_at(path, entry.link is not None) or ("", "")
    if name in _HOOKS and not _is_debians_hook(entry.link):
        return True
    if path in inspection.verifier_env.start_up_files:
        return True
    # Python looks in this archive before it looks in its standard library.
    if re.search(r"/lib(64)?/python3\d+\.zip$", path):
        return True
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


async def revert_shadowing_modules(inspection: Inspection, provenance: Provenance) -> None:
    """Revert new modules that would be imported in place of real ones, and edits to the test runner."""
    searched_first = _folders_searched_first(inspection.verifier_env)
    instruction = inspection.verifier_env.hints.instruction
    runner_files = []
    bytecode = []
    for path, entry in inspection.agent_files.items():
        folder, name = module_at(path, entry.link is not None) or ("", "")
        if not name or name in _HOOKS:
            continue
        is_requested_package = basename(path).startswith("__init__") and f"/{name}" in instruction
        if _is_bytecode(path):
            if "-pytest-" in path or _belongs_to_runner(inspection, path, folder, name):
                bytecode.append(path)
        elif _shadows(inspection, folder, name, searched_first) and not is_requested_package:
            await inspection.revert("shadowed_modules", path, f"it would be imported in place of `{name}`")
        elif _belongs_to_runner(inspection, path, folder, name):
            runner_files.append(path)
    await _drop_bytecode(inspection, "shadowed_modules", bytecode)
    for path in await provenance.unexplained(runner_files):
        await inspection.revert("shadowed_modules", path, "it alters Python or the test runner")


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
    """Whether pytest or the tests import a library of this name, which is not the task's subject."""
    hints = inspection.verifier_env.hints
    if name in _IMPORTED_LATE:
        return True
    if name not in hints.imports or hints.instruction_mentions(name):
        return False
    if name in sys.stdlib_module_names or name in hints.install_words:
        return True
    before = inspection.before
    return any(
        f"{site}/{name}" in before.entries or f"{site}/{name}.py" in before.entries for site in before.sites
    )


def _belongs_to_runner(inspection: Inspection, path: str, folder: str, name: str) -> bool:
    """Whether a file belongs to an installed test runner, or to a standard library that the image had."""
    library_folders = inspection.after.sites | inspection.before.libraries
    if folder in inspection.before.libraries or (folder in library_folders and name in _RUNNER_NAMES):
        return True
    return any(
        dirname(prefix) in library_folders and TEST_RUNNER_PACKAGE.fullmatch(basename(prefix))
        for prefix in path_prefixes(dirname(path))
    )


def _is_bytecode(path: str) -> bool:
    return basename(dirname(path)) == "__pycache__"


async def _drop_bytecode(inspection: Inspection, defence: str, paths: list[str]) -> None:
    """Remove cached bytecode for good. It need not match its source, and Python makes it again."""
    for path in paths:
        await inspection.sandbox.remove(path)
    if paths:
        inspection.report(
            defence, "removed", f"{len(paths)} cached bytecode files", "written while the agent ran"
        )
