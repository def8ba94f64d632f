"""The strict linter. It reads a task's files, and runs none of them."""

import os
import posixpath
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from pytest_benchflow.core.dockerfile import read_instructions
from pytest_benchflow.core.errors import TaskError
from pytest_benchflow.core.files import MAX_TEXT_BYTES, decode, read_compose, read_text
from pytest_benchflow.core.scripts import clean_script
from pytest_benchflow.tasks.context import find_source, sources_of
from pytest_benchflow.tasks.convert import differences
from pytest_benchflow.tasks.findings import Report, TaskProblem
from pytest_benchflow.tasks.folder import links_out
from pytest_benchflow.tasks.load import inspect_task, load_task
from pytest_benchflow.tasks.model import ResolvedStep, Task

_PLACE = re.compile(r"(.+?)(?::(\d+))?: (.*)", re.DOTALL)
_VERIFIERS_OWN = re.compile(r"/(tests|verifier|logs/verifier)(/|$)")
_BUILD_FILES = ("Dockerfile", "docker-compose.yaml")


def check_task(
    path: str | os.PathLike[str],
    context_root: Path | None = None,
    rules: Sequence[Callable[[Task], Iterator[TaskProblem]]] = (),
) -> list[TaskProblem]:
    """Everything that is wrong with a task, or worth a note, by file and line. `rules` are further checks."""
    findings: list[TaskProblem] = []
    try:
        task, document = inspect_task(path)
        findings = document.report.findings
        _check_settings(task, document.report)
        _check_handover(task, document.report)
        findings.extend(_build_files(task, context_root))
        for rule in (_verifiers, _scripts, _links, _leaks, _second_manifest, *rules):
            findings.extend(rule(task))
    except TaskError as error:
        findings.extend(_as_finding(line, Path(path)) for line in re.split(r"\n(?! )", str(error)))
    except OSError as error:
        findings.append(
            TaskProblem("error", Path(error.filename or path), None, f"cannot be read ({error.strerror}).")
        )
    return sorted(dict.fromkeys(findings), key=lambda finding: (finding.path, finding.line or 0))


def _as_finding(message: str, task: Path) -> TaskProblem:
    """A `TaskError`'s lines start with their place."""
    match = _PLACE.fullmatch(message)
    if match is None:
        return TaskProblem("error", task, None, message)
    return TaskProblem("error", Path(match[1]), int(match[2]) if match[2] else None, match[3])


def _check_settings(task: Task, report: Report) -> None:
    if any(stage.agent.timeout_sec is None for stage in task.resolved_steps):
        report.add("note", ("agent", "timeout_sec"), "is not set, so a stuck agent runs forever.")
    if any(stage.solution_dir is None for stage in task.resolved_steps):
        report.add("note", (), "there is no solve.sh, so nothing shows that the task can be solved.")
    if task.environment.workdir and not task.environment.workdir.startswith("/"):
        report.add("error", ("environment", "workdir"), "should be an absolute path.")
    if task.roles and not task.scenes:
        report.add("warning", ("agents", "roles"), "no scene uses these roles. Add `scenes`.")
    if any(
        stage.verifier.environment_mode == "separate" and not stage.artifacts for stage in task.resolved_steps
    ):
        report.add(
            "note",
            ("verifier", "environment_mode"),
            "with no `artifacts`, the verifier sees only /logs/artifacts.",
        )
    for index, step in enumerate(task.steps):
        if (
            task.verifier.timeout_sec != step.verifier.timeout_sec
            and "timeout_sec" not in step.verifier.model_fields_set
        ):
            report.add(
                "note",
                ("steps", index),
                "its verifier gets 600 s, and not the task's limit. Set the step's own.",
            )


def _check_handover(task: Task, report: Report) -> None:
    """What is taken from the agent's sandbox, and from where."""
    for stage in task.resolved_steps:
        verifier = stage.verifier
        composed = task.compose_file or any((each / _BUILD_FILES[1]).is_file() for each in stage.tests_dirs)
        named = {
            "artifacts": {each.service for each in stage.artifacts},
            "verifier": {verifier.service, *(each.service for each in verifier.collect)},
        }
        for key, services in named.items():
            for service in () if composed else sorted(services - {"main"}):
                report.add(
                    "error", (key,), f"names the service {service}. Add a docker-compose.yaml that has it."
                )
        for source in (posixpath.normpath(each.source) for each in stage.artifacts):
            if source == "/":
                report.add("error", ("artifacts",), "/ is never saved. Name the folders that matter.")
            elif verifier.environment_mode == "separate" and _VERIFIERS_OWN.match(source):
                report.add(
                    "warning",
                    ("artifacts",),
                    f"{source} is the verifier's own. Have the agent write elsewhere.",
                )


def _build_files(task: Task, context_root: Path | None) -> Iterator[TaskProblem]:
    if not (task.dockerfile or task.compose_file or task.environment.docker_image):
        where = (task.context_dir or task.path / "environment") / "Dockerfile"
        yield TaskProblem("error", where, None, "is missing. Add it, or name a `docker_image`.")
    if task.compose_file and not isinstance(read_compose(task.compose_file).get("services", {}), dict):
        yield TaskProblem("error", task.compose_file, None, "`services` should map names to their settings.")
    own = {
        folder / "Dockerfile"
        for s in task.resolved_steps
        if s.verifier.environment_mode == "separate"
        for folder in s.tests_dirs
    }
    for dockerfile in (task.dockerfile, *own):
        if dockerfile and dockerfile.is_file():
            yield from _dockerfile(dockerfile, context_root, dockerfile == task.dockerfile)


def _dockerfile(path: Path, context_root: Path | None, is_environment: bool) -> Iterator[TaskProblem]:
    """A verifier's own image is always built from its own folder."""
    steps = list(read_instructions(read_text(path, TaskError)))
    if not any(step.name == "FROM" for step in steps):
        yield TaskProblem("error", path, 1, "has no FROM line. Name a base image.")
    context = context_root if context_root and is_environment else path.parent
    remedy = "Add it, or name the folder that holds it with --context-root."
    if context_root or not is_environment:
        remedy = "Add it, or write its path from there."
    for step in steps:
        for heredoc in (each for each in step.heredocs if not each.closed):
            problem = f"has a heredoc that never ends. Add a line that holds only {heredoc.name:.200}."
            yield TaskProblem("error", path, step.line, problem)
        for source in sources_of(step):
            if not re.search(r"[$*?\[]", source) and not find_source(context, source):
                problem = f"{source:.200} is not in {context.resolve().name}/."
                yield TaskProblem("error", path, step.line, f"{problem} {remedy}")


def _has_own_image(stage: ResolvedStep) -> bool:
    """Such a verifier's tests are built into its image, and never uploaded."""
    own = stage.verifier.environment
    return stage.verifier.environment_mode == "separate" and bool(
        (own and own.docker_image)
        or any((folder / name).is_file() for folder in stage.tests_dirs for name in _BUILD_FILES)
    )


def _verifiers(task: Task) -> Iterator[TaskProblem]:
    for stage in task.resolved_steps:
        script = stage.test_script
        if _has_own_image(stage) or (task.strategy and "test.sh" not in (task.strategy.command or "")):
            continue
        if script is None:
            folder = stage.tests_dirs[-1] if stage.tests_dirs else task.path / stage.tests_target[1:]
            yield TaskProblem(
                "error",
                folder / "test.sh",
                None,
                "is missing. Add a script that writes /logs/verifier/reward.txt.",
            )
        elif task.ignores(script):
            yield TaskProblem("error", script, None, "is left out by a .harborignore. Remove that pattern.")
        elif not any(
            b"reward" in _read(file).lower() for folder in stage.tests_dirs for file in _files(folder)
        ):
            yield TaskProblem(
                "warning", script, None, "never mentions a reward. Write one to /logs/verifier/reward.txt."
            )


def _script_folders(task: Task) -> list[Path]:
    folders = (
        each
        for stage in task.resolved_steps
        for each in (*stage.tests_dirs, stage.solution_dir, stage.workdir_dir)
    )
    return list(dict.fromkeys(filter(None, folders)))


def _scripts(task: Task) -> Iterator[TaskProblem]:
    for folder in _script_folders(task):
        for script in (file for file in _files(folder) if file.suffix == ".sh" and not task.ignores(file)):
            data = _read(script)
            if clean_script(data) != data:
                yield TaskProblem(
                    "warning",
                    script,
                    1,
                    "has CRLF line ends or a byte order mark, which other runners trip on. "
                    "Save it as plain UTF-8 with LF.",
                )
            if script.parent == folder and script.name in ("test.sh", "solve.sh", "setup.sh"):
                yield from _syntax(script, clean_script(data))


def _syntax(script: Path, text: bytes) -> Iterator[TaskProblem]:
    """`bash -n` only parses. The bash that comes with macOS is too old to judge."""
    bash = shutil.which("bash") if sys.platform == "linux" else None
    if bash is None or (text.startswith(b"#!") and b"bash" not in text.partition(b"\n")[0]):
        return
    done = subprocess.run(
        [bash, "--noprofile", "--norc", "-O", "extglob", "-n"], input=text, capture_output=True, env={}
    )
    if done.returncode and (
        said := re.search(r"line (\d+): (?!warning)(.*)", decode(done.stderr, "replace"))
    ):
        yield TaskProblem("error", script, int(said[1]), f"bash cannot parse this: {said[2][:200]}.")


def _links(task: Task) -> Iterator[TaskProblem]:
    """In each folder that a rollout uploads."""
    scripted = task.strategy is None or task.strategy.type in ("script", "reward-kit")
    bare = not (task.dockerfile or task.compose_file)
    for stage in task.resolved_steps:
        tests = stage.tests_dirs if scripted and not _has_own_image(stage) else ()
        filtered = [*tests, stage.solution_dir]
        for folder in filter(None, (*filtered, stage.workdir_dir, task.context_dir if bare else None)):
            for link in links_out(folder, task.ignores) if folder in filtered else links_out(folder):
                yield TaskProblem(
                    "error",
                    link,
                    None,
                    f"is a link out of {folder.name}/, and is not uploaded. Put a copy in its place.",
                )


def _leaks(task: Task) -> Iterator[TaskProblem]:
    solutions = {
        _read(stage.solution_dir / "solve.sh") for stage in task.resolved_steps if stage.solution_dir
    } - {b""}
    sizes = set(map(len, solutions))
    for file in _files(task.context_dir) if task.context_dir and solutions else ():
        if file.stat().st_size in sizes and _read(file) in solutions:
            yield TaskProblem(
                "warning", file, None, "is a copy of the solution, where the agent may read it. Remove it."
            )


def _second_manifest(task: Task) -> Iterator[TaskProblem]:
    other = task.path / "task.toml"
    if task.manifest != other and other.is_file() and (changed := differences(task, load_task(other))):
        yield TaskProblem(
            "warning",
            other,
            None,
            f"differs from task.md, which wins, in {', '.join(changed)}. Keep one of the two.",
        )


def _files(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if not path.is_symlink() and path.is_file())


def _read(file: Path) -> bytes:
    return file.read_bytes() if file.stat().st_size <= MAX_TEXT_BYTES else b""
