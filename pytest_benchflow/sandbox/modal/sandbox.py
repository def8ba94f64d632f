"""A running sandbox on Modal."""

from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from functools import partial

import modal
from modal.container_process import ContainerProcess

from pytest_benchflow.core.backend import Network, Process
from pytest_benchflow.sandbox.cloud.retry import call_with_retries
from pytest_benchflow.sandbox.cloud.sandbox import CAPTURE_SEC, CloudSandbox, PumpedOutput
from pytest_benchflow.sandbox.cloud.settings import split_hosts
from pytest_benchflow.sandbox.modal.faults import pause_if_transient, translate_errors

#: Under the size of the SDK's buffer.
WRITE_BYTES = 1 << 20


def outbound_policy(network: Network) -> modal.OutboundPolicy:
    """A network as Modal's firewall takes it."""
    names, ranges = split_hosts(network)
    routes = []
    if names:
        routes.append(modal.OutboundRoute.tls(domains=names))
    if ranges:
        routes.append(modal.OutboundRoute.ip(cidrs=ranges))
    everything_else = modal.OutboundRoute.any()
    routes.append(everything_else if network.mode == "public" else everything_else.block())
    return modal.OutboundPolicy(routes=routes)


class ModalProcess(PumpedOutput):
    """A process in a Modal sandbox.

    The SDK counts the bytes both ways, and by itself resumes a cut stream and repeats a lost write.
    """

    def __init__(self, remote: "ContainerProcess[bytes]") -> None:
        super().__init__()
        self._remote = remote
        self._pump(self._follow(1, remote.stdout))
        self._pump(self._follow(2, remote.stderr))

    async def write(self, data: bytes) -> None:
        with translate_errors("pass on input"):
            for start in range(0, len(data), WRITE_BYTES):
                self._remote.stdin.write(data[start : start + WRITE_BYTES])
                await self._remote.stdin.drain.aio()

    async def close_stdin(self) -> None:
        with translate_errors("pass on input"):
            self._remote.stdin.write_eof()
            await self._remote.stdin.drain.aio()

    async def wait(self) -> int:
        with translate_errors("wait for a process"):
            return await self._remote.wait.aio()

    async def _follow(self, number: int, stream: AsyncIterable[bytes]) -> None:
        with translate_errors("pass on output"):
            async for chunk in stream:
                await self._chunks.put((number, chunk))


class ModalSandbox(CloudSandbox):
    """A running sandbox on Modal."""

    def __init__(
        self, remote: modal.Sandbox, labels: dict[str, str], delete: Callable[[str], Awaitable[None]]
    ) -> None:
        super().__init__(remote.object_id, labels, delete)
        self._remote = remote

    async def spawn(self, argv: Sequence[str]) -> Process:
        with translate_errors("start a process"):
            process = ModalProcess(await self._remote.exec.aio(*argv, text=False, workdir="/"))
        self._outputs.append(process)
        return process

    async def set_network(self, network: Network) -> None:
        with translate_errors("change the network policy"):
            await call_with_retries(
                partial(self._remote.set_outbound_policy.aio, outbound_policy(network)), pause_if_transient
            )

    async def await_engine(self) -> bool:
        return False

    async def capture(self) -> str:
        with translate_errors("capture a disk"):
            image = await call_with_retries(
                partial(self._remote.snapshot_filesystem.aio, CAPTURE_SEC), pause_if_transient
            )
        return image.object_id

    async def _mark_kept(self, labels: dict[str, str]) -> Sequence[str]:
        with translate_errors("keep the sandbox"):
            await call_with_retries(partial(self._remote.set_tags.aio, labels), pause_if_transient)
        return ["modal", "shell", self.id]

    async def _detach(self) -> None:
        await self._remote.detach.aio()  # type: ignore[no-untyped-call]
