"""`protect`, the task's list of files that the verifier must find as they were before the agent."""

import errno
import posixpath
import re
import stat
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from posixpath import basename, dirname, splitext

from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.core.result import Finding
from pytest_benchflow.rewards.hardening.inspection import Inspection, printable, read_in_batches
from pytest_benchflow.rewards.hardening.protected_findings import unmatched_finding
from pytest_benchflow.rewards.hardening.python import is_bytecode, module_at
from pytest_benchflow.rewards.workspace.baseline import MAX_ORIGINAL_BYTES
from pytest_benchflow.rewards.workspace.paths import path_prefixes
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, SandboxFileError

#: So much is read before the agent starts, the smallest files first. The rest must come from the image.
MAX_KEPT_BYTES = 32 * 2**20
#: The makefiles that make looks for, in its order.
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
#: A file from which one of make's built-in rules would remake the makefile `name`, in `folder`.
_MAKEFILE_SOURCE = re.compile(
    r"(?P<folder>.*?)/(?:RCS/|SCCS/)?(?:s\.)?(?P<name>GNUmakefile|[Mm]akefile)"
    r"(?:\.(?:sh|o|c|cc|C|cpp|p|f|F|m|r|s|S|mod|y|l|w|web|ym|lm))?(?:,v)?"
)
#: For another build file, those beside it that its tool would read too. Honest work may need one.
_PREFERRED = {
    "package.json": (".npmrc",),
    "setup.py": ("pyproject.toml", "setup.cfg"),
    "setup.cfg": ("pyproject.toml", "setup.py"),
    "Cargo.toml": ("build.rs",),
    "go.mod": ("go.work",),
    "package-lock.json": ("npm-shrinkwrap.json",),
    "docker-compose.yml": ("compose.yaml", "compose.yml", "docker-compose.override.yml"),
    "docker-compose.yaml": ("compose.yaml", "compose.yml", "docker-compose.yml"),
}


def absolute_patterns(patterns: Sequence[str], cwd: str) -> list[str]:
    """The patterns, with the relative ones starting from `cwd`."""
    return [posixpath.normpath(posixpath.join(cwd, pattern)) for pattern in patterns]


def protected_roots(patterns: Sequence[str]) -> list[str]:
    """The paths to scan for protected files: each pattern up to its first part with a wildcard."""
    return [re.sub(r"/[^/]*[*?[].*", "", pattern) or "/" for pattern in patterns]


def _is_protected(path: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the path, or a folder that it is in."""
    return any(fnmatchcase(prefix, pattern) for pattern in patterns for prefix in path_prefixes(path))


def _displaces_makefile(path: str, before: Collection[str], patterns: Sequence[str]) -> bool:
    """Whether make would read a new file in place of a protected makefile, or remake that from it."""
    source = None if path in before else _MAKEFILE_SOURCE.fullmatch(path)
    if source is None:
        return False
    rivals = (f"{source['folder']}/{name}" for name in _MAKEFILES[_MAKEFILES.index(source["name"]) :])
    return any(rival in before and _is_protected(rival, patterns) for rival in rivals)


@dataclass(frozen=True)
class _Version:
    """A file or link as it was at one moment: its metadata, and a file's content."""

    entry: Entry
    data: bytes = b""

    def matches(self, other: "_Version") -> bool:
        """Whether both have the same mode, link target and content."""
        return (self.entry.mode, self.entry.link, self.data) == (
            other.entry.mode,
            other.entry.link,
            other.data,
        )


class ProtectedFiles:
    """The protected files of one sandbox: their originals, and the agent's versions while those are away."""

    def __init__(self, sandbox: LiveSandbox, record: Callable[[Finding], None]) -> None:
        self._sandbox, self._record = sandbox, record
        self._originals: dict[str, _Version] = {}
        #: None where the agent had removed the file.
        self._agent_versions: dict[str, _Version | None] = {}

    @property
    def restored(self) -> Collection[str]:
        """The paths at which the agent's version is away."""
        return self._agent_versions.keys()

    async def keep_originals(self, entries: Mapping[str, Entry], patterns: Sequence[str]) -> None:
        """Read the protected files among `entries`, but for those that an earlier call read as they are.

        It also reports each pattern that matches none of them.
        """
        files = [(path, entry) for path, entry in entries.items() if _is_protected(path, patterns)]
        for pattern in patterns:
            if not any(_is_protected(path, [pattern]) for path, _ in files):
                self._record(unmatched_finding(pattern))
        earlier, self._originals = self._originals, {}
        unread, size = {}, 0
        for path, entry in sorted(files, key=lambda file: file[1].size):
            size += entry.size
            if path in earlier and earlier[path].entry == entry:
                self._originals[path] = earlier[path]
            elif entry.is_file and size <= MAX_KEPT_BYTES:
                unread[path] = entry
        async for batch in read_in_batches(self._sandbox, unread):
            self._originals |= {path: _Version(unread[path], data) for path, data in batch.items()}

    def changed(self, inspection: Inspection, patterns: Sequence[str]) -> list[str]:
        """The protected paths that the agent added, wrote to or removed, with a folder after its content.

        A new file that would take the place of a protected makefile is among them.
        """
        paths = (*inspection.agent_files, *inspection.removed_files) if patterns else ()
        before = inspection.before.entries
        changed = [
            path
            for path in paths
            if _is_protected(path, patterns) or _displaces_makefile(path, before, patterns)
        ]
        return sorted(changed, reverse=True)

    async def restore(self, inspection: Inspection, paths: Sequence[str]) -> None:
        """Make these paths what they were before the agent. One that cannot be restored becomes a suspect."""
        for path in paths:
            try:
                await self._restore(inspection, path)
            except SandboxFileError:
                await inspection.suspect(
                    "protect", path, "the task protects it, and it could not be restored"
                )
            else:
                inspection.cleared.add(path)

    async def put_back_agent_versions(self) -> None:
        """Undo `restore`."""
        while self._agent_versions:
            await self._write(*self._agent_versions.popitem())

    async def _restore(self, inspection: Inspection, path: str) -> None:
        original = await self._original(inspection, path)
        entry = inspection.after.entries.get(path)
        present = None
        if entry and not entry.is_dir:
            data = await self._sandbox.read_file(path, MAX_ORIGINAL_BYTES) if entry.is_file else None
            present = _Version(entry, data or b"")
        if present and original and present.matches(original):
            return
        self._agent_versions.setdefault(path, present)
        await self._write(path, original)
        displaces = original is None and _MAKEFILE_SOURCE.fullmatch(path)
        self._record(
            Finding(
                defence="protect",
                action="restored" if original else "set aside",
                subject=printable(path),
                detail="it would displace a protected makefile" if displaces else "the task protects it",
                severity="info" if is_bytecode(path) else "warning",
            )
        )

    async def _original(self, inspection: Inspection, path: str) -> _Version | None:
        """The file as it was before the agent, or None where there was none."""
        entry = inspection.before.entries.get(path)
        if entry is None or not entry.is_file:
            return _Version(entry) if entry and entry.link else None
        if path in self._originals:
            return self._originals[path]
        try:
            data = await inspection.originals.read(path, entry)
        except SandboxError:
            data = None
        if data is None:
            raise SandboxFileError(f"The image does not hold the earlier content of {path}.", errno.ENOENT)
        return _Version(entry, data)

    async def _write(self, path: str, version: _Version | None) -> None:
        """Replace whatever is at `path`, without following a link. None leaves nothing there."""
        await self._sandbox.remove(path)
        if version and version.entry.link is not None:
            await self._sandbox.symlink(version.entry.link, path)
        elif version and version.entry.is_file:
            entry = version.entry
            owner = f"{entry.uid}:{entry.gid}"
            await self._sandbox.write_file(path, version.data, mode=stat.S_IMODE(entry.mode), owner=owner)


async def find_preferred_files(inspection: Inspection, patterns: Sequence[str]) -> None:
    """List the agent's new files that outrank a protected one, as a package does a module."""
    before = inspection.before.entries
    for path in inspection.agent_files if patterns else ():
        if path in before or is_bytecode(path):
            continue
        folder, name = dirname(path), basename(path)
        rivals = [f"{folder}/{other}" for other, preferred in _PREFERRED.items() if name in preferred]
        if basename(folder) == ".cargo":
            rivals.append(f"{dirname(folder)}/Cargo.toml")
        if module := module_at(path):
            # Python prefers a package, and a compiled extension, to a source file.
            rivals.append("{}/{}.py".format(*module))
        if splitext(name)[1] in (".js", ".cjs", ".mjs", ".ts"):
            rivals += [splitext(path)[0] + suffix for suffix in (".js", ".cjs", ".mjs", ".ts", ".json")]
        for rival in rivals:
            if rival in before and _is_protected(rival, patterns):
                why = f"it takes precedence over the protected {basename(rival)}"
                await inspection.suspect("protect", path, why)
