"""Digests of a task's content: our own, and the two that registries publish."""

import hashlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_benchflow.core.dockerfile import read_instructions
from pytest_benchflow.core.dockerignore import IgnoreRules
from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.core.layout import JOB
from pytest_benchflow.tasks.context import find_source, sources_of
from pytest_benchflow.tasks.folder import may_link
from pytest_benchflow.tasks.ignore import IGNORE_FILE, compile_patterns, is_ignored, read_patterns

Entry = os.DirEntry[str]

_CACHES = frozenset({"__pycache__", ".pytest_cache", ".ruff_cache", ".mypy_cache", ".DS_Store"})
#: Beside the manifest, these never reach a sandbox. Deeper down, the same names may.
_BYSTANDERS = frozenset({"jobs", ".git", ".venv", ".env", ".benchflow-source.json", "README.md"})
_PARTS = frozenset({"environment", "sandbox", "tests", "verifier", "solution", "oracle", "steps", "prompts"})

_HARBOR_PARTS = frozenset(
    {
        "task.toml",
        "instruction.md",
        "README.md",
        "trajectory.json",
        "environment",
        "tests",
        "solution",
        "steps",
    }
)
_HARBOR_JUNK = "__pycache__/\n*.pyc\n.DS_Store\n*.swp\n*.swo\n*~"


def task_digest(folder: str | os.PathLike[str], context_root: Path | None = None) -> str:
    """Covers all that can change a result: names, content, execute bits, links and empty folders.

    With a `context_root`, the files that the environment's Dockerfile takes from it count too.
    """
    own = tree_digest(Path(folder), cannot_matter, shared=True)
    taken = list(_taken(Path(folder), context_root)) if context_root else []
    return f"sha256:{hashlib.sha256(ascii([own, taken]).encode()).hexdigest()}" if taken else own


def _taken(task: Path, context: Path) -> Iterator[tuple[str, str]]:
    """The name and the digest of each source of the environment's build."""
    for dockerfile in filter(Path.is_file, (task / "environment/Dockerfile", task / "sandbox/Dockerfile")):
        rules = IgnoreRules.of(context, dockerfile)
        steps = read_instructions(read_text(dockerfile, TaskError))
        for source in (source for step in steps for source in sources_of(step)):
            for name in find_source(context, source):
                if digest := _source_digest(context, name, rules):
                    yield name, digest


def _source_digest(context: Path, name: str, rules: IgnoreRules) -> str | None:
    """None for what the build cannot see. It follows a source that is a link, within the context."""
    root, path = (Path(os.path.realpath(each)) for each in (context, context / name))

    def hidden(entry: Path) -> bool:
        may_return = rules.has_exceptions and entry.is_dir()
        return entry != root and not may_return and rules.ignores(entry.relative_to(root).as_posix())

    def skip(_: str, entry: Entry) -> bool:
        changed_by_runs = entry.name in (*_CACHES, ".git") or (entry.is_dir() and _holds_jobs(Path(entry)))
        return changed_by_runs or hidden(Path(entry))

    if not path.is_relative_to(root) or hidden(path):
        return None
    if path.is_dir():
        return tree_digest(path, skip)
    return f"{path.stat().st_mode & 0o100} {_hash_file(path).hex()}" if path.is_file() else None


def tree_digest(
    folder: Path,
    skip: Callable[[str, Entry], bool] = lambda _, entry: entry.name in _CACHES,
    *,
    shared: bool = False,
) -> str:
    """With `shared`, what the folder borrows from another task through a link counts too."""
    digest = hashlib.sha256()
    for name, entry in _walk(folder, skip):
        if entry.is_symlink():
            kind, content = b"l", hashlib.sha256(os.fsencode(Path(entry).readlink())).digest()
            content += _borrowed(folder, Path(os.path.realpath(entry))) if shared else b""
        elif entry.is_file():
            kind, content = b"x" if entry.stat().st_mode & 0o100 else b"f", _hash_file(entry)
        else:
            kind, content = b"d", bytes(32)
        digest.update(os.fsencode(name) + b"\0" + kind + content)
    return f"sha256:{digest.hexdigest()}"


def harbor_digest(folder: Path) -> str:
    """The digest in Harbor's `dataset.toml` and lock files."""
    gitignore = folder / ".gitignore"
    junk = read_patterns(gitignore) if gitignore.is_file() else compile_patterns(_HARBOR_JUNK)
    entries = _walk(folder, lambda name, _: name.partition("/")[0] not in _HARBOR_PARTS)
    filtered = any(entry.name == IGNORE_FILE for _, entry in entries)
    digest = hashlib.sha256()
    for name, entry in entries:
        if (
            entry.is_file()
            and not junk.match_file(name)
            and not (filtered and is_ignored(folder, folder / name))
        ):
            digest.update(os.fsencode(name) + b"\0" + _hash_file(entry).hex().encode() + b"\n")
    return f"sha256:{digest.hexdigest()}"


def benchflow_digest(folder: Path) -> str:
    """The digest in BenchFlow's `registry.json`."""
    digest = hashlib.sha256()
    for name, entry in _walk(folder, lambda _, entry: entry.name == ".benchflow-source.json"):
        if entry.is_file(follow_symlinks=False):
            digest.update(os.fsencode(name) + b"\0" + _hash_file(entry))
    return f"sha256:{digest.hexdigest()}"


def _borrowed(task: Path, target: Path) -> bytes:
    if target.is_relative_to(os.path.realpath(task)) or not may_link(task, target):
        return b""
    return (
        tree_digest(target).encode() if target.is_dir() else _hash_file(target) if target.is_file() else b""
    )


def cannot_matter(name: str, entry: Entry) -> bool:
    if "/" in name or name in _PARTS:
        return entry.name in _CACHES
    return name in _CACHES or name in _BYSTANDERS or (entry.is_dir() and _holds_jobs(Path(entry)))


def _holds_jobs(folder: Path) -> bool:
    return (folder / JOB).exists() or any(folder.glob(f"*/{JOB}"))


def _walk(folder: Path, skip: Callable[[str, Entry], bool]) -> list[tuple[str, Entry]]:
    """Everything under `folder` by relative path, without following links."""

    def entries() -> Iterator[tuple[str, Entry]]:
        pending = [("", os.fspath(folder))]
        while pending:
            prefix, path = pending.pop()
            with os.scandir(path) as listing:
                for entry in listing:
                    if not skip(name := prefix + entry.name, entry):
                        yield name, entry
                        if entry.is_dir(follow_symlinks=False):
                            pending.append((name + "/", entry.path))

    try:
        return sorted(entries(), key=lambda pair: pair[0])
    except OSError as error:
        raise _unreadable(error) from None


def _hash_file(entry: Entry | Path) -> bytes:
    try:
        with open(entry, "rb", buffering=0) as file:  # noqa: PTH123
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise _unreadable(error) from None


def _unreadable(error: OSError) -> TaskError:
    return TaskError(
        f"{error.filename}: cannot be read ({error.strerror}). Check the path and its permissions."
    )
