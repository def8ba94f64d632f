"""The one archive that a build on Daytona takes: the task's context, with our files in a folder of it."""

import io
import posixpath
import tarfile
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from json import dumps
from pathlib import Path

from pytest_benchflow.core.backend import Mount
from pytest_benchflow.core.dockerfile import Instruction
from pytest_benchflow.core.errors import BuildError
from pytest_benchflow.sandbox.cloud.archives import mounted, plain
from pytest_benchflow.sandbox.cloud.recipe import ImageRecipe, copied
from pytest_benchflow.sandbox.context import context_files

OWN = ".benchflow-build"
DOCKERFILE = f"{OWN}/Dockerfile"
#: The context once more, for the steps that would otherwise copy our folder along with it.
_CLEAN = f"{OWN}/context"


def pack_context(recipe: ImageRecipe, shim: Path, mounts: Sequence[Mount], target: Path) -> None:
    """Equal content gives equal bytes, by which Daytona knows an upload and a build that it has already."""
    steps = [_confined(step) for step in recipe.steps]
    lines = [*(step.text for step in steps), *recipe.closing(f"{OWN}/home")]
    lines += [f"COPY {dumps([f'{OWN}/mount-{n}/', f'{each.target}/'])}" for n, each in enumerate(mounts)]
    try:
        with tarfile.open(target, "w") as archive:
            if recipe.context:
                names = [name for name, _ in context_files(recipe.context, recipe.dockerfile)]
                for name in names:
                    archive.add(recipe.context / name, name, recursive=False, filter=plain)
                for name in ["", *names] if tuple(steps) != recipe.steps else ():
                    source = recipe.context.resolve() / name
                    archive.add(source, posixpath.join(_CLEAN, name), recursive=False, filter=plain)
            _add_bytes(archive, DOCKERFILE, "\n".join([*lines, ""]).encode(), 0o644)
            _add_bytes(archive, f"{DOCKERFILE}.dockerignore", b"# What is ignored was left out.\n", 0o644)
            _add_bytes(archive, f"{OWN}/home/shim", shim.read_bytes(), 0o755)
            _add_bytes(archive, f"{OWN}/home/facts", b"", 0o666)
            for number, mount in enumerate(mounts):
                archive.add(mount.source.resolve(), f"{OWN}/mount-{number}", filter=mounted)
    except OSError as error:
        raise BuildError(f"{recipe.origin}: its files cannot be packed ({error}). Check them.") from None


def _confined(step: Instruction) -> Instruction:
    words = copied(step)
    sources = [f"{_CLEAN}/{_relative(word)}" if _reaches_ours(word) else word for word in words[:-1]]
    if sources == words[:-1]:
        return step
    return replace(step, text=f"{step.name} {step.flags}{dumps([*sources, words[-1]], ensure_ascii=False)}")


def _relative(source: str) -> str:
    return posixpath.normpath("/" + source.strip("\"'").lstrip("/"))[1:]


def _reaches_ours(source: str) -> bool:
    first = _relative(source).partition("/")[0]
    return not first or fnmatchcase(OWN, first)


def _add_bytes(archive: tarfile.TarFile, name: str, data: bytes, mode: int) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(data), mode
    archive.addfile(entry, io.BytesIO(data))
