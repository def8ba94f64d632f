"""Keeping the owners of artifacts from one sandbox to another, whose accounts may have other ids."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from pytest_benchflow.rewards.workspace.paths import lstat, path_prefixes
from pytest_benchflow.rewards.workspace.saved import ArtifactOwners, Permissions
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.sandbox_user import unprivileged_user
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, SandboxFileError
from pytest_benchflow.sandbox.task_files import readable_mode
from pytest_benchflow.sandbox.users import AccountNames, UserAccounts
from pytest_benchflow.tasks.model import ResolvedStep


@dataclass(frozen=True)
class IdChanges:
    """The ids of users and groups that are different in the sandbox which gets an artifact."""

    users: dict[int, int] = field(default_factory=dict)
    groups: dict[int, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.users or self.groups)

    def apply(self, uid: int, gid: int) -> tuple[int, int]:
        """The owner and the group that a file is to have there."""
        return self.users.get(uid, uid), self.groups.get(gid, gid)


async def find_owners(
    context: RolloutContext,
    step: ResolvedStep,
    sandbox: LiveSandbox,
    source: str,
    entries: Collection[Entry],
    *,
    agent_ran_here: bool,
) -> ArtifactOwners:
    """Name the owners of an artifact's `entries`, and of the folders above it."""
    above = await lstat(sandbox, path_prefixes(source)[:-1])
    parents = {path: entry for path, entry in above.items() if entry.is_dir}
    owners = ArtifactOwners(
        verifier=step.verifier.user, parents={path: Permissions.of(entry) for path, entry in parents.items()}
    )
    uids = {entry.uid for entry in (*entries, *parents.values())} - {0}
    gids = {entry.gid for entry in (*entries, *parents.values())} - {0}
    if not uids and not gids:
        return owners
    names = await _account_names(sandbox)
    owners.users = {uid: [names.users[uid]] for uid in sorted(uids) if uid in names.users}
    owners.groups = {gid: [names.groups[gid]] for gid in sorted(gids) if gid in names.groups}
    if agent_ran_here and (name := unprivileged_user(context)):
        # The files of --bench-sandbox-user go to the user that it stood in for.
        added, replaced = await sandbox.resolve_user(name), await sandbox.resolve_user(step.agent.user)
        owners.users.setdefault(added.uid, []).insert(0, replaced.name)
        owners.groups.setdefault(added.gid, []).insert(0, names.groups.get(replaced.gid, str(replaced.gid)))
    return owners


async def id_changes(sandbox: LiveSandbox, owners: ArtifactOwners) -> IdChanges:
    """Match an artifact's owners with a sandbox's accounts, by name.

    One that it lacks becomes the verifier's user, unless that is root, who can read the files as they are.
    """
    if not owners.users and not owners.groups:
        return IdChanges()
    names = await _account_names(sandbox)
    verifier = await sandbox.resolve_user(owners.verifier)
    return IdChanges(
        _match(owners.users, names.users, verifier.uid if verifier.uid else None),
        _match(owners.groups, names.groups, verifier.gid if verifier.uid else None),
    )


async def make_parents(sandbox: LiveSandbox, parents: Mapping[str, Permissions], changes: IdChanges) -> None:
    """Make those of the folders above an artifact that a sandbox lacks. None of them keeps a reader out."""
    present = await lstat(sandbox, parents)
    for path in sorted(parents.keys() - present.keys()):
        uid, gid = changes.apply(parents[path].uid, parents[path].gid)
        await sandbox.make_dir(path, mode=readable_mode(parents[path].mode), owner=f"{uid}:{gid}")


def _match(wanted: Mapping[int, list[str]], known: Mapping[int, str], verifier: int | None) -> dict[int, int]:
    """The new id for each of the `wanted` ones that changes. Of several that fit, the `verifier`'s wins."""
    ids = {"root": 0} | {name: number for number, name in known.items()}
    changes = {}
    for old, names in wanted.items():
        found = [ids[name] if name in ids else int(name) for name in names if name in ids or _is_id(name)]
        new = found[0] if found and verifier not in found else verifier
        if new is not None and new != old:
            changes[old] = new
    return changes


def _is_id(name: str) -> bool:
    return name.isdecimal() and len(name) < 10


async def _account_names(sandbox: LiveSandbox) -> AccountNames:
    with suppress(SandboxFileError):  # An agent may have left something else in place of /etc/passwd.
        return await UserAccounts(sandbox).names()
    return AccountNames({}, {})
