"""Compiling the shim. The build hook loads this file alone, so it imports only the standard library."""

import hashlib
import importlib.util
import platform
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

ARCHES = ("x86_64", "aarch64")
SOURCES = Path(__file__).parent
_FLAGS = (
    "-std=gnu11",
    "-O2",
    "-Wall",
    "-s",
    "-static",
    "-nostdlib",
    "-ffreestanding",
    "-fno-builtin",
    "-fno-stack-protector",
    "-fno-pie",
    "-fno-strict-aliasing",
    "-fno-asynchronous-unwind-tables",
)
_LINUX_ARCH_NAMES = {"arm64": "aarch64", "amd64": "x86_64"}


def host_arch() -> str:
    """Return this machine's architecture, as Linux names it."""
    machine = platform.machine()
    return _LINUX_ARCH_NAMES.get(machine.lower(), machine)


@cache
def build_name(arch: str) -> str:
    """Return the name of the folder for the shim for `arch`. It changes with the sources and flags."""
    digest = hashlib.sha256(" ".join(_FLAGS).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return f"{arch}-{digest.hexdigest()[:16]}"


def compile_shim(arch: str, target: Path) -> None:
    """Compile the shim for `arch` to `target`. Raise `RuntimeError` if no compiler is there or succeeds."""
    compilers = []
    if sys.platform == "linux" and arch == host_arch() and shutil.which("cc"):
        compilers.append(["cc", "-no-pie"])
    if importlib.util.find_spec("ziglang"):
        compilers.append([sys.executable, "-m", "ziglang", "cc", f"--target={arch}-linux-none"])
    problem = f"no C compiler for {arch} is installed"
    for compiler in compilers:
        command = [*compiler, *_FLAGS, "-o", str(target), *map(str, sorted(SOURCES.glob("*.c")))]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode == 0:
            target.chmod(0o755)
            return
        problem = done.stderr.strip()
    raise RuntimeError(problem)
