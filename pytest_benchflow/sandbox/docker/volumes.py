"""Host folders as volumes, so that the engine need not share a filesystem with us."""

import asyncio
import secrets
import stat
import tarfile
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from pytest_benchflow.core.backend import Mount
from pytest_benchflow.core.cache import locked
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.sandbox.docker import labels
from pytest_benchflow.sandbox.docker.engine import Engine, Json, uncancellable


def volume_mount(volume: str, target: str, *, read_only: bool = True) -> Json:
    """An entry for the `Mounts` of a container's `HostConfig`."""
    options = {"NoCopy": True}
    return {
        "Type": "volume",
        "Source": volume,
        "Target": target,
        "ReadOnly": read_only,
        "VolumeOptions": options,
    }


async def shared_volume(engine: Engine, mount: Mount, image: str, job_id: str) -> str:
    """The name of a volume that holds all of `mount`.

    A draft is filled under a name of its own, then published by making a marker volume that points at it.
    The engine lets only the first marker of a name exist, so racing machines agree, and nothing is ever
    written to a volume in use.
    """
    key = short_hash(mount.key, 24)
    marker = f"benchflow-{key}"
    if name := await _published(engine, key, marker):
        return name
    async with locked(f"volume-{short_hash(engine.endpoint.url)}-{key}"):
        if name := await _published(engine, key, marker):
            return name
        draft = f"{marker}-{secrets.token_hex(4)}"
        try:
            request = {"Name": draft, "Labels": {labels.MOUNT: key, labels.JOB: job_id}}
            await uncancellable(engine.call("POST", "/volumes/create", request))
            await fill_volume(engine, draft, mount.source, image, {labels.JOB: job_id})
        except BaseException:
            await uncancellable(_discard(engine, draft))
            raise
        request = {"Name": marker, "Labels": {labels.MOUNT: key, labels.FILLED: draft}}
        winner = str((await engine.call("POST", "/volumes/create", request))["Labels"][labels.FILLED])
        if winner != draft:
            await _discard(engine, draft)
        return winner


async def list_volumes(engine: Engine, label: str) -> list[Json]:
    """The volumes that carry `label`."""
    return (await engine.call("GET", "/volumes", filters={"label": [label]}))["Volumes"] or []


async def _published(engine: Engine, key: str, marker: str) -> str | None:
    """The volume that `marker` points at, if both exist. A marker whose volume is gone is removed."""
    found = {each["Name"]: each["Labels"] for each in await list_volumes(engine, f"{labels.MOUNT}={key}")}
    if marker not in found:
        return None
    name = str(found[marker][labels.FILLED])
    if name in found:
        return name
    await _discard(engine, marker)
    return None


async def _discard(engine: Engine, volume: str) -> None:
    with suppress(SandboxError):
        await engine.call("DELETE", f"/volumes/{volume}")


async def fill_volume(
    engine: Engine, volume: str, source: Path, image: str, container_labels: Mapping[str, str]
) -> None:
    """Copy a folder into a volume, through a container of any image that is never started."""
    name = f"benchflow-fill-{secrets.token_hex(6)}"
    target = f"{labels.MOUNTS_FOLDER}/fill"
    host_config = {"Mounts": [volume_mount(volume, target, read_only=False)], "NetworkMode": "none"}
    config = {"Image": image, "Entrypoint": ["none"], "Labels": container_labels, "HostConfig": host_config}
    try:
        await uncancellable(engine.call("POST", "/containers/create", config, name=name))
        await copy_in(engine, name, source, target, ".")
    finally:
        await uncancellable(engine.call("DELETE", f"/containers/{name}", ignore=[404], force=1, v=1))


async def copy_in(engine: Engine, container: str, source: Path, folder: str, name: str) -> None:
    """Put a file or tree at `folder/name`, owned by root and readable by all."""
    with tempfile.TemporaryFile() as file:
        try:
            await asyncio.to_thread(pack_archive, source, name, file)
        except OSError as error:
            raise SandboxError(f"{source}: cannot be copied to the engine ({error}). Check it.") from None
        await engine.call("PUT", f"/containers/{container}/archive", _chunks(file), path=folder)


def pack_archive(source: Path, name: str, file: IO[bytes]) -> None:
    """Write `source` to `file` as a tar archive under `name`, owned by root and readable by all."""

    def readable_by_all(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        entry.uid = entry.gid = 0
        entry.uname = entry.gname = ""
        entry.mode |= 0o555 if entry.mode & stat.S_IXUSR else 0o444
        entry.mtime = int(entry.mtime)
        return entry

    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.add(source.resolve(), name, filter=readable_by_all)
    file.seek(0)


async def _chunks(file: IO[bytes]) -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(file.read, 2**20):
        yield chunk
