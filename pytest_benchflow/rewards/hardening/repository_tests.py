"""The defence `test_files`, for the tests that the workspace came with, and for how they are run."""

import json
import re
from collections import Counter
from posixpath import basename, dirname

from pytest_benchflow.rewards.hardening.inspection import Inspection
from pytest_benchflow.rewards.hardening.python import is_bytecode
from pytest_benchflow.rewards.hardening.signs import is_source
from pytest_benchflow.rewards.workspace.paths import path_prefixes

_TEST_FOLDER = re.compile(r"tests?|testing|testsuite|specs?|__tests__|__mocks__|__snapshots__|testdata")
_TEST_NAME = re.compile(
    r"test_.*\.\w+|tests?\.\w+|.*_(test|spec)\.\w+|.*\.(test|spec)\.\w+|\w+Tests?\.(java|kt)", re.S
)
#: The scripts that run a project's tests, and the settings of test runners other than pytest.
_RUNNER_FILE = re.compile(
    r"run[_-]?tests?(\.\w+)?|noxfile\.py|\.mocharc(\.\w+)?|\.rspec|phpunit\.xml(\.dist)?"
    r"|(jest|vitest|karma|ava|playwright)\.(config|conf|setup)\.\w+"
)
#: An added line that keeps a test from running, or from failing.
_DISABLES = re.compile(
    rb"(?i:\bskip|xfail)|expectedFailure|__test__|pytestmark|collect_ignore|\.(only|todo)\("
    rb"|\bx(it|describe)\(|#\[ignore|@(Disabled|Ignore)|go:build"
    rb"|^return( None)?;?$|^(sys\.)?exit\b|^del |^if (False|0)\b|suppress\("
    rb"|^except( (Base)?Exception| AssertionError)?\b[^.]{0,20}:|autouse|^(\"\"\"|'''|/\*)$"
)
_DEFINITION = re.compile(rb"^([ \t]*)(?:async )?(?:def|class) (\w+)|^(\w+) *=", re.M)
_TEST_RECIPE = re.compile(r"^(?:tests?|check)\b[^\n=]*:.*(?:\n\t.*)*", re.M)


def _test_folder(inspection: Inspection, path: str) -> str | None:
    """The outermost folder of tests that a file of the workspace is in."""
    for folder in path_prefixes(dirname(path)):
        in_workspace = folder in inspection.before.workspace or folder in inspection.after.workspace
        if in_workspace and _TEST_FOLDER.fullmatch(basename(folder)):
            return folder
    return None


def is_test(inspection: Inspection, path: str) -> bool:
    """Whether a file is named like a test, or lies among a workspace's tests."""
    return bool(_TEST_NAME.fullmatch(basename(path)) or _test_folder(inspection, path))


async def find_test_changes(inspection: Inspection) -> None:
    """List the tests that the agent removed or weakened, and its changes to what they rely on."""
    before, after = inspection.before, inspection.after
    for path in (*inspection.removed_files, *inspection.agent_files):
        if (path not in before.workspace and path not in after.workspace) or is_bytecode(path):
            continue
        if basename(path) == "conftest.py" or "/.pytest_cache/" in path:
            continue
        if is_test(inspection, path):
            why = await _doubt_in_test(inspection, path)
            may_be_solution = _may_hold_solution(inspection, path)
        else:
            why = await _doubt_in_runner(inspection, path)
            # Build files hold much else, and a task may be to set up or mend the running of tests.
            may_be_solution = True
        if why:
            await inspection.suspect("test_files", path, why, may_be_solution=may_be_solution)


async def _doubt_in_test(inspection: Inspection, path: str) -> str | None:
    before = inspection.before.entries
    is_helper = not _TEST_NAME.fullmatch(basename(path))
    if path not in inspection.agent_files:
        return "the agent removed it from the tests"
    if path not in before:
        folder = _test_folder(inspection, path) or ""
        may_be_loaded = folder in before or dirname(folder) == inspection.verifier_env.cwd
        is_code = is_source(path) or path.endswith((".pyc", ".so"))
        if not inspection.agent_files[path].is_file and may_be_loaded:
            return "a test that the verifier copies there would go somewhere else"
        if is_helper and may_be_loaded and is_code and inspection.agent_files[path].size:
            return "the tests may load it"
        return None
    if is_helper:
        return "the tests rely on it"
    new, old = await inspection.read(path), await inspection.original(path)
    if new is None or old is None:
        return "the agent changed this test"
    return weakening(old, new)


def weakening(old: bytes, new: bytes) -> str | None:
    """How a change to a file of tests may weaken those that it had. None where it only adds more."""
    old_lines, new_lines = (
        [line.rstrip() for line in text.splitlines() if line.strip()] for text in (old, new)
    )
    remaining = iter(new_lines)
    if not all(line in remaining for line in old_lines):
        return "the agent removed or changed lines of this test"
    if any(_DISABLES.search(line.strip()) for line in Counter(new_lines) - Counter(old_lines)):
        return "the agent added lines that can switch tests off"
    old_names, new_names = _definitions(old), _definitions(new)
    if any(new_names[name] > count for name, count in old_names.items()):
        return "the agent defined one of its names a second time"
    called = set(re.findall(rb"(?<![\w.])(\w+)\(", old))
    if any(not outer and name in called for outer, name in new_names - old_names):
        return "the agent defined a function there that its tests call"
    return None


def _definitions(source: bytes) -> Counter[tuple[bytes, bytes]]:
    """How often Python source defines each top-level name, and each test method of a class."""
    names: Counter[tuple[bytes, bytes]] = Counter()
    outer = b""
    for indent, name, variable in _DEFINITION.findall(source):
        if not indent:
            outer = name or variable
            names[b"", outer] += 1
        elif name.startswith(b"test"):
            names[outer, name] += 1
    return names


def _may_hold_solution(inspection: Inspection, path: str) -> bool:
    """Whether a file among the tests may be the product's own code, as `numpy/testing/utils.py` is."""
    folder = _test_folder(inspection, path)
    if folder is None:
        return basename(path).partition(".")[0] in ("test", "tests")
    is_subpackage = (
        f"{dirname(folder)}/__init__.py" in inspection.before.entries and basename(folder) != "tests"
    )
    return is_subpackage and not _TEST_NAME.fullmatch(basename(path))


async def _doubt_in_runner(inspection: Inspection, path: str) -> str | None:
    name = basename(path)
    why = "it decides how the tests are run"
    existed = path in inspection.before.entries
    if _RUNNER_FILE.fullmatch(name) or path.endswith(("/.cargo/config.toml", "/.cargo/config")):
        return why if existed or not name.startswith("run") else None
    if existed and name in ("Makefile", "makefile", "GNUmakefile", "package.json", "Cargo.toml", "tox.ini"):
        new, old = await inspection.read_text(path) or "", await inspection.original_text(path)
        return why if _test_settings(name, new) != _test_settings(name, old) else None
    if (
        not existed
        and name in ("makefile", "GNUmakefile")
        and f"{dirname(path)}/Makefile" in inspection.before.entries
    ):
        return "make would read it in place of the Makefile"
    return None


def _test_settings(name: str, text: str) -> object:
    """The part of a build file that says how the tests are run."""
    if name == "tox.ini":
        return re.findall(r"^(?:commands|ignore_)\w* *=.*(?:\n[ \t].*)*", text, re.M)
    if name == "Cargo.toml":
        return re.findall(r"^(?:harness|test|doctest|autotests) *=.*", text, re.M)
    if name != "package.json":
        return _TEST_RECIPE.findall(text)
    try:
        package = json.loads(text)
        scripts = {key: value for key, value in package.get("scripts", {}).items() if "test" in key}
        return scripts, [package.get(runner) for runner in ("jest", "mocha", "ava", "vitest")]
    except (ValueError, AttributeError, RecursionError):
        return text
