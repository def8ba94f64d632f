"""`LiveSandbox`, the running sandbox that the package and users' code work with, over any backend."""

import asyncio
import copy
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import PurePosixPath

from pytest_benchflow.core.backend import (
    HasServices,
    Image,
    Keepable,
    Network,
    OutputSink,
    Sandbox,
    SandboxProvider,
    SandboxSpec,
    SwitchesNetwork,
    WatchesServices,
)
from pytest_benchflow.core.errors import SandboxError, UnsupportedError
from pytest_benchflow.sandbox import relay
from pytest_benchflow.sandbox.commands import (
    LiveProcess,
    Watch,
    confirm_kill,
    end_watch,
    list_processes,
    refusal_of,
    run_to_end,
)
from pytest_benchflow.sandbox.files import SandboxFiles
from pytest_benchflow.sandbox.records import (
    Entry,
    ExecResult,
    ProcessInfo,
    SandboxFileError,
    TooLargeError,
    User,
)
from pytest_benchflow.sandbox.shim.connection import ConnectedShim, connect
from pytest_benchflow.sandbox.shim.handover import RunsShim, StartsSibling

__all__ = [
    "Entry",
    "ExecResult",
    "LiveProcess",
    "LiveSandbox",
    "ProcessInfo",
    "SandboxFileError",
    "TooLargeError",
    "User",
    "start_sandbox",
]

#: Text for a shell, or a program and its arguments.
Command = str | Sequence[str]

#: The PATH of commands, where neither the image nor the task sets one.
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
#: How long a backend may take to remove a sandbox.
STOP_SEC = 120
#: Linux takes no longer argument.
_MAX_ARGUMENT_BYTES = 128 * 1024 - 1
#: Added to a sandbox's age, for a file system that rounds its times.
_AGE_MARGIN_SEC = 2
_SIGKILL = 9
#: Given to a view once it is closed, so that using it fails and never reaches the sandbox's own folders.
_NO_SUCH_VIEW = 2**31 - 1
_CAP_SYS_PTRACE = 1 << 19
_CAP_SYS_ADMIN = 1 << 21
_CAP_LEASE = 1 << 28
#: With SYS_PTRACE or SYS_ADMIN, a process can enter any view. LEASE is what marks a view's own processes.
_CAPABILITIES_THAT_DEFEAT_VIEWS = _CAP_SYS_PTRACE | _CAP_SYS_ADMIN | _CAP_LEASE


class LiveSandbox(SandboxFiles):
    """A running sandbox, in which you can run commands, move files and manage processes, on any backend.

    In its methods, `user=None` is the image's user, and `cwd=None` is the workdir. Variables are never passed
    in an argv, where other processes could read them.
    """

    def __init__(self, raw: Sandbox, spec: SandboxSpec, shim: ConnectedShim) -> None:
        #: The image as it really runs. A compose file, for one, may change its user or its variables.
        self.image: Image = getattr(raw, "image", spec.image)
        super().__init__(
            shim.channel, spec.workdir or self.image.workdir or "/", (mount.target for mount in spec.mounts)
        )
        #: The backend's own sandbox object.
        self.raw = raw
        self.spec = spec
        #: The `origin` of the ENTRYPOINT's processes, where we started it.
        self.entrypoint_id: int | None = None
        #: Its clock just before the ENTRYPOINT or any command started.
        self.opened_ns = 0
        self._shim = shim
        self._accounts.many_users = getattr(raw, "many_users", True)
        inherited = {
            key: value for key, value in shim.environ.items() if key not in ("HOME", "PWD", "SHLVL", "_")
        }
        self._env = {"PATH": DEFAULT_PATH, **inherited, **self.image.env, **spec.env}
        #: Why the host dropped connections that it should have relayed.
        self.relay_errors: list[OSError] = []
        self._relays: dict[int, int] = {}
        self._services: dict[str, LiveSandbox] = {}
        self._started_in_view: list[LiveProcess] = []
        self._stopping: asyncio.Task[None] | None = None

    @property
    def env(self) -> Mapping[str, str]:
        """The variables that every command starts with."""
        return self._env

    async def spawn(
        self,
        argv: Command,
        *,
        user: str | int | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
    ) -> LiveProcess:
        """Start a command, and return it while it runs.

        Text runs in a shell, as with `exec`. A command that cannot be run exits with 126 or 127, and says why
        on stderr.
        """
        return await self._start(argv, user, cwd, env)

    async def _start(
        self,
        argv: Command,
        user: str | int | None,
        cwd: str | None,
        env: Mapping[str, str] | None,
        watch: Watch | None = None,
    ) -> LiveProcess:
        account = await self.resolve_user(user)
        if isinstance(argv, str):
            shell_arguments = await self._shell_arguments(argv, account)
            words = ["sh", *shell_arguments]  # The shim replaces "sh" with bash where there is one.
        else:
            words = list(argv)
        if not words:
            raise ValueError("A command needs at least a program's name.")
        variables = {"HOME": account.home, **self._env, **(env or {})}
        wants_shell = isinstance(argv, str)
        # `start_watch` in watch.c reads these, and `execute` in jobs.c those below, in this order.
        watching = (self._view, watch.folder, round(watch.grace_sec * 1000), *watch.names) if watch else ()
        stream = self._channel.open(
            "watch" if watch else "spawn",
            *watching,
            self._view,
            account.uid,
            account.gid,
            ",".join(map(str, account.groups)),
            self._absolute(cwd or "."),
            wants_shell,
            len(words),
            *words,
            *(f"{key}={value}" for key, value in variables.items()),
        )
        process = LiveProcess(self._channel, stream)
        if self._view:
            self._started_in_view.append(process)
        return process

    async def _shell_arguments(self, text: str, account: User) -> list[str]:
        """Return the arguments that make a shell run `text`, through a file if it is too long for one."""
        script = text.encode("utf-8", "surrogateescape")
        if len(script) <= _MAX_ARGUMENT_BYTES:
            return ["-c", text]
        path = f"/tmp/.command-{secrets.token_hex(8)}"
        await self.write_file(path, f"rm -f {path}; ".encode() + script, mode=0o600, owner=account.uid)
        return [path]

    async def exec(
        self,
        command: Command,
        *,
        user: str | int | None = None,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        stdin: bytes = b"",
        timeout_sec: float | None = None,
        on_output: OutputSink | None = None,
    ) -> ExecResult:
        """Run a command until it exits, and return its exit code and output.

        Text runs in bash, or in sh where there is none. A timeout or a cancellation kills all that the
        command started. A lost sandbox raises `SandboxError`.
        """
        if refusal := refusal_of(command):
            return refusal
        process = await self.spawn(command, user=user, cwd=cwd, env=env)
        return await run_to_end(process, stdin, timeout_sec, on_output)

    async def exec_watched(
        self,
        command: str,
        watch: Watch,
        *,
        user: str | None,
        cwd: str | None,
        env: Mapping[str, str],
        timeout_sec: float,
        on_output: OutputSink,
    ) -> ExecResult:
        """Do as `exec` does, but let nothing outlive the command, and fill in `watch`. It runs verifiers."""
        process = await self._start(command, user, cwd, env, watch)
        done = await run_to_end(process, b"", timeout_sec, on_output)
        await end_watch(process, watch)
        return done

    async def resolve_user(self, user: str | int | None = None) -> User:
        """Look up a user by name or number, with an optional `:group`. Raise `ConfigError` if unknown."""
        return await self._accounts.resolve(str(self.image.user if user is None else user))

    async def add_user(self, name: str | int) -> User:
        """Add an unprivileged user with a home folder, and return it. One that exists is left as it is."""
        return await self._accounts.add(str(name))

    async def processes(self) -> list[ProcessInfo]:
        """Return every living process in the sandbox, except the shim's own."""
        return await list_processes(self._shim)

    async def alone(self) -> bool:
        """Return True only if it is certain that nothing but the shim runs in the sandbox."""
        code, _, _ = await self._shim.channel.ask("alone")
        return code == 1

    async def kill(self, pids: Iterable[int], *, signal: int = _SIGKILL, descendants: bool = True) -> None:
        """Kill these processes, by default with their descendants, and wait until they are gone.

        `signal` is Linux's number. Any but SIGKILL is only sent: to these processes alone, and without
        waiting.
        """
        await confirm_kill(self._shim.channel, "kill", signal, descendants, *pids)

    async def clock_ns(self) -> int:
        """Return the sandbox's time, for `scan`'s `since_ns`. No later change has an earlier `ctime_ns`."""
        _, words, _ = await self._channel.ask("clock")
        return int(words[0]) if words and words[0].isdecimal() else 0

    async def relay(self, host_port: int) -> int:
        """Return a port on the sandbox's loopback that reaches 127.0.0.1:`host_port` on the host."""
        if host_port not in self._relays:
            self._relays[host_port] = await relay.relay(
                self._shim.channel, host_port, self.relay_errors.append
            )
        return self._relays[host_port]

    async def service(self, name: str) -> "LiveSandbox":
        """Return the compose sidecar called `name`, as a sandbox of its own."""
        if not isinstance(self.raw, HasServices):
            raise self._unsupported("compose services")
        if name not in self._services:
            raw, image = await self.raw.service(name)
            spec = replace(
                self.spec, name=f"{self.spec.name}/{name}", image=image, env={}, workdir=None, mounts=()
            )
            self._services[name] = LiveSandbox(raw, spec, await connect(raw, image.arch, spec.name))
        return self._services[name]

    async def lost_service(self) -> str | None:
        """Describe a sidecar that has failed or gone, or return None if the backend knows of none."""
        return await self.raw.lost_service() if isinstance(self.raw, WatchesServices) else None

    async def stop_main(self) -> None:
        """Stop the agent's service, and leave the sidecars up."""
        if not isinstance(self.raw, HasServices):
            return await self.stop()
        self._channel.fail("was stopped.")
        return await self.raw.stop_main()

    async def set_network(self, network: Network) -> None:
        """Replace the sandbox's network policy. Raise `UnsupportedError` if the backend cannot."""
        if not isinstance(self.raw, SwitchesNetwork):
            raise self._unsupported("network that changes between phases")
        await self.raw.set_network(network)

    @asynccontextmanager
    async def private_view(self, paths: Sequence[str]) -> AsyncIterator["LiveSandbox | None"]:
        """Yield a view of this sandbox with new, empty folders at `paths`, which only the view can use.

        The sandbox's other processes cannot see, reach or move those folders. Leaving the block kills what
        the view started, and discards the folders. It yields None where there can be no view.
        """
        async with AsyncExitStack() as stack:
            shim = await self._shim_that_can_mount(stack)
            private = [self._absolute(path) for path in paths]
            # Renaming any of these would take the view's mounts along, so the shim pins them in place.
            pinned = _with_parents(private)
            if shim is None:
                yield None
                return
            view_id, _, _ = await shim.channel.ask(
                "open-view", self._shim.capabilities, len(pinned), *pinned, *private
            )
            if view_id < 0:
                yield None
                return
            view = copy.copy(self)
            view._channel = shim.channel
            view._view = view_id
            view._started_in_view = []
            try:
                yield view
            finally:
                with suppress(SandboxError):
                    for process in view._started_in_view:
                        await process.kill(background=True)
                    await shim.channel.ask("close-view", view._view, *pinned)
                view._view = _NO_SUCH_VIEW

    async def _shim_that_can_mount(self, stack: AsyncExitStack) -> ConnectedShim | None:
        """Return this sandbox's shim if it can make a view, or else that of a sibling that `stack` stops."""
        if self._shim.can_mount:
            return self._shim
        if self._shim.capabilities & _CAPABILITIES_THAT_DEFEAT_VIEWS:
            return None
        if not isinstance(self.raw, StartsSibling):
            return None
        sibling = await self.raw.sibling()
        if sibling is None:
            return None
        stack.push_async_callback(sibling.stop)
        shim = await connect(sibling, self.image.arch, f"{self.spec.name} (the verifier's view)")
        stack.callback(shim.channel.fail, "was closed.")
        return shim

    async def keep(self) -> Sequence[str]:
        """Leave the sandbox up when this process ends, and return the command that opens a shell in it."""
        if not isinstance(self.raw, Keepable):
            raise self._unsupported("sandboxes that can be kept")
        await self._shim.channel.ask("keep")
        return await self.raw.keep()

    async def stop(self) -> None:
        """Remove the sandbox. It is safe to call twice, and a cancellation waits for the removal to end."""
        if self._stopping is None:
            for sandbox in (self, *self._services.values()):
                sandbox._shim.channel.fail("was stopped.")
            self._stopping = asyncio.create_task(_stop_in_time(self.raw, self.spec.name))
        try:
            await asyncio.shield(self._stopping)
        except asyncio.CancelledError:
            await asyncio.wait([self._stopping])
            raise

    def _unsupported(self, feature: str) -> UnsupportedError:
        return UnsupportedError(
            f"The backend of the sandbox {self.spec.name} has no {feature}. Use `--sandbox docker`."
        )

    async def _prepare(self, asked_at: float | None) -> None:
        """Make the workdir, check the image's user, and start the ENTRYPOINT if the backend has not."""
        self.opened_ns = await self.clock_ns()
        # Where the shim is not the first process, the backend may have made the sandbox long before.
        if asked_at is not None and self._shim.pid == 1:
            age_sec = time.monotonic() - asked_at + _AGE_MARGIN_SEC
            self._made_after_ns = max(0, self.opened_ns - round(age_sec * 1e9))
        if self.workdir != "/":
            await self.make_dir(self.workdir)
        await self.resolve_user()
        entrypoint_is_ours = self._shim.pid == 1 or getattr(self.raw, "leaves_entrypoint", False)
        if entrypoint_is_ours and isinstance(self.raw, RunsShim) and self.image.entrypoint:
            process = await self.spawn([*self.image.entrypoint, "sh", "-c", "sleep infinity"])
            process.abandon()
            self.entrypoint_id = process.id


def _with_parents(paths: Iterable[str]) -> list[str]:
    """Return these absolute paths and every folder above them but the root, parents first."""
    found = set()
    for path in paths:
        found.add(path)
        found.update(str(parent) for parent in PurePosixPath(path).parents[:-1])
    return sorted(found)


async def _stop_in_time(raw: Sandbox, name: str) -> None:
    try:
        await asyncio.wait_for(raw.stop(), STOP_SEC)
    except TimeoutError:
        raise SandboxError(
            f"The sandbox {name} did not stop in {STOP_SEC} s. Run `pytest-benchflow clean`."
        ) from None


async def attach(raw: Sandbox, spec: SandboxSpec, asked_at: float | None = None) -> LiveSandbox:
    """Return a `LiveSandbox` over a backend's new sandbox. If that fails, the sandbox is stopped.

    `asked_at` is what `time.monotonic` gave before the backend was asked for it.
    """
    sandbox = None
    try:
        sandbox = LiveSandbox(raw, spec, await connect(raw, spec.image.arch, spec.name))
        await sandbox._prepare(asked_at)
        return sandbox
    except BaseException:
        with suppress(Exception):
            if sandbox:
                await sandbox.stop()
            else:
                await asyncio.shield(_stop_in_time(raw, spec.name))
        raise


async def start_sandbox(provider: SandboxProvider, spec: SandboxSpec, log: OutputSink) -> LiveSandbox:
    """Create a sandbox on a backend, and return it ready for commands. The caller must `stop` it."""
    asked_at = time.monotonic()
    return await attach(await provider.create(spec, log), spec, asked_at)
