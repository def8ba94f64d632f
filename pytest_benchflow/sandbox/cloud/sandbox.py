"""A hosted sandbox, and the output of its processes."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence

from pytest_benchflow.core.backend import Network, Process
from pytest_benchflow.sandbox.cloud.recipe import SHIM

#: On every sandbox of ours. Nothing without it is ever listed or removed.
OWNER_LABELS = {"pytest-benchflow": "1"}
JOB_LABEL = "pytest-benchflow-job"
#: Made up before the sandbox is asked for, so that it can be found when the answer is lost.
NAME_LABEL = "pytest-benchflow-sandbox"
KEPT_LABEL = "pytest-benchflow-kept"
ENGINE_START_SEC = 300
CAPTURE_SEC = 1800


class PumpedOutput:
    """The base of a hosted process: it merges the service's output streams into one `read`."""

    def __init__(self) -> None:
        self._chunks: asyncio.Queue[tuple[int, bytes] | Exception | None] = asyncio.Queue(16)
        self._pumps: list[asyncio.Task[None]] = []
        self._open_streams = 0

    async def read(self) -> tuple[int, bytes] | None:
        """The next chunk of any stream, or None once all have ended. A stream's error is raised here."""
        while self._open_streams:
            item = await self._chunks.get()
            if isinstance(item, tuple):
                return item
            self._open_streams -= 1
            if item is not None:
                raise item
        return None

    async def close_streams(self) -> None:
        """Stop reading the process's output."""
        for pump in self._pumps:
            pump.cancel()
        await asyncio.gather(*self._pumps, return_exceptions=True)

    def _pump(self, follow: Coroutine[None, None, None]) -> None:
        """Run `follow` in the background. It puts a stream's chunks on the queue until the stream ends."""

        async def run() -> None:
            try:
                await follow
            except Exception as error:
                await self._chunks.put(error)
            else:
                await self._chunks.put(None)

        self._open_streams += 1
        self._pumps.append(asyncio.create_task(run()))
        self._pumps[-1].add_done_callback(lambda _: follow.close())


class CloudSandbox(ABC):
    """The base of a running sandbox on a hosted service. A subclass supplies the calls to that service."""

    #: The shim is not the first process, and must start the image's ENTRYPOINT all the same.
    leaves_entrypoint = True

    def __init__(self, id: str, labels: dict[str, str], delete: Callable[[str], Awaitable[None]]) -> None:
        self.id = id
        self._labels = labels
        self._delete = delete
        self._outputs: list[PumpedOutput] = []
        self._ended = False

    @abstractmethod
    async def spawn(self, argv: Sequence[str]) -> Process: ...

    @abstractmethod
    async def set_network(self, network: Network) -> None: ...

    @abstractmethod
    async def await_engine(self) -> bool:
        """Wait for the image's Docker engine. False where the service leaves it to us to start it."""

    @abstractmethod
    async def capture(self) -> str:
        """Make an image of the sandbox's disk, and return its id."""

    @abstractmethod
    async def _mark_kept(self, labels: dict[str, str]) -> Sequence[str]:
        """Replace the labels, and return the command that opens a shell."""

    @abstractmethod
    async def _detach(self) -> None:
        """Close our connections to it."""

    async def shim(self) -> Process:
        return await self.spawn([SHIM, "serve"])

    async def keep(self) -> Sequence[str]:
        """Label the sandbox as kept, disconnect, and return the command that opens a shell in it."""
        command = await self._mark_kept({**self._labels, KEPT_LABEL: "1"})
        self._labels[KEPT_LABEL] = "1"
        await self._close_streams()
        self._ended = True
        await self._detach()
        return command

    async def stop(self) -> None:
        if not self._ended:
            try:
                await self._close_streams()
                await self._delete(self.id)
                self._ended = True
            finally:
                await self._detach()

    async def _close_streams(self) -> None:
        while self._outputs:
            await self._outputs.pop().close_streams()
