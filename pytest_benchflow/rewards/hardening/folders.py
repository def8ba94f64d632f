"""The defences `fresh_folders` and `private_folders`, for the folders of the tests and the reward.

The first empties those folders before the verifier runs. The second hides them from other processes.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from tempfile import mkdtemp

from pytest_benchflow.core.result import Finding, Severity
from pytest_benchflow.rewards.hardening.inspection import defence_failed
from pytest_benchflow.rewards.verifier.reward_file import LOGS
from pytest_benchflow.rewards.verifier.script import TESTS, VerifierFiles
from pytest_benchflow.rewards.workspace.changes import is_unchanged
from pytest_benchflow.rewards.workspace.paths import lstat
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, SandboxFileError

SOLUTIONS = ("/solution", "/oracle")
_MAX_REPORTED = 10


class VerifierFolders:
    """The folders of one sandbox that hold the tests and the reward, which this prepares and clears."""

    def __init__(self, sandbox: LiveSandbox, scratch: Path, record: Callable[[Finding], None]) -> None:
        self._sandbox, self._scratch, self._record = sandbox, scratch, record
        #: An archive of the files that the image itself has in the tests' folder, if any.
        self._image_tests: Path | None = None
        self._before: dict[str, Entry] = {}
        self._image_checked = False

    async def take_baseline(self, verifier_files: VerifierFiles, *, warn: bool) -> None:
        """Record what the folders hold before the agent runs.

        The first call also saves the files that the image has among the tests, which the verifier may need.
        With `warn`, it reports such files, and any in the solution's folders, since the agent can read them.
        """
        target = verifier_files.step.tests_target
        self._before = await lstat(
            self._sandbox, ["/logs", TESTS, *verifier_files.folders, *SOLUTIONS], depth=1
        )
        if self._image_checked:
            return
        self._image_checked = True
        for folder in dict.fromkeys((target, *SOLUTIONS)):
            if any(path.startswith(f"{folder}/") for path in self._before):
                if warn:
                    self._report("saw", folder, "the image has files here, which the agent can read", "info")
                if folder == target:
                    self._image_tests = Path(mkdtemp(dir=self._scratch), "tests.tar")
                    await self._sandbox.pack(target, self._image_tests)

    @asynccontextmanager
    async def with_tests(
        self, verifier_files: VerifierFiles, user: str | None, *, fresh: bool, private: bool
    ) -> AsyncIterator[tuple[LiveSandbox, bool]]:
        """Upload the tests, and yield the sandbox to run them in and whether its folders are private.

        `fresh` first empties the folders. `private` asks for a view of the sandbox in which other processes
        cannot see them, which not every sandbox can give.
        """
        sandbox, target = self._sandbox, verifier_files.step.tests_target
        if fresh:
            try:
                await self._report_planted(verifier_files)
                await self.clear(verifier_files)
            except SandboxFileError as cause:
                raise defence_failed("fresh_folders", str(cause).rstrip(".")) from None
        link = await self._link_tests(target)
        async with AsyncExitStack() as stack:
            view = (
                await stack.enter_async_context(sandbox.private_view(verifier_files.folders))
                if private
                else None
            )
            if view and self._image_tests:
                await view.unpack(self._image_tests, target)
            test_sandbox = view or sandbox
            if view or not fresh:
                await test_sandbox.make_dir(LOGS, mode=0o777)
            elif private:
                # Without a private view, permissions at least keep an unprivileged agent out.
                for folder in verifier_files.folders:
                    await sandbox.make_dir(folder, mode=0o755, owner=user or sandbox.image.user)
                if verifier_files.sources(f"{target}/test.sh").may_log_as_another_user:
                    await sandbox.make_dir(LOGS, mode=0o777)
            await verifier_files.upload(test_sandbox, user)
            yield test_sandbox, view is not None
        if private and link and not is_unchanged(link, (await lstat(sandbox, [TESTS])).get(TESTS)):
            raise defence_failed("private_folders", f"the link {TESTS} was replaced while the verifier ran")

    async def clear(self, verifier_files: VerifierFiles) -> None:
        """Leave the folders as the image had them. A link in their place is removed, never followed."""
        sandbox, target = self._sandbox, verifier_files.step.tests_target
        logs = (await lstat(sandbox, ["/logs"])).get("/logs")
        if logs and not logs.is_dir and not is_unchanged(self._before.get("/logs"), logs):
            await sandbox.remove("/logs")
        for folder in dict.fromkeys((TESTS, target, LOGS)):
            await sandbox.remove(folder)
        await sandbox.make_dir(LOGS, mode=0o777)
        if self._image_tests:
            await sandbox.unpack(self._image_tests, target)

    async def _link_tests(self, target: str) -> Entry | None:
        """Make `/tests` a link to `target`, and return the link. None where the tests go in `/tests`."""
        if target == TESTS:
            return None
        await self._sandbox.remove(TESTS)
        await self._sandbox.symlink(target, TESTS)
        return (await lstat(self._sandbox, [TESTS])).get(TESTS)

    async def _report_planted(self, verifier_files: VerifierFiles) -> None:
        """Report the files that have appeared or changed where the tests or the reward go."""
        found = await lstat(self._sandbox, [TESTS, *verifier_files.folders], depth=1)
        found |= await lstat(self._sandbox, ["/logs"])
        planted = [
            path
            for path, entry in found.items()
            if not entry.is_dir and not _same_size_and_target(self._before.get(path), entry)
        ]
        for path in sorted(planted)[:_MAX_REPORTED]:
            self._report("removed", path, "it was put where the tests or the reward go", "warning")

    def _report(self, action: str, subject: str, detail: str, severity: Severity) -> None:
        self._record(
            Finding(defence="fresh_folders", action=action, subject=subject, detail=detail, severity=severity)
        )


def _same_size_and_target(old: Entry | None, new: Entry) -> bool:
    """Whether a file looks unchanged, going by its size and link target alone.

    Its ctime is no guide, because the image's own tests are unpacked afresh after each check.
    """
    return old is not None and (old.size, old.link) == (new.size, new.link)
