"""The `daytona` backend."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, cast

from daytona import v2

from pytest_benchflow.core.backend import Mount, OutputSink, ProviderSettings, SandboxSpec
from pytest_benchflow.core.errors import BuildError, SandboxError
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.sandbox.cloud.provider import CloudProvider, capabilities_without
from pytest_benchflow.sandbox.cloud.recipe import ImageRecipe
from pytest_benchflow.sandbox.cloud.retry import SIGN_IN_PATIENCE_SEC, call_with_retries
from pytest_benchflow.sandbox.cloud.sandbox import NAME_LABEL, OWNER_LABELS
from pytest_benchflow.sandbox.daytona.client import (
    DaytonaClients,
    pause_if_transient,
    translate_errors,
    wait_for_image,
)
from pytest_benchflow.sandbox.daytona.context import DOCKERFILE, pack_context
from pytest_benchflow.sandbox.daytona.sandbox import DaytonaSandbox, network_policy
from pytest_benchflow.sandbox.shim.binary import shim_binary

_LOG_TAIL = 4000


class DaytonaProvider(CloudProvider):
    """The backend whose sandboxes run on Daytona."""

    name = "daytona"
    capabilities = capabilities_without()

    def __init__(self, settings: ProviderSettings) -> None:
        super().__init__(settings)
        self._clients = DaytonaClients()

    async def _sign_in(self) -> str:
        account = self._clients.read_credentials()
        with translate_errors("be reached"):
            async with self._clients.open() as client:
                await call_with_retries(
                    partial(client.search, labels=OWNER_LABELS, limit=1),
                    pause_if_transient,
                    SIGN_IN_PATIENCE_SEC,
                )
        return account

    async def _build(self, recipe: ImageRecipe, log: OutputSink) -> str:
        return await self._add_layer(recipe, "", (), log)

    async def _add_layer(
        self, recipe: ImageRecipe, ref: str, mounts: Sequence[Mount], log: OutputSink
    ) -> str:
        """Build the recipe with `mounts` copied in, and return the image's id.

        `ref` is not used: a Dockerfile cannot start from one of the account's images, so the task's
        instructions are sent again.
        """
        tail = ""

        def on_logs(text: str) -> None:
            nonlocal tail
            tail = (tail + text)[-_LOG_TAIL:]
            log(text.encode())

        with scratch_folder() as folder, translate_errors(f"build {recipe.origin}", BuildError):
            archive = folder / "context.tar"
            await asyncio.to_thread(pack_context, recipe, await shim_binary(recipe.arch), mounts, archive)
            async with self._clients.open() as client:
                # An image with no name is found again by its content, and expires once it is not used.
                submit = partial(
                    client.images.build_from_context,
                    archive,
                    dockerfile=DOCKERFILE,
                    region=self._options.region,
                    cpu_arch=cast(Any, recipe.cpu_arch),
                )
                image = await call_with_retries(submit, pause_if_transient, math.inf)
                if image.status != "ready":
                    with suppress(v2.DaytonaError):
                        await client.images.follow_build_logs(image.id, on_logs=on_logs)
                image = await wait_for_image(client, image)
        if image.status != "ready":
            raise BuildError(
                f"{recipe.origin}: the build on Daytona failed ({image.error}). "
                f"Correct the step that ends this log:\n{tail}",
                retryable=bool(image.last_build and image.last_build.cause == "platform"),
            )
        return image.id

    async def _has_image(self, ref: str) -> bool:
        with translate_errors("look up an image"), suppress(v2.NotFoundError):
            async with self._clients.open() as client:
                image = await call_with_retries(partial(client.images.get, ref), pause_if_transient)
                return image.status == "ready" and not image.format_outdated
        return False

    async def _launch(self, spec: SandboxSpec, labels: dict[str, str], lifetime_sec: int) -> DaytonaSandbox:
        patience = self._options.capacity_sec
        arguments: dict[str, Any] = {
            "labels": dict(labels),
            "env": spec.env or None,
            "resources": _resources(spec),
            "network_policy": network_policy(spec.network),
            # The idle limit must be named, or the project's default would stop an agent that is thinking.
            "lifecycle_policy": {
                "timeout_seconds": lifetime_sec,
                "on_timeout": "delete",
                "idle_expiry_seconds": v2.DISABLED,
            },
            "region": self._options.region,
            "idempotency_key": labels[NAME_LABEL],
            "wait_seconds": 0,
        }
        with translate_errors(f"start a sandbox for {spec.name}"):
            async with AsyncExitStack() as stack:
                client = await stack.enter_async_context(self._clients.open())
                create = partial(client.create, spec.image.ref, **arguments)
                if spec.gpus:
                    kinds = [kind.lower() for kind in spec.gpu_types] or None
                    create = partial(
                        client.create_gpu, spec.image.ref, gpu_count=spec.gpus, gpu_type=kinds, **arguments
                    )
                try:
                    remote = await call_with_retries(create, pause_if_transient, patience)
                except v2.SandboxTerminalStateError as error:
                    self._created[error.sandbox_id] = labels
                    raise
                self._created[remote.id] = labels
                if remote.state != "started":
                    await call_with_retries(
                        partial(remote.wait, timeout=patience), pause_if_transient, patience
                    )
                if remote.state != "started":
                    raise SandboxError(f"Daytona left the sandbox for {spec.name} {remote.state}. Try again.")
                return DaytonaSandbox(remote, labels, self._discard, client, stack.pop_all())

    async def _search(self, labels: Mapping[str, str]) -> dict[str, Mapping[str, str]]:
        with translate_errors("list its sandboxes"):
            async with self._clients.open() as client:
                return {
                    each.id: each.labels or {}
                    async for each in client.search_iter(labels=labels, limit=200)
                    if each.state not in ("destroying", "destroyed")
                }

    async def _delete(self, id: str) -> None:
        with translate_errors(f"delete the sandbox {id}"), suppress(v2.NotFoundError):
            async with self._clients.open() as client:
                await call_with_retries(partial(client.delete, id), pause_if_transient)


def _resources(spec: SandboxSpec) -> v2.Resources:
    """The sandbox's limits in Daytona's terms.

    Only the maxima are limits. A core is two of the CPUs that a task counts.
    """
    cores = math.ceil(spec.cpus) / 2 if spec.cpus else None
    return v2.Resources(
        cpu=cores,
        cpu_max=cores,
        memory_mib=spec.memory_mb or None,
        memory_max_mib=spec.memory_mb or None,
        disk_mib=spec.storage_mb or None,
        disk_max_mib=spec.storage_mb or None,
    )
