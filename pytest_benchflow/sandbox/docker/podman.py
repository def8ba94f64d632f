"""The `podman` backend, which speaks Docker's API."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pytest_benchflow.core.backend import Image, ImageSpec, OutputSink, SandboxSpec
from pytest_benchflow.core.errors import BuildError, SandboxError, UnsupportedError
from pytest_benchflow.sandbox.docker.container import DockerSandbox
from pytest_benchflow.sandbox.docker.endpoint import EngineEndpoint, SocketServer, find_endpoint
from pytest_benchflow.sandbox.docker.provider import DockerProvider

TUN = "/dev/net/tun"


class PodmanProvider(DockerProvider):
    """The backend that makes sandboxes on Podman.

    Podman has no daemon, so each process runs its own API service, which ends with it.
    """

    name = "podman"
    _remedy = "Check that `podman info` works for you"

    def _endpoint(self) -> EngineEndpoint:
        if not shutil.which("podman"):
            raise UnsupportedError(
                "The `podman` command is not on PATH. Install it, or pass --sandbox local."
            )
        if host := self._options.host:
            return replace(find_endpoint(host, self._options), command=("podman", "--url", host))
        service = SocketServer(lambda socket: ["podman", "system", "service", "--time=0", f"unix://{socket}"])
        return EngineEndpoint("podman", ("podman",), server=service)

    async def _image_command(self) -> Sequence[str]:
        return self.engine.endpoint.command

    async def build(self, spec: ImageSpec, log: OutputSink) -> Image:
        with self._explain_missing_network():
            return await super().build(spec, log)

    async def create(self, spec: SandboxSpec, log: OutputSink) -> DockerSandbox:
        with self._explain_missing_network():
            return await super().create(spec, log)

    @contextmanager
    def _explain_missing_network(self) -> Iterator[None]:
        """Add the cause to an error from the block, if rootless Podman cannot make a network here.

        Podman's own message seldom names it.
        """
        try:
            yield
        except (BuildError, SandboxError) as error:
            local_rootless = self.engine.info.get("Rootless") and not self._options.host
            if local_rootless and not os.access(TUN, os.R_OK | os.W_OK):
                error.args = (
                    f"{error}\nWithout root, Podman can give no build or sandbox a network here, since you "
                    f"may not open {TUN}. Ask the machine's owner for that, or pass --sandbox local.",
                )
            raise
