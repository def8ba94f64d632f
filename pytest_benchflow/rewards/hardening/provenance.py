"""Which of the agent's files a package manager installed, by its records.

They keep honest installs from being suspects. A root agent can forge them, and only a separate verifier
escapes that.
"""

import base64
import csv
import hashlib
import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from posixpath import basename, dirname

from pytest_benchflow.rewards.hardening.inspection import (
    MAX_FILE_BYTES,
    NO_FILE,
    Inspection,
    digests,
    is_possible_path,
    read_in_batches,
)
from pytest_benchflow.rewards.workspace.baseline import MAX_ORIGINAL_BYTES
from pytest_benchflow.rewards.workspace.paths import lstat
from pytest_benchflow.sandbox.records import Entry

_DPKG = "/var/lib/dpkg"
#: `MD5  usr/bin/x` in a package's list, and ` /etc/x MD5` among the status file's settings files.
_DPKG_FILE = re.compile(r"^(?P<md5>[0-9a-f]{32})  (?P<path>.+)$", re.M)
_DPKG_SETTINGS = re.compile(r"^ /(?P<path>\S+) (?P<md5>[0-9a-f]{32})", re.M)
#: Where apk, rpm and pacman keep their records.
_OTHER_DATABASES = ("/lib/apk/db", "/var/lib/rpm", "/usr/lib/sysimage/rpm", "/var/lib/pacman/local")
#: Where each kind of system records its installed packages.
PACKAGE_DATABASES = (_DPKG, *_OTHER_DATABASES)


def project_of(metadata_folder: str) -> str:
    """The project that a metadata folder belongs to: `Foo_Bar-1.0.dist-info` gives `foo_bar`."""
    name_and_version = basename(metadata_folder).rpartition(".")[0]
    name = name_and_version.partition("-")[0]
    return re.sub(r"[_.]+", "_", name).lower()


@dataclass(frozen=True)
class InstalledWheel:
    """An installed Python distribution."""

    #: Its metadata folder.
    folder: str
    #: It came from a folder or a URL, not from an index, so the agent may have written it.
    direct: bool
    editable: bool
    #: The image has the same project.
    in_image: bool
    #: When its RECORD was written, which is the last thing that an installer does.
    recorded_ns: int

    @property
    def trusted(self) -> bool:
        return self.in_image or not self.direct


class Provenance:
    """A lookup of the agent's files in the records of Python's and the system's package managers.

    It reads the records only when asked, and only those that changed while the agent ran. A `quick` lookup,
    which is for whole libraries, hashes only the files whose times say that they changed after installing.
    """

    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection
        #: For each path, the hashes recorded for it, each with the distribution that recorded it.
        self._wheels: dict[str, list[tuple[str, InstalledWheel]]] | None = None
        #: For each path, the MD5 sums that dpkg recorded for it.
        self._debs: dict[str, set[str]] | None = None
        #: For the prefix of each conda environment, the files that its changed records list.
        self._conda: dict[str, set[str]] = {}
        self._other_manager_ran: bool | None = None

    async def unexplained(self, paths: Iterable[str], *, quick: bool = False) -> list[str]:
        """Those of the agent's files in `paths` that no trusted wheel or system package accounts for."""
        paths = list(paths)
        wheels = await self.wheels(paths, quick=quick)
        rest = [path for path in paths if path not in wheels or not wheels[path].trusted]
        return [path for path in rest if not await self.from_system_package(path, quick=quick)]

    async def wheels(self, paths: list[str], *, quick: bool = False) -> dict[str, InstalledWheel]:
        """The distribution that installed each file, for the files that are still as it recorded them."""
        if paths and self._wheels is None:
            self._wheels = await self._read_wheels()
        records = self._wheels or {}
        listed = [path for path in paths if path in records]
        wheels: dict[str, InstalledWheel] = {}
        if quick:
            entries = self._inspection.after.entries
            for path in listed:
                for _, wheel in records[path]:
                    if entries[path].ctime_ns <= wheel.recorded_ns:
                        wheels[path] = wheel
        to_hash = [path for path in listed if path not in wheels]
        for path, digest in (await digests(self._inspection.sandbox, to_hash)).items():
            for recorded, wheel in records[path]:
                if digest != NO_FILE and recorded in (_record_hash(digest), f"sha256={digest}"):
                    wheels[path] = wheel
        return wheels

    async def files_of(self, folder: str) -> list[str]:
        """The agent's files that are in a metadata folder, or that its RECORD lists."""
        inspection = self._inspection
        listed = recorded_files(folder, await inspection.read_text(f"{folder}/RECORD") or "")
        found = await lstat(inspection.sandbox, [folder], depth=2) | await lstat(inspection.sandbox, listed)
        return [
            path
            for path, entry in found.items()
            if not entry.is_dir and inspection.changed_by_agent(path, entry)
        ]

    async def from_system_package(self, path: str, *, quick: bool = False) -> bool:
        """Whether dpkg, apk, rpm, pacman or conda seems to have installed this file."""
        inspection = self._inspection
        entry = inspection.after.entries[path]
        # They all keep a file's time as it was packaged.
        is_old = entry.mtime_ns < inspection.work_began_ns
        if self._debs is None:
            self._debs = await self._read_debs()
        if not entry.is_file:
            return quick and is_old and bool(self._debs)
        # Where /bin is a link to /usr/bin, a package may list either.
        if recorded := self._debs.get(path) or self._debs.get(path.removeprefix("/usr")):
            if quick and is_old:
                return True
            too_large = entry.size > MAX_ORIGINAL_BYTES
            data = None if too_large else await inspection.sandbox.read_file(path, MAX_ORIGINAL_BYTES)
            return hashlib.md5(data or b"", usedforsecurity=False).hexdigest() in recorded
        if self._other_manager_ran is None:
            databases = await lstat(inspection.sandbox, _OTHER_DATABASES, depth=1)
            self._other_manager_ran = any(
                each.ctime_ns >= inspection.started_ns for each in databases.values()
            )
        return (is_old and self._other_manager_ran) or await self._in_conda(path)

    async def _in_conda(self, path: str) -> bool:
        """Whether one of conda's records lists the file.

        conda rewrites some files as it installs them, so only the name can be checked.
        """
        match = re.search("/(bin|lib)/", path)
        prefix = path[: match.start()] if match else ""
        if prefix not in self._conda:
            records = await self._read_changed([f"{prefix}/conda-meta"], (".json",))
            self._conda[prefix] = {name for text in records.values() for name in text.split('"')}
        return path[len(prefix) + 1 :] in self._conda[prefix]

    async def _read_wheels(self) -> dict[str, list[tuple[str, InstalledWheel]]]:
        """Read the RECORD of each distribution that was installed while the agent ran."""
        inspection = self._inspection
        image_projects = {project_of(path) for path in inspection.before.entries if path.endswith("-info")}
        folders = [
            folder
            for folder, entry in inspection.after.entries.items()
            if folder.endswith(".dist-info") and dirname(folder) in inspection.after.sites
            if entry.ctime_ns >= inspection.started_ns
        ]
        names = ("RECORD", "direct_url.json")
        entries = await lstat(
            inspection.sandbox, [f"{folder}/{name}" for folder in folders for name in names]
        )
        texts = await self._read(entries)
        files: dict[str, list[tuple[str, InstalledWheel]]] = {}
        for folder in folders:
            record, direct_url = (f"{folder}/{name}" for name in names)
            if record not in texts:
                continue
            wheel = InstalledWheel(
                folder=folder,
                direct=direct_url in entries,
                editable=re.search(r'"editable":\s*true', texts.get(direct_url, "")) is not None,
                in_image=project_of(folder) in image_projects,
                recorded_ns=entries[record].ctime_ns,
            )
            for path, digest in recorded_files(folder, texts[record]).items():
                files.setdefault(path, []).append((digest, wheel))
        return files

    async def _read_debs(self) -> dict[str, set[str]]:
        """Read the sums for the agent's files from those of dpkg's records that changed while it ran."""
        agent_files = self._inspection.agent_files
        records = await self._read_changed([f"{_DPKG}/info", f"{_DPKG}/status"], (".md5sums", "/status"))
        sums: dict[str, set[str]] = {}
        for record, text in records.items():
            pattern = _DPKG_SETTINGS if record.endswith("/status") else _DPKG_FILE
            for match in pattern.finditer(text):
                path = f"/{match['path']}"
                if path in agent_files or f"/usr{path}" in agent_files:
                    sums.setdefault(path, set()).add(match["md5"])
        return sums

    async def _read_changed(self, roots: list[str], endings: tuple[str, ...]) -> dict[str, str]:
        """The text of each file under `roots` that has such an ending and changed while the agent ran."""
        changed = await self._inspection.sandbox.scan(roots, since_ns=self._inspection.started_ns)
        return await self._read({path: entry for path, entry in changed.items() if path.endswith(endings)})

    async def _read(self, entries: Mapping[str, Entry]) -> dict[str, str]:
        files = {
            path: entry for path, entry in entries.items() if entry.is_file and entry.size <= MAX_FILE_BYTES
        }
        return {
            path: os.fsdecode(data)
            async for batch in read_in_batches(self._inspection.sandbox, files)
            for path, data in batch.items()
        }


def recorded_files(folder: str, record: str) -> dict[str, str]:
    """The path and hash of each file in the text of the RECORD in a metadata folder. A hash may be empty."""
    try:
        rows = [row for row in csv.reader(record.splitlines()) if len(row) > 1 and is_possible_path(row[0])]
    except csv.Error:
        return {}
    return {posixpath.normpath(posixpath.join(dirname(folder), row[0])): row[1] for row in rows}


def _record_hash(digest: str) -> str:
    """A SHA-256 in hex, rewritten as a wheel's RECORD spells it."""
    return "sha256=" + base64.urlsafe_b64encode(bytes.fromhex(digest)).decode().rstrip("=")
