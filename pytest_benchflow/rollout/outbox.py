"""Messages between roles: JSON files with a `to` key, which are put into the recipient's next prompt."""

import asyncio
import json
from collections.abc import Collection
from typing import Any

from pytest_benchflow.core import layout
from pytest_benchflow.core.files import decode
from pytest_benchflow.core.journal import Journal
from pytest_benchflow.core.records import Message
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import SandboxFileError

MAX_MESSAGE_BYTES = 2**20


class Outbox:
    """The folder `.outbox` in the workspace, through which one step's roles send each other messages."""

    def __init__(self, sandbox: LiveSandbox, journal: Journal, roles: Collection[str]) -> None:
        self._sandbox = sandbox
        self._journal = journal
        self._roles = roles
        self._folder = f"{sandbox.workdir.rstrip('/')}/.outbox"
        self._waiting: list[Message] = []
        self._lock = asyncio.Lock()

    async def open(self) -> None:
        """Make the folder."""
        await self._sandbox.make_dir(self._folder, mode=0o777)

    async def collect(self, sender: str, *, others_at_work: bool) -> None:
        """Take the messages that a turn left.

        While other roles are at work, a file that does not parse is left alone: it may be half written.
        """
        async with self._lock:
            for path in sorted(await self._sandbox.scan([self._folder])):
                name = path.removeprefix(f"{self._folder}/")
                if name == path or "/" in name:
                    continue
                message = self._parse(name, await self._read(path), sender, others_at_work)
                if message.problem and others_at_work:
                    continue
                await self._sandbox.remove(path)
                if message.problem:
                    self._record(message, f"{sender}'s message {name} was not delivered: {message.problem}.")
                else:
                    self._waiting.append(message)

    def deliver(self, role: str, prompt: str) -> str:
        """Return `prompt`, followed by the messages that wait for `role`."""
        for message in [message for message in self._waiting if message.to == role]:
            self._waiting.remove(message)
            self._record(message.model_copy(update={"status": "delivered"}))
            prompt += f"\n\nMessage from {message.sender}:\n{message.content}"
        return prompt

    async def close(self) -> None:
        """Record the messages that nobody got, and remove the folder."""
        for message in self._waiting:
            self._record(message, f"{message.sender}'s message came after {message.to}'s last turn.")
        await self._sandbox.remove(self._folder)

    async def _read(self, path: str) -> bytes | None:
        try:
            return await self._sandbox.read_file(path, MAX_MESSAGE_BYTES)
        except SandboxFileError:
            return None

    def _parse(self, file: str, data: bytes | None, sender: str, others_at_work: bool) -> Message:
        def malformed(problem: str) -> Message:
            content = decode((data or b"")[:2000], "replace")
            return Message(status="malformed", file=file, sender=sender, content=content, problem=problem)

        if data is None:
            return malformed("it is not a regular file of at most 1 MiB")
        try:
            body: Any = json.loads(decode(data))
        except (ValueError, RecursionError):
            return malformed("it is not JSON")
        if not isinstance(body, dict) or not isinstance(body.get("to"), str):
            return malformed("it is not an object with a `to` key")
        to = body.pop("to")
        if to not in self._roles:
            return malformed(f"there is no role {to!r:.80}")
        claimed = body.pop("from", None)
        # With several roles at work, only the file itself can say who wrote it.
        if others_at_work and isinstance(claimed, str) and claimed in self._roles:
            sender = claimed
        only = next(iter(body.values())) if len(body) == 1 else None
        content = only if isinstance(only, str) else json.dumps(body, ensure_ascii=False)
        return Message(status="undelivered", file=file, sender=sender, to=to, content=content)

    def _record(self, message: Message, note: str | None = None) -> None:
        self._journal.append(layout.MESSAGES, message.model_dump(exclude_none=True))
        if note:
            self._journal.note(note)
