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
from pytest_benchflow.sandbox.cloud.archives import mount_entry, reproducible_entry
from pytest_benchflow.sandbox.cloud.recipe import ImageRecipe, copy_paths
from pytest_benchflow.sandbox.context import context_files

#: The folder in the archive that holds our files.
OUR_FOLDER = ".benchflow-build"
DOCKERFILE = f"{OUR_FOLDER}/Dockerfile"
#: The context once more, for the instructions that would otherwise copy our folder along with it.
_CLEAN_COPY = f"{OUR_FOLDER}/context"


def pack_context(recipe: ImageRecipe, shim: Path, mounts: Sequence[Mount], target: Path) -> None:
    """Write the build's archive to `target`: the task's context, the Dockerfile, the shim and `mounts`.

    Equal content gives equal bytes, by which Daytona knows an upload and a build that it has already.
    """
    instructions = [_without_our_folder(instruction) for instruction in recipe.instructions]
    lines = [
        *(instruction.text for instruction in instructions),
        *recipe.closing_instructions(f"{OUR_FOLDER}/home"),
    ]
    for number, mount in enumerate(mounts):
        paths = [f"{OUR_FOLDER}/mount-{number}/", f"{mount.target}/"]
        lines.append(f"COPY {dumps(paths)}")
    needs_clean_copy = tuple(instructions) != recipe.instructions
    try:
        with tarfile.open(target, "w") as archive:
            if recipe.context:
                names = [name for name, _ in context_files(recipe.context, recipe.dockerfile)]
                for name in names:
                    archive.add(recipe.context / name, name, recursive=False, filter=reproducible_entry)
                if needs_clean_copy:
                    for name in ["", *names]:
                        source = recipe.context.resolve() / name
                        copy_name = posixpath.join(_CLEAN_COPY, name)
                        archive.add(source, copy_name, recursive=False, filter=reproducible_entry)
            _add_bytes(archive, DOCKERFILE, "\n".join([*lines, ""]).encode(), 0o644)
            _add_bytes(archive, f"{DOCKERFILE}.dockerignore", b"# What is ignored was left out.\n", 0o644)
            _add_bytes(archive, f"{OUR_FOLDER}/home/shim", shim.read_bytes(), 0o755)
            _add_bytes(archive, f"{OUR_FOLDER}/home/facts", b"", 0o666)
            for number, mount in enumerate(mounts):
                archive.add(mount.source.resolve(), f"{OUR_FOLDER}/mount-{number}", filter=mount_entry)
    except OSError as error:
        raise BuildError(f"{recipe.origin}: its files cannot be packed ({error}). Check them.") from None


def _without_our_folder(instruction: Instruction) -> Instruction:
    """The instruction, with each source that would match our folder taken from the clean copy instead."""
    words = copy_paths(instruction)
    sources = [
        f"{_CLEAN_COPY}/{_relative(word)}" if _matches_our_folder(word) else word for word in words[:-1]
    ]
    if sources == words[:-1]:
        return instruction
    paths = dumps([*sources, words[-1]], ensure_ascii=False)
    return replace(instruction, text=f"{instruction.name} {instruction.flags}{paths}")


def _relative(source: str) -> str:
    """A source of a COPY as a normalised path from the top of the context."""
    return posixpath.normpath("/" + source.strip("\"'").lstrip("/"))[1:]


def _matches_our_folder(source: str) -> bool:
    first = _relative(source).partition("/")[0]
    return not first or fnmatchcase(OUR_FOLDER, first)


def _add_bytes(archive: tarfile.TarFile, name: str, data: bytes, mode: int) -> None:
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode = len(data), mode
    archive.addfile(entry, io.BytesIO(data))
