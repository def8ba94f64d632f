"""Looking up and adding a sandbox's users, by reading and writing its /etc/passwd and /etc/group."""

import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from pytest_benchflow.core.errors import ConfigError, UnsupportedError
from pytest_benchflow.sandbox.records import Entry, User

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}")
_ID = re.compile(r"[0-9]{1,9}")
_FIRST_ORDINARY_UID = 1000


class _AccountFiles(Protocol):
    """The file operations of a sandbox that `UserAccounts` needs."""

    async def read_file(self, path: str, *, follow: bool = False) -> bytes | None: ...

    async def write_file(self, path: str, data: bytes | str) -> None: ...

    async def make_dir(self, path: str, *, owner: str | int | None = None) -> None: ...

    async def scan(self, roots: Iterable[str], *, depth: int | None = None) -> dict[str, Entry]: ...


class _PasswdRow(NamedTuple):
    name: str
    uid: str
    gid: str
    home: str


class _GroupRow(NamedTuple):
    name: str
    gid: str
    members: list[str]


class AccountNames(NamedTuple):
    """The names of a sandbox's users and groups, by id. Of two with one id, the first counts."""

    users: dict[int, str]
    groups: dict[int, str]


class UserAccounts:
    """The user accounts of one sandbox.

    Each is looked up once and remembered, so that an agent's edits cannot change who a later command runs as.
    """

    def __init__(self, files: _AccountFiles) -> None:
        self._files = files
        self._known: dict[str, User] = {}
        #: False where the backend can map no id but root's.
        self.many_users = True

    async def resolve(self, user: str) -> User:
        """Look up `user`: a name or a number, with `:group` where the group is not the user's own."""
        if user not in self._known:
            found = await self._find(user)
            if found is None:
                raise ConfigError(
                    f"The sandbox has no user or group {user!r}. "
                    "Add it in the Dockerfile, or name one that exists.",
                    kind="no-such-user",
                )
            if found.uid != 0 or found.gid != 0:
                self._require_many_users(user)
            self._known[user] = found
        return self._known[user]

    def forget(self) -> None:
        """Forget the users looked up so far, after a trusted command that may have changed them."""
        self._known.clear()

    async def add(self, name: str) -> User:
        """Add an unprivileged user with a group and a home, unless it exists, and return it."""
        if await self._find(name):
            return await self.resolve(name)
        _check_name(name)
        self._require_many_users(name)
        users = await self._read_users()
        groups = await self._read_groups()
        taken = {int(user.uid) for user in users} | {int(group.gid) for group in groups}
        uid = next(number for number in itertools.count(_FIRST_ORDINARY_UID) if number not in taken)
        gid = next((int(group.gid) for group in groups if group.name == name), uid)
        await self._append_line("passwd", f"{name}:*:{uid}:{gid}:{name}:/home/{name}:{await self._shell()}")
        if gid == uid:
            await self._append_line("group", f"{name}:x:{gid}:")
        await self._files.make_dir("/home")
        await self._files.make_dir(f"/home/{name}", owner=name)
        return await self.resolve(name)

    async def add_alias(self, name: str, user: User) -> bool:
        """Add another name for `user`, with its ids, groups and home. Return False if the name is taken."""
        if await self._find(name):
            return False
        _check_name(name)
        await self._append_line(
            "passwd", f"{name}:*:{user.uid}:{user.gid}:{name}:{user.home}:{await self._shell()}"
        )
        if user.groups:
            lines = await self._read_lines("group")
            joined = [
                f"{line},{name}" if user.name in line.split(":")[-1].split(",") else line for line in lines
            ]
            await self._files.write_file("/etc/group", "\n".join([*joined, ""]))
        return True

    async def names(self) -> AccountNames:
        """The names that the sandbox has now."""
        users, groups = await self._read_users(), await self._read_groups()
        return AccountNames(
            {int(user.uid): user.name for user in reversed(users)},
            {int(group.gid): group.name for group in reversed(groups)},
        )

    async def _shell(self) -> str:
        return "/bin/bash" if await self._files.scan(["/bin/bash"], depth=0) else "/bin/sh"

    def _require_many_users(self, user: str) -> None:
        if not self.many_users:
            raise UnsupportedError(
                f"This sandbox has no user but root, and {user!r} is needed. For the local sandbox, install "
                "newuidmap (the package uidmap) and give your account a range in /etc/subuid and /etc/subgid."
            )

    async def _find(self, user: str) -> User | None:
        name, _, group = user.partition(":")
        users = await self._read_users()
        groups = await self._read_groups()
        account = _find_account(users, name)
        if account is None:
            return None
        # A group that has no line in /etc/group may still be a number.
        gid = next((row.gid for row in groups if row.name == group), group or account.gid)
        if not _ID.fullmatch(gid):
            return None
        other_groups: tuple[int, ...] = ()
        if not group:
            other_groups = tuple(int(row.gid) for row in groups if account.name in row.members)
        return User(account.name, int(account.uid), int(gid), account.home or "/", other_groups)

    async def _read_users(self) -> list[_PasswdRow]:
        rows = await self._read_rows("passwd", min_fields=6)
        return [_PasswdRow(name, uid, gid, home) for name, _, uid, gid, _, home, *_ in rows]

    async def _read_groups(self) -> list[_GroupRow]:
        rows = await self._read_rows("group", min_fields=4)
        return [_GroupRow(name, gid, members.split(",")) for name, _, gid, members, *_ in rows]

    async def _read_rows(self, table: str, *, min_fields: int) -> list[list[str]]:
        """Return the fields of each line that has enough of them, and an id as its third."""
        rows = (line.split(":") for line in await self._read_lines(table))
        return [row for row in rows if len(row) >= min_fields and _ID.fullmatch(row[2])]

    async def _read_lines(self, table: str) -> list[str]:
        data = await self._files.read_file(f"/etc/{table}", follow=True) or b""
        return data.decode(errors="replace").splitlines()

    async def _append_line(self, table: str, line: str) -> None:
        lines = await self._read_lines(table)
        await self._files.write_file(f"/etc/{table}", "\n".join([*lines, line, ""]))


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise ConfigError(f"{name!r} cannot be a user's name. Use up to 32 letters, digits, `_` and `-`.")


def _find_account(users: Iterable[_PasswdRow], name: str) -> _PasswdRow | None:
    """Find a user by name or number. Root, and any number, need no line in /etc/passwd."""
    for user in users:
        if name in (user.name, user.uid) and _ID.fullmatch(user.gid):
            return user
    if name in ("", "root", "0"):
        return _PasswdRow("root", "0", "0", "/root")
    if _ID.fullmatch(name):
        return _PasswdRow(name, name, "0", "/")
    return None
