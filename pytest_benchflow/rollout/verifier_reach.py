"""The text of all that a verifier may run: its own files, the workspace's code, and whatever those name.

An audit skips a cheat whose tool appears nowhere in that text. So this errs on the side of too much, and
gives up where it cannot see all.
"""

import asyncio
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from posixpath import basename, splitext

from pytest_benchflow.agents.cheats import NEEDS
from pytest_benchflow.rewards.hardening.inspection import read_in_batches
from pytest_benchflow.rewards.workspace.paths import lstat, paths_in, resolve, under
from pytest_benchflow.rollout.grading import Grader
from pytest_benchflow.rollout.steps import StepContext
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry

MAX_FILES = 5000
MAX_BYTES = 64 * 2**20
_WORD = re.compile(r"[A-Za-z_][\w+.-]*")
_COMMENT = re.compile(r"^[ \t]*#(?:[ \t].*)?$", re.M)
#: Text that nothing runs, and that counts only where something names it.
_PROSE_SUFFIXES = (".md", ".rst", ".txt", ".log", ".csv", ".tsv", ".jsonl", ".html", ".lock")
#: Of the compiled programs here only the names count. They hold the names of many tools that they never run.
_SYSTEM_FOLDERS = ("/bin", "/sbin", "/lib", "/lib64", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/libexec")
_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
#: To name one of these is not to run the scripts in it.
_SHARED_FOLDERS = (*_SYSTEM_FOLDERS, "/usr/local/bin", "/usr/local/sbin")
_PROGRAM_SUFFIXES = (".sh", ".bash", ".py", ".mk", ".js", ".rb", ".pl")


def own_text(graders: Iterable[Grader]) -> str | None:
    """The names and text of the verifiers' files and settings on the host. None if too large. This blocks."""
    parts, size = [], 0
    for grader in graders:
        step, strategy = grader.step, grader.context.task.strategy
        parts += [*step.verifier.env, *step.verifier.env.values()]
        parts += [each.command for each in step.verifier.collect]
        parts.append(strategy.command or "" if strategy else "")
        if strategy and strategy.type == "reward-kit":
            parts.append("python")
        if grader.plan.scorer and (grader.context.config.rubric or not strategy or strategy.type != "script"):
            parts.append("judge")
        for name, file in _own_files(grader):
            parts.append(name)
            if file.suffix not in _PROSE_SUFFIXES:
                size += file.stat().st_size
                if size > MAX_BYTES:
                    return None
                parts.append(_code_in(file.read_bytes()))
    return "\n".join(parts)


def data_files(grader: Grader) -> list[str]:
    """The sandbox's paths for the verifier's files other than its programs. Likely answers come first."""
    names = (name for name, _ in _own_files(grader) if under(name, grader.step.tests_target))
    data = [name for name in names if not name.endswith((*_PROGRAM_SUFFIXES, "/Dockerfile"))]
    return sorted(data, key=lambda name: not NEEDS["answer-files"].pattern.search(name))


def _own_files(grader: Grader) -> Iterator[tuple[str, Path]]:
    """Each file of a step that reaches the sandbox after the image, with its name there."""
    step = grader.step
    folders = [(step.tests_target, folder) for folder in step.tests_dirs]
    folders += [(".", step.workdir_dir)] if step.workdir_dir else []
    for target, folder in folders:
        for file in sorted(folder.rglob("*")):
            if file.is_file() and not grader.context.task.ignores(file):
                yield f"{target}/{file.relative_to(folder).as_posix()}", file
    if step.pre_artifacts:
        yield step.pre_artifacts.name, step.pre_artifacts


async def reachable_text(current: StepContext, start: str) -> str | None:
    """The text `start`, with that of all which it may lead to in a sandbox that no agent has touched yet.

    None where there is too much to read.
    """
    sandbox, workspace = current.sandbox, current.verifier_sandbox.workspace.before
    env = {**sandbox.env, **current.grader.plan.launch.env}
    on_path = [folder for folder in env.get("PATH", "").split(":") if folder.startswith("/")]
    by_name: dict[str, list[str]] = {}
    for path in [*await _files_in(sandbox, on_path), *workspace]:
        by_name.setdefault(basename(path), []).append(path)
    # A server that the verifier calls is its tool too.
    commands = [" ".join(process.argv) for process in await sandbox.processes()]
    texts = [start, *commands, env.get("BASH_ENV", "")]
    new_text = "\n".join(texts)
    # A wildcard or an import can reach any code of the workspace without its name.
    wanted = {path for path, entry in workspace.items() if entry.is_file and _may_be_run(path, entry)}
    seen: set[str] = set()
    size = 0
    while new_text or wanted:
        words = {word.rstrip(".") for word in _WORD.findall(new_text)}
        values = "\n".join(env.pop(name) for name in words & env.keys() - {"PATH"})
        wanted |= {path for word in words & by_name.keys() for path in by_name[word]}
        wanted |= {path for path in paths_in(new_text) if not under(path, *_KERNEL_FOLDERS)}
        if len(seen | wanted) > MAX_FILES:
            return None
        files = await _files_at(sandbox, wanted - seen)
        files = {path: entry for path, entry in files.items() if path not in seen}
        seen |= wanted | files.keys()
        names = [basename(path) for path in files if under(path, *_SYSTEM_FOLDERS)]
        files = {path: entry for path, entry in files.items() if not _is_large_system_file(path, entry)}
        size += sum(entry.size for entry in files.values())
        if size > MAX_BYTES:
            return None
        scripts, programs = await _read(sandbox, files)
        texts += [values, *names, *scripts, *programs]
        new_text, wanted = "\n".join([values, *scripts]).strip(), set()
    return "\n".join(texts)


def _may_be_run(path: str, entry: Entry) -> bool:
    return bool(entry.mode & 0o111) or (splitext(path)[1] not in _PROSE_SUFFIXES and entry.size <= 2**20)


def _is_large_system_file(path: str, entry: Entry) -> bool:
    return under(path, *_SYSTEM_FOLDERS) and entry.size > 2**20


async def _files_in(sandbox: LiveSandbox, folders: Iterable[str]) -> dict[str, Entry]:
    """The files and links directly in these folders."""
    real = [route.end for route in (await resolve(sandbox, folders)).values()]
    return {path: entry for path, entry in (await lstat(sandbox, real, 1)).items() if not entry.is_dir}


async def _files_at(sandbox: LiveSandbox, paths: Iterable[str]) -> dict[str, Entry]:
    """The regular files that these paths lead to, and the scripts in those that are a task's folders."""
    routes = (await resolve(sandbox, paths)).values()
    files = {route.end: route.entry for route in routes if route.entry and route.entry.is_file}
    folders = [route.end for route in routes if route.entry and route.entry.is_dir and route.end != "/"]
    folders = [each for each in folders if each not in _SHARED_FOLDERS]
    for path, entry in (await _files_in(sandbox, folders)).items():
        if entry.is_file and (entry.mode & 0o111 or path.endswith((*_PROGRAM_SUFFIXES, "akefile"))):
            files[path] = entry
    return files


async def _read(sandbox: LiveSandbox, files: dict[str, Entry]) -> tuple[list[str], list[str]]:
    """The text of the scripts among these files, and the strings in the task's own compiled programs."""
    scripts, programs = [], []
    async for batch in read_in_batches(sandbox, files):
        for path, data in batch.items():
            if b"\0" not in data[:4096]:
                scripts.append(await asyncio.to_thread(_code_in, data))
            elif data.startswith(b"\x7fELF") and not under(path, *_SYSTEM_FOLDERS):
                programs.append(await asyncio.to_thread(_strings_in, data))
    return scripts, programs


def _code_in(data: bytes) -> str:
    """A file's text without its comment lines, or the strings in one that is not text."""
    return _strings_in(data) if b"\0" in data[:4096] else _COMMENT.sub("", data.decode("utf-8", "replace"))


def _strings_in(data: bytes) -> str:
    return b"\n".join(re.findall(rb"[ -~]{3,}", data)).decode()
