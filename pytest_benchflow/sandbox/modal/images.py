"""A recipe as layers for Modal's builder. Each function writes what it needs into a scratch folder."""

import json
import re
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path

import modal

from pytest_benchflow.core.backend import Mount
from pytest_benchflow.core.dockerfile import Instruction
from pytest_benchflow.core.dockerignore import IgnoreRules
from pytest_benchflow.core.errors import UnsupportedError
from pytest_benchflow.sandbox.cloud.archives import mount_entry
from pytest_benchflow.sandbox.cloud.recipe import ImageRecipe, copy_paths
from pytest_benchflow.sandbox.shim.connection import MOUNTS_FOLDER

#: A source for which ADD may do more than COPY: a URL, a repository, an archive, or one that we cannot read.
_NEEDS_ADD = re.compile(r"://|^git@|[$\s]|\.(tar|tgz|tbz2?|txz|gz|bz2|xz|zst)$")


def task_image(recipe: ImageRecipe, shim: Path, folder: Path) -> modal.Image:
    """The definition of the task's image, with the shim. Raises if a RUN follows a USER other than root."""
    for instruction, stage in recipe.stages():
        if instruction.name == "RUN" and (stage.user or "root").partition(":")[0] not in ("root", "0"):
            raise UnsupportedError(
                f"{recipe.origin}: Modal builds as root, so what `RUN` makes after `USER {stage.user}` would "
                "not belong to that user. Move USER below the last RUN, or choose another --sandbox."
            )
    (folder / "home").mkdir()
    shutil.copyfile(shim, folder / "home/shim").chmod(0o755)
    (folder / "home/facts").touch()
    (folder / "home/facts").chmod(0o666)
    (folder / "Dockerfile").write_text(
        "".join(f"{_as_copy(instruction)}\n" for instruction in recipe.instructions), "utf-8"
    )
    context = (recipe.context or folder).absolute()
    rules = IgnoreRules.of(context, recipe.dockerfile)
    platform = recipe.spec.platform
    if platform:
        platform = f"linux/{recipe.cpu_arch}"
    image = modal.Image.from_dockerfile(
        folder / "Dockerfile",
        context_dir=context,
        ignore=lambda path: rules.ignores(path.as_posix()),
        platform=platform,
    )
    # An ARG ends with its layer, and the user's name may be in one.
    arguments = [
        f"ARG {instruction.value}"
        for instruction in recipe.instructions
        if instruction.name == "ARG" and "=" in instruction.value
    ]
    # A command on Modal cannot be given a user, and the shim must be root.
    instructions = [*arguments, *recipe.closing_instructions("home"), "USER root"]
    return image.dockerfile_commands(instructions, context_dir=folder, ignore=())


def with_mounts(image: modal.Image, mounts: Sequence[Mount], folder: Path) -> modal.Image:
    """The image with `mounts` copied in, as an archive: Modal's own upload turns links into copies."""
    with tarfile.open(folder / "mounts.tar", "w") as archive:
        for mount in mounts:
            archive.add(mount.source.resolve(), mount.target.lstrip("/"), filter=mount_entry)
    unpack = ["/bin/sh", "-c", f"tar -xf {MOUNTS_FOLDER}/mounts.tar -C / && rm {MOUNTS_FOLDER}/mounts.tar"]
    instructions = [f"COPY mounts.tar {MOUNTS_FOLDER}/mounts.tar", f"RUN {json.dumps(unpack)}"]
    return image.dockerfile_commands(instructions, context_dir=folder, ignore=())


def _as_copy(instruction: Instruction) -> str:
    """The instruction's text, as a COPY in the shell form where that means the same.

    The SDK uploads only the files that it finds named after a COPY, and reads no JSON there.
    """
    words = copy_paths(instruction)
    if not words or (instruction.name == "ADD" and any(map(_NEEDS_ADD.search, words[:-1]))):
        return instruction.text
    if re.search(r"\s", "".join(words)):
        return instruction.text
    return f"COPY {instruction.flags}{' '.join(words)}"
