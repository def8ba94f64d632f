"""A running sandbox on Daytona."""

import asyncio
import base64
import secrets
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from typing import Any, cast

from daytona import AsyncDaytonaV2Client, v2

from pytest_benchflow.core.backend import Network, Process
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.sandbox.cloud.retry import PATIENCE_SEC, call_with_retries
from pytest_benchflow.sandbox.cloud.sandbox import CAPTURE_SEC, ENGINE_START_SEC, CloudSandbox, PumpedOutput
from pytest_benchflow.sandbox.cloud.settings import split_hosts
from pytest_benchflow.sandbox.daytona.client import (
    pause_if_refused,
    pause_if_transient,
    translate_errors,
    wait_for_image,
)
from pytest_benchflow.sandbox.docker.engine import KILLED_EXIT_CODE

#: A connection that died on the way looks like a quiet one, so a quiet one is opened again.
QUIET_SEC = 45
WRITE_BYTES = 512 << 10


def network_policy(network: Network) -> v2.NetworkPolicyInput:
    """A network as Daytona's firewall takes it."""
    names, ranges = split_hosts(network)
    policy: v2.NetworkPolicyInput = {"block_all": network.mode != "public"}
    if names:
        policy["allow_domains"] = names
    if ranges:
        policy["allow_cidrs"] = ranges
    return policy


class DaytonaProcess(PumpedOutput):
    """A process in a Daytona sandbox, whose output is read from its log, resuming after a cut."""

    def __init__(self, handle: v2.AsyncProcessHandle) -> None:
        super().__init__()
        self._handle = handle
        self._cursor: str | None = None
        self._pump(self._follow())

    async def write(self, data: bytes) -> None:
        """Send input to the process.

        A write has no offset, so one whose answer was lost cannot be sent again: it might count twice.
        """
        with translate_errors("pass on input"):
            for start in range(0, len(data), WRITE_BYTES):
                await call_with_retries(
                    partial(self._handle.write_stdin, data[start : start + WRITE_BYTES]), pause_if_refused
                )

    async def close_stdin(self) -> None:
        with translate_errors("pass on input"), suppress(v2.StdinClosedError, v2.ProcessTerminalError):
            await call_with_retries(self._handle.close_stdin, pause_if_transient)

    async def wait(self) -> int:
        with translate_errors("wait for a process"):
            code = (await call_with_retries(self._handle.wait, pause_if_transient)).exit_code
        return KILLED_EXIT_CODE if code is None else code

    async def _follow(self) -> None:
        with translate_errors("pass on output"):
            while not await call_with_retries(self._read_log, pause_if_transient, 2 * PATIENCE_SEC):
                pass

    async def _read_log(self) -> bool:
        """Queue the output that comes after the cursor. Returns whether the output has ended."""
        start = self._cursor
        try:
            async with aclosing(
                cast(Any, self._handle.stream_logs(cursor=start, encoding="base64"))
            ) as events:
                while True:
                    async with asyncio.timeout(QUIET_SEC):
                        event = await anext(events)
                    if event.type == "eof":
                        return True
                    if event.type == "warning":
                        raise SandboxError("Daytona dropped some of its output. Try again.")
                    if event.type == "log" and event.frame.channel in ("stdout", "stderr"):
                        number = 1 if event.frame.channel == "stdout" else 2
                        await self._chunks.put((number, base64.b64decode(event.frame.data)))
                    self._cursor = event.cursor
        except TimeoutError:
            return False
        except v2.DaytonaError as error:
            # A stream that made progress returns, so that the time allowed for retries starts again.
            if self._cursor == start or pause_if_transient(error) is None:
                raise
            return False


class DaytonaSandbox(CloudSandbox):
    """A running sandbox on Daytona. It holds its loop's client open through `connection`."""

    def __init__(
        self,
        remote: v2.AsyncSandbox,
        labels: dict[str, str],
        delete: Callable[[str], Awaitable[None]],
        client: AsyncDaytonaV2Client,
        connection: AsyncExitStack,
    ) -> None:
        super().__init__(remote.id, labels, delete)
        self._remote = remote
        self._client = client
        self._connection = connection

    async def spawn(self, argv: Sequence[str]) -> Process:
        service = self._remote.process
        name = f"benchflow-{secrets.token_hex(6)}"

        async def start() -> v2.AsyncProcessHandle:
            try:
                return await service.start(argv=argv, name=name, tag=name, user="root", cwd="/", stdin="open")
            except v2.NameConflictError:  # It did start, and the answer was lost.
                return service.connect((await service.list(tag=name)).items[0].id)

        with translate_errors("start a process"):
            process = DaytonaProcess(await call_with_retries(start, pause_if_transient))
        self._outputs.append(process)
        return process

    async def set_network(self, network: Network) -> None:
        async def update() -> v2.NetworkPolicyInfo:
            etag = (await self._remote.get_network_policy()).etag
            policy = network_policy(network)
            return await self._remote.update_network_policy(network_policy=policy, if_match=etag)

        with translate_errors("change the network policy"):
            state = await call_with_retries(update, pause_if_transient)
            # The next phase must not start under the last one's policy.
            for _ in range(2 * PATIENCE_SEC):
                if (state.applied_revision or 0) >= state.desired_revision:
                    return
                if state.error:
                    break
                await asyncio.sleep(0.5)
                state = await call_with_retries(self._remote.get_network_policy, pause_if_transient)
        raise SandboxError(
            f"Daytona did not apply the network policy: {state.error or 'it is still pending'}."
        )

    async def await_engine(self) -> bool:
        with translate_errors("start a Docker engine"):
            await self._remote.docker.wait_until_ready(timeout=ENGINE_START_SEC)
        return True

    async def capture(self) -> str:
        try:
            with translate_errors("capture a disk"):
                async with asyncio.timeout(CAPTURE_SEC):
                    image = await wait_for_image(
                        self._client, await call_with_retries(self._remote.capture_image, pause_if_transient)
                    )
        except TimeoutError:
            raise SandboxError(f"Daytona did not capture a disk in {CAPTURE_SEC} s.") from None
        if image.status != "ready":
            raise SandboxError(f"Daytona could not capture a disk: {image.error}.")
        return image.id

    async def _mark_kept(self, labels: dict[str, str]) -> Sequence[str]:
        with translate_errors("keep the sandbox"):
            await call_with_retries(partial(self._remote.set_labels, labels), pause_if_transient)
        return ["daytona", "ssh", self.id]

    async def _detach(self) -> None:
        await self._connection.aclose()
