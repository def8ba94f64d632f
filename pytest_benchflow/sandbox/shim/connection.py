"""Starting the shim in a backend's sandbox, and connecting to it."""

import asyncio
import secrets
from dataclasses import dataclass

from pytest_benchflow.core.backend import Process, Sandbox
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.sandbox.shim.binary import shim_binary
from pytest_benchflow.sandbox.shim.channel import ERRORS, OUTPUT, Channel
from pytest_benchflow.sandbox.shim.handover import RunsShim, UsesChannel

#: Where backends put the shim, and their other mounts.
MOUNTS_FOLDER = "/.benchflow"
_OUTPUT_TAIL_BYTES = 2000

#: Saves its stdin as the program `$0` in the first folder that can hold one, and prints the path.
_INSTALL_SCRIPT = """
for folder in /.benchflow /tmp /dev/shm; do
    file=$folder/$0
    if (mkdir -p "$folder" && : > "$file" && chmod 700 "$file" && [ -x "$file" ]) 2>/dev/null; then
        cat > "$file" && printf %s "$file"
        exit
    fi
done
echo "no folder can hold a program" >&2
exit 1
"""


@dataclass(frozen=True)
class ConnectedShim:
    """A running shim: the channel to it, and what it reported about itself when it started."""

    channel: Channel
    pid: int
    #: The capabilities that the sandbox's commands may hold, as a mask.
    capabilities: int
    #: Whether the shim itself holds more than those, which lets it make a private view.
    can_mount: bool
    environ: dict[str, str]


async def connect(sandbox: Sandbox, arch: str, name: str) -> ConnectedShim:
    """Start the shim in a sandbox, uploading it unless the backend runs it, and read its greeting."""
    if isinstance(sandbox, RunsShim):
        process = await sandbox.shim()
    else:
        process = await _upload_and_start(sandbox, arch, name)
    channel = Channel(process, name)
    try:
        _, greeting, _ = await channel.ask("hello")
        pid, uid, capabilities, can_mount, *variables = greeting
        if uid != "0":
            raise SandboxError(
                f"The sandbox {name} starts commands as user {uid}. Its backend must use root."
            )
        environ = {}
        for variable in variables:
            key, _, value = variable.partition("=")
            environ[key] = value
        if isinstance(sandbox, UsesChannel):
            environ |= await sandbox.use_channel(channel)
        return ConnectedShim(channel, int(pid), int(capabilities), can_mount == "1", environ)
    except BaseException as error:
        channel.fail("did not start.")
        if isinstance(error, ValueError):
            raise SandboxError(f"The sandbox {name} gave a greeting that is not the shim's.") from None
        raise


async def _upload_and_start(sandbox: Sandbox, arch: str, name: str) -> Process:
    binary = await asyncio.to_thread((await shim_binary(arch)).read_bytes)
    upload = await sandbox.spawn(["sh", "-c", _INSTALL_SCRIPT, f"shim-{secrets.token_hex(4)}"])
    await upload.write(binary)
    await upload.close_stdin()
    output = {OUTPUT: b"", ERRORS: b""}
    while chunk := await upload.read():
        source, data = chunk
        output[source] = (output[source] + data)[-_OUTPUT_TAIL_BYTES:]
    if await upload.wait() != 0:
        raise SandboxError(
            f"The sandbox {name} could not take our helper program: "
            f"{output[ERRORS].decode(errors='replace').strip()}. "
            "On this backend the image needs sh, mkdir, chmod and cat.",
            retryable=False,
        )
    shim_path = output[OUTPUT].decode(errors="replace")
    return await sandbox.spawn([shim_path, "serve"])
