"""The `modal` backend."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import modal
from modal.config import config

from pytest_benchflow.core.backend import Mount, OutputSink, SandboxSpec
from pytest_benchflow.core.errors import BuildError, ConfigError
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.sandbox.cloud.machine import MachineSpec
from pytest_benchflow.sandbox.cloud.provider import CloudProvider, all_but
from pytest_benchflow.sandbox.cloud.recipe import IDLE, ImageRecipe
from pytest_benchflow.sandbox.cloud.retry import persist
from pytest_benchflow.sandbox.cloud.sandbox import NAME_LABEL
from pytest_benchflow.sandbox.cloud.settings import DAY_SEC, service_env
from pytest_benchflow.sandbox.modal import images
from pytest_benchflow.sandbox.modal.faults import explained, passing
from pytest_benchflow.sandbox.modal.sandbox import ModalSandbox, outbound_policy
from pytest_benchflow.sandbox.shim.binary import shim_binary

APP = "pytest-benchflow"
_TOKEN = ("MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET")
_OTHER_CREDENTIALS = ("token_id", "access_token", "oauth_refresh_token", "oidc_token_file")


class ModalProvider(CloudProvider):
    """The SDK runs on a loop of its own, so one client serves all of ours."""

    name = "modal"
    capabilities = all_but("storage")
    _client: modal.Client
    _app: modal.App

    async def _sign_in(self) -> str:
        env = service_env("MODAL_SERVER_URL", "MODAL_ENVIRONMENT", "MODAL_PROFILE")
        missing = [name for name in _TOKEN if name not in env]
        if len(missing) == 1 or (missing and not any(map(config.get, _OTHER_CREDENTIALS))):
            raise ConfigError(
                f"{' and '.join(missing)} {'is' if len(missing) == 1 else 'are'} not set. "
                "Export the token, put it in .env, or run `modal token new`."
            )
        with explained("be reached"):
            if missing:
                client = await modal.Client.from_env.aio()
            else:
                client = await modal.Client.from_credentials.aio(*(env[name] for name in _TOKEN))
            find = partial(modal.App.lookup.aio, APP, client=client, create_if_missing=True)
            self._client, self._app = client, await persist(find, passing, 15)
        return f"{config.get('server_url')} {self._app.app_id}"

    async def _build(self, recipe: ImageRecipe, log: OutputSink) -> str:
        return await self._make(
            recipe, partial(images.task_image, recipe, await shim_binary(recipe.arch)), log
        )

    async def _add_layer(
        self, recipe: ImageRecipe, ref: str, mounts: Sequence[Mount], log: OutputSink
    ) -> str:
        return await self._make(recipe, partial(images.with_mounts, self._image(ref), mounts), log)

    async def _make(self, recipe: ImageRecipe, define: Callable[[Path], modal.Image], log: OutputSink) -> str:
        with scratch_folder() as folder, explained(f"build {recipe.origin}", BuildError):
            image = await asyncio.to_thread(define, folder)
            await persist(partial(image.build.aio, self._app), passing, math.inf)
        log(f"Built on Modal. To read the log, run: modal image logs {image.object_id}\n".encode())
        return image.object_id

    def _image(self, ref: str) -> modal.Image:
        return modal.Image.from_id(ref, self._client)

    async def _has_image(self, ref: str) -> bool:
        with explained("look up an image"), suppress(modal.exception.NotFoundError):
            await persist(partial(self._image(ref).build.aio, self._app), passing)
            return True
        return False

    async def _launch(self, spec: SandboxSpec, labels: dict[str, str], lifetime_sec: int) -> ModalSandbox:
        name = labels[NAME_LABEL]

        async def create() -> modal.Sandbox:
            try:
                return await modal.Sandbox.create.aio(
                    *IDLE,
                    app=self._app,
                    client=self._client,
                    name=name,
                    tags=dict(labels),
                    image=self._image(spec.image.ref),
                    env=dict(spec.env),
                    timeout=min(lifetime_sec, DAY_SEC),
                    region=self._options.region,
                    runtime="vm" if isinstance(spec, MachineSpec) else None,
                    **_resources(spec),
                    **_network(spec),
                )
            except modal.exception.AlreadyExistsError:  # It was made, and the answer was lost.
                return await modal.Sandbox.from_name.aio(APP, name, client=self._client)

        with explained(f"start a sandbox for {spec.name}"):
            remote = await persist(create, passing, self._options.capacity_sec)
        self._made[remote.object_id] = labels
        return ModalSandbox(remote, labels, self._discard)

    async def _search(self, labels: Mapping[str, str]) -> dict[str, Mapping[str, str]]:
        async def search() -> dict[str, Mapping[str, str]]:
            found: dict[str, Mapping[str, str]] = {}
            listing = modal.Sandbox.list.aio(app_id=self._app.app_id, tags=dict(labels), client=self._client)
            async for each in listing:
                with suppress(modal.exception.NotFoundError):
                    found[each.object_id] = self._made.get(each.object_id) or await each.get_tags.aio()
            return found

        with explained("list its sandboxes"):
            return await persist(search, passing)

    async def _delete(self, id: str) -> None:
        with explained(f"end the sandbox {id}"), suppress(modal.exception.NotFoundError):
            await persist(modal.Sandbox.from_id(id, self._client).terminate.aio, passing)


def _resources(spec: SandboxSpec) -> dict[str, Any]:
    """Each pair is what is reserved, and the limit."""
    return {
        "cpu": (spec.cpus, spec.cpus) if spec.cpus else None,
        "memory": (spec.memory_mb, spec.memory_mb) if spec.memory_mb else None,
        "gpu": [f"{kind}:{spec.gpus}" for kind in spec.gpu_types or ["any"]] if spec.gpus else None,
    }


def _network(spec: SandboxSpec) -> dict[str, Any]:
    """`block_network` is the tightest, and cannot be undone."""
    modes = {each.mode for each in (spec.network, *spec.later_networks)}
    if modes == {"no-network"} and not spec.later_networks:
        return {"block_network": True}
    return {} if modes == {"public"} else {"outbound_policy": outbound_policy(spec.network)}
