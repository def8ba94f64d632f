"""Collecting a task's artifacts after the agent, and restoring them in a verifier's sandbox."""

import asyncio
import posixpath
import secrets
import tarfile
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from pytest_benchflow.core.errors import BenchError, SandboxError, VerifierError
from pytest_benchflow.core.files import clean_script
from pytest_benchflow.rewards.workspace.baseline import MAX_SAVED_BYTES
from pytest_benchflow.rewards.workspace.copies import is_excluded, save_tree
from pytest_benchflow.rewards.workspace.paths import resolve
from pytest_benchflow.rewards.workspace.saved import (
    MANIFEST,
    ArtifactManifest,
    ArtifactOwners,
    CollectRun,
    Permissions,
    SavedArtifact,
)
from pytest_benchflow.rollout.artifact_owners import IdChanges, find_owners, id_changes, make_parents
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import ExecResult, SandboxFileError
from pytest_benchflow.tasks.model import ResolvedStep
from pytest_benchflow.tasks.settings import Artifact, CollectCommand

#: The folder that is always collected, whether or not the task lists it.
PUBLISHED = "/logs/artifacts"
#: The time limit of a task's `pre_artifacts.sh`, as in the runner that introduced it.
PRE_ARTIFACTS_SEC = 300


@dataclass(frozen=True)
class PackedArtifact:
    """An exact copy of an artifact on the host, on its way to a separate verifier."""

    #: Its path in the sandbox.
    source: str
    #: A tar, whose member "." is the file or the folder itself.
    content: Path
    owners: ArtifactOwners = field(default_factory=ArtifactOwners)

    async def unpack(self, sandbox: LiveSandbox) -> None:
        """Put it into a sandbox, at the path that it was taken from, with its modes and its owners."""
        changes = await id_changes(sandbox, self.owners)
        await make_parents(sandbox, self.owners.parents, changes)
        if not changes:
            await sandbox.unpack(self.content, self.source)
            return
        with TemporaryDirectory(dir=self.content.parent) as folder:
            archive = Path(folder, "artifact.tar")
            await asyncio.to_thread(_change_ids, self.content, archive, changes)
            await sandbox.unpack(archive, self.source)


async def collect_artifacts(
    context: RolloutContext,
    step: ResolvedStep,
    sandbox: LiveSandbox,
    folder: Path,
    *,
    pack_in: Path | None = None,
    stop_main: bool = False,
) -> list[PackedArtifact]:
    """Run `pre_artifacts.sh` and a step's collect commands, and save its artifacts in `folder`, redacted.

    With the scratch folder `pack_in`, this also makes and returns the exact copies that a separate verifier
    gets. The agent's own service goes first. With `stop_main` it is then stopped, so that it cannot reach a
    sidecar whose files are being collected.
    """
    artifacts = list(step.artifacts)
    if not any(each.source.rstrip("/") == PUBLISHED and each.service == "main" for each in artifacts):
        artifacts.insert(0, Artifact(source=PUBLISHED, destination=None))
    services = [each.service for each in step.verifier.collect] + [each.service for each in artifacts]
    sidecars = [service for service in dict.fromkeys(services) if service != "main"]
    collector = _ArtifactCollector(context, step, folder, pack_in)
    if step.pre_artifacts:
        await collector.run_script(sandbox, step.pre_artifacts)
    await collector.collect_from(sandbox, "main", step.verifier.collect, artifacts)
    if sidecars and stop_main:
        await sandbox.stop_main()
    for sidecar in sidecars:
        await collector.collect_from(sandbox, sidecar, step.verifier.collect, artifacts)
    if pack_in or step.artifacts or collector.manifest.commands or folder.exists():
        context.journal.write(folder / MANIFEST, collector.manifest.model_dump())
    return collector.packed


class _ArtifactCollector:
    """The manifest and the packed copies of one `collect_artifacts` call, as they grow."""

    def __init__(
        self, context: RolloutContext, step: ResolvedStep, folder: Path, pack_in: Path | None
    ) -> None:
        self._context = context
        self._step = step
        self._folder = folder
        self._pack_in = pack_in
        self.manifest = ArtifactManifest()
        self.packed: list[PackedArtifact] = []

    async def collect_from(
        self,
        sandbox: LiveSandbox,
        service: str,
        commands: Sequence[CollectCommand],
        artifacts: Sequence[Artifact],
    ) -> None:
        """Run those of the commands, and save those of the artifacts, that belong to one service."""
        for command in commands:
            if command.service == service:
                await self._run(sandbox, command)
        for artifact in artifacts:
            if artifact.service == service:
                await self._save(sandbox, artifact)

    async def run_script(self, sandbox: LiveSandbox, script: Path) -> None:
        """Run the task's `pre_artifacts.sh`: as the image's user, or in a task with steps as the agent's."""
        target = f"/tmp/.{secrets.token_hex(4)}-{script.name}"

        async def execute() -> ExecResult:
            await sandbox.write_file(target, clean_script(script.read_bytes()))
            done = await sandbox.exec(
                ["bash", target],
                user=self._step.agent.user if self._step.name else None,
                timeout_sec=self._context.config.scaled("verifier", PRE_ARTIFACTS_SEC),
            )
            await sandbox.remove(target)
            return done

        await self._record_run(CollectRun(command=script.name), execute)

    async def _run(self, sandbox: LiveSandbox, command: CollectCommand) -> None:
        async def execute() -> ExecResult:
            place = await _service(sandbox, command.service)
            timeout = self._context.config.scaled("verifier", command.timeout_sec)
            return await place.exec(command.command, user=command.user, timeout_sec=timeout)

        await self._record_run(CollectRun(command=command.command, service=command.service), execute)

    async def _record_run(self, run: CollectRun, execute: Callable[[], Awaitable[ExecResult]]) -> None:
        self.manifest.commands.append(run)
        try:
            done = await execute()
        except BenchError as error:
            run.problem = self._note_or_raise(f"the collect command `{run.command}`", error)
            return
        # Cutting the output first could leave the end of a secret in it.
        output = self._context.journal.redactor.text(done.stdout + done.stderr)
        run.exit_code, run.output = done.exit_code, output[-4000:]
        if done.timed_out or done.exit_code:
            run.problem = "timed out" if done.timed_out else f"exited with {done.exit_code}"
            self._context.journal.note(f"The collect command `{run.command}` {run.problem}.")

    async def _save(self, sandbox: LiveSandbox, artifact: Artifact) -> None:
        source = posixpath.normpath(posixpath.join(sandbox.workdir, artifact.source))
        saved = SavedArtifact(
            source=source,
            service=artifact.service,
            destination=posixpath.normpath(artifact.destination or source.lstrip("/")),
            exclude=artifact.exclude,
        )
        taken = any(each.destination == saved.destination for each in self.manifest.artifacts)
        if taken or saved.destination == MANIFEST:
            saved.destination = f"{artifact.service}-{len(self.manifest.artifacts)}/{saved.destination}"
        self.manifest.artifacts.append(saved)
        try:
            await self._copy(await _service(sandbox, artifact.service), saved)
        except BenchError as error:
            saved.status, saved.problem = "failed", self._note_or_raise(f"the artifact {source}", error)
        if saved.status == "missing" and source != PUBLISHED:
            self._context.journal.note(f"The artifact {source} does not exist.")

    async def _copy(self, place: LiveSandbox, saved: SavedArtifact) -> None:
        # A link is followed here, where the tests are not, so that it cannot be in the verifier's sandbox.
        route = (await resolve(place, [saved.source]))[saved.source]
        if not route.entry or route.end == "/" or not (route.entry.is_dir or route.entry.is_file):
            saved.status = "missing"
            return
        saved.type = "directory" if route.entry.is_dir else "file"
        redactor = self._context.journal.redactor
        copy = await save_tree(place, route.end, self._folder / saved.destination, redactor, saved.exclude)
        saved.links, saved.redacted, saved.left_out = copy.links, copy.redacted, copy.left_out
        if copy.left_out:
            self._context.journal.note(f"{len(copy.left_out)} files of {saved.source} were not saved.")
        entries = {".": route.entry, **copy.entries}
        if self._pack_in or copy.entries:
            saved.permissions = {name: Permissions.of(entry) for name, entry in entries.items()}
            in_main = saved.service == "main"
            saved.owners = await find_owners(
                self._context, self._step, place, saved.source, entries.values(), agent_ran_here=in_main
            )
        if self._pack_in:
            content = self._pack_in / f"artifact-{len(self.packed)}"
            await place.pack(route.end, content, limit=MAX_SAVED_BYTES)
            if saved.exclude and route.entry.is_dir:
                await asyncio.to_thread(_drop_excluded, content, saved.exclude)
            self.packed.append(PackedArtifact(saved.source, content, saved.owners))

    def _note_or_raise(self, what: str, error: BenchError) -> str:
        """Note that collecting failed, and return why. Raise instead where a separate verifier needs it.

        Grading without an artifact that the runner lost would turn the runner's fault into a low reward.
        """
        if self._pack_in:
            retryable = isinstance(error, SandboxError) and not isinstance(error, SandboxFileError)
            raise VerifierError(f"Collecting {what} failed: {error}", kind="artifact", retryable=retryable)
        self._context.journal.note(f"Collecting {what} failed: {error}")
        return str(error)


async def _service(sandbox: LiveSandbox, name: str) -> LiveSandbox:
    return sandbox if name == "main" else await sandbox.service(name)


def _drop_excluded(archive: Path, patterns: list[str]) -> None:
    """Rewrite a tar without the members that the patterns match."""
    draft = archive.with_suffix(".kept")
    with tarfile.open(archive) as source, tarfile.open(draft, "w") as kept:
        for member in source.getmembers():
            if is_excluded(member.name, patterns):
                continue
            content = source.extractfile(member) if member.isreg() or member.islnk() else None
            if member.islnk():
                # The file that it shares its content with may be one that is dropped.
                member.size = source.getmember(member.linkname).size
                member.type = tarfile.REGTYPE
                member.linkname = ""
            kept.addfile(member, content)
    draft.replace(archive)


def _change_ids(archive: Path, target: Path, changes: IdChanges) -> None:
    """Copy a tar, with other owners."""
    with tarfile.open(archive) as source, tarfile.open(target, "w") as changed:
        for member in source:
            member.uid, member.gid = changes.apply(member.uid, member.gid)
            member.pax_headers = {key: value for key, value in member.pax_headers.items() if key == "mtime"}
            changed.addfile(member, source.extractfile(member) if member.isreg() else None)


def pack_saved_artifacts(folder: Path, manifest: ArtifactManifest, pack_in: Path) -> list[PackedArtifact]:
    """Pack the copies that a rollout saved in `folder`, so that a verifier can be given them again."""
    packed = []
    for number, saved in enumerate(each for each in manifest.artifacts if each.status == "ok"):
        copy = folder / saved.destination
        content = pack_in / f"artifact-{number}"
        if not copy.resolve().is_relative_to(folder.resolve()):
            raise VerifierError(f"{folder / MANIFEST}: {saved.destination} is outside it.", kind="not-saved")
        if saved.type == "directory" or not saved.left_out:
            _pack_copy(copy, saved, content)
            packed.append(PackedArtifact(saved.source, content, saved.owners))
    return packed


def _pack_copy(copy: Path, saved: SavedArtifact, archive: Path) -> None:
    """Pack a saved file or folder with its owners and modes, and with the links that saving it left out.

    Where the manifest does not list those, the files are root's and a folder is open to all.
    """

    def as_it_was(member: tarfile.TarInfo) -> tarfile.TarInfo:
        unlisted = Permissions(0, 0, member.mode)
        member.uid, member.gid, member.mode = saved.permissions.get(member.name, unlisted)
        member.uname = member.gname = ""
        return member

    with tarfile.open(archive, "w") as tar:
        if saved.type != "directory":
            tar.add(copy.resolve(), ".", filter=as_it_was)
            return
        root = tarfile.TarInfo(".")
        root.type, root.mode = tarfile.DIRTYPE, 0o777
        tar.addfile(as_it_was(root))
        for child in sorted(copy.glob("*")):
            tar.add(child, child.name, filter=as_it_was)
        for name, target in saved.links.items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            tar.addfile(link)
