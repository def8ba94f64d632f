"""The part of a hosted backend that is the same on every service: caching, labels, and leaving nothing."""

import asyncio
import functools
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import get_args

from pytest_benchflow.core.backend import (
    Capabilities,
    Feature,
    Image,
    ImageSpec,
    Leftover,
    Mount,
    OutputSink,
    ProviderSettings,
    Sandbox,
    SandboxSpec,
)
from pytest_benchflow.core.errors import BenchError, BuildError
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.sandbox.cloud.engines import Engines
from pytest_benchflow.sandbox.cloud.notes import ImageNotes, Made
from pytest_benchflow.sandbox.cloud.recipe import FACTS, ImageRecipe
from pytest_benchflow.sandbox.cloud.sandbox import JOB_LABEL, KEPT_LABEL, NAME_LABEL, OURS, CloudSandbox
from pytest_benchflow.sandbox.cloud.settings import CloudOptions
from pytest_benchflow.sandbox.context import context_hash
from pytest_benchflow.sandbox.live import start_sandbox
from pytest_benchflow.sandbox.shim.compiler import build_name
from pytest_benchflow.sandbox.sweep import BUILD_PREFIX, hold_job

#: How long a cancelled create may still take to answer, so that what it made can be removed by its id.
LAST_ANSWER_SEC = 10
#: A sandbox's time runs from the request, and the task's limits from when it is up.
START_MARGIN_SEC = 300


def all_but(*lacking: Feature) -> Capabilities:
    """Compose and denylists run on an engine inside the sandbox, which has no GPU and limits no storage."""
    beyond_an_engine = frozenset[Feature](("gpus", "storage"))
    return Capabilities(
        frozenset(get_args(Feature)) - {*lacking},
        excludes={"compose": beyond_an_engine, "denylist": beyond_an_engine},
    )


class CloudProvider(ABC):
    name: str
    capabilities: Capabilities

    def __init__(self, settings: ProviderSettings) -> None:
        self._options = CloudOptions.of(settings)
        self._account: str | None = None
        self._recipes: dict[str, ImageRecipe] = {}
        # A service's list lags behind. These hold what we know better: ids with their labels, and ids.
        self._made: dict[str, dict[str, str]] = {}
        self._gone: set[str] = set()

    @abstractmethod
    async def _sign_in(self) -> str:
        """Prove the credentials, and return a text that differs wherever the images at hand do."""

    @abstractmethod
    async def _build(self, recipe: ImageRecipe, log: OutputSink) -> str:
        """The id of a new image, which ends in the recipe's closing steps."""

    @abstractmethod
    async def _add_layer(
        self, recipe: ImageRecipe, ref: str, mounts: Sequence[Mount], log: OutputSink
    ) -> str: ...

    @abstractmethod
    async def _has_image(self, ref: str) -> bool: ...

    @abstractmethod
    async def _launch(self, spec: SandboxSpec, labels: dict[str, str], lifetime_sec: int) -> CloudSandbox:
        """A sandbox that is up. However often it asks, there is at most one with these labels."""

    @abstractmethod
    async def _search(self, labels: Mapping[str, str]) -> dict[str, Mapping[str, str]]:
        """The ids of the living sandboxes that have these labels, each with all of its labels."""

    @abstractmethod
    async def _delete(self, id: str) -> None:
        """One that is gone already is no error."""

    async def check(self) -> None:
        if self._account is None:
            self._account = short_hash(f"{await self._sign_in()} {self._options.region}", 32)

    @functools.cached_property
    def _notes(self) -> ImageNotes:
        assert self._account
        return ImageNotes(self._account, self._has_image)

    @functools.cached_property
    def _engines(self) -> Engines:
        return Engines(self, self._options, self._notes)

    async def build(self, spec: ImageSpec, log: OutputSink) -> Image:
        await self.check()
        if spec.compose:
            return await self._engines.build(spec, log)
        recipe = await asyncio.to_thread(ImageRecipe.of, spec)
        content = spec.prebuilt
        if recipe.context:
            content = await asyncio.to_thread(context_hash, recipe.context, recipe.dockerfile)

        async def make() -> Made:
            ref = await self._in_time(recipe, self._build(recipe, log))
            return Made(ref, await self._read_facts(Image(ref, recipe.arch), log))

        made = await self._notes.once((content, build_name(recipe.arch), recipe.closing("")), make)
        self._recipes[made.ref] = recipe
        return recipe.describe(made.ref, made.facts)

    async def create(self, spec: SandboxSpec, log: OutputSink) -> Sandbox:
        await self.check()
        if self._engines.holds(spec.image):
            return await self._engines.create(spec, log)
        # Neither service's firewall has a denylist.
        if any(each.mode == "denylist" for each in (spec.network, *spec.later_networks)):
            image = await self._engines.build(self._recipes[spec.image.ref].spec, log)
            return await self._engines.create(replace(spec, image=image), log)
        if spec.mounts:
            spec = replace(spec, image=replace(spec.image, ref=await self._layered(spec, log)))
        lifetime = spec.lifetime_sec + START_MARGIN_SEC if spec.lifetime_sec else self._options.lifetime_sec
        lifetime = max(lifetime, self._options.lifetime_sec) if spec.keepable else lifetime
        labels = {**OURS, JOB_LABEL: spec.job_id, NAME_LABEL: f"benchflow-{secrets.token_hex(8)}"}
        # The service needs them only for an ENTRYPOINT that it starts. The shim gives commands all of them.
        env = {name: value for name, value in spec.env.items() if name.isascii() and name.isidentifier()}
        launch = asyncio.create_task(self._launch(replace(spec, env=env), labels, math.ceil(lifetime)))
        try:
            sandbox = await asyncio.shield(launch)
        except BaseException:
            await asyncio.shield(self._abandon(launch, labels))
            raise
        log(f"Started the {self.name} sandbox {sandbox.id}.\n".encode())
        return sandbox

    async def list(self, job_id: str | None = None) -> Sequence[Leftover]:
        await self.check()
        return await self._find({**OURS, JOB_LABEL: job_id} if job_id else OURS)

    async def remove(self, leftover: Leftover) -> None:
        await self.check()
        await self._discard(leftover.id)

    async def _find(self, wanted: Mapping[str, str]) -> Sequence[Leftover]:
        found = {**await self._search(wanted), **self._made}
        return [
            Leftover(id, labels.get(JOB_LABEL, ""), kept=KEPT_LABEL in labels)
            for id, labels in found.items()
            if id not in self._gone and wanted.items() <= labels.items()
        ]

    async def _discard(self, id: str) -> None:
        await self._delete(id)
        self._made.pop(id, None)
        self._gone.add(id)

    async def _abandon(self, launch: "asyncio.Task[CloudSandbox]", labels: Mapping[str, str]) -> None:
        if not any(made is labels for made in self._made.values()):
            await asyncio.wait([launch], timeout=LAST_ANSWER_SEC)
        launch.cancel()
        (outcome,) = await asyncio.gather(launch, return_exceptions=True)
        # What fails here is left to the job's last sweep, to `clean`, and to the sandbox's lifetime.
        with suppress(BenchError):
            if isinstance(outcome, CloudSandbox):
                await outcome.stop()
            else:
                for leftover in await self._find(labels):
                    await self._discard(leftover.id)

    async def _layered(self, spec: SandboxSpec, log: OutputSink) -> str:
        ref = spec.image.ref
        recipe = self._recipes[ref]

        async def make() -> Made:
            return Made(await self._in_time(recipe, self._add_layer(recipe, ref, spec.mounts, log)))

        return (await self._notes.once((ref, [(each.key, each.target) for each in spec.mounts]), make)).ref

    async def _in_time(self, recipe: ImageRecipe, building: Awaitable[str]) -> str:
        try:
            return await asyncio.wait_for(building, recipe.spec.timeout_sec)
        except TimeoutError:
            raise BuildError(
                f"{recipe.origin}: {self.name} did not build it in {recipe.spec.timeout_sec:g} s. Raise the "
                "task's build_timeout_sec, or pass --bench-build-timeout-multiplier.",
                kind="build-timeout",
            ) from None

    async def _read_facts(self, image: Image, log: OutputSink) -> str:
        """A build belongs to no one job, so its sandbox is a job of its own, which `clean` can see die."""
        job_id = BUILD_PREFIX + secrets.token_hex(6)
        with hold_job(job_id):
            sandbox = await start_sandbox(self, SandboxSpec(job_id, image, job_id, lifetime_sec=300), log)
            try:
                return (await sandbox.read_file(FACTS) or b"").decode(errors="replace")
            finally:
                await sandbox.stop()
