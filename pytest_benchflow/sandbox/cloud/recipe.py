"""A task's Dockerfile, prepared for a builder that tells us nothing about the image that it made.

The build itself writes the user and the folder to a file. The ENTRYPOINT is read from the Dockerfile.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pytest_benchflow.core.backend import Image, ImageSpec
from pytest_benchflow.core.dockerfile import MAX_BYTES, Instruction, read_instructions
from pytest_benchflow.core.dockerfile_bases import IMAGE_NAME
from pytest_benchflow.core.errors import BuildError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.sandbox.docker.platforms import PLATFORM_ARCH, Arch, arch_of
from pytest_benchflow.sandbox.shim.connection import MOUNTS_FOLDER

SHIM = f"{MOUNTS_FOLDER}/shim"
#: The file in which the build records the image's user, working folder, home and accounts.
FACTS = f"{MOUNTS_FOLDER}/facts"
IDLE_COMMAND = ("sh", "-c", "sleep infinity")
_PASSWD_FIELDS = 7


def copy_paths(instruction: Instruction) -> list[str]:
    """The sources and then the target of an instruction that copies from the context, or else nothing."""
    if instruction.name not in ("COPY", "ADD") or "--from=" in instruction.flags or "<<" in instruction.value:
        return []
    return instruction.words()


@dataclass(frozen=True)
class BuildStage:
    """The settings that the Dockerfile itself gives a build stage. None is whatever the base image has."""

    user: str | None = None
    entrypoint: tuple[str, ...] | None = None
    shell: tuple[str, ...] = ("/bin/sh", "-c")


@dataclass(frozen=True)
class ImageRecipe:
    """The instructions and the context from which a hosted builder makes a task's image."""

    spec: ImageSpec
    instructions: tuple[Instruction, ...]
    arch: Arch
    context: Path | None = None
    dockerfile: Path | None = None

    @classmethod
    def of(cls, spec: ImageSpec) -> Self:
        """Read the spec's Dockerfile. A prebuilt image becomes a recipe of one FROM."""
        arch = arch_of(spec.platform or "amd64")
        if spec.prebuilt:
            if not IMAGE_NAME.fullmatch(spec.prebuilt):
                raise BuildError(f"{spec.name}: {spec.prebuilt!r} is not an image's name. Correct it.")
            return cls(spec, tuple(read_instructions(f"FROM {spec.prebuilt}")), arch)
        dockerfile = spec.dockerfile
        if dockerfile is None and spec.context:
            dockerfile = spec.context / "Dockerfile"
        if dockerfile is None:
            raise BuildError(f"{spec.name}: has no Dockerfile and names no image. Add one of them.")
        instructions = tuple(read_instructions(read_text(dockerfile, BuildError, MAX_BYTES)))
        if not any(instruction.name == "FROM" for instruction in instructions):
            raise BuildError(f"{dockerfile}: has no FROM. Add a line such as `FROM ubuntu:24.04`.")
        return cls(spec, instructions, arch, spec.context or dockerfile.parent, dockerfile)

    @property
    def origin(self) -> str:
        """The Dockerfile's path or the prebuilt image's name, for messages."""
        return str(self.dockerfile or self.spec.prebuilt)

    @property
    def cpu_arch(self) -> str:
        """The architecture as the services name it: `amd64` or `arm64`."""
        return PLATFORM_ARCH[self.arch]

    def stages(self) -> Iterator[tuple[Instruction, BuildStage]]:
        """Each instruction, with the settings of its build stage once it has run."""
        stages_by_name: dict[str, BuildStage] = {}
        stage = BuildStage()
        name = ""
        for instruction in self.instructions:
            words = instruction.as_list()
            if instruction.name == "FROM":
                base, *alias = instruction.value.lower().split() or [""]
                stage = stages_by_name.get(base, BuildStage())
                name = "".join(alias[1:])  # What follows AS.
            elif instruction.name == "USER":
                stage = replace(stage, user=re.sub(r"[\"'`\\]", "", instruction.value))
            elif instruction.name == "SHELL" and words:
                stage = replace(stage, shell=tuple(words))
            elif instruction.name == "ENTRYPOINT":
                command = (*stage.shell, instruction.value) if words is None else tuple(filter(None, words))
                stage = replace(stage, entrypoint=command)
            stages_by_name[name] = stage
            yield instruction, stage

    @property
    def final(self) -> BuildStage:
        """The settings at the end of the Dockerfile."""
        return [stage for _, stage in self.stages()][-1]

    def closing_instructions(self, folder: str) -> list[str]:
        """The instructions that end every build: they add the shim, write `FACTS`, and set an idle CMD.

        `folder` in the context holds the shim and an empty `facts`.
        """
        report = f'echo "{self.final.user or ""}"; pwd; echo "$HOME"; cat /proc/self/status /etc/passwd'
        write_facts = ["/bin/sh", "-c", f"({report}) > {FACTS}; test -s {FACTS}"]
        lines = [f"COPY {folder}/ {MOUNTS_FOLDER}/", f"RUN {json.dumps(write_facts)}"]
        # The shim starts an ENTRYPOINT that we know. One from the base image is left to the service.
        if self.final.entrypoint is not None:
            lines.append("ENTRYPOINT []")
        lines.append(f"CMD {json.dumps(IDLE_COMMAND)}")
        return lines

    def describe(self, ref: str, facts: str) -> Image:
        """The `Image` that `facts`, the text of its `FACTS` file, describes.

        Its `env` holds at most HOME. The image's other variables are those that the shim is started with.
        """
        found = re.match(r"(.*)\n(/.*)\n(.*)\n(?s:.*?)^Uid:\s+(\d+).*\nGid:\s+(\d+)", facts, re.M)
        if not found:
            raise BuildError(f"{self.origin}: the image cannot describe itself. It needs /bin/sh and cat.")
        declared_user, workdir, home, uid, gid = found.groups()
        user = f"{uid}:{gid}"
        # Builders fill in HOME where the image has none, so these values are not the image's own.
        default_homes = ["", "/"]
        for line in facts.split("\n"):
            fields = line.split(":")
            if len(fields) != _PASSWD_FIELDS:
                continue
            account_name, _, account_uid, account_gid, _, account_home, _ = fields
            if account_uid == uid:
                if account_gid == gid:
                    user = account_name
                default_homes.append(account_home)
                break
        env = {} if home in default_homes else {"HOME": home}
        return Image(ref, self.arch, declared_user or user, workdir, env, self.final.entrypoint or ())
