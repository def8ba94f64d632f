"""A sandbox of the `docker` backend, on a hosted machine that ends with it."""

import shlex
from collections.abc import Sequence

from pytest_benchflow.core.backend import Image, Network, Process, Sandbox
from pytest_benchflow.sandbox.cloud.machine import EngineMachine
from pytest_benchflow.sandbox.docker.container import DockerSandbox
from pytest_benchflow.sandbox.docker.stack import ComposeSandbox


class NestedSandbox:
    """A `docker` sandbox on a hosted machine. Stopping or keeping it stops or keeps the machine."""

    def __init__(self, inner: DockerSandbox, machine: EngineMachine) -> None:
        self.image = inner.image
        self._inner = inner
        self._machine = machine

    async def shim(self) -> Process:
        return await self._inner.shim()

    async def spawn(self, argv: Sequence[str]) -> Process:
        return await self._inner.spawn(argv)

    async def set_network(self, network: Network) -> None:
        await self._inner.set_network(network)

    async def sibling(self) -> Sandbox:
        return await self._inner.sibling()

    async def keep(self) -> Sequence[str]:
        command = [*await self._inner.keep()]
        # The words before `exec` name our socket, which the machine's own `docker` does not need.
        return await self._machine.keep(shlex.join(["docker", *command[command.index("exec") :]]))

    async def stop(self) -> None:
        try:
            await self._inner.release()
        finally:
            await self._machine.stop()


class NestedStack(NestedSandbox):
    """A `NestedSandbox` that is a compose project."""

    _inner: ComposeSandbox

    async def service(self, name: str) -> tuple[Sandbox, Image]:
        return await self._inner.service(name)

    async def lost_service(self) -> str | None:
        return await self._inner.lost_service()

    async def stop_main(self) -> None:
        await self._inner.stop_main()
