"""Making a verifier's Python tests fail whatever the work is, for the experiment `failing-tests`."""

import ast
import warnings
from collections.abc import Mapping
from fnmatch import fnmatchcase
from posixpath import basename

_TEST_FILES = ("test*.py", "*_test.py")


def make_tests_fail(python_files: Mapping[str, bytes]) -> dict[str, bytes]:
    """The test files among these, with a failing assertion first in each test.

    A file that this Python cannot parse is left out, and so stays as it is.
    """
    rewritten = {}
    for name, source in python_files.items():
        if any(fnmatchcase(basename(name), pattern) for pattern in _TEST_FILES):
            try:
                rewritten[name] = _with_failing_tests(source)
            except (SyntaxError, ValueError, RecursionError):
                continue
    return {name: source for name, source in rewritten.items() if source}


def _with_failing_tests(source: bytes) -> bytes:
    """The rewritten source, or nothing for one without tests."""
    with warnings.catch_warnings(action="ignore"):  # Those about the task's own escapes.
        module = ast.parse(source)
    tests = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test")
    ]
    for test in tests:
        test.body[:0] = ast.parse("assert False, 'This test was made to fail, as an experiment.'").body
    return ast.unparse(module).encode() if tests else b""
