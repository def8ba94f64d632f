"""Building and opening local sandboxes in tests."""

import secrets
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from pytest_benchflow.core.backend import ImageSpec, ProviderSettings, SandboxSpec
from pytest_benchflow.core.errors import BenchError
from pytest_benchflow.sandbox.live import start_sandbox
from pytest_benchflow.sandbox.registry import get_provider
from tests.support.backends import skip_without

ROOT = Path(__file__).parents[2]
NOBODY = 65534


async def local_provider(**options):
    provider = get_provider("local", ProviderSettings(options))
    try:
        await provider.check()
    except BenchError as error:
        skip_without("local", f"NO LOCAL SANDBOX: {error}")
    return provider


async def build(folder, dockerfile="FROM ubuntu:24.04\n", log=lambda _: None, timeout_sec=600):
    folder.mkdir(exist_ok=True)
    (folder / "Dockerfile").write_bytes(dockerfile if isinstance(dockerfile, bytes) else dockerfile.encode())
    spec = ImageSpec("test", folder, folder / "Dockerfile", timeout_sec=timeout_sec)
    return await (await local_provider()).build(spec, log)


@asynccontextmanager
async def opened(image, options=None, **spec):
    provider = await local_provider(**options or {})
    sandbox = await start_sandbox(provider, SandboxSpec("test", image, secrets.token_hex(4), **spec), print)
    try:
        yield sandbox
    finally:
        await sandbox.stop()


async def sh(sandbox, script, **options):
    result = await sandbox.exec(f"set -e\n{script}", **options)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def as_nobody(home, subordinate_ids):
    """Commands that prepare a mount namespace for a user who is not root, and the one that becomes them."""
    (home / "ids").write_text("nobody:3000000:65536\n" * subordinate_ids)
    ids = f"for f in /etc/subuid /etc/subgid; do [ ! -e $f ] || mount --bind {home}/ids $f; done"
    return f"{_opened_to_all(home)}\n{ids}", f"setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups"


def _opened_to_all(home):
    """Commands that let any user reach our Python and source, where those lie in root's home."""
    needed = sorted({Path(path).resolve() for path in (sys.base_prefix, sys.prefix, ROOT)})
    closed = {up for path in needed for up in path.parents if not up.stat().st_mode & 1}
    lines = []
    for number, folder in enumerate(closed):
        held = f"{home}/held{number}"
        lines += [f"mkdir -p {held}; mount --rbind {folder} {held}; mount -t tmpfs -o mode=755 none {folder}"]
        inside = [path for path in needed if folder in path.parents]
        lines += [
            f"mkdir -p {path}; mount --bind {held}/{path.relative_to(folder)} {path}" for path in inside
        ]
        lines += [f"umount -l {held}"]
    return "\n".join(lines)
