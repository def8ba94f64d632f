"""Putting a task's tests into a sandbox, running them, and reading what they wrote."""

import asyncio
import posixpath
import re
import shlex
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path

from pytest_benchflow.core.backend import OutputSink
from pytest_benchflow.core.errors import TaskError, VerifierError
from pytest_benchflow.core.files import clean_script
from pytest_benchflow.core.result import Check
from pytest_benchflow.rewards.verifier.ctrf import MAX_REPORT_BYTES, parse_checks
from pytest_benchflow.rewards.verifier.moving import MovedLogs
from pytest_benchflow.rewards.verifier.reward_file import (
    LOGS,
    MAX_REWARD_BYTES,
    REWARD_JSON,
    REWARD_TEXT,
    RewardRules,
    parse_rewards,
)
from pytest_benchflow.rewards.verifier.sources import VerifierSources
from pytest_benchflow.rewards.verifier.tracing import CommandTrace, TracedCommand
from pytest_benchflow.sandbox.commands import Watch, Watched
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import Entry, SandboxFileError, TooLargeError
from pytest_benchflow.sandbox.task_files import upload_task_files
from pytest_benchflow.tasks.folder import links_out
from pytest_benchflow.tasks.model import ResolvedStep, Task

TESTS = "/tests"
OUTPUT_NAME = "test-stdout.txt"
REPORT = f"{LOGS}/ctrf.json"
MAX_SCRIPT_BYTES = 16 * 2**20
#: How long a process substitution, as in `exec > >(tee log)`, may go on after the verifier's end.
FLUSH_SEC = 1
_REWARD_NAMES = (posixpath.basename(REWARD_TEXT), posixpath.basename(REWARD_JSON))
_IMPORT = re.compile(rb"""(?:^|[;"'])[ \t]*(?:from +(\w+)[\w.]* +import\b|import +([\w., ]+))""", re.M)


@dataclass(frozen=True)
class VerifierFiles:
    """The files of one step's verifier on the host, and what reading them showed."""

    task: Task
    step: ResolvedStep
    #: Its shell scripts by relative path, with Unix line endings and no byte order mark.
    scripts: Mapping[str, bytes]
    #: The scripts whose files on the host differ from that.
    cleaned: frozenset[str]
    #: The top-level modules that its files import.
    imports: frozenset[str]
    #: Its Python files by relative path.
    python: Mapping[str, bytes] = field(repr=False)
    #: For an experiment: files to upload in place of those with the same relative paths.
    replaced: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    @classmethod
    def read(cls, task: Task, step: ResolvedStep) -> "VerifierFiles":
        """Read a step's shell scripts and Python files. This blocks."""
        raw = dict(_read_files(task, step, "*.sh"))
        scripts = {name: clean_script(data) for name, data in raw.items()}
        cleaned = frozenset(name for name in raw if raw[name] != scripts[name])
        imports = {name for script in scripts.values() for name in _imports(script)}
        python = dict(_read_files(task, step, "*.py"))
        for source in python.values():
            imports.update(_imports(source))
        return cls(task, step, scripts, cleaned, frozenset(imports), python)

    def sources(self, command: str) -> VerifierSources:
        """The text of what a command of this verifier may run."""
        return VerifierSources(command, self.scripts, self.python)

    @property
    def folders(self) -> list[str]:
        """Where the verifier's files and rewards are in the sandbox."""
        return [self.step.tests_target, LOGS]

    def check_links(self) -> None:
        """Refuse a link that leaves the tests now. The upload would, but only after the agent has run."""
        for folder in self.step.tests_dirs:
            for link in links_out(folder, self.task.ignores):
                raise TaskError(f"{link}: is a link out of {folder}. Put a copy in its place.")

    async def upload(self, sandbox: LiveSandbox, user: str | None) -> None:
        """Copy the files into a sandbox, with the cleaned scripts over their originals."""
        target = self.step.tests_target
        for folder in self.step.tests_dirs:
            await upload_task_files(sandbox, folder, target, owner=user, ignore=self.task.ignores)
        scripts = {name: self.scripts[name] for name in self.cleaned | ({"test.sh"} & self.scripts.keys())}
        for name, data in {**scripts, **self.replaced}.items():
            await sandbox.write_file(f"{target}/{name}", data, mode=0o755, owner=user)


def _imports(source: bytes) -> list[str]:
    """The top-level modules that a file imports. It is not parsed: the sandbox's Python may be newer."""
    names = []
    for from_package, module_list in _IMPORT.findall(source):
        names += re.findall(r"(?:^|,) *(\w+)", (from_package or module_list).decode())
    return names


def _read_files(task: Task, step: ResolvedStep, pattern: str) -> Iterator[tuple[str, bytes]]:
    for folder in step.tests_dirs:
        for path in sorted(folder.rglob(pattern)):
            try:
                if path.is_file() and not task.ignores(path) and path.stat().st_size <= MAX_SCRIPT_BYTES:
                    yield path.relative_to(folder).as_posix(), path.read_bytes()
            except OSError as cause:
                raise TaskError(
                    f"{path}: cannot be read ({cause.strerror}). Check its permissions."
                ) from None


@dataclass(frozen=True)
class VerifierLaunch:
    """The user, the variables and the time limit of the verifier's command."""

    user: str | None
    env: Mapping[str, str]
    timeout_sec: float
    #: The scripts read their own output, so it must be in the sandbox's log folder as they run.
    logs_inside: bool = False
    #: For an experiment: have the verifier write to a folder that graded code does not know of.
    move_rewards: bool = False
    #: For an experiment: record the commands that its scripts run.
    trace: bool = False


@dataclass(frozen=True)
class VerifierRun:
    """How one run of the verifier's command went, and what it left."""

    exit_code: int
    #: The text of what was run, and the folder that it started in.
    sources: VerifierSources
    cwd: str
    #: The id of the verifier's user.
    uid: int
    #: What the shim saw of its processes and of the reward files. None if the shim's supervisor was killed.
    watched: Watched | None
    #: By name, the reward files that were there at its end.
    reward_files: Mapping[str, Entry]
    #: The verifier's files that changed while it ran, by their paths in the tests' folder.
    changed_tests: Sequence[str]
    #: The commands of a traced run.
    trace: Sequence[TracedCommand] = ()


async def run_verifier(
    sandbox: LiveSandbox,
    command: str,
    cwd: str | None,
    launch: VerifierLaunch,
    log: OutputSink,
    files: VerifierFiles,
) -> VerifierRun:
    """Run the verifier's command, usually `/tests/test.sh`, and kill whatever outlives it.

    Its output goes to `log`. The command is shell text, so a script needs no shebang.
    """
    sources, tests = files.sources(command), files.step.tests_target
    if await asyncio.to_thread(lambda: sources.changes_user and not sources.may_log_as_another_user):
        await _close_logs_to_others(sandbox, launch.user)
    trace = CommandTrace(sandbox) if launch.trace else None
    env = launch.env
    if trace:
        command, env = await trace.start(command, env, sources)
    if launch.move_rewards:
        moved, env = MovedLogs(), {**sandbox.env, **env}
        async with moved.in_place(sandbox, tests, " ".join([command, *env.values()])):
            launch = replace(launch, env={name: moved.rewrite(value) for name, value in env.items()})
            run = await _run(sandbox, moved.rewrite(command), cwd, launch, log, sources, tests, moved.folder)
    else:
        run = await _run(sandbox, command, cwd, replace(launch, env=env), log, sources, tests, LOGS)
    return replace(run, trace=await trace.finish()) if trace else run


async def _close_logs_to_others(sandbox: LiveSandbox, user: str | None) -> None:
    """Let only the verifier's own user write in the log folder, or put another folder in its place."""
    await sandbox.make_dir(LOGS, mode=0o755, owner=sandbox.image.user if user is None else user)
    parent = posixpath.dirname(LOGS)
    entry = (await sandbox.scan([parent], depth=0))[parent]
    if entry.is_dir and entry.mode & stat.S_IWOTH:
        await sandbox.make_dir(parent, mode=stat.S_IMODE(entry.mode) | stat.S_ISVTX)


async def _run(
    sandbox: LiveSandbox,
    command: str,
    cwd: str | None,
    launch: VerifierLaunch,
    log: OutputSink,
    sources: VerifierSources,
    tests: str,
    logs: str,
) -> VerifierRun:
    """Run the command under the shim's watch. `tests` and `logs` are its two folders."""
    inside = f"{logs}/{OUTPUT_NAME}"
    if launch.logs_inside:
        command = f"exec >{shlex.quote(inside)} 2>&1\n{command}"
    # Scripts that are only in the image cannot be read here, and may need the time too.
    needs_grace = sources.substitutes_processes or not sources.shell
    watch = Watch(logs, _REWARD_NAMES, FLUSH_SEC if needs_grace else 0)
    before = await _scan(sandbox, [tests])
    done = await sandbox.exec_watched(
        command,
        watch,
        user=launch.user,
        cwd=cwd,
        env=launch.env,
        timeout_sec=launch.timeout_sec,
        on_output=log,
    )
    if launch.logs_inside:
        with suppress(SandboxFileError):
            log(await sandbox.read_file(inside, MAX_REPORT_BYTES) or b"")
    if done.timed_out:
        raise VerifierError(
            f"The verifier passed its limit of {launch.timeout_sec:g} s, so no reward counts. "
            "Raise verifier.timeout_sec, or pass --bench-verifier-timeout-multiplier.",
            kind="verifier-timeout",
        )
    paths = {name: f"{logs}/{name}" for name in _REWARD_NAMES}
    after, rewards = await asyncio.gather(_scan(sandbox, [tests]), _scan(sandbox, paths.values(), depth=0))
    return VerifierRun(
        done.exit_code,
        sources,
        posixpath.join(sandbox.workdir, cwd or ""),
        (await sandbox.resolve_user(launch.user)).uid,
        watch.found,
        {name: rewards[path] for name, path in paths.items() if path in rewards},
        [path.removeprefix(f"{tests}/") for path in _changed_files(before, after, sources)],
    )


async def _scan(sandbox: LiveSandbox, roots: Iterable[str], depth: int | None = None) -> dict[str, Entry]:
    """What is under these paths, but for Python's caches. Nothing where they cannot be scanned."""
    with suppress(SandboxFileError):
        return await sandbox.scan(roots, depth=depth, prune=("__pycache__", ".pytest_cache"))
    return {}


def _changed_files(
    before: Mapping[str, Entry], after: Mapping[str, Entry], sources: VerifierSources
) -> list[str]:
    """The files that were written or removed, and any new script."""
    # An mtime can be set back and a ctime cannot, but a ctime also changes with the mode or the owner.
    sets_modes = sources.mentions("chmod") or sources.mentions("chown")
    version = attrgetter("size", "mtime_ns" if sets_modes else "ctime_ns")
    changed = [path for path in after if path not in before and path.endswith((".py", ".sh"))]
    for path, old in before.items():
        new = after.get(path)
        if not old.is_dir and (new is None or version(old) != version(new)):
            changed.append(path)
    return sorted(changed)


async def read_rewards(sandbox: LiveSandbox, rules: RewardRules, exit_code: int) -> dict[str, float]:
    """Read the reward files that the verifier left. Its `exit_code` only goes into an error's message."""
    try:
        text_file = await _read_reward_file(sandbox, REWARD_TEXT)
        json_file = await _read_reward_file(sandbox, REWARD_JSON)
        return parse_rewards(text_file, json_file, rules)
    except VerifierError as error:
        raise VerifierError(f"{error} It exited with code {exit_code}.", kind=error.kind) from None


async def _read_reward_file(sandbox: LiveSandbox, path: str) -> bytes | None:
    try:
        return await sandbox.read_file(path, MAX_REWARD_BYTES)
    except TooLargeError:
        problem = f"is over the limit of {MAX_REWARD_BYTES / 2**20:g} MiB. Put details in another file"
    except SandboxFileError:
        problem = "is a link, a folder or a device. Have the verifier write a regular file"
    raise VerifierError(f"{path} {problem}.", kind="bad-reward")


def checks_in(saved_logs: Path) -> list[Check] | None:
    """The tests in the saved copy of the verifier's report, or None where there is no such report."""
    report = saved_logs / "ctrf.json"
    if not report.is_file() or report.stat().st_size > MAX_REPORT_BYTES:
        return None
    return parse_checks(report.read_bytes())
