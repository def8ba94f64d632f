"""The commands `shell`, which opens a task's sandbox, and `build`, which makes its images ahead of time."""

import argparse
import asyncio
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from pytest_benchflow.agents.controls import upload_solution
from pytest_benchflow.agents.protocol import AgentContext
from pytest_benchflow.cli.attached import run_attached
from pytest_benchflow.cli.sandbox_option import add_sandbox_option, sandbox_options
from pytest_benchflow.core.config import RolloutConfig, RunSettings, SkillMode
from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.files import invalid_values
from pytest_benchflow.core.job import new_job_id
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.rewards.verifier.script import TESTS, VerifierFiles
from pytest_benchflow.rollout.attempt import CallerContext, provider_for
from pytest_benchflow.rollout.prebuild import prebuild
from pytest_benchflow.rollout.runtime import TaskRuntime
from pytest_benchflow.sandbox.sweep import SHELL_PREFIX, hold_job, remove_all
from pytest_benchflow.tasks.detect import find_tasks

_SANDBOX_SETTINGS = ("sandbox", "build", "platform", "context_root", "ca_bundle", "image_cache", "allow")


def add_sandbox_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that say where and how a task's sandbox is made."""

    def add(name: str, **how: Any) -> None:
        parser.add_argument(f"--{name}", f"--bench-{name}", default=None, **how)

    add("sandbox", help="the backend (default: docker)")
    add_sandbox_option(parser)
    add("build", action="store_true", help="build the Dockerfile even where the task names a prebuilt image")
    add("platform", help="such as linux/amd64")
    add("context-root", metavar="DIR", help="build from this folder")
    add("ca-bundle", metavar="FILE", help="certificates to trust")
    add("image-cache", metavar="DIR", help="load images from this folder, and save them to it")
    add("allow", action="append", metavar="WHAT", help="consent to what a task asks of the host")


def sandbox_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The values of those options, as a config's fields."""
    given = {name: value for name in _SANDBOX_SETTINGS if (value := getattr(arguments, name)) is not None}
    return {**given, "sandbox_options": sandbox_options(arguments)}


class _EchoOutput:
    """An `Observer` that copies a build's and a setup's output to the terminal."""

    def phase(self, name: str) -> None:
        pass

    def output(self, source: str, data: bytes) -> None:
        sys.stderr.buffer.write(data)
        sys.stderr.flush()


def shell(parser: argparse.ArgumentParser) -> Callable[[argparse.Namespace], int]:
    """Add the arguments of `shell` to `parser`, and return the function that runs it."""
    parser.add_argument("task", type=Path, help="the task's folder")
    parser.add_argument(
        "--command", "-c", help="run this in place of a shell, with our stdin, stdout and exit code"
    )
    add_sandbox_arguments(parser)

    def handle(arguments: argparse.Namespace) -> int:
        with scratch_folder() as jobs:
            settings = {"keep": arguments.command is None, **sandbox_settings(arguments)}
            config = RolloutConfig(task_path=arguments.task, jobs_dir=jobs, **settings)
            if config.keep and config.sandbox in ("daytona", "modal") and not shutil.which(config.sandbox):
                raise ConfigError(
                    f"A shell there needs the service's own `{config.sandbox}` command. Put it on PATH."
                )
            with suppress(asyncio.CancelledError):
                return asyncio.run(_shell(config, arguments.command))
        return 128 + signal.SIGTERM

    return handle


async def _shell(config: RolloutConfig, command: str | None) -> int:
    job_id = SHELL_PREFIX + new_job_id()
    this_task = asyncio.current_task()
    assert this_task
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, this_task.cancel)
    with hold_job(job_id):
        try:
            async with TaskRuntime(config, CallerContext(job_id, _EchoOutput())) as runtime:
                await _upload_tests_and_solution(runtime)
                if command is not None:
                    return await run_attached(runtime.sandbox, command)
                return await asyncio.to_thread(subprocess.call, await _command_to_enter(runtime))
        finally:
            await _remove_kept(config, job_id)


async def _upload_tests_and_solution(runtime: TaskRuntime) -> None:
    sandbox, step = runtime.sandbox, runtime.task.resolved_steps[0]
    await VerifierFiles.read(runtime.task, step).upload(sandbox, None)
    if step.tests_target != TESTS:
        await sandbox.exec(["ln", "-sfn", step.tests_target, TESTS], user="root")
    if step.solution_dir:
        await upload_solution(AgentContext(sandbox, step), step.solution_dir, ignore=runtime.task.ignores)


async def _command_to_enter(runtime: TaskRuntime) -> list[str]:
    """Say what to try in the sandbox, and return the command that opens a shell there."""
    sandbox, step = runtime.sandbox, runtime.task.resolved_steps[0]
    hints = [f"bash {step.tests_target}/test.sh; cat /logs/verifier/reward.*"]
    if step.solution_dir:
        hints.insert(0, shlex.join(["bash", f"{step.solution_target}/solve.sh"]))
    print(
        f"{runtime.task.name}: leaving the shell removes the sandbox. Try:",
        *hints,
        sep="\n  ",
        file=sys.stderr,
    )
    command = list(await sandbox.keep())
    # Docker refuses to make a terminal where the commands come from a pipe.
    if not sys.stdin.isatty():
        command = ["-i" if word == "-it" else word for word in command]
    return command


async def _remove_kept(config: RolloutConfig, job_id: str) -> None:
    with suppress(BenchError):
        provider = provider_for(config)
        await remove_all(provider, await provider.list(job_id))


def build(parser: argparse.ArgumentParser) -> Callable[[argparse.Namespace], int]:
    """Add the arguments of `build` to `parser`, and return the function that runs it."""
    parser.add_argument("tasks", nargs="+", type=Path, help="task folders, or folders of them")
    parser.add_argument("--agent", action="append", default=[], help="also install this agent's bundle")
    parser.add_argument("--agent-version", "--bench-agent-version", help="in place of the pinned one")
    parser.add_argument(
        "--skill-mode",
        "--bench-skill-mode",
        action="append",
        metavar="MODE",
        help="build for this skill mode, as `without` needs an image of its own (repeatable)",
    )
    parser.add_argument("-n", "--concurrency", type=int, default=4, help="tasks at once (default: 4)")
    add_sandbox_arguments(parser)

    def handle(arguments: argparse.Namespace) -> int:
        tasks = list(dict.fromkeys(task for root in arguments.tasks for task in _tasks_in(root)))
        with scratch_folder() as jobs:
            settings = {
                "jobs_dir": jobs,
                "agent_version": arguments.agent_version,
                **sandbox_settings(arguments),
            }
            modes = _skill_modes(arguments.skill_mode) if arguments.skill_mode else [None]
            configs = [
                RolloutConfig(task_path=task, skill_mode=mode, **settings) for task in tasks for mode in modes
            ]
            failed = asyncio.run(_build_all(configs, arguments.agent, max(1, arguments.concurrency)))
        print(f"{len(configs) - failed} built, {failed} failed")
        return 1 if failed else 0

    return handle


def _skill_modes(names: list[str]) -> list[SkillMode | None]:
    """The modes that `--skill-mode` gave, each once, in our spelling."""
    try:
        modes = [RunSettings.model_validate({"skill_mode": name}).skill_mode for name in names]
    except ValidationError as error:
        raise ConfigError(f"--skill-mode: {invalid_values(error)[0].message}") from None
    return list(dict.fromkeys(modes))


def _tasks_in(root: Path) -> list[Path]:
    if tasks := find_tasks(root):
        return tasks
    raise ConfigError(f"{root}: holds no task.toml or task.md folder. Check the path.")


async def _build_all(configs: list[RolloutConfig], agents: list[str], concurrency: int) -> int:
    """Build each config, print what came of it, and return how many failed."""
    slots = asyncio.Semaphore(concurrency)

    async def try_to_build(config: RolloutConfig) -> bool:
        label = str(config.task_path)
        if config.skill_mode:
            label += f" (skill mode {config.skill_mode})"
        async with slots:
            try:
                image = await prebuild(config, agents)
            except BenchError as error:
                print(f"FAILED {label}: {error}", flush=True)
                return False
        print(f"built  {label}: {image}", flush=True)
        return True

    succeeded = await asyncio.gather(*(try_to_build(config) for config in configs))
    return succeeded.count(False)
