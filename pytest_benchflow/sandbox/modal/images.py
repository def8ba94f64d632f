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
from pytest_benchflow.sandbox.cloud.archives import mounted
from pytest_benchflow.sandbox.cloud.recipe import ImageRecipe, copied
from pytest_benchflow.sandbox.shim.connection import HOME

_NEEDS_ADD = re.compile(r"://|^git@|[$\s]|\.(tar|tgz|tbz2?|txz|gz|bz2|xz|zst)$")


def task_image(recipe: ImageRecipe, shim: Path, folder: Path) -> modal.Image:
    for step, stage in recipe.stages():
        if step.name == "RUN" and (stage.user or "root").partition(":")[0] not in ("root", "0"):
            raise UnsupportedError(
                f"{recipe.origin}: Modal builds as root, so what `RUN` makes after `USER {stage.user}` would "
                "not belong to that user. Move USER below the last RUN, or choose another --sandbox."
            )
    (folder / "home").mkdir()
    shutil.copyfile(shim, folder / "home/shim").chmod(0o755)
    (folder / "home/facts").touch()
    (folder / "home/facts").chmod(0o666)
    (folder / "Dockerfile").write_text("".join(f"{_as_copy(step)}\n" for step in recipe.steps), "utf-8")
    context = (recipe.context or folder).absolute()
    rules = IgnoreRules.of(context, recipe.dockerfile)
    image = modal.Image.from_dockerfile(
        folder / "Dockerfile",
        context_dir=context,
        ignore=lambda path: rules.ignores(path.as_posix()),
        platform=recipe.spec.platform and f"linux/{recipe.cpu_arch}",
    )
    # An ARG ends with its layer, and the user's name may be in one.
    arguments = [f"ARG {step.value}" for step in recipe.steps if step.name == "ARG" and "=" in step.value]
    # A command on Modal cannot be given a user, and the shim must be root.
    steps = [*arguments, *recipe.closing("home"), "USER root"]
    return image.dockerfile_commands(steps, context_dir=folder, ignore=())


def with_mounts(image: modal.Image, mounts: Sequence[Mount], folder: Path) -> modal.Image:
    """As an archive, since Modal's own upload turns links into copies."""
    with tarfile.open(folder / "mounts.tar", "w") as archive:
        for mount in mounts:
            archive.add(mount.source.resolve(), mount.target.lstrip("/"), filter=mounted)
    unpack = ["/bin/sh", "-c", f"tar -xf {HOME}/mounts.tar -C / && rm {HOME}/mounts.tar"]
    steps = [f"COPY mounts.tar {HOME}/mounts.tar", f"RUN {json.dumps(unpack)}"]
    return image.dockerfile_commands(steps, context_dir=folder, ignore=())


def _as_copy(step: Instruction) -> str:
    """The SDK uploads only the files that it finds named after a COPY, and reads no JSON there."""
    words = copied(step)
    if not words or (step.name == "ADD" and any(map(_NEEDS_ADD.search, words[:-1]))):
        return step.text
    return step.text if re.search(r"\s", "".join(words)) else f"COPY {step.flags}{' '.join(words)}"
