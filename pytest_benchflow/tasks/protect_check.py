"""Finding the patterns of `protect` that match no file of the task's image, without building it.

The Dockerfile shows what is copied where. What a base image holds, or a command makes, it does not show, so a
pattern is a warning only where neither can account for it.
"""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from pytest_benchflow.core.dockerfile import Instruction, read_instructions
from pytest_benchflow.core.dockerignore import IgnoreRules
from pytest_benchflow.core.errors import BuildError, TaskError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.tasks.context import find_source, sources_of
from pytest_benchflow.tasks.model import ResolvedStep, Task
from pytest_benchflow.tasks.problems import KeyPath, SettingsReport

#: Base images that hold nothing outside the system's folders.
_PLAIN_BASE = re.compile(
    r"(?:docker\.io/)?(?:library/)?(?:scratch|alpine|busybox|debian|ubuntu|fedora|buildpack-deps|python|node|gcc"
    r"|golang|rust|ruby|perl|openjdk|eclipse-temurin)(?:[:@]\S*)?"
)
_SYSTEM_FOLDER = re.compile(
    r"/(?:$|[^/]*[*?[]|(?:bin|boot|dev|etc|go|home|lib\w*|opt|root|run|sbin|usr|var)\b)"
)
#: A command that makes no file outside the system's folders, other than hidden ones.
_PLAIN_COMMAND = re.compile(
    r"(?:\w+=\S* +)*(?:(?:apt-get|apt) (?!.*\b(?:source|download)\b)|(?:apk|dnf|yum|rm|chmod|chown|cd|set"
    r"|useradd|groupadd|adduser|addgroup|true|git +(?:config|init|add|commit))\b"
    r"|(?:python3? +-m +)?pip3? +install(?: +(?:--no-cache-dir|--upgrade|-U|-q|-r +\S+|\w[\w.=<>~-]*))+$)"
    r"[^>|`$]*"
)
_ARCHIVE = re.compile(r"\.(?:tar(?:\.\w+)?|t[gbx]z2?)$")
#: Files that a task protects so that the agent cannot add them.
_OFTEN_KEPT_OUT = {"conftest.py", "pytest.ini", "sitecustomize.py", "GNUmakefile", ".npmrc", "build.rs"}


@dataclass
class _KnownFiles:
    """What a task's files show of its sandbox before the agent."""

    #: None where it is the base image's, and that is not known.
    workdir: str | None = None
    paths: set[str] = field(default_factory=set)
    #: What may have made other files, as words after "unless". None where nothing can have.
    other_source: str | None = None

    def may_hold_more(self, source: str) -> None:
        """Record that something makes files whose names are not known."""
        self.other_source = self.other_source or source

    def add_tree(self, source: Path, target: str) -> None:
        """Record a file or a folder of the host's at `target`."""
        self.paths.add(target)
        self.paths.update(posixpath.join(target, each.relative_to(source)) for each in source.rglob("*"))


def check_protect(task: Task, report: SettingsReport, context_root: Path | None) -> None:
    """Add a problem for each pattern of `protect` that surely, or probably, matches nothing."""
    steps = [(index, step) for index, step in enumerate(task.resolved_steps) if _is_checked(step)]
    if not steps:
        return
    try:
        known = _known_files(task, context_root)
    except BuildError:  # A bad .dockerignore, which the build reports.
        return
    for index, step in steps:
        for pattern in step.verifier.protect:
            key: KeyPath = ("verifier", "hardening", "protect")
            if pattern not in task.verifier.protect:
                key = ("steps", index, *key)
            _check_pattern(pattern, known, key, report)


def _is_checked(step: ResolvedStep) -> bool:
    """Whether a step protects files of the agent's own sandbox."""
    verifier = step.verifier
    return bool(verifier.protect) and verifier.environment_mode != "separate" and verifier.service == "main"


def _check_pattern(pattern: str, known: _KnownFiles, key: KeyPath, report: SettingsReport) -> None:
    if known.workdir is None and not pattern.startswith("/"):
        return
    absolute = posixpath.normpath(posixpath.join(known.workdir or "/", pattern))
    if posixpath.basename(absolute) in _OFTEN_KEPT_OUT or any(
        fnmatchcase(p, absolute) for p in _with_folders(known)
    ):
        return
    close = _closest(absolute, known.paths)
    remedy = f"Did you mean {close:.200}?" if close else "Correct the path, or remove it."
    problem = f"{pattern:.200} matches no file" + ("" if absolute == pattern else f" at {absolute:.200}")
    other_source = known.other_source
    if _SYSTEM_FOLDER.match(absolute) or "/." in absolute:
        other_source = other_source or "the base image or a command has made it"
    if other_source is None:
        report.add("warning", key, f"{problem}, so nothing is put back. {remedy}")
    elif close:
        report.add("note", key, f"{problem}, unless {other_source}. {remedy}")


def _with_folders(known: _KnownFiles) -> Iterator[str]:
    """The known paths, and the folders that they are in."""
    for path in known.paths:
        while path.strip("/"):
            yield path
            path = posixpath.dirname(path)


def _closest(pattern: str, paths: set[str]) -> str | None:
    """A file of the same name in another folder, or of nearly the same name in the same one."""
    from difflib import get_close_matches

    folder, name = posixpath.split(pattern)
    elsewhere = sorted(path for path in paths if posixpath.basename(path) == name)
    beside = {posixpath.basename(path).lower(): path for path in paths if posixpath.dirname(path) == folder}
    # Makefile.in is no misspelling of Makefile, but what that is made from.
    others = [other for other in beside if not other.startswith(f"{name.lower()}.")]
    close = [beside[other] for other in get_close_matches(name.lower(), others, n=1, cutoff=0.8)]
    return next(iter([*close, *elsewhere]), None)


def _known_files(task: Task, context_root: Path | None) -> _KnownFiles:
    known = _KnownFiles()
    if task.dockerfile:
        context = context_root or task.dockerfile.parent
        ignored = IgnoreRules.of(context, task.dockerfile)
        for instruction in read_instructions(read_text(task.dockerfile, TaskError)):
            if instruction.name == "FROM":
                known = _base_image(instruction)
            else:
                _follow(instruction, known, context, ignored)
    if task.environment.docker_image or task.compose_file or not task.dockerfile:
        known.may_hold_more("the image that runs has it")
    known.workdir = task.environment.workdir or known.workdir
    if task.environment.setup_commands:
        known.may_hold_more("a setup command makes it")
    if len(task.resolved_steps) > 1:
        known.may_hold_more("a step makes it")
    uploaded = [step.workdir_dir for step in task.resolved_steps]
    uploaded.append(None if task.dockerfile or task.compose_file else task.context_dir)
    for folder in filter(None, uploaded):
        known.add_tree(folder, known.workdir or "/")
        if (folder / "setup.sh").is_file():
            known.may_hold_more("setup.sh makes it")
    return known


def _base_image(instruction: Instruction) -> _KnownFiles:
    base = next(iter(instruction.words()), "")
    if _PLAIN_BASE.fullmatch(base):
        return _KnownFiles("/go" if "golang" in base else "/")
    return _KnownFiles(other_source="the base image has it")


def _follow(instruction: Instruction, known: _KnownFiles, context: Path, ignored: IgnoreRules) -> None:
    """Record what one instruction does to the working folder and the files."""
    maker = f"line {instruction.line} of the Dockerfile makes it"
    if instruction.name == "WORKDIR":
        known.workdir = _place(instruction.value, known)
    elif instruction.name == "ENTRYPOINT":
        known.may_hold_more(maker)
    elif instruction.name == "RUN":
        commands = re.split(r"&&|\|\||;", instruction.value)
        if instruction.heredocs or not all(_PLAIN_COMMAND.fullmatch(each.strip()) for each in commands):
            known.may_hold_more(maker)
    elif instruction.name in ("COPY", "ADD") and not _follow_copy(instruction, known, context, ignored):
        known.may_hold_more(maker)


def _follow_copy(instruction: Instruction, known: _KnownFiles, context: Path, ignored: IgnoreRules) -> bool:
    """Record the files that a COPY or an ADD puts in the image, and return whether those are all of them."""
    *written, destination = instruction.words() or [""]
    target, sources = _place(destination, known), list(sources_of(instruction))
    if target is None or "--parents" in instruction.flags:
        return False
    is_complete = len(sources) == len(written)
    for source in sources:
        found = [] if "$" in source else find_source(context, source)
        is_complete &= bool(found)
        for name in found:
            path = context / name
            is_complete &= not (path.is_symlink() or (instruction.name == "ADD" and _ARCHIVE.search(name)))
            if not path.is_dir():
                # Whether the destination is a folder may depend on the image.
                known.paths |= {target, posixpath.join(target, path.name)}
                continue
            for file in path.rglob("*"):
                if not ignored.ignores(file.relative_to(context).as_posix()):
                    known.paths.add(posixpath.join(target, file.relative_to(path)))
                    is_complete &= not (file.is_symlink() and file.is_dir())
    return is_complete


def _place(written: str, known: _KnownFiles) -> str | None:
    """The absolute path that an instruction names, or None where that is not known."""
    path = written.strip().strip("\"'")
    if "$" in path or (known.workdir is None and not path.startswith("/")):
        return None
    return posixpath.normpath(posixpath.join(known.workdir or "/", path))
