"""Finding the shim for an architecture: in the wheel, else compiled once into the cache."""

import asyncio
import os
import shutil
from pathlib import Path

from pytest_benchflow.core.cache import cached_folder
from pytest_benchflow.core.errors import UnsupportedError
from pytest_benchflow.sandbox.shim.compiler import ARCHES, SOURCES, build_name, compile_shim


async def shim_binary(arch: str) -> Path:
    """Return the path of the shim for `arch`, compiling it first if need be.

    The program is called `shim`, and is alone in a folder whose name changes with its content.
    """
    if arch not in ARCHES:
        raise UnsupportedError(
            f"Sandboxes run on {' and '.join(ARCHES)}, not {arch}. Use an image for one of those."
        )
    shipped = SOURCES / "bin" / build_name(arch) / "shim"
    if os.access(shipped, os.X_OK):
        return shipped

    def copy_or_compile(target: Path) -> None:
        if shipped.is_file():  # Some installers drop the executable bit.
            shutil.copyfile(shipped, target).chmod(0o755)
        else:
            compile_shim(arch, target)

    try:
        folder = await cached_folder(
            "shim", build_name(arch), lambda draft: asyncio.to_thread(copy_or_compile, draft / "shim")
        )
    except RuntimeError as problem:
        raise UnsupportedError(
            f"The sandbox's helper program could not be compiled: {problem}\n"
            "Install pytest-benchflow from a wheel, or run `pip install ziglang`."
        ) from None
    return folder / "shim"
