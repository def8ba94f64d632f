"""Collecting a task's artifacts after the agent, and restoring them in a verifier's sandbox."""

import asyncio
import posixpath
import stat
import tarfile
from dataclasses import dataclass
from pathlib import Path

from pytest_benchflow.core.errors import BenchError, SandboxError, VerifierError
from pytest_benchflow.core.redact import Redactor
from pytest_benchflow.rewards.workspace.baseline import MAX_SAVED_BYTES
from pytest_benchflow.rewards.workspace.copies import excluded, save_tree
from pytest_benchflow.rewards.workspace.paths import resolve
from pytest_benchflow.rewards.workspace.saved import MANIFEST, ArtifactManifest, CollectRun, SavedArtifact
from pytest_benchflow.rollout.scope import Scope
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import SandboxFileError
from pytest_benchflow.tasks.model import ResolvedStep
from pytest_benchflow.tasks.settings import Artifact, CollectCommand

PUBLISHED = "/logs/artifacts"


@dataclass(frozen=True)
class Parcel:
    """An artifact on its way to the verifier: a folder as a tar, or a file with its mode."""

    source: str
    content: Path
    mode: int | None = None

    async def deliver(self, sandbox: LiveSandbox) -> None:
        if self.mode is None:
            await sandbox.unpack(self.content, self.source)
        else:
            self.content.chmod(self.mode | stat.S_IRUSR)
            await sandbox.remove(self.source)
            await sandbox.upload(self.content, self.source)


class Collector:
    """Saves into `folder`. With `outbox`, it also makes the exact parcels that a separate verifier gets."""

    def __init__(self, scope: Scope, stage: ResolvedStep, folder: Path, outbox: Path | None) -> None:
        self._scope, self._stage, self._folder, self._outbox = scope, stage, folder, outbox
        self.manifest = ArtifactManifest()
        self.parcels: list[Parcel] = []

    async def collect(self, sandbox: LiveSandbox, *, stop_main: bool) -> None:
        """The agent's service first. With `stop_main`, it can no longer reach a sidecar whose turn it is."""
        stage = self._stage
        listed = any(
            each.source.rstrip("/") == PUBLISHED and each.service == "main" for each in stage.artifacts
        )
        artifacts = [*([] if listed else [Artifact(source=PUBLISHED, destination=None)]), *stage.artifacts]
        wanted = [each.service for each in stage.verifier.collect] + [each.service for each in artifacts]
        for number, service in enumerate(dict.fromkeys(["main", *wanted])):
            if number == 1 and stop_main:
                await sandbox.stop_main()
            for command in stage.verifier.collect:
                if command.service == service:
                    await self._run(sandbox, command)
            for artifact in artifacts:
                if artifact.service == service:
                    await self._save(sandbox, artifact)
        if self._outbox or stage.artifacts or stage.verifier.collect or self._folder.exists():
            self._scope.journal.write(self._folder / MANIFEST, self.manifest.model_dump())

    async def _run(self, sandbox: LiveSandbox, command: CollectCommand) -> None:
        run = CollectRun(command=command.command, service=command.service)
        self.manifest.commands.append(run)
        try:
            place = await _service(sandbox, command.service)
            timeout = self._scope.config.scaled("verifier", command.timeout_sec)
            done = await place.exec(command.command, user=command.user, timeout_sec=timeout)
        except BenchError as error:
            run.problem = self._failure(f"the collect command `{command.command}`", error)
            return
        run.exit_code, run.output = done.exit_code, (done.stdout + done.stderr)[-4000:]
        if done.timed_out or done.exit_code:
            run.problem = "timed out" if done.timed_out else f"exited with {done.exit_code}"
            self._scope.journal.note(f"The collect command `{command.command}` {run.problem}.")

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
            await self._copy(await _service(sandbox, artifact.service), saved, self._scope.journal.redactor)
        except BenchError as error:
            saved.status, saved.problem = "failed", self._failure(f"the artifact {source}", error)
        if saved.status == "missing" and source != PUBLISHED:
            self._scope.journal.note(f"The artifact {source} does not exist.")

    async def _copy(self, place: LiveSandbox, saved: SavedArtifact, redactor: Redactor) -> None:
        # A link is followed here, where the tests are not, so that it cannot be in the verifier's sandbox.
        route = (await resolve(place, [saved.source]))[saved.source]
        if not route.entry or route.end == "/" or not (route.entry.is_dir or route.entry.is_file):
            saved.status = "missing"
            return
        saved.type = "directory" if route.entry.is_dir else "file"
        copy = await save_tree(place, route.end, self._folder / saved.destination, redactor, saved.exclude)
        saved.links, saved.redacted, saved.left_out = copy.links, copy.redacted, copy.left_out
        if copy.left_out:
            self._scope.journal.note(f"{len(copy.left_out)} files of {saved.source} were not saved.")
        if self._outbox:
            content = self._outbox / f"parcel-{len(self.parcels)}"
            if route.entry.is_dir:
                await place.pack(route.end, content, limit=MAX_SAVED_BYTES)
                await asyncio.to_thread(_drop_excluded, content, saved.exclude)
            else:
                await place.download(route.end, content, limit=MAX_SAVED_BYTES)
            mode = None if route.entry.is_dir else route.entry.mode & 0o777
            self.parcels.append(Parcel(saved.source, content, mode))

    def _failure(self, what: str, error: BenchError) -> str:
        """Grading without an artifact that the runner lost would turn its fault into a low reward."""
        if self._outbox:
            retryable = isinstance(error, SandboxError) and not isinstance(error, SandboxFileError)
            raise VerifierError(f"Collecting {what} failed: {error}", kind="artifact", retryable=retryable)
        self._scope.journal.note(f"Collecting {what} failed: {error}")
        return str(error)


async def _service(sandbox: LiveSandbox, name: str) -> LiveSandbox:
    return sandbox if name == "main" else await sandbox.service(name)


def _drop_excluded(archive: Path, patterns: list[str]) -> None:
    if not patterns:
        return
    draft = archive.with_suffix(".kept")
    with tarfile.open(archive) as source, tarfile.open(draft, "w") as kept:
        for member in source.getmembers():
            if excluded(member.name, patterns):
                continue
            content = source.extractfile(member) if member.isreg() or member.islnk() else None
            if member.islnk():
                # The file that it shares its content with may be one that is dropped.
                member.size, member.type, member.linkname = source.getmember(member.linkname).size, b"0", ""
            kept.addfile(member, content)
    draft.replace(archive)


def parcels_from(folder: Path, manifest: ArtifactManifest, outbox: Path) -> list[Parcel]:
    """Parcels made of the copies that a rollout saved."""
    parcels = []
    for number, saved in enumerate(each for each in manifest.artifacts if each.status == "ok"):
        copy, content = folder / saved.destination, outbox / f"parcel-{number}"
        if not copy.resolve().is_relative_to(folder.resolve()):
            raise VerifierError(f"{folder / MANIFEST}: {saved.destination} is outside it.", kind="not-saved")
        if saved.type == "directory":
            _pack_copy(copy, saved.links, content)
            parcels.append(Parcel(saved.source, content))
        elif not saved.left_out:
            content.write_bytes(copy.read_bytes())
            parcels.append(Parcel(saved.source, content, copy.stat().st_mode & 0o777))
    return parcels


def _pack_copy(copy: Path, links: dict[str, str], archive: Path) -> None:
    def as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(archive, "w") as tar:
        root = tarfile.TarInfo(".")
        root.type, root.mode = tarfile.DIRTYPE, 0o777
        tar.addfile(root)
        for child in sorted(copy.glob("*")):
            tar.add(child, child.name, filter=as_root)
        for name, target in links.items():
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            tar.addfile(link)
