"""Fetching datasets of tasks into the cache.

A dataset is named as `name@version` from a registry, as `org/repo/path@ref` from GitHub, or by any git
address.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock

from pytest_benchflow.core.cache import cache_dir
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.files import to_json, write_atomically
from pytest_benchflow.core.names import short_hash, slug
from pytest_benchflow.tasks import git
from pytest_benchflow.tasks.detect import find_manifest, find_tasks
from pytest_benchflow.tasks.digest import benchflow_digest, harbor_digest
from pytest_benchflow.tasks.registry import (
    PUBLIC_REGISTRIES,
    ListedDataset,
    ListedTask,
    is_web,
    parse_listing,
    read_registry,
)

#: Releases that their makers tag in git. These addresses serve where no public registry lists the name.
RELEASES = {
    "terminal-bench@4.0": "harbor-framework/terminal-bench/tasks@v4.0.0",
    "terminal-bench@4.1": "harbor-framework/terminal-bench/tasks@v4.1.0",
}
#: Other ways to write such a release, like `terminal-bench/terminal-bench@v4.1.0`.
_RELEASE_ALIAS = re.compile(r"(?:terminal-bench/)?(terminal-bench@)v?(4\.\d+)(?:\.0)?")
_GITHUB_PAGE = re.compile(r"https://github\.com/([\w.-]+/[\w.-]+)/tree/([^/]+)/?(.*)")
_GITHUB_NAME = re.compile(r"(\w[\w.-]*/[\w.-]+?)(?:\.git)?(?:/([^@]*))?(?:@(.*))?", re.ASCII)
_LOCAL = re.compile(r"file://|\.{0,2}/|~/")


@dataclass(frozen=True)
class Dataset:
    """A dataset whose tasks are on disk."""

    name: str
    #: The registry's version, or the commit.
    version: str
    #: What results record. Resolving it again gives the same tasks.
    label: str
    root: Path
    #: The tasks' folders, all under `root`.
    tasks: tuple[Path, ...]
    warnings: tuple[str, ...] = ()


def resolve_dataset(ref: str, registry: str | os.PathLike[str] | None = None) -> Dataset:
    """Fetch a dataset, or find it in the cache. `registry` replaces the public ones. Raises `ConfigError`."""
    ref = ref.strip()
    warnings: list[str] = []
    if registry is None and (release := _RELEASE_ALIAS.fullmatch(ref)):
        ref = release[1] + release[2]
    if re.search(r"[\x00-\x1f]", ref) or not ref:
        raise ConfigError(
            f"{ref!r:.200} is not a dataset. Give name@version, org/repo/path@ref or a git address."
        )
    if _is_registry_name(ref, registry):
        registries = [os.fspath(registry)] if registry else list(PUBLIC_REGISTRIES)
        dataset = _from_registries(ref, registries, warnings)
    else:
        dataset = _from_git(ref, warnings)
    return replace(dataset, warnings=tuple(warnings))


def _is_registry_name(ref: str, registry: str | os.PathLike[str] | None) -> bool:
    """Whether `ref` is to be looked up in a registry, and not fetched from git."""
    if "/" not in ref and ":" not in ref:
        return True
    # Harbor's names may hold a slash. One that the user's own registry lists does not mean GitHub.
    if registry and re.fullmatch(r"\w[\w.-]*/[\w.-]+@[^/:]+", ref):
        return ref in read_registry(os.fspath(registry))
    return False


def split_git_ref(ref: str) -> tuple[str, str, str]:
    """Split a reference into the repository's address, the folder in it, and the tag, branch or commit."""
    if page := _GITHUB_PAGE.fullmatch(ref):
        repository, revision, folder = page.groups()
        return f"https://github.com/{repository}.git", git.checked_path(folder), revision
    if start := git.REMOTE.match(ref) or _LOCAL.match(ref):
        rest, at, revision = ref[start.end() :].partition("@")
        # The folder comes after `//` or after `.git/`.
        repository, *path = re.split(r"//|(?<=\.git)/", rest, maxsplit=1)
        url = start[0] + repository
        if not git.REMOTE.match(url) and not url.startswith("file:"):
            url = str(Path(url).expanduser().absolute())
        return url, git.checked_path("".join(path).removeprefix("/")), revision if at else "HEAD"
    if name := _GITHUB_NAME.fullmatch(ref):
        repository, folder, revision = name.groups()
        if revision is None:
            revision = "HEAD"
        return f"https://github.com/{repository}.git", git.checked_path(folder or ""), revision
    raise ConfigError(
        f"{git.without_credentials(ref)!r:.200} is not a dataset. "
        "Give name@version, org/repo/path@ref or a git address."
    )


def _from_git(ref: str, warnings: list[str]) -> Dataset:
    url, path, revision = split_git_ref(ref)
    public_url = git.without_credentials(url)
    commit = _resolve_commit(url, revision, warnings)
    repository = slug(PurePosixPath(url.rpartition(":")[2]).name.removesuffix(".git"))
    key = f"{repository}-{short_hash(f'{public_url} {commit} {path}', 16)}"
    # The checkout is a subfolder named after the repository, which names a task that is the whole repository.
    cached = _cached_folder(key, lambda draft: git.check_out(url, commit, [path], draft / repository))
    root = cached / repository / path
    tasks = find_tasks(root, follow_links=False)
    if not tasks:
        raise ConfigError(
            f"{git.without_credentials(ref)} holds no tasks. "
            "Give a folder with task.toml or task.md files under it."
        )
    if github := re.fullmatch(r"https://github\.com/([^/]+/[^/]+?)(?:\.git)?/?", public_url):
        name = f"{github[1]}/{path}".rstrip("/")
    elif path:
        name = f"{public_url}//{path}"
    else:
        name = public_url
    return Dataset(name, commit, f"{name}@{commit}", root, tuple(tasks))


def _from_registries(ref: str, registries: list[str], warnings: list[str]) -> Dataset:
    """Fetch `name@version` from the first registry that lists it, or else from its tag in `RELEASES`."""
    name, _, version = ref.partition("@")
    suggestions: list[str] = []
    errors: list[str] = []
    for registry in registries:
        look_up = partial(_look_up, registry, ref)
        try:
            found = _ask_remote(f"{ref} in {registry}", look_up, warnings) if is_web(registry) else look_up()
        except git.UnreachableError as error:
            errors.append(str(error))
            continue
        if found["entry"]:
            listing = parse_listing(found["entry"], registry, ref)
            root, tasks = _fetch_listing(listing, ref, registry, warnings)
            return Dataset(name, version, ref, root, tasks)
        suggestions += found["others"]
    if ref in RELEASES and registries == list(PUBLIC_REGISTRIES):
        return replace(_from_git(RELEASES[ref], warnings), name=name, version=version, label=ref)
    if errors:
        raise ConfigError("\n".join(errors))
    if suggestions:
        hint = f"Did you mean {', '.join(suggestions)}?"
    else:
        hint = "Write it as name@version, or give another registry."
    raise ConfigError(f"{ref} is not in {' or '.join(map(git.without_credentials, registries))}. {hint}")


def _look_up(registry: str, ref: str) -> dict[str, Any]:
    """The registry's `entry` for `ref`, or None, and the `others` that the user may have meant."""
    from difflib import get_close_matches

    entries = read_registry(registry)
    versions = sorted(other for other in entries if other.startswith(ref.partition("@")[0] + "@"))
    return {"entry": entries.get(ref), "others": versions or get_close_matches(ref, entries)}


def _fetch_listing(
    listing: ListedDataset, ref: str, registry: str, warnings: list[str]
) -> tuple[Path, tuple[Path, ...]]:
    """Get a listed dataset's tasks onto disk. Returns their common root, and their folders."""
    if any(metric.get("type", "mean") != "mean" for metric in listing.metrics):
        warnings.append(f"{ref} declares metrics of its own, which are not computed.")
    public_registry = git.without_credentials(registry)
    git_tasks: dict[str, ListedTask] = {}
    local_folders: list[Path] = []
    commits: dict[tuple[str, str], str] = {}
    for task in listing.tasks:
        if not git.REMOTE.match(task.git_url or "") and is_web(registry):
            raise ConfigError(
                f"{public_registry}: {ref} points at this machine's files. Only a registry on disk may."
            )
        if task.git_url is None:
            local_folders.append(_local_task(task, Path(registry).expanduser()))
            continue
        url = _listed_url(task.git_url, registry)
        path = git.checked_path(task.path)
        revision = task.git_commit_id or "HEAD"
        if (url, revision) not in commits:
            commits[url, revision] = _resolve_commit(url, revision, warnings)
        commit = commits[url, revision]
        name = slug(task.name or PurePosixPath(path).name, limit=200)
        if name in git_tasks:
            raise ConfigError(f"{public_registry}: {ref} lists two tasks named {name}. Rename one.")
        git_tasks[name] = task.model_copy(update={"git_url": url, "git_commit_id": commit, "path": path})

    def is_intact(root: Path) -> bool:
        return all(_matches_digest(root / name, task) for name, task in git_tasks.items())

    folders = list(local_folders)
    if git_tasks:
        key = f"{slug(ref.replace('@', '-'))}-{short_hash(repr(git_tasks), 16)}"
        cached = _cached_folder(key, partial(_fetch_listed_tasks, git_tasks), is_intact)
        folders += [cached / name for name in git_tasks]
    return Path(os.path.commonpath([folder.parent for folder in folders])), tuple(folders)


def _listed_url(url: str, registry: str) -> str:
    """A task's git address, in which a relative path starts at the registry's folder."""
    if git.REMOTE.match(url) or url.startswith("file://"):
        return url
    return str(Path(registry).expanduser().absolute().parent / url)


def _local_task(task: ListedTask, registry: Path) -> Path:
    """The folder of a listed task that has no git address.

    Its path starts at the registry's folder, or else at the working directory, as it does in Harbor.
    """
    beside = registry.parent / task.path
    folder = (beside if beside.is_dir() else Path(task.path)).resolve()
    _verify_listed_task(folder, task)
    return folder


def _fetch_listed_tasks(tasks: dict[str, ListedTask], draft: Path) -> None:
    """Fill `draft` with a folder for each task, checking out each commit once."""
    sources: dict[tuple[str, str], dict[str, ListedTask]] = {}
    for name, task in tasks.items():
        sources.setdefault((task.git_url or "", task.git_commit_id or ""), {})[name] = task
    for (url, commit), group in sources.items():
        checkout = draft / ".checkout"
        git.check_out(url, commit, [task.path for task in group.values()], checkout)
        for name, task in group.items():
            _verify_listed_task(checkout / task.path, task)
            shutil.copytree(checkout / task.path, draft / name, symlinks=True)
        shutil.rmtree(checkout)


def _matches_digest(folder: Path, task: ListedTask) -> bool:
    """Whether the folder exists, and has the digest that the registry pins, if it pins one.

    A registry does not say whether its digests are BenchFlow's or Harbor's, so either may match.
    """
    if not folder.is_dir():
        return False
    if task.digest is None:
        return True
    wanted = "sha256:" + task.digest.lower().removeprefix("sha256:")
    if benchflow_digest(folder) == wanted:
        return True
    # Harbor's digest leaves out task.md, so it does not pin a task that has one.
    return harbor_digest(folder) == wanted and find_manifest(folder) == folder / "task.toml"


def _verify_listed_task(folder: Path, task: ListedTask) -> None:
    if find_manifest(folder) is None:
        raise ConfigError(f"The registry lists {task.path!r}, which holds no task. Correct the registry.")
    if not _matches_digest(folder, task):
        raise ConfigError(
            f"The task {task.name or task.path} is not what the registry pins, {task.digest}. "
            f"Its digests are {benchflow_digest(folder)} (BenchFlow's) and {harbor_digest(folder)} "
            "(Harbor's). Tell the registry's owner."
        )


def _resolve_commit(url: str, revision: str, warnings: list[str]) -> str:
    if git.COMMIT.fullmatch(revision):
        return revision
    return str(_ask_remote(f"{revision} of {url}", partial(git.find_commit, url, revision), warnings))


def _ask_remote(question: str, ask: Callable[[], Any], warnings: list[str]) -> Any:
    """Call `ask`, which queries a remote, and store its answer under `question`.

    The workers of one xdist run share one answer. If the remote cannot be reached, the last answer is used,
    with a warning.
    """
    file = cache_dir("datasets", ".answers") / f"{short_hash(question, 24)}.json"
    run_id = os.environ.get("PYTEST_XDIST_TESTRUNUID")
    with _lock(file.stem):
        try:
            stored = json.loads(file.read_bytes())
        except (OSError, ValueError):
            stored = None
        if stored and run_id and stored["run"] == run_id:
            return stored["answer"]
        try:
            answer = ask()
        except git.UnreachableError as error:
            if not stored:
                raise
            warnings.append(f"Using the cached answer for {git.without_credentials(question)}. {error}")
            answer = stored["answer"]
        write_atomically(file, to_json({"run": run_id, "answer": answer}))
        return answer


def _cached_folder(
    key: str, fill: Callable[[Path], None], is_intact: Callable[[Path], bool] = lambda _: True
) -> Path:
    """The cache's folder for `key`, which `fill` makes if it is missing or no longer intact.

    The folder appears whole or not at all.
    """
    folder = cache_dir("datasets") / key
    if folder.is_dir() and is_intact(folder):
        return folder
    with _lock(key):
        if folder.is_dir() and is_intact(folder):
            return folder
        # Each try gets a new draft, since the git of a process that was killed may still write to its own.
        drafts = cache_dir("datasets", ".drafts", key)
        try:
            draft = Path(tempfile.mkdtemp(dir=drafts), "new")
            draft.mkdir()
            fill(draft)
            if folder.exists():
                folder.rename(draft.with_name("old"))
            draft.rename(folder)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)
    return folder


def _lock(name: str) -> FileLock:
    return FileLock(cache_dir("locks") / f"dataset-{name}.lock")
