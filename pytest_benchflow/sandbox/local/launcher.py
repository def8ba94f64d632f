"""Starting the launcher in a user namespace, and explaining what to do if this machine forbids that.

The launcher is the shim in its `launch` mode: it builds a local sandbox, and later takes it down.
"""

import asyncio
import errno
import functools
import os
import pwd
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from pytest_benchflow.core.errors import BenchError, SandboxError, UnsupportedError
from pytest_benchflow.sandbox.local.mounts import LaunchStep, as_arguments
from pytest_benchflow.sandbox.shim.channel import ERRORS, OUTPUT
from pytest_benchflow.sandbox.subprocesses import HostProcess, start_subprocess

_STDERR_TAIL_BYTES = 2000
#: The launcher exits with the number of the error that stopped it. From this code on, it is a signal's.
_FIRST_SIGNAL_CODE = 128
#: The sysctls that can forbid user namespaces, each with the value that does and one that allows them.
_NAMESPACE_SYSCTLS = {
    "kernel/apparmor_restrict_unprivileged_userns": ("1", "0"),
    "kernel/unprivileged_userns_clone": ("0", "1"),
    "user/max_user_namespaces": ("0", "15000"),
}


@functools.cache
def _subordinate_range(kind: str) -> tuple[int, int] | None:
    """Return the start and size of this user's first range in /etc/subuid or /etc/subgid.

    `kind` is "uid" or "gid". It returns None if there is no range, or no program to map it with.
    """
    try:
        names = (pwd.getpwuid(os.geteuid()).pw_name, str(os.geteuid()))
        rows = [line.split(":") for line in Path(f"/etc/sub{kind}").read_text().split()]
        ranges = [(int(start), int(count)) for name, start, count in rows if name in names]
    except (OSError, KeyError, ValueError):
        return None
    return ranges[0] if ranges and shutil.which(f"new{kind}map") else None


def _mapped_ranges(kind: str) -> list[tuple[int, int]]:
    """Return the start and size of each range of ids that exists in our own user namespace."""
    rows = map(str.split, Path(f"/proc/self/{kind}_map").read_text().splitlines())
    return [(int(start), int(count)) for start, _, count in rows]


def has_many_users() -> bool:
    """Whether a sandbox on this machine can have users other than root."""
    if os.geteuid() == 0:
        return sum(count for _, count in _mapped_ranges("uid")) > 1
    return bool(_subordinate_range("uid") and _subordinate_range("gid"))


def _map_ids(pid: int) -> None:
    """Write the launcher's id maps, in which we are root."""
    many_users = has_many_users()
    if not many_users:
        Path(f"/proc/{pid}/setgroups").write_text("deny")
    for kind, own_id in (("uid", os.geteuid()), ("gid", os.getegid())):
        map_file = Path(f"/proc/{pid}/{kind}_map")
        if not many_users:
            map_file.write_text(f"0 {own_id} 1")
        elif os.geteuid() == 0:
            rows = [f"{start} {start} {count}" for start, count in _mapped_ranges(kind)]
            map_file.write_text("\n".join(rows))
        else:
            # Each range is: its first id inside, its first id outside, and its size.
            root_range = (0, own_id, 1)
            other_range = (1, *(_subordinate_range(kind) or ()))
            command = [f"new{kind}map", *map(str, (pid, *root_range, *other_range))]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                raise PermissionError(errno.EPERM, done.stderr.strip())


async def start_launcher(shim: Path, steps: Sequence[LaunchStep]) -> HostProcess:
    """Start a launcher that runs `steps`, and map its ids. The first step must be "root".

    The launcher gets none of our environment variables.
    """
    try:
        process = start_subprocess([str(shim), "launch", *as_arguments(steps)], env={})
    except OSError as error:
        raise SandboxError(
            f"{shim}: cannot be run ({error.strerror}). Set PYTEST_BENCHFLOW_CACHE to another disk."
        ) from None
    try:
        await wait_for_launcher(process)
        await asyncio.to_thread(_map_ids, process.pid)
        await process.write(b"\0")
    except BaseException as error:
        process.close()
        await process.wait()
        if isinstance(error, OSError):
            raise _launch_error("map ids", errno.EPERM, error.strerror) from None
        raise
    return process


async def wait_for_launcher(process: HostProcess) -> None:
    """Wait for the NUL byte by which the launcher says that it needs its id maps, or that it is ready."""
    chunk = await process.read()
    if chunk != (OUTPUT, b"\0"):
        await finish_launcher(process, chunk[1] if chunk else b"")
        raise SandboxError("The local sandbox ended as it started.")


async def finish_launcher(process: HostProcess, stderr: bytes = b"") -> None:
    """Close the launcher's stdin, wait for its exit, and raise if one of its steps failed.

    `stderr` is what has already been read from it.
    """
    await process.close_stdin()
    while chunk := await process.read():
        source, data = chunk
        if source == ERRORS:
            stderr += data
        stderr = stderr[-_STDERR_TAIL_BYTES:]
    code = await process.wait()
    if 0 < code < _FIRST_SIGNAL_CODE:
        raise _launch_error(stderr.decode(errors="replace").strip(), code)


def _launch_error(step: str, code: int, cause: str | None = None) -> BenchError:
    """Return the error, with its remedy, for the step that the launcher named on stderr as it failed."""
    problem = f"The local sandbox failed at `{step}`: {cause or os.strerror(code)}."
    # In the step "root", ENOSPC means that the limit on user namespaces is reached, and not a full disk.
    if code == errno.ENOSPC and step != "root":
        return SandboxError(f"{problem} Free some space, or move our cache with PYTEST_BENCHFLOW_CACHE.")
    if code not in (errno.EPERM, errno.EACCES, errno.ENOSPC):
        return SandboxError(f"{problem} Try `--sandbox docker`.", retryable=False)
    return UnsupportedError(f"{problem} {namespace_remedy()}")


def namespace_remedy(settings: Path = Path("/proc/sys")) -> str:
    """Return what the user should do on a machine that refuses the namespaces, judging by its sysctls."""
    for name, (forbidding, allowing) in _NAMESPACE_SYSCTLS.items():
        if (settings / name).is_file() and (settings / name).read_text().strip() == forbidding:
            return (
                "This machine forbids user namespaces. Allow them with "
                f"`sudo sysctl -w {name.replace('/', '.')}={allowing}`, or use `--sandbox docker`."
            )
    return (
        "It needs user namespaces in which it may mount. In a container, start that with `--security-opt "
        "seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`. "
        "Or use `--sandbox docker`."
    )
