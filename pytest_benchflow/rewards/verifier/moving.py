"""Having a verifier write to a folder that graded code does not know, for the experiment `moved-reward`."""

import re
import secrets
import stat
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pytest_benchflow.core.errors import VerifierError
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.rewards.verifier.reward_file import LOGS
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry

#: A larger file of the tests is taken for data, and is left as it is.
MAX_REWRITTEN_BYTES = 4 * 2**20

_LOGS = re.compile(rf"(?<![\w.]){LOGS}(?![\w-]|\.\w)")
#: The two halves of the path, in a script that puts it together.
_PARENT = re.compile(r"""/logs/?(?![\w./-])""")
_NAME = re.compile(r"""(?:["']/?|[\w}]/|cd )verifier(?![\w.-])""")


class MovedLogs:
    """A folder with a random name, which stands in for the log folder during one run."""

    def __init__(self) -> None:
        #: It is as long as the usual path, so the rewritten files keep their sizes.
        self.folder = f"/.{secrets.token_hex(6)}"

    def rewrite(self, text: str) -> str:
        """Put this folder wherever a text names the usual one."""
        return _LOGS.sub(self.folder, text)

    @asynccontextmanager
    async def in_place(self, sandbox: LiveSandbox, tests: str, launch_text: str) -> AsyncIterator[None]:
        """Rewrite the tests for a block. Afterwards the log folder holds only what was written to this one.

        `launch_text` holds the command and its variables. It raises a `VerifierError` of the kind
        `not-movable` where neither they nor the tests spell the path out.
        """
        originals = await _texts_that_name_logs(sandbox, tests)
        rewritten = {path: self.rewrite(text) for path, (_, text) in originals.items()}
        scripts = [text for path, text in rewritten.items() if path.endswith((".sh", ".py"))]
        in_halves = any(_PARENT.search(text) and _NAME.search(text) for text in scripts)
        if in_halves or self.folder not in "".join([*rewritten.values(), self.rewrite(launch_text)]):
            raise VerifierError(
                f"The verifier's files do not spell out {LOGS}, so the reward cannot be moved.",
                kind="not-movable",
            )
        await _copy_folder(sandbox, LOGS, self.folder)
        for path, (entry, _) in originals.items():
            await _write(sandbox, path, entry, rewritten[path])
        try:
            yield
        except VerifierError:
            await self._move_back(sandbox, originals)
            raise
        await self._move_back(sandbox, originals)

    async def _move_back(self, sandbox: LiveSandbox, originals: dict[str, tuple[Entry, str]]) -> None:
        await sandbox.make_dir(self.folder)
        await _copy_folder(sandbox, self.folder, LOGS)
        await sandbox.remove(self.folder)
        for path, (entry, text) in originals.items():
            await _write(sandbox, path, entry, text)


async def _texts_that_name_logs(sandbox: LiveSandbox, tests: str) -> dict[str, tuple[Entry, str]]:
    texts = {}
    for path, entry in (await sandbox.scan([tests])).items():
        if entry.is_file and entry.size <= MAX_REWRITTEN_BYTES:
            data = await sandbox.read_file(path, MAX_REWRITTEN_BYTES) or b""
            if b"/logs" in data and b"\0" not in data:
                texts[path] = (entry, data.decode("utf-8", "surrogateescape"))
    return texts


async def _write(sandbox: LiveSandbox, path: str, like: Entry, text: str) -> None:
    data = text.encode("utf-8", "surrogateescape")
    await sandbox.write_file(path, data, mode=stat.S_IMODE(like.mode), owner=f"{like.uid}:{like.gid}")


async def _copy_folder(sandbox: LiveSandbox, source: str, target: str) -> None:
    """Make `target` an exact copy. A rename would not do: the log folder may be a mount."""
    with scratch_folder() as scratch:
        await sandbox.pack(source, scratch / "logs.tar")
        await sandbox.unpack(scratch / "logs.tar", target)
