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
from pytest_benchflow.sandbox.cloud.provider import CloudProvider, capabilities_without
from pytest_benchflow.sandbox.cloud.recipe import IDLE_COMMAND, ImageRecipe
from pytest_benchflow.sandbox.cloud.retry import SIGN_IN_PATIENCE_SEC, call_with_retries
from pytest_benchflow.sandbox.cloud.sandbox import NAME_LABEL
from pytest_benchflow.sandbox.cloud.settings import DAY_SEC, service_env
from pytest_benchflow.sandbox.modal import images
from pytest_benchflow.sandbox.modal.faults import pause_if_transient, translate_errors
from pytest_benchflow.sandbox.modal.sandbox import ModalSandbox, outbound_policy
from pytest_benchflow.sandbox.shim.binary import shim_binary

APP = "pytest-benchflow"
_TOKEN_VARIABLES = ("MODAL_TOKEN_ID", "MODAL_TOKEN_SECRET")
_OTHER_CREDENTIALS = ("token_id", "access_token", "oauth_refresh_token", "oidc_token_file")


class ModalProvider(CloudProvider):
    """The backend whose sandboxes run on Modal.

    The SDK runs on a loop of its own, so one client serves all of ours.
    """

    name = "modal"
    capabilities = capabilities_without("storage")
    _client: modal.Client
    _app: modal.App

    async def _sign_in(self) -> str:
        env = service_env("MODAL_SERVER_URL", "MODAL_ENVIRONMENT", "MODAL_PROFILE")
        missing = [name for name in _TOKEN_VARIABLES if name not in env]
        if len(missing) == 1 or (missing and not any(map(config.get, _OTHER_CREDENTIALS))):
            raise ConfigError(
                f"{' and '.join(missing)} {'is' if len(missing) == 1 else 'are'} not set. "
                "Export the token, put it in .env, or run `modal token new`."
            )
        with translate_errors("be reached"):
            if missing:
                client = await modal.Client.from_env.aio()
            else:
                client = await modal.Client.from_credentials.aio(*(env[name] for name in _TOKEN_VARIABLES))
            find = partial(modal.App.lookup.aio, APP, client=client, create_if_missing=True)
            self._app = await call_with_retries(find, pause_if_transient, SIGN_IN_PATIENCE_SEC)
            self._client = client
        return f"{config.get('server_url')} {self._app.app_id}"

    async def _build(self, recipe: ImageRecipe, log: OutputSink) -> str:
        return await self._build_image(
            recipe, partial(images.task_image, recipe, await shim_binary(recipe.arch)), log
        )

    async def _add_layer(
        self, recipe: ImageRecipe, ref: str, mounts: Sequence[Mount], log: OutputSink
    ) -> str:
        return await self._build_image(recipe, partial(images.with_mounts, self._image(ref), mounts), log)

    async def _build_image(
        self, recipe: ImageRecipe, define: Callable[[Path], modal.Image], log: OutputSink
    ) -> str:
        """Build the image that `define` describes, given a scratch folder, and return its id."""
        with scratch_folder() as folder, translate_errors(f"build {recipe.origin}", BuildError):
            image = await asyncio.to_thread(define, folder)
            await call_with_retries(partial(image.build.aio, self._app), pause_if_transient, math.inf)
        log(f"Built on Modal. To read the log, run: modal image logs {image.object_id}\n".encode())
        return image.object_id

    def _image(self, ref: str) -> modal.Image:
        return modal.Image.from_id(ref, self._client)

    async def _has_image(self, ref: str) -> bool:
        with translate_errors("look up an image"), suppress(modal.exception.NotFoundError):
            await call_with_retries(partial(self._image(ref).build.aio, self._app), pause_if_transient)
            return True
        return False

    async def _launch(self, spec: SandboxSpec, labels: dict[str, str], lifetime_sec: int) -> ModalSandbox:
        name = labels[NAME_LABEL]

        async def create() -> modal.Sandbox:
            try:
                return await modal.Sandbox.create.aio(
                    *IDLE_COMMAND,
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

        with translate_errors(f"start a sandbox for {spec.name}"):
            remote = await call_with_retries(create, pause_if_transient, self._options.capacity_sec)
        self._created[remote.object_id] = labels
        return ModalSandbox(remote, labels, self._discard)

    async def _search(self, labels: Mapping[str, str]) -> dict[str, Mapping[str, str]]:
        async def search() -> dict[str, Mapping[str, str]]:
            found: dict[str, Mapping[str, str]] = {}
            listing = modal.Sandbox.list.aio(app_id=self._app.app_id, tags=dict(labels), client=self._client)
            async for each in listing:
                with suppress(modal.exception.NotFoundError):
                    found[each.object_id] = self._created.get(each.object_id) or await each.get_tags.aio()
            return found

        with translate_errors("list its sandboxes"):
            return await call_with_retries(search, pause_if_transient)

    async def _delete(self, id: str) -> None:
        with translate_errors(f"end the sandbox {id}"), suppress(modal.exception.NotFoundError):
            await call_with_retries(modal.Sandbox.from_id(id, self._client).terminate.aio, pause_if_transient)


def _resources(spec: SandboxSpec) -> dict[str, Any]:
    """The arguments that set a sandbox's resources. Each pair is what is reserved, and the limit."""
    return {
        "cpu": (spec.cpus, spec.cpus) if spec.cpus else None,
        "memory": (spec.memory_mb, spec.memory_mb) if spec.memory_mb else None,
        "gpu": [f"{kind}:{spec.gpus}" for kind in spec.gpu_types or ["any"]] if spec.gpus else None,
    }


def _network(spec: SandboxSpec) -> dict[str, Any]:
    """The arguments that set a sandbox's network. `block_network` is the tightest, and cannot be undone."""
    modes = {each.mode for each in (spec.network, *spec.later_networks)}
    if modes == {"no-network"} and not spec.later_networks:
        return {"block_network": True}
    return {} if modes == {"public"} else {"outbound_policy": outbound_policy(spec.network)}
