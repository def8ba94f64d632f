"""Reading a Dockerfile, and refusing by name what the local sandbox cannot honour."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pytest_benchflow.core.dockerfile import MAX_BYTES, Instruction, read_instructions
from pytest_benchflow.core.errors import BuildError, UnsupportedError
from pytest_benchflow.core.files import read_text

#: Each instruction, with the flags that we honour. A mount may only be a cache, which a build can do without.
_FLAGS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("ENV", "ARG", "WORKDIR", "USER", "SHELL", "ENTRYPOINT", "VOLUME"), ()),
    **dict.fromkeys(("COPY", "ADD"), ("chown", "chmod", "link")),
    "FROM": ("platform",),
    "RUN": ("mount",),
}
#: These change nothing that a task can see.
_INERT = ("LABEL", "MAINTAINER", "EXPOSE", "CMD", "STOPSIGNAL", "HEALTHCHECK", "ONBUILD")
_VARIABLE = r"\$(?P<bare>[A-Za-z_]\w*)|\$\{(?P<name>\w+)(?P<test>:?[-+])?(?P<other>(?:\$\{[^{}]*\}|[^{}])*)\}"
_TOKEN = re.compile(
    rf"""{_VARIABLE}|\\(?P<escaped>.)|'(?P<single>[^']*)'|"(?P<double>(?:\\.|[^"\\])*)"|.""", re.S
)
_QUOTED = re.compile(rf"""{_VARIABLE}|\\(?P<escaped>["$\\])""", re.S)


@dataclass(frozen=True, kw_only=True)
class CheckedInstruction(Instruction):
    #: The file and the line, for messages.
    place: str
    options: dict[str, str] = field(default_factory=dict)

    def error(self, problem: str) -> BuildError:
        return BuildError(f"{self.place}: {self.name} {problem}")

    def refusal(self, feature: str) -> UnsupportedError:
        return UnsupportedError(
            f"{self.place}: the local sandbox cannot honour {feature}. Use `--sandbox docker`."
        )


def read_dockerfile(path: Path) -> list[CheckedInstruction]:
    """The instructions that have an effect. All are checked before any runs."""
    steps = read_instructions(read_text(path, BuildError, MAX_BYTES))
    return _one_stage(path, [_checked(path, step) for step in steps if step.name not in _INERT])


def _checked(path: Path, read: Instruction) -> CheckedInstruction:
    step = CheckedInstruction(**vars(read), place=f"{path}:{read.line}")
    if step.name not in _FLAGS:
        raise step.error("is not an instruction. Check its spelling, and the backslash on the line before.")
    for flag in step.flags.split():
        name, _, value = flag.removeprefix("--").partition("=")
        if name not in _FLAGS[step.name] or (name == "mount" and "type=cache" not in value):
            raise step.refusal(f"`{step.name} {flag}`")
        step.options[name] = value
    if not step.value:
        raise step.error("needs an argument. Add one, or remove the line.")
    if step.name == "ADD" and re.search(r"\w://|\bgit@", step.value):
        raise step.refusal("ADD from a URL")
    for heredoc in step.heredocs:
        if not heredoc.closed:
            raise step.error(f"has a heredoc that never ends. Add a line that holds only {heredoc.name}.")
    return step


def _one_stage(path: Path, instructions: list[CheckedInstruction]) -> list[CheckedInstruction]:
    stages = [instruction for instruction in instructions if instruction.name == "FROM"]
    if not stages or any(early.name != "ARG" for early in instructions[: instructions.index(stages[0])]):
        raise BuildError(f"{path}: does not start with FROM. Add a line such as `FROM ubuntu:24.04`.")
    if len(stages) > 1:
        raise stages[1].refusal("a build of several stages")
    return instructions


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replace variables, as between double quotes."""
    return _QUOTED.sub(lambda token: token["escaped"] or _variable(token, variables), text)


def split_words(text: str, variables: Mapping[str, str], *, split: bool = True) -> list[str]:
    """Words as Docker reads them: quotes removed and variables replaced. Raises `ValueError`."""
    words: list[str] = []
    fresh = True
    for token in _TOKEN.finditer(text):
        if split and token[0].isspace():
            fresh = True
            continue
        if token[0] in ("'", '"'):
            raise ValueError("a quote is never closed")
        if token["double"] is not None:
            piece = expand(token["double"], variables)
        elif token["bare"] or token["name"]:
            piece = _variable(token, variables)
        else:
            piece = token["escaped"] or (token[0] if token["single"] is None else token["single"])
        words.append(piece if fresh else words.pop() + piece)
        fresh = False
    return words


def _variable(token: re.Match[str], variables: Mapping[str, str]) -> str:
    value, test = variables.get(token["bare"] or token["name"]), token["test"]
    if token["other"] and not test:
        raise ValueError(f"the local sandbox cannot expand {token[0]}")
    if not test:
        return value or ""
    is_set = bool(value) if test.startswith(":") else value is not None
    other = "".join(split_words(token["other"], variables, split=False))
    return (other if is_set else "") if test.endswith("+") else (value or "" if is_set else other)
