"""Telling what a solution wrote itself from the packages that it installed, and from caches and logs."""

import posixpath
import re
from collections.abc import Collection, Mapping
from posixpath import dirname

from pytest_benchflow.agents.protocol import AGENT_ROOT
from pytest_benchflow.rewards.hardening.provenance import PACKAGE_DATABASES, recorded_files
from pytest_benchflow.rewards.mutations.edits import as_text, mentions
from pytest_benchflow.rewards.workspace.paths import lstat, path_prefixes, under
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry

#: The folders in which package managers keep what they install or download.
_PACKAGES = re.compile(
    r"/(site-packages|dist-packages|node_modules|\.cache|\.npm|\.cargo|\.rustup|\.m2|\.gradle|\.gem|\.opam"
    r"|go/pkg|\.local/(bin|share/uv))(/|$)"
)
#: Where a system's package manager and its scripts write.
_SYSTEM_FOLDERS = ("/usr", "/etc", "/var", "/opt", "/bin", "/sbin", "/lib", "/lib64")
_NEVER_WORK = ("/logs/agent", "/var/log", "/var/cache", "/run", "/solution", "/oracle", AGENT_ROOT)
#: Caches, logs, and what programs write as they run or as an account is made.
_BY_PRODUCT = re.compile(
    r"/(__pycache__|\.\w+_cache|[^/]*\.egg-info|target/(debug|release)/\.?(deps|build|fingerprint|incremental)"
    r"|CMakeFiles)(/|$)|\.(log|pid|lock|pyc|o|bak|orig|swp|tmp)$|(-wal|-shm|-journal)$"
    r"|/(nohup\.out|\.\w+_history|\.gitconfig|\.viminfo|\.wget-hsts|\.bash_logout|known_hosts)$"
    r"|^/etc/(passwd|g?shadow|group|sub[ug]id|ld\.so\.cache)-?$|^/home/[^/]+/\.(bashrc|profile)$"
)


def may_be_from_package(path: str) -> bool:
    """Whether a path lies where package managers put their files and their records."""
    is_in_system = under(path, "/usr", "/var/lib", "/etc/alternatives") and not under(path, "/usr/local/bin")
    return is_in_system or _PACKAGES.search(path) is not None


def is_by_product(path: str, instruction: str) -> bool:
    """Whether a path is a cache or a log. One with such a name that the instruction asks for is not."""
    if under(path, *_NEVER_WORK):
        return True
    return _BY_PRODUCT.search(path) is not None and not mentions(instruction, posixpath.basename(path))


async def installed_paths(
    sandbox: LiveSandbox,
    changed: Mapping[str, Entry],
    workspace: str | None,
    since_ns: int,
    *,
    from_index_only: bool = False,
) -> set[str]:
    """Those of the paths that have changed since `since_ns` which a package manager wrote.

    `from_index_only` leaves out the Python packages that were built from a folder, which may hold the work.
    """
    environments = {dirname(path) for path in changed if path.endswith(("/pyvenv.cfg", "/conda-meta"))}
    databases = await lstat(sandbox, PACKAGE_DATABASES, depth=1)
    last_install_ns = max((entry.ctime_ns for entry in databases.values()), default=0)

    def is_from_system(path: str, entry: Entry) -> bool:
        is_shared_place = under(path, *_SYSTEM_FOLDERS) and not under(
            path, "/usr/local/bin", workspace or "/tmp"
        )
        # A later `chown` or `chmod` moves only the first of these times.
        is_as_old = entry.ctime_ns <= last_install_ns or since_ns <= entry.mtime_ns <= last_install_ns
        return is_shared_place and is_as_old

    installed = {
        path
        for path, entry in changed.items()
        if _PACKAGES.search(path)
        or is_from_system(path, entry)
        or environments.intersection(path_prefixes(path))
    }
    for record in (path for path in changed if path.endswith(".dist-info/RECORD") and changed[path].is_file):
        listed = recorded_files(dirname(record), as_text(await sandbox.read_file(record) or b"")).keys()
        if from_index_only and f"{dirname(record)}/direct_url.json" in changed:
            installed -= {*listed, dirname(record)}
        else:
            installed |= listed & changed.keys()
    return installed


def is_written_by(script: str, path: str) -> bool:
    """Whether a script names a path where it would write to it, as after `>`, `tee`, `cp` or `sed -i`."""
    writes = r"(>|\b(tee|cp|mv|install|patch|sed|open)\b.*)\s*[\"']?"
    return path in script and re.search(rf"{writes}{re.escape(path)}(?![\w./-])", script) is not None


async def system_settings(sandbox: LiveSandbox, paths: Collection[str]) -> set[str]:
    """Those of the paths that are settings files of a Debian package."""
    in_etc = [path for path in paths if under(path, "/etc")]
    status = as_text(await sandbox.read_file("/var/lib/dpkg/status") or b"") if in_etc else ""
    return {path for path in in_etc if f"\n {path} " in status}
