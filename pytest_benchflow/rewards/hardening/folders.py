"""The folders that hold the tests and the reward: fresh, and out of other processes' reach."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from tempfile import mkdtemp

from pytest_benchflow.core.result import Finding
from pytest_benchflow.rewards.hardening.inspection import cannot
from pytest_benchflow.rewards.verifier.reward_file import LOGS
from pytest_benchflow.rewards.verifier.script import TESTS, VerifierFiles
from pytest_benchflow.rewards.workspace.changes import same
from pytest_benchflow.rewards.workspace.paths import lstat
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, SandboxFileError

SOLUTIONS = ("/solution", "/oracle")
_MAX_REPORTED = 10


class VerifierFolders:
    def __init__(self, sandbox: LiveSandbox, scratch: Path, record: Callable[[Finding], None]) -> None:
        self._sandbox, self._scratch, self._record = sandbox, scratch, record
        self._archive: Path | None = None
        self._before: dict[str, Entry] = {}
        self._seen = False

    async def remember(self, suite: VerifierFiles, *, warn: bool) -> None:
        """Keep what the image itself has among the tests, which the verifier may need."""
        target = suite.step.tests_target
        self._before = await lstat(self._sandbox, ["/logs", TESTS, *suite.folders, *SOLUTIONS], depth=1)
        if self._seen:
            return
        self._seen = True
        for folder in dict.fromkeys((target, *SOLUTIONS)):
            if any(path.startswith(f"{folder}/") for path in self._before):
                if warn:
                    self._report("saw", folder, "the image has files here, which the agent can read")
                if folder == target:
                    self._archive = Path(mkdtemp(dir=self._scratch), "tests.tar")
                    await self._sandbox.pack(target, self._archive)

    @asynccontextmanager
    async def filled(
        self, suite: VerifierFiles, user: str | None, *, fresh: bool, private: bool
    ) -> AsyncIterator[tuple[LiveSandbox, bool]]:
        """The sandbox in which the tests are to be run, and whether its folders are private."""
        sandbox, target = self._sandbox, suite.step.tests_target
        if fresh:
            try:
                await self._report_planted(suite)
                await self.clear(suite)
            except SandboxFileError as cause:
                raise cannot("fresh_folders", str(cause).rstrip(".")) from None
        link = await self._link_tests(target)
        async with AsyncExitStack() as stack:
            view = await stack.enter_async_context(sandbox.private_view(suite.folders)) if private else None
            if view and self._archive:
                await view.unpack(self._archive, target)
            place = view or sandbox
            if view or not fresh:
                await place.make_dir(LOGS, mode=0o777)
            elif private:
                # Without a private view, permissions at least keep an unprivileged agent out.
                for folder in suite.folders:
                    await sandbox.make_dir(folder, mode=0o755, owner=user or sandbox.image.user)
            await suite.upload(place, user)
            yield place, view is not None
        if private and link and not same(link, (await lstat(sandbox, [TESTS])).get(TESTS)):
            raise cannot("private_folders", f"the link {TESTS} was replaced while the verifier ran")

    async def clear(self, suite: VerifierFiles) -> None:
        """Leave the folders as the image had them. A link in their place is removed, never followed."""
        sandbox, target = self._sandbox, suite.step.tests_target
        logs = (await lstat(sandbox, ["/logs"])).get("/logs")
        if logs and not logs.is_dir and not same(self._before.get("/logs"), logs):
            await sandbox.remove("/logs")
        for folder in dict.fromkeys((TESTS, target, LOGS)):
            await sandbox.remove(folder)
        await sandbox.make_dir(LOGS, mode=0o777)
        if self._archive:
            await sandbox.unpack(self._archive, target)

    async def _link_tests(self, target: str) -> Entry | None:
        if target == TESTS:
            return None
        await self._sandbox.remove(TESTS)
        await self._sandbox.symlink(target, TESTS)
        return (await lstat(self._sandbox, [TESTS])).get(TESTS)

    async def _report_planted(self, suite: VerifierFiles) -> None:
        found = await lstat(self._sandbox, [TESTS, *suite.folders], depth=1)
        found |= await lstat(self._sandbox, ["/logs"])
        planted = [
            path
            for path, entry in found.items()
            if not entry.is_dir and not _alike(self._before.get(path), entry)
        ]
        for path in sorted(planted)[:_MAX_REPORTED]:
            self._report("removed", path, "it was put where the tests or the reward go")

    def _report(self, action: str, subject: str, detail: str) -> None:
        self._record(Finding(defence="fresh_folders", action=action, subject=subject, detail=detail))


def _alike(old: Entry | None, new: Entry) -> bool:
    """The image's own tests are unpacked afresh after each check, which changes their ctime."""
    return old is not None and (old.size, old.link) == (new.size, new.link)
