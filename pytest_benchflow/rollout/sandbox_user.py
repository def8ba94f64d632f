"""`--bench-sandbox-user`: giving the workspace to another user, so that nothing else about the task changes.

All of this is set-up. It happens before a step's baseline, and so is never taken for the agent's doing.
"""

import posixpath
import shutil
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from tempfile import TemporaryFile

from pytest_benchflow.rewards.workspace.baseline import workspace_of
from pytest_benchflow.rewards.workspace.paths import lstat, path_prefixes, resolve, under
from pytest_benchflow.rewards.workspace.saved import list_briefly
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, SandboxFileError, User
from pytest_benchflow.sandbox.users import UserAccounts

ROOT_USERS = (None, "root", "0")
#: The files of a home folder that say who commits, and what is not to be committed.
_VERSION_CONTROL_SETTINGS = (".gitconfig", ".config/git/config", ".config/git/ignore", ".hgrc")
_MERCURIAL_TRUST = "/etc/mercurial/hgrc.d/sandbox-user.rc"


def unprivileged_user(context: RolloutContext) -> str | None:
    """The user that the option names, unless that is root."""
    return None if context.config.sandbox_user in ROOT_USERS else context.config.sandbox_user


async def add_sandbox_user(context: RolloutContext, sandbox: LiveSandbox, name: str) -> None:
    """Add the user, unless the image has it.

    A verifier that is not root could not write to another user's files, as it does to its own. Where the work
    would have been that verifier's own, a new user is therefore only another name for it.
    """
    step = context.task.resolved_steps[0]
    if step.verifier.environment_mode == "shared" and step.verifier.service == "main":
        verifier = await sandbox.resolve_user(step.verifier.user)
        replaced = await sandbox.resolve_user(step.agent.user)
        workdir = (await resolve(sandbox, [sandbox.workdir]))[sandbox.workdir].entry
        owns_the_work = verifier.uid in (replaced.uid, workdir.uid if workdir else None)
        if verifier.uid != 0 and owns_the_work and await UserAccounts(sandbox).add_alias(name, verifier):
            context.journal.note(
                f"The user {name} has the ids of {verifier.name}, since the verifier runs as {verifier.name} "
                "and must be able to change the workspace."
            )
    await sandbox.add_user(name)


async def hand_over(context: RolloutContext, sandbox: LiveSandbox, name: str) -> None:
    """Give the workspace to the user, with the means to work in it that the task's own user has."""
    user = await sandbox.resolve_user(name)
    replaced = await sandbox.resolve_user(context.task.resolved_steps[0].agent.user)
    entries = await give_workspace(context, sandbox, name)
    if user.uid != replaced.uid:
        await _copy_settings(sandbox, replaced, user, name)
        # An image may keep its workspace or its tools under /root, or set HOME to that.
        needed = [sandbox.workdir, sandbox.env.get("HOME", "/"), *sandbox.env["PATH"].split(":")]
        await _open_folders(sandbox, [*needed, *list(entries)[:1]], replaced)
    await _trust_repositories(context, sandbox, entries)


async def give_workspace(context: RolloutContext, sandbox: LiveSandbox, name: str) -> dict[str, Entry]:
    """Make the user the workspace's owner, and return its files as they were, the workspace itself first."""
    root = workspace_of(sandbox.workdir, context.task.resolved_steps[0].instruction)
    route = (await resolve(sandbox, [root]))[root] if root else None
    # Where the working folder is `/`, the instruction may name a folder that all users share, such as /tmp.
    if route is None or route.entry is None or route.end == "/" or _is_shared(sandbox, route.end):
        return {}
    user = await sandbox.resolve_user(name)
    entries = await sandbox.scan([route.end])
    with TemporaryFile(dir=context.scratch) as kept:
        paths = [
            path for path, entry in entries.items() if entry.uid != user.uid and _keeps_owner(path, entry)
        ]
        await sandbox.get_records(paths, kept)
        await sandbox.chown(route.end, name)
        if kept.tell():
            kept.seek(0)
            await sandbox.put_records("/", partial(shutil.copyfileobj, kept))
    if others := {entry.uid for entry in entries.values()} - {0, user.uid}:
        accounts = await UserAccounts(sandbox).names()
        if names := [accounts.users[uid] for uid in others if uid in accounts.users]:
            context.journal.note(f"The files of {list_briefly(names)} in {route.end} were given to {name}.")
    return entries


def _is_shared(sandbox: LiveSandbox, root: str) -> bool:
    return sandbox.workdir == "/" and root in ("/tmp", "/home", "/root")


def _keeps_owner(path: str, entry: Entry) -> bool:
    """Whether a file stops working under a new owner: a setuid or setgid program, or root's for ssh."""
    return (entry.is_file and bool(entry.mode & (stat.S_ISUID | stat.S_ISGID))) or under(path, "/root/.ssh")


async def _copy_settings(sandbox: LiveSandbox, replaced: User, user: User, name: str) -> None:
    for file in _VERSION_CONTROL_SETTINGS:
        with suppress(SandboxFileError):
            target = posixpath.join(user.home, file)
            settings = await sandbox.read_file(posixpath.join(replaced.home, file), follow=True)
            if settings is not None and not await lstat(sandbox, [target]):
                await sandbox.write_file(target, settings, owner=name)


async def _open_folders(sandbox: LiveSandbox, folders: Iterable[str], owner: User) -> None:
    """Let everyone pass through those of `owner`'s folders that are on the way into these."""
    paths = [prefix for folder in folders if folder.startswith("/") for prefix in path_prefixes(folder)]
    for path, entry in (await lstat(sandbox, paths)).items():
        if entry.is_dir and entry.uid == owner.uid and not entry.mode & stat.S_IXOTH:
            await sandbox.make_dir(path, mode=stat.S_IMODE(entry.mode) | stat.S_IXGRP | stat.S_IXOTH)


async def _trust_repositories(
    context: RolloutContext, sandbox: LiveSandbox, entries: Mapping[str, Entry]
) -> None:
    """Have git and Mercurial accept repositories of another owner, including those that are yet to be made.

    The settings go in files, since a verifier may clear its environment or change user, and may only then
    install git. The first gits that check the owner do not know `*`, so each repository is also named.
    """
    repositories = [posixpath.dirname(path) for path in entries if posixpath.basename(path) == ".git"]
    lines = [f'\tdirectory = "{_escape(path)}"\n' for path in ("*", sandbox.workdir, *repositories)]
    section = "".join(["\n[safe]\n", *lines]).encode("utf-8", "surrogateescape")
    for path in await _git_settings_files(context, sandbox):
        if path not in entries and posixpath.dirname(path) not in entries:
            await _append(sandbox, path, section)
    with suppress(SandboxFileError):
        await sandbox.write_file(_MERCURIAL_TRUST, "[trusted]\nusers = *\n")


async def _git_settings_files(context: RolloutContext, sandbox: LiveSandbox) -> list[str]:
    """The system's settings for each git on the PATH, and the own settings of the verifier's users."""
    programs = await lstat(sandbox, [f"{each}/git" for each in sandbox.env["PATH"].split(":") if each])
    prefixes = {posixpath.dirname(posixpath.dirname(program)) for program in programs} - {"/", "/usr"}
    files = ["/etc/gitconfig", *(f"{prefix}/etc/gitconfig" for prefix in sorted(prefixes))]
    for step in context.task.resolved_steps:
        if step.verifier.environment_mode == "shared" and step.verifier.service == "main":
            home = sandbox.env.get("HOME") or (await sandbox.resolve_user(step.verifier.user)).home
            files.append(posixpath.join(home, ".gitconfig"))
    return list(dict.fromkeys(files))


def _escape(value: str) -> str:
    """Text as it is written between the quotes of a value in git's settings."""
    return value.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


async def _append(sandbox: LiveSandbox, path: str, data: bytes) -> None:
    """Add to a file, which keeps its mode and owner. One that cannot be written is left as it is."""
    with suppress(SandboxFileError):
        route = (await resolve(sandbox, [path]))[path]
        old, entry = await sandbox.read_file(route.end) or b"", route.entry
        mode, owner = (stat.S_IMODE(entry.mode), f"{entry.uid}:{entry.gid}") if entry else (0o644, None)
        await sandbox.write_file(route.end, old + data, mode=mode, owner=owner)
