"""Finding out which C library an image has, which decides the bundle that an agent needs."""

import secrets
from dataclasses import replace
from typing import Literal, cast

from pytest_benchflow.core.backend import Image, Network, SandboxProvider, SandboxSpec
from pytest_benchflow.core.cache import cache_dir, locked
from pytest_benchflow.core.files import write_atomically
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.sandbox.live import start_sandbox

Libc = Literal["glibc", "musl", "none"]


async def image_libc(provider: SandboxProvider, image: Image, job_id: str) -> Libc:
    """Return the C library whose loader the image has. The first call for an image starts a sandbox."""
    cached = cache_dir("libc") / short_hash(repr((provider.name, image.ref)), 32)
    if not cached.is_file():
        async with locked(f"libc-{cached.name}"):
            if not cached.is_file():
                write_atomically(cached, (await _look_in_sandbox(provider, image, job_id)).encode())
    return cast(Libc, cached.read_text())


async def _look_in_sandbox(provider: SandboxProvider, image: Image, job_id: str) -> Libc:
    bare = replace(image, user="root", entrypoint=())
    # An offline task must also run where no sandbox can have a network.
    network = Network("no-network" if "no-network" in provider.capabilities.features else "public")
    spec = SandboxSpec(f"libc-{secrets.token_hex(4)}", bare, job_id, lifetime_sec=600, network=network)
    sandbox = await start_sandbox(provider, spec, lambda _: None)
    try:
        found = await sandbox.scan(
            [f"/lib/ld-musl-{image.arch}.so.1", "/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1"],
            depth=0,
        )
        alpine = await sandbox.scan(["/etc/alpine-release"], depth=0)
    finally:
        await sandbox.stop()
    has_musl = any("ld-musl" in path for path in found)
    has_glibc = any("ld-linux" in path for path in found)
    # Alpine's gcompat has glibc's loader by name only.
    if has_musl and (alpine or not has_glibc):
        return "musl"
    return "glibc" if has_glibc else "none"
