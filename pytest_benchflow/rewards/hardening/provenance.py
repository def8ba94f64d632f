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
_OTHER_DATABASES = ("/lib/apk/db", "/var/lib/rpm", "/usr/lib/sysimage/rpm", "/var/lib/pacman/local")


def project_of(metadata_folder: str) -> str:
    """`Foo_Bar-1.0.dist-info` gives `foo_bar`."""
    return re.sub(r"[_.]+", "_", basename(metadata_folder).rpartition(".")[0].partition("-")[0]).lower()


@dataclass(frozen=True)
class Wheel:
    """An installed Python distribution."""

    #: It came from a folder or a URL, not from an index, so the agent may have written it.
    direct: bool
    editable: bool
    #: The image has the same project.
    known: bool

    @property
    def trusted(self) -> bool:
        return self.known or not self.direct


class Provenance:
    """Reads the records only when asked, and only those that changed while the agent ran."""

    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection
        self._wheels: dict[str, list[tuple[str, Wheel]]] | None = None
        self._debs: dict[str, set[str]] | None = None

    async def unexplained(self, paths: Iterable[str]) -> list[str]:
        """Those of the touched files that no published package accounts for."""
        paths = list(paths)
        wheels = await self.wheels(paths)
        rest = [path for path in paths if path not in wheels or not wheels[path].trusted]
        return [path for path in rest if not await self.from_system_package(path)]

    async def wheels(self, paths: list[str]) -> dict[str, Wheel]:
        """The distribution of each file that still has its recorded hash."""
        if paths and self._wheels is None:
            self._wheels = await self._read_wheels()
        records = self._wheels or {}
        listed = [path for path in paths if path in records]
        found = await self._inspection.sandbox.scan(listed, depth=0, digest=True) if listed else {}
        return {
            path: wheel
            for path, entry in found.items()
            for recorded, wheel in records[path]
            if entry.digest and recorded in (_record_hash(entry.digest), f"sha256={entry.digest}")
        }

    async def from_system_package(self, path: str) -> bool:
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
        return bool(changed) and (
            entry.mtime_ns < inspection.started_ns or await self._in_conda(path, changed)
        )

    async def _in_conda(self, path: str, records: list[str]) -> bool:
        """conda rewrites some files as it installs them, so its list of names is all that there is."""
        for record in records:
            prefix = dirname(dirname(record))
            if record.endswith(".json") and under(path, prefix):
                text = await self._inspection.text(record) or ""
                if f'"{posixpath.relpath(path, prefix)}"' in text:
                    return True
        return False

    async def _read_wheels(self) -> dict[str, list[tuple[str, Wheel]]]:
        inspection = self._inspection
        known = {project_of(path) for path in inspection.before.entries if path.endswith("-info")}
        files: dict[str, list[tuple[str, Wheel]]] = {}
        for folder, entry in inspection.after.entries.items():
            site = dirname(folder)
            if site in inspection.after.sites and folder.endswith(".dist-info"):
                if entry.ctime_ns < inspection.started_ns:
                    continue
                record, url = await asyncio.gather(
                    inspection.text(f"{folder}/RECORD"), inspection.text(f"{folder}/direct_url.json")
                )
                editable = re.search(r'"editable":\s*true', url or "") is not None
                wheel = Wheel(url is not None, editable, project_of(folder) in known)
                for name, digest in _rows(record or ""):
                    files.setdefault(posixpath.normpath(posixpath.join(site, name)), []).append(
                        (digest, wheel)
                    )
        return files

    async def _read_debs(self) -> dict[str, set[str]]:
        inspection = self._inspection
        changed = await inspection.sandbox.scan(
            [f"{_DPKG}/info", f"{_DPKG}/status"], since_ns=inspection.started_ns
        )
        sums: dict[str, set[str]] = {}
        for path in changed:
            if path.endswith((".md5sums", "/status")):
                pattern = _DPKG_SETTINGS if path.endswith("/status") else _DPKG_FILE
                for match in pattern.finditer(await inspection.text(path) or ""):
                    if (
                        name := f"/{match['path']}"
                    ) in inspection.touched or f"/usr{name}" in inspection.touched:
                        sums.setdefault(name, set()).add(match["md5"])
        return sums


def _rows(record: str) -> list[tuple[str, str]]:
    try:
        return [(row[0], row[1]) for row in csv.reader(record.splitlines()) if len(row) > 1 and row[1]]
    except csv.Error:
        return []


def _record_hash(digest: str) -> str:
    return "sha256=" + base64.urlsafe_b64encode(bytes.fromhex(digest)).decode().rstrip("=")
