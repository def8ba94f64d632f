"""apt, pip and uv: when each can be given a cache, how, and which of the files there are downloads.

Only downloads are kept. What a tool built, or fetched from the task's own services, may be the oracle's work.
"""

import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pytest_benchflow.rewards.downloads.store import CachedFile, read_content
from pytest_benchflow.rewards.hardening.survey import VerifierEnv
from pytest_benchflow.rewards.workspace.paths import under
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry

#: The files that decide which host a name leads to, and whether that host is trusted.
_NETWORK_SETTINGS = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs/ca-certificates.crt")
#: This sandbox, or a sidecar, whose name has no dot.
_LOCAL_HOST = r"(?:127\.[\d.]+|0\.0\.0\.0|\[?::1\]?|[a-z\d.-]+\.localhost|[A-Za-z\d-]*)(?::\d+)?"


@dataclass(frozen=True)
class VerifierTraits:
    """What is known of a run of the verifier before it starts."""

    #: As the task has it, without the variables that hardening adds.
    env: VerifierEnv
    is_root: bool
    #: Whether it runs something as another user, who could not write in its cache.
    changes_user: bool
    #: Whether hardening keeps it from a uv cache that the agent made.
    has_fresh_uv_cache: bool

    def mentions(self, pattern: str) -> bool:
        """Whether a regular expression matches in its scripts, its Python files or its variables' names."""
        hints = self.env.hints
        return any(re.search(pattern, text) for text in (hints.commands, hints.python, *self.env.env))


class DownloadTool(ABC):
    """A package manager whose downloads can be kept. It gets a `folder` of its own in the sandbox."""

    name: str
    #: In a verifier's scripts, a call of it.
    call: str

    @abstractmethod
    def settings(self, env: VerifierEnv) -> Sequence[str]:
        """The files and folders that decide what it downloads."""

    @abstractmethod
    async def can_use_cache(self, sandbox: LiveSandbox, verifier: VerifierTraits) -> bool:
        """Whether it does the same for this verifier with our cache as without."""

    async def worth_copying(
        self, sandbox: LiveSandbox, files: list[CachedFile], since_ns: int
    ) -> list[CachedFile]:
        """Those of the stored files that this sandbox, in which the agent began at `since_ns`, gets."""
        return files

    @abstractmethod
    async def point_at(self, sandbox: LiveSandbox, folder: str, *, will_fill: bool) -> dict[str, str]:
        """Make it use the folder, and return the variables that the verifier needs for that."""

    @abstractmethod
    def downloads(self, folder: str, entries: Mapping[str, Entry]) -> list[str]:
        """Which of the folder's entries are downloads. Paths start below the folder, with a slash."""

    def came_from_the_task(self, files: Sequence[CachedFile]) -> bool:
        """Whether any of these stored downloads came from the sandbox itself or a sidecar. This blocks."""
        return False


class Apt(DownloadTool):
    """apt's lists and packages. The lists move into place only when the verifier runs `apt-get update`.

    That then asks the mirror what has changed, so a verifier meets the same versions as without the cache.
    """

    name = "apt"
    call = r"\bapt(?:-get)?\b"
    _LISTS = "/var/lib/apt/lists"
    _ARCHIVES = "/var/cache/apt/archives"

    def settings(self, env: VerifierEnv) -> Sequence[str]:
        return ("/etc/apt", "/usr/lib/apt/methods", "/usr/share/keyrings", *_NETWORK_SETTINGS)

    async def can_use_cache(self, sandbox: LiveSandbox, verifier: VerifierTraits) -> bool:
        own_cache = r"APT_CONFIG|/var/cache/apt|Dir::|--no-download|--download-only"
        return verifier.is_root and not verifier.mentions(own_cache)

    async def worth_copying(
        self, sandbox: LiveSandbox, files: list[CachedFile], since_ns: int
    ) -> list[CachedFile]:
        recent = await sandbox.scan([self._LISTS], depth=1, since_ns=since_ns)
        has_newer_lists = any(path.endswith("Release") for path in recent)
        return [file for file in files if not (has_newer_lists and under(file.path, "/lists"))]

    async def point_at(self, sandbox: LiveSandbox, folder: str, *, will_fill: bool) -> dict[str, str]:
        lines = [
            f'Dir::Cache::Archives "{folder}/archives/";',
            f'APT::Update::Pre-Invoke:: "mv -f {folder}/lists/*_* {self._LISTS}/ 2>/dev/null || true";',
            # Patching a list that is some days old takes longer than fetching it.
            'Acquire::PDiffs "false";',
        ]
        if will_fill:
            keep = f"mkdir -p {folder}/lists; ln -f {self._LISTS}/*_* {folder}/lists/ 2>/dev/null || true"
            lines += [
                f'APT::Update::Post-Invoke-Success:: "{keep}";',
                'Binary::apt::APT::Keep-Downloaded-Packages "true";',
            ]
        await sandbox.write_file(f"{folder}/apt.conf", "\n".join([*lines, ""]))
        await sandbox.make_dir(f"{folder}/archives/partial")
        # The verifier would have found these packages without a download, and so it still does.
        for path in await sandbox.scan([self._ARCHIVES], depth=1):
            if path.endswith(".deb"):
                await sandbox.symlink(path, f"{folder}/archives/{posixpath.basename(path)}")
        return {"APT_CONFIG": f"{folder}/apt.conf"}

    def downloads(self, folder: str, entries: Mapping[str, Entry]) -> list[str]:
        is_download = re.compile(r"/lists/[^/]+|/archives/[^/]+\.deb").fullmatch
        return [path for path, entry in entries.items() if entry.is_file and is_download(path)]

    def came_from_the_task(self, files: Sequence[CachedFile]) -> bool:
        # A list is named by its address, with `_` for each slash.
        return any(re.match(rf"/lists/{_LOCAL_HOST}_", file.path) for file in files)


class Pip(DownloadTool):
    """pip's cache of HTTP replies, without the wheels that it built."""

    name = "pip"
    call = r"(?<!\buv )\bpip[\d.]*\b"

    def settings(self, env: VerifierEnv) -> Sequence[str]:
        own = (f"{env.home}/.pip", f"{env.home}/.config/pip", env.env.get("PIP_CONFIG_FILE", "/etc/pip.conf"))
        return ("/etc/pip.conf", "/etc/xdg/pip", *own, *_NETWORK_SETTINGS)

    async def can_use_cache(self, sandbox: LiveSandbox, verifier: VerifierTraits) -> bool:
        # Its files do not say where they came from, but it caches only HTTPS and trusted hosts.
        local = rf"trusted-host|PIP_TRUSTED_HOST|https://{_LOCAL_HOST}/"
        own_cache = r"PIP_(?:NO_)?CACHE_DIR|\bpip[\d.]*\W+cache\b|\.cache/pip"
        return not verifier.changes_user and not verifier.mentions(f"{local}|{own_cache}")

    async def point_at(self, sandbox: LiveSandbox, folder: str, *, will_fill: bool) -> dict[str, str]:
        return {"PIP_CACHE_DIR": folder}

    def downloads(self, folder: str, entries: Mapping[str, Entry]) -> list[str]:
        is_download = re.compile(r"/http(?:-v\d+)?/.*(?<!\.lock)").fullmatch
        return [path for path, entry in entries.items() if entry.is_file and is_download(path)]


class Uv(DownloadTool):
    """uv's index pages, unpacked wheels and Python archives, without its environments and what it built."""

    name = "uv"
    call = r"\buvx?\b"
    _FROM_AN_ADDRESS = re.compile(r"/(?:simple|wheels)-v\d+/(?:pypi|index|url)/.*")
    #: Its name starts with the hash that uv expects, and checks as it unpacks.
    _PYTHON_ARCHIVE = re.compile(r"/python-archives/[0-9a-f]{9}-[^/]+")

    def settings(self, env: VerifierEnv) -> Sequence[str]:
        own = (f"{env.home}/.config/uv/uv.toml", env.env.get("UV_CONFIG_FILE", "/etc/uv"))
        return ("/etc/uv", *own, *_NETWORK_SETTINGS)

    async def can_use_cache(self, sandbox: LiveSandbox, verifier: VerifierTraits) -> bool:
        own_cache = (
            r"UV_(?:(?:PYTHON_)?CACHE_DIR|NO_CACHE|OFFLINE)|--offline|\buv\W+cache\b|\.cache/uv"
            r"|(?:link-mode|LINK_MODE)\W+symlink"
        )
        if verifier.changes_user or verifier.mentions(own_cache):
            return False
        if verifier.env.env.get("UV_LINK_MODE") == "symlink":  # What it installs would go with the cache.
            return False
        # A cache that it would have used may hold what cannot be downloaded.
        return verifier.has_fresh_uv_cache or not await sandbox.scan([verifier.env.uv_cache], depth=0)

    async def point_at(self, sandbox: LiveSandbox, folder: str, *, will_fill: bool) -> dict[str, str]:
        return {"UV_CACHE_DIR": folder, "UV_PYTHON_CACHE_DIR": f"{folder}/python-archives"}

    def downloads(self, folder: str, entries: Mapping[str, Entry]) -> list[str]:
        unpacked: dict[str, list[str]] = {}
        for path, entry in entries.items():
            if under(path, "/archive-v0") and not entry.is_dir:
                unpacked.setdefault("/".join(path.split("/")[:3]), []).append(path)
        found = [path for path in filter(self._PYTHON_ARCHIVE.fullmatch, entries) if entries[path].is_file]
        for path in filter(self._FROM_AN_ADDRESS.fullmatch, entries):
            entry = entries[path]
            if path.endswith((".rkyv", ".msgpack")) and entry.is_file:
                found.append(path)
            elif entry.link and (pointer := entries.get(f"{path}.http")):
                target = posixpath.normpath(posixpath.join(posixpath.dirname(folder + path), entry.link))
                wheel = unpacked.get(target.removeprefix(folder), [])
                # An installed file is a hard link to the cache's, so an edit of one changes both.
                if wheel and all(entries[each].mtime_ns <= pointer.mtime_ns for each in wheel):
                    found += [path, f"{path}.http", *wheel]
        return list(dict.fromkeys(found))

    def came_from_the_task(self, files: Sequence[CachedFile]) -> bool:
        # Each of these files ends with the address that it was fetched from, and some numbers.
        replies = (file for file in files if file.digest and self._FROM_AN_ADDRESS.fullmatch(file.path))
        for file in replies:
            _, found, address = read_content(file)[-4096:].rpartition(b"://")
            if found and re.match(rf"(?:{_LOCAL_HOST}|\w+(?::\d+)?)/".encode(), address):
                return True
        return False


TOOLS: Sequence[DownloadTool] = (Apt(), Pip(), Uv())


def tools_called_by(env: VerifierEnv) -> list[DownloadTool]:
    """The tools that a verifier's scripts name."""
    return [tool for tool in TOOLS if env.hints.scripts_match(tool.call)]
