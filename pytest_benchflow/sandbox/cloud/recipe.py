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
from pytest_benchflow.core.errors import BuildError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.sandbox.docker.images import PLATFORM_ARCH, Arch, arch_of
from pytest_benchflow.sandbox.shim.connection import HOME

SHIM = f"{HOME}/shim"
FACTS = f"{HOME}/facts"
IDLE = ("sh", "-c", "sleep infinity")


def copied(step: Instruction) -> list[str]:
    """The sources and then the target, if the step copies from the context."""
    if step.name not in ("COPY", "ADD") or "--from=" in step.flags or "<<" in step.value:
        return []
    return step.as_list() or step.value.split()


@dataclass(frozen=True)
class BuildStage:
    """What the Dockerfile itself says. None is whatever the base image has."""

    user: str | None = None
    entrypoint: tuple[str, ...] | None = None
    shell: tuple[str, ...] = ("/bin/sh", "-c")


@dataclass(frozen=True)
class ImageRecipe:
    spec: ImageSpec
    steps: tuple[Instruction, ...]
    arch: Arch
    context: Path | None = None
    dockerfile: Path | None = None

    @classmethod
    def of(cls, spec: ImageSpec) -> Self:
        arch = arch_of(spec.platform or "amd64")
        if spec.prebuilt:
            if not re.fullmatch(r"[A-Za-z0-9][\w.:/@+-]*", spec.prebuilt, re.A):
                raise BuildError(f"{spec.name}: {spec.prebuilt!r} is not an image's name. Correct it.")
            return cls(spec, tuple(read_instructions(f"FROM {spec.prebuilt}")), arch)
        dockerfile = spec.dockerfile or (spec.context / "Dockerfile" if spec.context else None)
        if dockerfile is None:
            raise BuildError(f"{spec.name}: has no Dockerfile and names no image. Add one of them.")
        steps = tuple(read_instructions(read_text(dockerfile, BuildError, MAX_BYTES)))
        if not any(step.name == "FROM" for step in steps):
            raise BuildError(f"{dockerfile}: has no FROM. Add a line such as `FROM ubuntu:24.04`.")
        return cls(spec, steps, arch, spec.context or dockerfile.parent, dockerfile)

    @property
    def origin(self) -> str:
        return str(self.dockerfile or self.spec.prebuilt)

    @property
    def cpu_arch(self) -> str:
        return PLATFORM_ARCH[self.arch]

    def stages(self) -> Iterator[tuple[Instruction, BuildStage]]:
        """Each step, with what holds once it is done."""
        named: dict[str, BuildStage] = {}
        stage, name = BuildStage(), ""
        for step in self.steps:
            words = step.as_list()
            if step.name == "FROM":
                base, *alias = step.value.lower().split() or [""]
                stage, name = named.get(base, BuildStage()), "".join(alias[1:])
            elif step.name == "USER":
                stage = replace(stage, user=re.sub(r"[\"'`\\]", "", step.value))
            elif step.name == "SHELL" and words:
                stage = replace(stage, shell=tuple(words))
            elif step.name == "ENTRYPOINT":
                command = (*stage.shell, step.value) if words is None else tuple(filter(None, words))
                stage = replace(stage, entrypoint=command)
            named[name] = stage
            yield step, stage

    @property
    def final(self) -> BuildStage:
        return [stage for _, stage in self.stages()][-1]

    def closing(self, folder: str) -> list[str]:
        """The steps that end every build. `folder` in the context holds the shim and an empty `facts`."""
        report = f'echo "{self.final.user or ""}"; pwd; echo "$HOME"; cat /proc/self/status /etc/passwd'
        return [
            f"COPY {folder}/ {HOME}/",
            f"RUN {json.dumps(['/bin/sh', '-c', f'({report}) > {FACTS}; test -s {FACTS}'])}",
            # The shim starts an ENTRYPOINT that we know. One from the base image is left to the service.
            *(["ENTRYPOINT []"] if self.final.entrypoint is not None else []),
            f"CMD {json.dumps(IDLE)}",
        ]

    def describe(self, ref: str, facts: str) -> Image:
        """The image's other variables are those that the shim finds itself started with."""
        found = re.match(r"(.*)\n(/.*)\n(.*)\n(?s:.*?)^Uid:\s+(\d+).*\nGid:\s+(\d+)", facts, re.M)
        if not found:
            raise BuildError(f"{self.origin}: the image cannot describe itself. It needs /bin/sh and cat.")
        named, workdir, home, uid, gid = found.groups()
        accounts = (line.split(":") for line in facts.split("\n") if line.count(":") == 6)
        account = next((fields for fields in accounts if fields[2] == uid), None)
        user = account[0] if account and account[3] == gid else f"{uid}:{gid}"
        # Builders fill in HOME where the image has none.
        env = {} if home in ("", "/", account and account[5]) else {"HOME": home}
        return Image(ref, self.arch, named or user, workdir, env, self.final.entrypoint or ())
