"""The local sandbox for a user who is not root, and where the cache cannot hold an overlay."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from shlex import quote

import pytest

from pytest_benchflow.sandbox.shim.binary import shim_binary
from pytest_benchflow.sandbox.shim.compiler import host_arch
from tests.support.local import NOBODY, ROOT, as_nobody, local_provider

SCRIPT = """
import asyncio, pathlib
from pytest_benchflow.core.errors import UnsupportedError
from tests.support.local import build, opened, sh
async def main():
    steps = "FROM python:3\\nRUN touch /usr/bin/new && echo x >> /etc/hosts\\n"
    steps += "RUN rm -r /var/log && mkdir /var/log\\n"
    async with opened(await build(pathlib.Path.home() / "context", steps)) as sandbox:
        print(await sh(sandbox, "id -u; ls /usr/bin/new; ls /var/log; python -c 'print(6 * 7)'"), end="")
        async with sandbox.private_view(["/tests"]) as view:
            await view.write_file("/tests/secret", b"")
            assert await sh(sandbox, "ls /tests") == ""
        try:
            await sandbox.add_user("bob")
            print(await sh(sandbox, "mkdir -m 700 ~/own; touch ~/own/file; whoami", user="bob"), end="")
        except UnsupportedError as error:
            print(error)
asyncio.run(main())
"""


@pytest.fixture(scope="module")
def home():
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv, to play other users and machines")
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, NOBODY, NOBODY)
        Path(folder, "context").mkdir()
        Path(folder, "context/Dockerfile").touch()
        os.chown(Path(folder, "context/Dockerfile"), NOBODY, NOBODY)
        yield Path(folder)


async def run_script_in_namespace(home, cache, setup, prefix=""):
    """Run the shell commands `setup`, then `SCRIPT` after `prefix`, in a new mount namespace."""
    await local_provider()
    shim = (await shim_binary(host_arch())).parent
    script = f"""set -e\n{setup}\nmkdir -p {cache}/shim; cp -a {home}/{shim.name} {cache}/shim/
        chown {NOBODY if prefix else 0} {cache} {cache}/shim
        {prefix} {quote(sys.executable)} -B -c "$0"; ls {cache}/local/sandboxes"""
    shutil.copytree(shim, home / shim.name, dirs_exist_ok=True)
    env = {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "PYTEST_BENCHFLOW_CACHE": str(cache),
        "PYTHONPATH": ROOT,
    }
    done = subprocess.run(
        ["unshare", "-m", "sh", "-c", script, SCRIPT], env=env, cwd=home, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("subordinate_ids", [False, True])
async def test_without_root(home, subordinate_ids):
    if subordinate_ids and not (shutil.which("newuidmap") and Path("/etc/subuid").exists()):
        pytest.skip("newuidmap is not installed")
    setup, become = as_nobody(home, subordinate_ids)
    cache = "mkdir -p cache; mount -t tmpfs none cache"
    output = await run_script_in_namespace(home, home / "cache", f"{setup}\n{cache}", become)
    assert output.startswith("0\n/usr/bin/new\n42\n")
    assert output.endswith("42\nbob\n" if subordinate_ids else "/etc/subuid and /etc/subgid.\n")


async def test_on_an_overlay_as_in_a_container(home):
    layers = ",".join(f"{name}dir={home}/disk/{name}" for name in ("lower", "upper", "work"))
    setup = "mkdir disk merged; mount -t tmpfs none disk; mkdir disk/lower disk/upper disk/work; "
    setup += f"mount -t overlay -o {layers} overlay merged"
    assert await run_script_in_namespace(home, home / "merged/cache", setup) == "0\n/usr/bin/new\n42\nbob\n"
