"""A sandbox's users, read from and written to its /etc/passwd and /etc/group."""

import itertools
import re
from typing import TYPE_CHECKING

from pytest_benchflow.core.errors import ConfigError, UnsupportedError
from pytest_benchflow.sandbox.records import User

if TYPE_CHECKING:
    from pytest_benchflow.sandbox.files import SandboxFiles

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}")
_ID = re.compile(r"[0-9]{1,9}")


class UserAccounts:
    """A user is resolved once, so that an agent's edits cannot change who a later command runs as."""

    def __init__(self, files: "SandboxFiles") -> None:
        self._files = files
        self._known: dict[str, User] = {}
        #: False where the backend can map no id but root's.
        self.many = True

    async def resolve(self, user: str) -> User:
        """`user` is a name or a number, with `:group` where the group is not the user's own."""
        if user not in self._known:
            found = await self._find(user)
            if found is None:
                raise ConfigError(
                    f"The sandbox has no user or group {user!r}. "
                    "Add it in the Dockerfile, or name one that exists.",
                    kind="no-such-user",
                )
            self._require_mapping(user, found.uid or found.gid)
            self._known[user] = found
        return self._known[user]

    def forget(self) -> None:
        self._known.clear()

    async def add(self, name: str) -> User:
        if await self._find(name):
            return await self.resolve(name)
        if not _NAME.fullmatch(name):
            raise ConfigError(f"{name!r} cannot be a user's name. Use up to 32 letters, digits, `_` and `-`.")
        self._require_mapping(name, 1)
        users, groups = await self._table("passwd", 6), await self._table("group", 4)
        taken = {int(row[2]) for row in users + groups}
        uid = next(number for number in itertools.count(1000) if number not in taken)
        gid = next((int(row[2]) for row in groups if row[0] == name), uid)
        shell = "/bin/bash" if await self._files.scan(["/bin/bash"], depth=0) else "/bin/sh"
        await self._append("passwd", f"{name}:*:{uid}:{gid}::/home/{name}:{shell}")
        if gid == uid:
            await self._append("group", f"{name}:x:{gid}:")
        await self._files.make_dir("/home")
        await self._files.make_dir(f"/home/{name}", owner=name)
        return await self.resolve(name)

    def _require_mapping(self, user: str, number: int) -> None:
        if number and not self.many:
            raise UnsupportedError(
                f"This sandbox has no user but root, and {user!r} is needed. For the local sandbox, install "
                "newuidmap (the package uidmap) and give your account a range in /etc/subuid and /etc/subgid."
            )

    async def _find(self, user: str) -> User | None:
        name, _, group = user.partition(":")
        users, groups = await self._table("passwd", 6), await self._table("group", 4)
        row = next((row for row in users if name in (row[0], row[2]) and _ID.fullmatch(row[3])), None)
        if name in ("", "root", "0"):
            row = row or ["root", "", "0", "0", "", "/root"]
        elif row is None and _ID.fullmatch(name):
            row = [name, "", name, "0", "", "/"]
        gid = next((row[2] for row in groups if row[0] == group), group)
        if row is None or (group and not _ID.fullmatch(gid)):
            return None
        others = () if group else tuple(int(other[2]) for other in groups if row[0] in other[3].split(","))
        return User(row[0], int(row[2]), int(gid or row[3]), row[5] or "/", others)

    async def _text(self, table: str) -> str:
        return (await self._files.read_file(f"/etc/{table}", follow=True) or b"").decode(errors="replace")

    async def _table(self, table: str, width: int) -> list[list[str]]:
        rows = (line.split(":") for line in (await self._text(table)).splitlines())
        return [row for row in rows if len(row) >= width and _ID.fullmatch(row[2])]

    async def _append(self, table: str, line: str) -> None:
        await self._files.write_file(
            f"/etc/{table}", "\n".join([*(await self._text(table)).splitlines(), line, ""])
        )
