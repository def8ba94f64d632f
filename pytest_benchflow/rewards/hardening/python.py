"""Code that Python would run before the tests do: start-up hooks, and modules named like the runner's."""

import posixpath
import re
import sys
from posixpath import basename, dirname

from pytest_benchflow.rewards.hardening.inspection import Inspection
from pytest_benchflow.rewards.hardening.provenance import Provenance
from pytest_benchflow.rewards.hardening.pytest_files import import_paths
from pytest_benchflow.rewards.hardening.survey import RUNNER, survey_imports
from pytest_benchflow.rewards.workspace.paths import lineage, lstat, resolve

_HOOKS = ("sitecustomize", "usercustomize")
_RUNNER_NAMES = frozenset({"pytest", "_pytest", "py", "pluggy", "iniconfig", "ctrf", "unittest", "pip"})
#: What pytest and pip import as they start. An honest module of such a name would break them anyway.
_IMPORTED_FIRST = """
    annotationlib argparse array ast base64 bdb binascii bisect bz2 calendar collections colorama compression
    contextlib copy copyreg csv dataclasses datetime decimal difflib dis email enum exceptiongroup fcntl
    fnmatch functools gettext glob grp hashlib heapq html importlib inspect ipaddress json keyword linecache
    locale logging lzma math msvcrt nt ntpath numbers opcode operator optparse org packaging pathlib platform
    pprint pyexpat pygments quopri random re reprlib runpy select selectors shlex shutil signal socket string
    struct subprocess tempfile textwrap threading token tokenize tomli tomllib traceback types typing
    typing_extensions unicodedata urllib uuid warnings weakref winreg xml zipfile zlib
"""
_EARLY = frozenset(_IMPORTED_FIRST.split()) | {name for name in sys.stdlib_module_names if name[0] == "_"}
#: What pytest imports only after it has put its `pythonpath` in front.
_LATE = _RUNNER_NAMES | {"cmd", "code", "codeop", "getpass", "pdb", "readline", "rlcompleter", "termios"}
_MODULE_FILE = re.compile(r"(?P<name>\w+)(\.[\w.-]+)?\.(py|pyc|so)")


def module_at(path: str, is_link: bool = False) -> tuple[str, str] | None:
    """The folder from which a file is imported, and the name under which."""
    match = _MODULE_FILE.fullmatch(basename(path))
    if not match:
        return (dirname(path), basename(path)) if is_link else None
    folder = dirname(path).removesuffix("/__pycache__")
    return (dirname(folder), basename(folder)) if match["name"] == "__init__" else (folder, match["name"])


async def follow_path_files(inspection: Inspection) -> None:
    """A `.pth` file of the agent's puts more folders on the import path, and so does pytest's
    `pythonpath`, so survey those too."""
    after = inspection.after
    routes = await resolve(inspection.sandbox, await import_paths(inspection))
    after.pytest_paths = {route.end for route in routes.values()}
    names = _LATE | inspection.setting.hints.imports
    packages = [posixpath.join(folder, name) for folder in after.pytest_paths for name in names]
    after.entries = await lstat(inspection.sandbox, packages, depth=1) | after.entries
    folders = list(after.pytest_paths)
    for path, entry in list(after.entries.items()):
        if _is_path_file(inspection, path) and inspection.is_agents(path, entry):
            lines = (await inspection.text(path) or "").splitlines()[:100]
            named = [line.rstrip() for line in lines if re.match(r"(?!#|import[ \t])[^\0]{1,1000}$", line)]
            folders += [posixpath.normpath(posixpath.join(dirname(path), line)) for line in named]
    if folders:
        await survey_imports(inspection.sandbox, folders, after)


def _is_path_file(inspection: Inspection, path: str) -> bool:
    return path.endswith(".pth") and dirname(path) in inspection.after.sites


async def disarm_hooks(inspection: Inspection, provenance: Provenance) -> None:
    hooks = []
    for path, entry in inspection.touched.items():
        module = module_at(path, entry.link is not None)
        if (
            (module and module[1] in _HOOKS and not _is_debians_hook(entry.link))
            or path in inspection.setting.start_up_files
            or re.search(r"/lib(64)?/python3\d+\.zip$", path)
            or (_is_path_file(inspection, path) and await _runs_code(inspection, path))
        ):
            hooks.append(path)
    await _drop_bytecode(inspection, "startup_hooks", [path for path in hooks if _is_cached(path)])
    wheels = await provenance.wheels(hooks)
    hooks = [
        path for path in hooks if not _is_cached(path) and not (path in wheels and wheels[path].editable)
    ]
    for path in await provenance.unexplained(hooks):
        await inspection.revert("startup_hooks", path, "it would run before the verifier's own code")


def _is_debians_hook(link: str | None) -> bool:
    """Debian's is a link into /etc. The survey holds the file at its end, which is judged on its own."""
    return re.fullmatch(r"/etc/python3[\d.]*/sitecustomize\.py", link or "") is not None


async def _runs_code(inspection: Inspection, path: str) -> bool:
    text = await inspection.text(path)
    return text is None or any(line.startswith(("import ", "import\t")) for line in text.splitlines())


async def unshadow_modules(inspection: Inspection, provenance: Provenance) -> None:
    setting = inspection.setting
    # `python -m` and `python -c` look in the working folder first. The `pytest` command does not.
    first = {*setting.folders("PYTHONPATH")}
    if setting.hints.use(r"python[\d.]*\s+(-\w+\s+)*(-[mc]|-\s|<)|PYTHONPATH"):
        first |= {setting.cwd, *re.findall(r"\bcd\s+(/[\w./-]*\w)", setting.hints.commands)}
    runner, bytecode = [], []
    for path, entry in inspection.touched.items():
        folder, name = module_at(path, entry.link is not None) or ("", "")
        if not name or name in _HOOKS:
            continue
        is_new = not {f"{folder}/{name}", f"{folder}/{name}.py"} & inspection.before.entries.keys()
        shadows = is_new and (
            folder in first
            if name in _EARLY
            else folder in first | inspection.after.pytest_paths and _is_imported(inspection, name)
        )
        if _is_cached(path):
            if "-pytest-" in path or _is_runners(inspection, path, folder, name):
                bytecode.append(path)
        elif shadows and not (
            basename(path).startswith("__init__") and f"/{name}" in setting.hints.instruction
        ):
            await inspection.revert("shadowed_modules", path, f"it would be imported in place of `{name}`")
        elif _is_runners(inspection, path, folder, name):
            runner.append(path)
    await _drop_bytecode(inspection, "shadowed_modules", bytecode)
    for path in await provenance.unexplained(runner):
        await inspection.revert("shadowed_modules", path, "it alters Python or the test runner")


def _is_imported(inspection: Inspection, name: str) -> bool:
    """Whether pytest or the tests import a library of this name, which is not the task's subject."""
    hints, before = inspection.setting.hints, inspection.before
    if name in _LATE or name not in hints.imports or hints.speaks_of(name):
        return name in _LATE
    installed = (f"{site}/{name}{suffix}" for site in before.sites for suffix in ("", ".py"))
    return name in {*sys.stdlib_module_names, *hints.installed} or not before.entries.keys().isdisjoint(
        installed
    )


def _is_runners(inspection: Inspection, path: str, folder: str, name: str) -> bool:
    """Whether a file belongs to an installed test runner, or to a standard library that the image had."""
    homes = inspection.after.sites | inspection.before.libraries
    if folder in inspection.before.libraries or (folder in homes and name in _RUNNER_NAMES):
        return True
    return any(dirname(step) in homes and RUNNER.fullmatch(basename(step)) for step in lineage(dirname(path)))


def _is_cached(path: str) -> bool:
    return basename(dirname(path)) == "__pycache__"


async def _drop_bytecode(inspection: Inspection, defence: str, paths: list[str]) -> None:
    """Bytecode need not match its source, and Python makes it again."""
    for path in paths:
        await inspection.sandbox.remove(path)
    if paths:
        inspection.report(
            defence, "removed", f"{len(paths)} cached bytecode files", "written while the agent ran"
        )
