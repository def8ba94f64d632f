"""Optional protocols by which a backend's sandbox takes part in running the shim."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from pytest_benchflow.core.backend import Process, Sandbox
from pytest_benchflow.sandbox.shim.channel import Channel

#: The Linux capabilities that a sibling needs beyond those of its sandbox. Of these its commands keep only
#: LEASE, which marks them as a private view's.
SIBLING_CAPABILITIES = ("SYS_ADMIN", "SYS_PTRACE", "SYS_CHROOT", "SETPCAP", "LEASE")


@runtime_checkable
class RunsShim(Protocol):
    """A sandbox that starts the shim itself, so that `LiveSandbox` need not upload it."""

    async def shim(self) -> Process:
        """Return the process `SHIM serve`, running as root. This is called once.

        If it is process 1, `LiveSandbox` has it start the image's ENTRYPOINT.
        """


@runtime_checkable
class UsesChannel(Protocol):
    """A sandbox that needs the channel to its shim, such as to open a port, before the first command."""

    async def use_channel(self, channel: Channel) -> Mapping[str, str]:
        """Use the new channel, and return variables for every command.

        The image's and the task's own variables override them.
        """


@runtime_checkable
class StartsSibling(Protocol):
    """A sandbox that gives a private view by starting a second, more privileged one beside it.

    It is for backends where the sandbox's own shim may not mount.
    """

    async def sibling(self) -> Sandbox | None:
        """Start the second sandbox and return it, or return None if there can be none.

        It must be a `RunsShim` in this sandbox's process and network namespaces, with `SIBLING_CAPABILITIES`.
        """
