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
_API_PATHS = {"sandbox": "containers", "network": "networks", "volume": "volumes", "image": "images"}


async def list_containers(engine: Engine, label: str) -> list[Json]:
    """The containers that carry `label`, running or not."""
    return list(await engine.call("GET", "/containers/json", all=1, filters={"label": [label]}))


async def find_leftovers(engine: Engine, label: str) -> list[Leftover]:
    """The containers, networks, volumes and saved images that carry `label`, but none that all jobs share."""
    # Markers are read last, so that a draft which is published meanwhile is never taken for a leftover.
    containers, networks, volumes, images = await asyncio.gather(
        list_containers(engine, label),
        engine.call("GET", "/networks", filters={"label": [label]}),
        list_volumes(engine, label),
        engine.call("GET", "/images/json", filters={"label": [label], "reference": [labels.SAVED_IMAGES]}),
    )
    markers = await list_volumes(engine, labels.FILLED) if volumes else []
    shared = {each["Labels"][labels.FILLED] for each in markers}
    found: list[tuple[str, str, Json]] = []
    for container in containers:
        names = container["Names"] or [container["Id"]]
        found.append(("sandbox", names[0].lstrip("/"), container["Labels"]))
    found += [("network", each["Name"], each["Labels"]) for each in networks]
    found += [("volume", each["Name"], each["Labels"]) for each in volumes if each["Name"] not in shared]
    found += [("image", tag, each["Labels"]) for each in images for tag in each["RepoTags"] or ()]
    kept = {
        its_labels.get(labels.SANDBOX) for _, name, its_labels in found if name.startswith(labels.KEPT_PREFIX)
    }
    return [
        Leftover(name, its_labels[labels.JOB], kind, kept=its_labels.get(labels.SANDBOX, "") in kept)
        for kind, name, its_labels in found
        if labels.JOB in its_labels
    ]


async def remove_leftover(engine: Engine, leftover: Leftover) -> None:
    """Remove a container, network, volume or image. One that is gone already is no error."""
    if leftover.kind == "sandbox":
        await remove_container(engine, leftover.id)
        return
    path = f"/{_API_PATHS[leftover.kind]}/{leftover.id}"
    retries = 0 if leftover.kind == "image" else 3
    for _ in range(retries):
        # A container that is removing itself holds its volumes and networks a moment longer.
        with suppress(EngineError):
            await engine.call("DELETE", path, ignore=[404])
            return
        await asyncio.sleep(0.5)
    await engine.call("DELETE", path, ignore=[404])


async def is_abandoned(engine: Engine, leftover: Leftover) -> bool:
    """Whether the leftover is old and its job has no running container.

    That is how a job of another machine is known to be dead: its sandboxes end with its process.
    """
    containers = await list_containers(engine, f"{labels.JOB}={leftover.job_id}")
    if any(each["State"] == "running" for each in containers):
        return False
    suffix = "/json" if leftover.kind in ("sandbox", "image") else ""
    found = await engine.call("GET", f"/{_API_PATHS[leftover.kind]}/{leftover.id}{suffix}", ignore=[404])
    if not found:
        return False
    created = found.get("Created") or found.get("CreatedAt")
    if not created:
        return False
    return time.time() - datetime.fromisoformat(created).timestamp() > ABANDONED_AFTER_SEC


async def find_cached(engine: Engine) -> Sequence[Leftover]:
    """The images that we built, and the volumes of bundles. Pulled images are the user's."""
    images = await engine.call("GET", "/images/json")
    cached = []
    for image in images:
        for tag in image["RepoTags"] or ():
            if tag.startswith(labels.IMAGE_PREFIX) and not tag.startswith(labels.SAVED_IMAGES):
                cached.append(Leftover(tag, "", "image"))
    for marker in await list_volumes(engine, labels.FILLED):
        cached.append(Leftover(marker["Labels"][labels.FILLED], "", "volume"))
        cached.append(Leftover(marker["Name"], "", "volume"))
    return cached
