"""Finding the images that a Dockerfile builds on, copies from or mounts."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from pytest_benchflow.core.dockerfile import Instruction, read_instructions
from pytest_benchflow.core.dockerfile_words import split_words

IMAGE_NAME = re.compile(r"[A-Za-z0-9][\w.:/@+-]*", re.A)


@dataclass(frozen=True)
class BaseReference:
    """An image as a build names it, with the platform, such as `linux/amd64`, if one is asked for."""

    name: str
    platform: str | None = None


@dataclass
class _StageSources:
    """A build stage's name, and what it is made from: earlier stages by their number, and images."""

    name: str
    parent: int | BaseReference | None
    #: Each `--from`, as written, since it may name a later stage.
    copies_from: list[str]


def find_base_references(
    text: str,
    native: str,
    platform: str | None = None,
    arguments: Mapping[str, str] | None = None,
    target: str | None = None,
) -> list[BaseReference]:
    """The images that go into the last stage, or into `target`. Stages that it does not use do not count.

    `native` is the builder's platform, `platform` the one that is asked for, and `arguments` are those of
    `--build-arg`. A name that cannot be worked out is left out, and is the builder's to report.
    """
    arguments = arguments or {}
    variables = _platform_variables("BUILD", native) | _platform_variables("TARGET", platform or native)
    stages: list[_StageSources] = []
    numbers: dict[str, int] = {}
    for instruction in read_instructions(text):
        if instruction.name == "ARG" and not stages:
            for word in _words(instruction.value, variables):
                name, has_default, default = word.partition("=")
                if name in arguments or has_default:
                    variables[name] = arguments.get(name, default)
        elif instruction.name == "FROM":
            base, *rest = _words(instruction.value, variables) or [""]
            own_platform = _flag_values(instruction, "platform", variables)
            reference = _reference(base, next(own_platform, None) or platform)
            stages.append(_StageSources("".join(rest[1:2]).lower(), numbers.get(base.lower(), reference), []))
            if stages[-1].name:
                numbers[stages[-1].name] = len(stages) - 1
        elif stages:
            stages[-1].copies_from += _copied_from(instruction, variables)
    numbers |= {str(number): number for number in range(len(stages))}
    found: list[BaseReference] = []
    used = [numbers.get((target or "").lower(), len(stages) - 1)] if stages else []
    for number in used:  # It grows meanwhile.
        stage = stages[number]
        others = [numbers.get(name.lower(), _reference(name, platform)) for name in stage.copies_from]
        for source in (stage.parent, *others):
            if isinstance(source, BaseReference):
                found.append(source)
            elif source is not None and source not in used:
                used.append(source)
    return list(dict.fromkeys(found))


def _platform_variables(prefix: str, platform: str) -> dict[str, str]:
    """The arguments that a builder sets by itself, such as TARGETARCH."""
    system, arch, variant, *_ = (*platform.split("/"), "", "")
    values = {"PLATFORM": platform, "OS": system, "ARCH": arch, "VARIANT": variant}
    return {prefix + name: value for name, value in values.items()}


def _words(text: str, variables: Mapping[str, str]) -> list[str]:
    with suppress(ValueError, RecursionError):
        return split_words(text, variables)
    return []


def _flag_values(instruction: Instruction, flag: str, variables: Mapping[str, str]) -> Iterator[str]:
    for written in instruction.flags.split():
        name, _, value = written.partition("=")
        if name == f"--{flag}":
            yield "".join(_words(value, variables))


def _copied_from(instruction: Instruction, variables: Mapping[str, str]) -> Iterator[str]:
    """The stages and images that an instruction copies from or mounts."""
    yield from _flag_values(instruction, "from", variables)
    for mount in _flag_values(instruction, "mount", variables):
        for setting in mount.split(","):
            key, _, value = setting.partition("=")
            if key.lower() == "from":
                yield value


def _reference(name: str, platform: str | None) -> BaseReference | None:
    return BaseReference(name, platform) if name != "scratch" and IMAGE_NAME.fullmatch(name) else None
