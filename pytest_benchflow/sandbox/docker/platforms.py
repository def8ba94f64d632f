"""Processor architectures, and the names that engines have for them."""

from typing import Literal

from pytest_benchflow.core.errors import UnsupportedError

Arch = Literal["x86_64", "aarch64"]
ARCHES: dict[str, Arch] = {"amd64": "x86_64", "x86_64": "x86_64", "arm64": "aarch64", "aarch64": "aarch64"}
#: Each architecture as a platform such as `linux/amd64` names it.
PLATFORM_ARCH = {"x86_64": "amd64", "aarch64": "arm64"}


def arch_of(platform: str) -> Arch:
    """The architecture in `linux/arm64/v8`, `amd64` and the like."""
    if arch := ARCHES.get(platform.removeprefix("linux/").partition("/")[0]):
        return arch
    raise UnsupportedError(f"The platform {platform!r} is not supported. Use linux/amd64 or linux/arm64.")


def platform_of(arch: Arch) -> str:
    """The architecture as `--platform` takes it."""
    return f"linux/{PLATFORM_ARCH[arch]}"
