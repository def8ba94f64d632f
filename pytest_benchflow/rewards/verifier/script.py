"""Putting a task's tests into a sandbox, running them, and reading what they wrote."""

import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pytest_benchflow.core.backend import OutputSink
from pytest_benchflow.core.errors import TaskError, VerifierError
from pytest_benchflow.core.files import clean_script
from pytest_benchflow.core.result import Check
from pytest_benchflow.rewards.verifier.ctrf import MAX_REPORT_BYTES, parse_checks
from pytest_benchflow.rewards.verifier.reward_file import (
    LOGS,
    MAX_REWARD_BYTES,
    REWARD_JSON,
    REWARD_TEXT,
    RewardRules,
    parse_rewards,
)
from pytest_benchflow.sandbox.live import LiveSandbox
from pytest_benchflow.sandbox.records import SandboxFileError, TooLargeError
from pytest_benchflow.tasks.folder import links_out
from pytest_benchflow.tasks.model import ResolvedStep, Task

TESTS = "/tests"
OUTPUT_NAME = "test-stdout.txt"
REPORT = f"{LOGS}/ctrf.json"
MAX_SCRIPT_BYTES = 16 * 2**20
_STARTS_PYTEST = re.compile(rb"""["']pytest["' ]|-m pytest|pytest\.main""")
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
    #: Whether one of its Python files starts pytest.
    nested_pytest: bool
    #: The top-level modules that its files import.
    imports: frozenset[str]

    @classmethod
    def read(cls, task: Task, step: ResolvedStep) -> "VerifierFiles":
        """Read a step's shell scripts and Python files. This blocks."""
        raw = dict(_read_files(task, step, "*.sh"))
        scripts = {name: clean_script(data) for name, data in raw.items()}
        cleaned = frozenset(name for name in raw if raw[name] != scripts[name])
        imports = {name for script in scripts.values() for name in _imports(script)}
        nested_pytest = False
        for _, source in _read_files(task, step, "*.py"):
            imports.update(_imports(source))
            if _STARTS_PYTEST.search(source):
                nested_pytest = True
        return cls(task, step, scripts, cleaned, nested_pytest, frozenset(imports))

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
            await sandbox.upload(folder, target, owner=user, ignore=self.task.ignores)
        for name in self.cleaned | ({"test.sh"} & self.scripts.keys()):
            await sandbox.write_file(f"{target}/{name}", self.scripts[name], mode=0o755, owner=user)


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
    """How one run of the verifier's command ended."""

    exit_code: int


async def run_verifier(
    sandbox: LiveSandbox, command: str, cwd: str | None, launch: VerifierLaunch, log: OutputSink
) -> VerifierRun:
    """Run the verifier's command, usually `/tests/test.sh`.

    Its output goes to `log`. The command is shell text, so a script needs no shebang.
    """
    inside = f"{LOGS}/{OUTPUT_NAME}"
    if launch.logs_inside:
        command = f"exec >{shlex.quote(inside)} 2>&1\n{command}"
    done = await sandbox.exec(
        command, user=launch.user, cwd=cwd, env=launch.env, timeout_sec=launch.timeout_sec, on_output=log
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
    return VerifierRun(done.exit_code)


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
