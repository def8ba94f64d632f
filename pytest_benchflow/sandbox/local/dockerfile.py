"""Reading a Dockerfile, and refusing by name what the local sandbox cannot honour."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from pytest_benchflow.core.dockerfile import MAX_BYTES, Instruction, read_instructions
from pytest_benchflow.core.errors import BuildError, UnsupportedError
from pytest_benchflow.core.files import read_text

#: Each instruction, with the flags that we honour. A mount may only be a cache, which a build can do without.
_SUPPORTED_FLAGS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("ENV", "ARG", "WORKDIR", "USER", "SHELL", "ENTRYPOINT", "VOLUME"), ()),
    **dict.fromkeys(("COPY", "ADD"), ("chown", "chmod", "link")),
    "FROM": ("platform",),
    "RUN": ("mount",),
}
#: These change nothing that a task can see.
_IGNORED_INSTRUCTIONS = ("LABEL", "MAINTAINER", "EXPOSE", "CMD", "STOPSIGNAL", "HEALTHCHECK", "ONBUILD")


@dataclass(frozen=True, kw_only=True)
class CheckedInstruction(Instruction):
    """A Dockerfile instruction that the local sandbox supports, with its flags parsed into `options`."""

    #: The file and the line, for messages.
    place: str
    options: dict[str, str] = field(default_factory=dict)

    def error(self, problem: str) -> BuildError:
        """Return the error for a mistake in this instruction."""
        return BuildError(f"{self.place}: {self.name} {problem}")

    def refusal(self, feature: str) -> UnsupportedError:
        """Return the error for a valid use of this instruction that the local sandbox does not support."""
        return UnsupportedError(
            f"{self.place}: the local sandbox cannot honour {feature}. Use `--sandbox docker`."
        )


def read_dockerfile(path: Path) -> list[CheckedInstruction]:
    """Return the instructions that have an effect. All are checked here, before any of them runs."""
    parsed = read_instructions(read_text(path, BuildError, MAX_BYTES))
    instructions = [
        _check_instruction(path, each) for each in parsed if each.name not in _IGNORED_INSTRUCTIONS
    ]
    _require_one_stage(path, instructions)
    return instructions


def _check_instruction(path: Path, parsed: Instruction) -> CheckedInstruction:
    instruction = CheckedInstruction(**vars(parsed), place=f"{path}:{parsed.line}")
    if instruction.name not in _SUPPORTED_FLAGS:
        raise instruction.error(
            "is not an instruction. Check its spelling, and the backslash on the line before."
        )
    for flag in instruction.flags.split():
        name, _, value = flag.removeprefix("--").partition("=")
        if name not in _SUPPORTED_FLAGS[instruction.name] or (name == "mount" and "type=cache" not in value):
            raise instruction.refusal(f"`{instruction.name} {flag}`")
        instruction.options[name] = value
    if not instruction.value:
        raise instruction.error("needs an argument. Add one, or remove the line.")
    if instruction.name == "ADD" and re.search(r"\w://|\bgit@", instruction.value):
        raise instruction.refusal("ADD from a URL")
    for heredoc in instruction.heredocs:
        if not heredoc.closed:
            raise instruction.error(
                f"has a heredoc that never ends. Add a line that holds only {heredoc.name}."
            )
    return instruction


def _require_one_stage(path: Path, instructions: list[CheckedInstruction]) -> None:
    """Raise unless there is exactly one FROM, with nothing but ARG before it."""
    first = next((each for each in instructions if each.name != "ARG"), None)
    if first is None or first.name != "FROM":
        raise BuildError(f"{path}: does not start with FROM. Add a line such as `FROM ubuntu:24.04`.")
    stages = [each for each in instructions if each.name == "FROM"]
    if len(stages) > 1:
        raise stages[1].refusal("a build of several stages")
