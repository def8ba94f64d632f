"""The part of this machine that stands in for a base image.

It is an allow-list: whatever is not named here is out of a sandbox's sight.
"""

import asyncio
import functools
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_benchflow.core.cache import cache_dir, cached_folder
from pytest_benchflow.core.names import short_hash

HOSTNAME = "sandbox"
#: Holds `python` and `python3`, for the interpreter that runs us.
PYTHON_LINKS = "/opt/python/bin"
#: A cached system or image is removed once it has not been used for this long.
FORGET_AFTER_SEC = 30 * 86400

#: The ids of people's accounts. The others are the system's.
_ORDINARY_IDS = range(1000, 65534)
#: Part of the cache's key. Raise it when what `_build_base` makes changes.
_LAYOUT_VERSION = 2
_PROGRAM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
_PACKAGE_STATE = ("/var/lib/dpkg", "/var/lib/rpm")
#: Small enough to copy, which saves each sandbox a mount.
_COPIED_FOLDERS = ("/etc", "/var/lib/ucf", "/var/cache/debconf")
_EMPTY_FOLDERS = """home mnt opt srv media proc sys dev run/lock var/mail var/spool var/local var/opt
    var/backups var/lib/apt/lists/partial var/cache/apt/archives/partial var/log/apt etc/apt/apt.conf.d"""
#: Readable by all, yet about this machine's people and secrets rather than its programs.
_PERSONAL = re.compile(
    r"/etc/(environment|machine-id|hosts|hostname|mtab|fstab|resolv\.conf|(passwd|group|g?shadow|sub[ug]id)-?"
    r"|pip\.conf|npmrc|gitconfig|uv|apt/auth\.conf(\.d)?|docker|kubernetes|rancher|NetworkManager|netplan|ssh/ssh_host.*)"
)


@dataclass(frozen=True)
class HostSystem:
    """The layers that make up a local sandbox's base image. `key` changes when this machine's programs do."""

    key: str
    #: The lowest layer of the root, with a copy of /etc.
    base: Path
    #: The host's folders that show through, each under an overlay of its own.
    overlays: tuple[Path, ...]
    #: Files that lie beside a mount point, where no overlay can go. They show read-only.
    files: tuple[Path, ...]


def mount_table() -> dict[Path, str]:
    """Return the type of the file system at each mount point."""
    table = {}
    for line in Path("/proc/self/mountinfo").read_text(errors="surrogateescape").splitlines():
        # The fifth field is the mount point, in which spaces and the like are octal escapes.
        point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), line.split(" ")[4])
        table[Path(point)] = line.partition(" - ")[2].split(" ")[0]
    return table


def python_prefix() -> Path | None:
    """Return where the running Python is installed, or None if that folder holds the user's files too."""
    prefix = Path(sys.base_prefix).resolve()
    home = Path.home().resolve()
    return None if home.is_relative_to(prefix) or prefix == home / ".local" else prefix


@functools.cache
def _find_visible_paths() -> tuple[str, tuple[Path, ...]]:
    """Return a cache key for this machine's system, and the paths of it that a sandbox sees."""
    folders = [
        path
        for path in map(Path, _PROGRAM_FOLDERS + _PACKAGE_STATE)
        if path.is_dir() and not path.is_symlink()
    ]
    prefix = python_prefix()
    if prefix and not any(prefix.is_relative_to(folder) for folder in folders):
        folders.append(prefix)
    above_mounts: set[Path] = set()
    for point in mount_table():
        above_mounts.update(point.parents)
    found: list[Path] = []
    for folder in folders:
        found += _split_around_mounts(folder, above_mounts)
    visible_paths = tuple(found)
    # Installing a package or a certificate changes one of these.
    watched = ("/etc", "/etc/ssl/certs", "/usr/bin", "/usr/local/bin", "/var/lib/dpkg/status")
    times = [path.stat().st_mtime_ns for path in map(Path, watched) if path.exists()]
    return short_hash(ascii((_LAYOUT_VERSION, os.geteuid(), visible_paths, times, prefix)), 16), visible_paths


def _split_around_mounts(path: Path, above_mounts: set[Path]) -> Iterator[Path]:
    """Yield `path`, or if a mount lies inside it, its children, each split in the same way.

    In a user namespace, no overlay can lie on a folder that has a mount inside.
    """
    if path in above_mounts:
        for child in sorted(path.iterdir()):
            yield from _split_around_mounts(child, above_mounts)
    else:
        yield path


async def host_system() -> HostSystem:
    """Return this machine's system, building its base layer in the cache if need be."""
    key, visible_paths = _find_visible_paths()
    folder = await cached_folder(
        "local", f"system-{key}", lambda draft: asyncio.to_thread(_build_base, draft, visible_paths)
    )
    os.utime(folder)  # Marks it as used, so that it does not expire.
    real = [path for path in visible_paths if not path.is_symlink()]
    overlays = tuple(path for path in real if path.is_dir())
    files = tuple(path for path in real if path.is_file())
    return HostSystem(key, folder / "root", overlays, files)


def _build_base(draft: Path, visible_paths: tuple[Path, ...]) -> None:
    """Make `draft/root`, the lowest layer: a copy of /etc, empty folders, and a place for each overlay."""
    _remove_unused_cache()
    draft.chmod(0o700)
    root = draft / "root"
    for folder in _COPIED_FOLDERS:
        _copy_public(Path(folder), root, files=True)
    for name in (*_EMPTY_FOLDERS.split(), "root", "tmp", "var/tmp", PYTHON_LINKS[1:]):
        _make_folder(root / name)
    program_links = [Path(name) for name in _PROGRAM_FOLDERS if Path(name).is_symlink()]
    for path in dict.fromkeys((*visible_paths, *program_links)):
        inside = root / path.relative_to("/")
        _make_folder(inside.parent)
        if path.is_symlink():
            inside.symlink_to(path.readlink())
        elif path.is_dir():
            _make_folder(inside)
            # When we are not root, the host's folders belong to `nobody` inside. Copies of the folders that
            # we own, in this layer, make them writable.
            if os.geteuid() != 0:
                _copy_public(path, root, files=path.is_relative_to("/var"))
    for name in ("tmp", "var/tmp", "run/lock"):
        (root / name).chmod(0o1777)
    (root / "root").chmod(0o755 if any((root / "root").iterdir()) else 0o700)
    python = Path(getattr(sys, "_base_executable", sys.executable)).resolve()
    links = {"var/run": "/run", "var/lock": "/run/lock", "etc/mtab": "/proc/self/mounts"}
    if python_prefix():
        links |= {f"{PYTHON_LINKS[1:]}/{name}": str(python) for name in ("python", "python3")}
    for name, target in links.items():
        (root / name).symlink_to(target)
    for name, text in _generated_etc_files().items():
        (root / "etc" / name).write_text(text, errors="surrogateescape")
        (root / "etc" / name).chmod(0o640 if name == "shadow" else 0o644)


def _make_folder(path: Path) -> None:
    """Make a folder and its missing parents with mode 755, whatever the umask is."""
    if not path.is_dir():
        _make_folder(path.parent)
        path.mkdir()
        path.chmod(0o755)


def _copy_public(source: Path, root: Path, *, files: bool) -> None:
    """Copy into `root` what every user may read under `source`: its folders, and with `files` the rest."""
    _make_folder(root / source.relative_to("/"))
    with suppress(PermissionError, FileNotFoundError), os.scandir(source) as entries:
        for entry in entries:
            if _PERSONAL.fullmatch(entry.path) or not (files or entry.is_dir(follow_symlinks=False)):
                continue
            with suppress(PermissionError, FileNotFoundError):
                mode = entry.stat(follow_symlinks=False).st_mode
                target = root / entry.path[1:]
                if stat.S_ISDIR(mode) and mode & stat.S_IXOTH:
                    _copy_public(Path(entry.path), root, files=files)
                elif stat.S_ISLNK(mode):
                    target.symlink_to(Path(entry.path).readlink())
                elif stat.S_ISREG(mode) and mode & stat.S_IROTH:
                    shutil.copyfile(entry.path, target).chmod(mode & 0o755)
                elif entry.name.startswith("lock"):
                    target.touch()


def _generated_etc_files() -> dict[str, str]:
    """Return the text of each file in /etc that replaces the host's. People's accounts are left out."""

    def read(name: str) -> str:
        path = Path("/etc", name)
        return path.read_text(errors="surrogateescape") if path.is_file() else ""

    def system_accounts(name: str) -> list[list[str]]:
        rows = [line.split(":") for line in read(name).splitlines()]
        return [
            row for row in rows if len(row) > 3 and row[2].isdecimal() and int(row[2]) not in _ORDINARY_IDS
        ]

    users = system_accounts("passwd")
    return {
        "passwd": "".join(":".join([row[0], "x", *row[2:]]) + "\n" for row in users),
        "shadow": "".join(f"{row[0]}:*:20000:0:99999:7:::\n" for row in users),
        "group": "".join(f"{row[0]}:x:{row[2]}:\n" for row in system_accounts("group")),
        "hostname": f"{HOSTNAME}\n",
        "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost ip6-localhost ip6-loopback\n",
        "resolv.conf": read("resolv.conf"),
        "environment": "",
        # apt's own user may have no id here.
        "apt/apt.conf.d/99sandbox": 'APT::Sandbox::User "root";\n',
    }


def _remove_unused_cache() -> None:
    """Remove old systems and images. Each upgrade of the machine makes a new system, and new images."""
    for folder in cache_dir("local").glob("*-*"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > FORGET_AFTER_SEC:
                shutil.rmtree(folder)
