"""`.harborignore` files, which keep parts of the tests and the solution out of the sandbox."""

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import file_error, read_text

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

IGNORE_FILE = ".harborignore"
_FILTERED_FOLDERS = ("tests", "solution", "verifier", "oracle")


def is_ignored(task: Path, path: Path) -> bool:
    """Whether the `.harborignore` files of the task in the folder `task` leave out `path`.

    Git's rules apply: a deeper file's pattern wins, and nothing comes back from an ignored folder.
    """
    if not path.is_relative_to(task):
        return False
    if path.name == IGNORE_FILE:
        return True
    parts = path.relative_to(task).parts
    # The files count only from `tests/` or `steps/NAME/tests/` down, and likewise for the other folders.
    top_depth = 3 if parts[:1] == ("steps",) else 1
    if len(parts) <= top_depth or parts[top_depth - 1] not in _FILTERED_FOLDERS:
        return False
    # The patterns found on the way down, each with the depth of the folder that holds them.
    specs: list[tuple[int, GitIgnoreSpec]] = []
    for depth in range(top_depth, len(parts)):
        if (file := task.joinpath(*parts[:depth], IGNORE_FILE)).is_file():
            specs.append((depth, read_patterns(file)))
        if not specs:
            continue
        is_folder = depth + 1 < len(parts) or path.is_dir()
        if _deepest_match_ignores(specs, parts[: depth + 1], is_folder):
            return True
    return False


def _deepest_match_ignores(
    specs: "list[tuple[int, GitIgnoreSpec]]", parts: tuple[str, ...], is_folder: bool
) -> bool:
    """Whether the deepest file that has a pattern for this path ignores it."""
    suffix = "/" if is_folder else ""
    for depth, spec in reversed(specs):
        # `include` is True for a pattern that ignores, False for a `!pattern`, and None for no match.
        ignored = spec.check_file("/".join(parts[depth:]) + suffix).include
        if ignored is not None:
            return ignored
    return False


def read_patterns(file: Path) -> "GitIgnoreSpec":
    """Read a file in the syntax of `.gitignore`. Raises `TaskError` for a bad pattern."""
    try:
        return compile_patterns(read_text(file, TaskError))
    except ValueError as error:
        raise file_error(
            TaskError, file, f"holds a bad pattern ({error}). Write it as in .gitignore."
        ) from None


@lru_cache(maxsize=64)
def compile_patterns(text: str) -> "GitIgnoreSpec":
    """Compile text in the syntax of `.gitignore`."""
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(text.split("\n"))
