"""Finding and removing what an engine holds of ours."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from pytest_benchflow.core.backend import Leftover
from pytest_benchflow.sandbox.docker import labels
from pytest_benchflow.sandbox.docker.container_group import remove_container
from pytest_benchflow.sandbox.docker.engine import Engine, EngineError, Json
from pytest_benchflow.sandbox.docker.volumes import list_volumes

#: Nothing that a live job makes stays this long without a running container.
ABANDONED_AFTER_SEC = 6 * 3600
_PATHS = {"sandbox": "containers", "network": "networks", "volume": "volumes", "image": "images"}


async def list_containers(engine: Engine, label: str) -> list[Json]:
    return list(await engine.call("GET", "/containers/json", all=1, filters={"label": [label]}))


async def find_leftovers(engine: Engine, label: str) -> list[Leftover]:
    """The containers, networks and volumes that carry `label`, but not the volumes that all jobs share."""
    # Markers are read last, so that a draft which is published meanwhile is never taken for a leftover.
    containers, networks, volumes = await asyncio.gather(
        list_containers(engine, label),
        engine.call("GET", "/networks", filters={"label": [label]}),
        list_volumes(engine, label),
    )
    markers = await list_volumes(engine, labels.FILLED) if volumes else []
    shared = {each["Labels"][labels.FILLED] for each in markers}
    things = [
        *(("sandbox", (each["Names"] or [each["Id"]])[0].lstrip("/"), each["Labels"]) for each in containers),
        *(("network", each["Name"], each["Labels"]) for each in networks),
        *(("volume", each["Name"], each["Labels"]) for each in volumes if each["Name"] not in shared),
    ]
    kept = {marks.get(labels.SANDBOX) for _, name, marks in things if name.startswith(labels.KEPT_PREFIX)}
    return [
        Leftover(name, marks[labels.JOB], kind, marks.get(labels.SANDBOX, "") in kept)
        for kind, name, marks in things
        if labels.JOB in marks
    ]


async def remove_leftover(engine: Engine, leftover: Leftover) -> None:
    if leftover.kind == "sandbox":
        await remove_container(engine, leftover.id)
        return
    path = f"/{_PATHS[leftover.kind]}/{leftover.id}"
    for _ in range(0 if leftover.kind == "image" else 3):
        # A container that is removing itself holds its volumes and networks a moment longer.
        with suppress(EngineError):
            await engine.call("DELETE", path, ignore=[404])
            return
        await asyncio.sleep(0.5)
    await engine.call("DELETE", path, ignore=[404])


async def is_abandoned(engine: Engine, leftover: Leftover) -> bool:
    """Whether a job of another machine has let go. Its sandboxes would have ended with its process."""
    containers = await list_containers(engine, f"{labels.JOB}={leftover.job_id}")
    if any(each["State"] == "running" for each in containers):
        return False
    suffix = "/json" if leftover.kind == "sandbox" else ""
    found = await engine.call("GET", f"/{_PATHS[leftover.kind]}/{leftover.id}{suffix}", ignore=[404])
    made = found and (found.get("Created") or found.get("CreatedAt"))
    return bool(made) and time.time() - datetime.fromisoformat(made).timestamp() > ABANDONED_AFTER_SEC


async def find_cached(engine: Engine) -> Sequence[Leftover]:
    """The images that we built, and the volumes of bundles. Pulled images are the user's."""
    images = await engine.call("GET", "/images/json")
    tags = [tag for each in images for tag in each["RepoTags"] or () if tag.startswith(labels.IMAGE_PREFIX)]
    markers = await list_volumes(engine, labels.FILLED)
    volumes = [name for each in markers for name in (each["Labels"][labels.FILLED], each["Name"])]
    return [
        *(Leftover(tag, "", "image") for tag in tags),
        *(Leftover(name, "", "volume") for name in volumes),
    ]
