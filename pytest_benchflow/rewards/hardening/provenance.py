"""Which of the agent's files a package manager installed, by its records.

A root agent can forge those records. That is the price of letting honest installs stand, and only a
separate verifier escapes it.
"""

import asyncio
import base64
import csv
import hashlib
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from posixpath import basename, dirname

from pytest_benchflow.rewards.hardening.inspection import Inspection, read_version
from pytest_benchflow.rewards.workspace.paths import lstat, under

_DPKG = "/var/lib/dpkg"
#: `MD5  usr/bin/x` in a package's list, and ` /etc/x MD5` among the status file's settings files.
_DPKG_FILE = re.compile(r"^(?P<md5>[0-9a-f]{32})  (?P<path>.+)$", re.M)
_DPKG_SETTINGS = re.compile(r"^ /(?P<path>\S+) (?P<md5>[0-9a-f]{32})", re.M)
#: Where apk, rpm and pacman keep their records.
_OTHER_DATABASES = ("/lib/apk/db", "/var/lib/rpm", "/usr/lib/sysimage/rpm", "/var/lib/pacman/local")


def project_of(metadata_folder: str) -> str:
    """The project that a metadata folder belongs to: `Foo_Bar-1.0.dist-info` gives `foo_bar`."""
    name_and_version = basename(metadata_folder).rpartition(".")[0]
    name = name_and_version.partition("-")[0]
    return re.sub(r"[_.]+", "_", name).lower()


@dataclass(frozen=True)
class InstalledWheel:
    """An installed Python distribution."""

    #: It came from a folder or a URL, not from an index, so the agent may have written it.
    direct: bool
    editable: bool
    #: The image has the same project.
    in_image: bool

    @property
    def trusted(self) -> bool:
        return self.in_image or not self.direct


class Provenance:
    """A lookup of the agent's files in the records of Python's and the system's package managers.

    It reads the records only when asked, and only those that changed while the agent ran.
    """

    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection
        #: For each path, the hashes recorded for it, each with the distribution that recorded it.
        self._wheels: dict[str, list[tuple[str, InstalledWheel]]] | None = None
        #: For each path, the MD5 sums that dpkg recorded for it.
        self._debs: dict[str, set[str]] | None = None

    async def unexplained(self, paths: Iterable[str]) -> list[str]:
        """Those of the agent's files in `paths` that no trusted wheel or system package accounts for."""
        paths = list(paths)
        wheels = await self.wheels(paths)
        rest = [path for path in paths if path not in wheels or not wheels[path].trusted]
        return [path for path in rest if not await self.from_system_package(path)]

    async def wheels(self, paths: list[str]) -> dict[str, InstalledWheel]:
        """The distribution that installed each file, for the files that still have their recorded hash."""
        if paths and self._wheels is None:
            self._wheels = await self._read_wheels()
        records = self._wheels or {}
        listed = [path for path in paths if path in records]
        found = await self._inspection.sandbox.scan(listed, depth=0, digest=True) if listed else {}
        wheels = {}
        for path, entry in found.items():
            for recorded, wheel in records[path]:
                if entry.digest and recorded in (_record_hash(entry.digest), f"sha256={entry.digest}"):
                    wheels[path] = wheel
        return wheels

    async def from_system_package(self, path: str) -> bool:
        """Whether dpkg, apk, rpm, pacman or conda seems to have installed this file."""
        inspection = self._inspection
        entry = inspection.after.entries[path]
        if not entry.is_file:
            return False
        if self._debs is None:
            self._debs = await self._read_debs()
        # Where /bin is a link to /usr/bin, a package may list either.
        if recorded := self._debs.get(path) or self._debs.get(path.removeprefix("/usr")):
            data = (await read_version(inspection.sandbox, path, entry)).data
            return hashlib.md5(data, usedforsecurity=False).hexdigest() in recorded
        # The other managers' records are not read, but they all keep a file's time as it was packaged.
        conda = [f"{path[: match.start()]}/conda-meta" for match in re.finditer("/(bin|lib)/", path)]
        databases = await lstat(inspection.sandbox, [*_OTHER_DATABASES, *conda], depth=1)
        changed = [name for name, found in databases.items() if found.ctime_ns >= inspection.started_ns]
        if not changed:
            return False
        return entry.mtime_ns < inspection.started_ns or await self._in_conda(path, changed)

    async def _in_conda(self, path: str, records: list[str]) -> bool:
        """Whether one of conda's records lists the file.

        conda rewrites some files as it installs them, so only the name can be checked.
        """
        for record in records:
            prefix = dirname(dirname(record))
            if record.endswith(".json") and under(path, prefix):
                text = await self._inspection.read_text(record) or ""
                if f'"{posixpath.relpath(path, prefix)}"' in text:
                    return True
        return False

    async def _read_wheels(self) -> dict[str, list[tuple[str, InstalledWheel]]]:
        """Read the RECORD of each distribution that was installed while the agent ran."""
        inspection = self._inspection
        image_projects = {project_of(path) for path in inspection.before.entries if path.endswith("-info")}
        files: dict[str, list[tuple[str, InstalledWheel]]] = {}
        for folder, entry in inspection.after.entries.items():
            site = dirname(folder)
            if site not in inspection.after.sites or not folder.endswith(".dist-info"):
                continue
            if entry.ctime_ns < inspection.started_ns:
                continue
            record, direct_url = await asyncio.gather(
                inspection.read_text(f"{folder}/RECORD"), inspection.read_text(f"{folder}/direct_url.json")
            )
            wheel = InstalledWheel(
                direct=direct_url is not None,
                editable=re.search(r'"editable":\s*true', direct_url or "") is not None,
                in_image=project_of(folder) in image_projects,
            )
            for name, digest in _hashed_files(record or ""):
                path = posixpath.normpath(posixpath.join(site, name))
                files.setdefault(path, []).append((digest, wheel))
        return files

    async def _read_debs(self) -> dict[str, set[str]]:
        """Read the sums for the agent's files from those of dpkg's records that changed while it ran."""
        inspection = self._inspection
        changed = await inspection.sandbox.scan(
            [f"{_DPKG}/info", f"{_DPKG}/status"], since_ns=inspection.started_ns
        )
        sums: dict[str, set[str]] = {}
        for record in changed:
            if not record.endswith((".md5sums", "/status")):
                continue
            pattern = _DPKG_SETTINGS if record.endswith("/status") else _DPKG_FILE
            for match in pattern.finditer(await inspection.read_text(record) or ""):
                path = f"/{match['path']}"
                if path in inspection.agent_files or f"/usr{path}" in inspection.agent_files:
                    sums.setdefault(path, set()).add(match["md5"])
        return sums


def _hashed_files(record: str) -> list[tuple[str, str]]:
    """The name and hash of each file that has a hash in the text of a wheel's RECORD."""
    try:
        return [(row[0], row[1]) for row in csv.reader(record.splitlines()) if len(row) > 1 and row[1]]
    except csv.Error:
        return []


def _record_hash(digest: str) -> str:
    """A SHA-256 in hex, rewritten as a wheel's RECORD spells it."""
    return "sha256=" + base64.urlsafe_b64encode(bytes.fromhex(digest)).decode().rstrip("=")
