"""A git repository's files, as they were where a branch began and as they are, and copies of them."""

import io
import os
import stat
import subprocess
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pytest_benchflow.core.errors import ConfigError

#: The modes that git stores.
_FILE, _PROGRAM, _LINK, _SUBMODULE = "100644", "100755", "120000", "160000"
#: In a copy, a larger file holds its id in place of its content.
_MAX_COPIED_BYTES = 2**20
_MAX_LINK_CHAIN = 40
_FILES_AT_ONCE = 200


class PathIndex:
    """Absolute paths, sorted so that those in a folder are found quickly."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._set = set(paths)
        self._sorted = sorted(self._set)

    def related_to(self, path: str) -> list[str]:
        """Those that are `path`, lie under it, or lie on the way to it."""
        folder = path.rstrip("/")
        # "0" is the character after "/".
        under = self._sorted[
            bisect_left(self._sorted, f"{folder}/") : bisect_left(self._sorted, f"{folder}0")
        ]
        return [*self._set.intersection((path, *map(str, Path(path).parents))), *under]


@dataclass(frozen=True)
class _TreeEntry:
    """A file's mode, and its id in git. One that has changed in the working folder has no id."""

    mode: str
    id: str | None = None


class GitTree:
    """One state of a repository's files, by absolute path. The files that git ignores are in no state."""

    def __init__(self, root: Path, entries: Mapping[str, _TreeEntry]) -> None:
        self._root = root
        self._entries = entries
        self._paths = PathIndex(entries)
        self._link_paths = PathIndex(path for path, entry in entries.items() if entry.mode == _LINK)

    def __contains__(self, path: object) -> bool:
        return path in self._entries

    @cached_property
    def _link_texts(self) -> dict[str, str]:
        ids = {path: entry.id for path, entry in self._entries.items() if entry.mode == _LINK}
        stored = _read_blobs(self._root, filter(None, ids.values()))
        return {path: os.fsdecode(stored[id] if id else Path(path).readlink()) for path, id in ids.items()}

    def with_link_targets(self, paths: Iterable[Path]) -> set[str]:
        """These paths, and all that the links in them or on the way to them lead to."""
        found = latest = set(map(str, paths))
        for _ in range(_MAX_LINK_CHAIN):
            targets = set()
            for path in latest:
                for link in self._link_paths.related_to(path):
                    rest = path[len(link) + 1 :] if path.startswith(f"{link}/") else ""
                    targets.add(os.path.normpath(Path(link).parent / self._link_texts[link] / rest))
            found, latest = found | targets, targets - found
        return found

    def copy(self, paths: Iterable[str], mirror: Path) -> None:
        """Write the files at and under `paths` into `mirror`, each under its whole path."""
        entries = {each: self._entries[each] for path in paths for each in self._paths.related_to(path)}
        files = {path: entry for path, entry in entries.items() if entry.mode in (_FILE, _PROGRAM)}
        ids = {path: entry.id for path, entry in files.items() if entry.id}
        # An id is that of the content as git would store it, whatever line endings or LFS did to the file.
        ids |= _ids_of(self._root, [path for path in files if path not in ids])
        stored = _read_blobs(self._root, ids.values())
        for path, entry in sorted(entries.items()):
            target = in_mirror(mirror, path)
            if not Path(os.path.realpath(target)).is_relative_to(mirror.resolve()):
                continue
            target.parent.mkdir(parents=True, exist_ok=True)
            if entry.mode == _LINK:
                text = self._link_texts[path]
                target.symlink_to(os.path.relpath(text, Path(path).parent) if text.startswith("/") else text)
            elif entry.mode == _SUBMODULE:
                target.write_text(entry.id or "changed")
            else:
                target.write_bytes(
                    stored[ids[path]] if ids[path] in stored else _small_content(path, ids[path])
                )
                target.chmod(0o755 if entry.mode == _PROGRAM else 0o644)


class BranchChanges:
    """What differs in a repository from where its branch left `ref`, committed or not."""

    def __init__(self, root: Path, ref: str) -> None:
        self._root = root
        commit = _git_text(root, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
        try:
            self._base = _git_text(root, "merge-base", commit, "HEAD").strip()
        except ConfigError:
            # A shallow clone may hold both ends and nothing between them.
            self._base = commit
        names = _git_text(root, "diff", "--name-only", "--no-renames", "-z", self._base, "--")
        names += _git_text(root, "ls-files", "--others", "--exclude-standard", "-z")
        #: The absolute paths that differ, with the untracked files that git does not ignore.
        self.paths = {str(root / name) for name in names.split("\0") if name}

    @cached_property
    def _entries_before(self) -> dict[str, _TreeEntry]:
        entries = {}
        for line in filter(None, _git_text(self._root, "ls-tree", "-r", "-z", self._base).split("\0")):
            facts, _, name = line.partition("\t")
            mode, _, id = facts.split()
            entries[f"{self._root}/{name}"] = _TreeEntry(mode, id)
        return entries

    @cached_property
    def before(self) -> GitTree:
        """The files where the branch began."""
        return GitTree(self._root, self._entries_before)

    @cached_property
    def now(self) -> GitTree:
        """The files in the working folder."""
        entries = {path: entry for path, entry in self._entries_before.items() if path not in self.paths}
        return GitTree(self._root, entries | dict(_working_entries(self.paths)))


def in_mirror(mirror: Path, path: str | Path) -> Path:
    """Where `GitTree.copy` puts an absolute path."""
    return mirror / str(path).lstrip("/")


def nearest_repository(path: Path) -> Path | None:
    """The root of the nearest git repository around a path."""
    return next((place for place in (path, *path.parents) if (place / ".git").exists()), None)


def _working_entries(paths: Collection[str]) -> Iterator[tuple[str, _TreeEntry]]:
    for path in map(Path, paths):
        if path.parent != path.parent.resolve():  # A link has taken the place of its folder.
            continue
        if path.is_symlink():
            yield str(path), _TreeEntry(_LINK)
        elif path.is_file():
            yield str(path), _TreeEntry(_PROGRAM if path.stat().st_mode & stat.S_IXUSR else _FILE)
        elif (path / ".git").exists():
            yield str(path), _TreeEntry(_SUBMODULE)


def _small_content(path: str, id: str) -> bytes:
    return Path(path).read_bytes() if Path(path).stat().st_size <= _MAX_COPIED_BYTES else id.encode()


def _ids_of(root: Path, paths: Sequence[str]) -> dict[str, str]:
    ids = []
    for start in range(0, len(paths), _FILES_AT_ONCE):
        ids += _git_text(root, "hash-object", "--", *paths[start : start + _FILES_AT_ONCE]).split()
    return dict(zip(paths, ids, strict=True))


def _read_blobs(root: Path, ids: Iterable[str]) -> dict[str, bytes]:
    """The content of those of `ids` that git has stored. For a large one, that is its id."""
    listing = _git(root, "cat-file", "--batch-check", stdin="".join(f"{id}\n" for id in set(ids)).encode())
    sizes = {
        words[0]: int(words[2]) for words in map(bytes.split, listing.splitlines()) if words[1] == b"blob"
    }
    small = [id for id, size in sizes.items() if size <= _MAX_COPIED_BYTES]
    output = io.BytesIO(_git(root, "cat-file", "--batch", stdin=b"".join(id + b"\n" for id in small)))
    contents = {id.decode(): id for id in sizes}
    for id in small:
        output.readline()
        contents[id.decode()] = output.read(sizes[id] + 1)[:-1]
    return contents


def _git_text(root: Path, *arguments: str) -> str:
    return os.fsdecode(_git(root, *arguments))


def _git(root: Path, *arguments: str, stdin: bytes = b"") -> bytes:
    """Run git in `root`, and return what it printed."""
    # Workers ask at the same moment, and must not fight over the index.
    command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
    try:
        process = subprocess.run(command, capture_output=True, input=stdin, check=False)
    except OSError as error:
        raise ConfigError(f"--bench-changed: git cannot be run ({error.strerror}). Install it.") from None
    if process.returncode:
        raise ConfigError(
            f"--bench-changed: `git {' '.join(arguments[:4])}` failed in {root} "
            f"({process.stderr.decode(errors='replace').strip()}). "
            "Check the ref's name; in a shallow clone, fetch it first."
        )
    return process.stdout
