"""Getting a started sandbox ready: log folders, health checks, setup commands and a step's files."""

import asyncio
import time

from pytest_benchflow.core import layout
from pytest_benchflow.core.errors import BenchError, SetupError
from pytest_benchflow.core.files import clean_script
from pytest_benchflow.core.templates import resolve_env
from pytest_benchflow.core.user_code import call_user_function, describe_exception
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.sandbox_user import give_workspace, unprivileged_user
from pytest_benchflow.sandbox.live import ExecResult, LiveSandbox
from pytest_benchflow.sandbox.task_files import upload_task_files
from pytest_benchflow.tasks.model import ResolvedStep
from pytest_benchflow.tasks.settings import Environment, Healthcheck, SetupCommand

LOG_FOLDERS = ("/logs/agent", "/logs/verifier", "/logs/artifacts")
#: How often a sandbox's clock is asked, a millisecond apart, whether it has ticked. A tick is at most 10 ms.
_CLOCK_POLLS = 30


async def set_up_sandbox(context: RolloutContext, sandbox: LiveSandbox, settings: Environment) -> None:
    """Make the log folders, wait for the environment's health check, and run its setup commands."""
    for folder in LOG_FOLDERS:
        await sandbox.make_dir(folder, mode=0o777)
    await _wait_until_healthy(context, sandbox, settings.healthcheck)
    for command in settings.setup_commands:
        await _run_setup_command(context, sandbox, command)


async def set_up_step(
    context: RolloutContext, sandbox: LiveSandbox, step: ResolvedStep, *, check_health: bool
) -> None:
    """Copy in a step's `workdir/`, run its `setup.sh`, and wait for its health check."""
    sandbox_user = unprivileged_user(context)
    if step.workdir_dir:
        user = context.config.sandbox_user or step.agent.user
        if sandbox_user and (await sandbox.resolve_user(step.agent.user)).uid == 0:
            user = step.agent.user  # The script is the task's, and may need to be root.
        await upload_task_files(sandbox, step.workdir_dir, sandbox.workdir, owner=user)
        script = step.workdir_dir / "setup.sh"
        if script.is_file():
            target = f"{sandbox.workdir.rstrip('/')}/setup.sh"
            await sandbox.write_file(target, clean_script(script.read_bytes()), mode=0o755, owner=user)
            await _run_setup_command(context, sandbox, SetupCommand(command="bash ./setup.sh", user=user))
    if sandbox_user and (step.workdir_dir or step.name != context.task.resolved_steps[0].name):
        # The script, or the verifier of the step before, has left files of its own.
        await give_workspace(context, sandbox, sandbox_user)
    if check_health:
        await _wait_until_healthy(context, sandbox, step.healthcheck)


async def wait_for_clock(context: RolloutContext, sandbox: LiveSandbox, step: ResolvedStep) -> None:
    """If set-up may have written files, wait until the sandbox's clock has passed their times.

    The agent's changes are told by their times, and the clock moves only every few milliseconds.
    """
    task, config = context.task, context.config
    uploads_environment = task.context_dir and not (task.dockerfile or task.compose_file)
    runs_commands = task.environment.setup_commands or task.environment.healthcheck or config.pre_agent_hooks
    if not (uploads_environment or runs_commands or step.name or unprivileged_user(context)):
        return
    # A file's time can be ahead of the clock, so the time to pass is that of one more change.
    marker = LOG_FOLDERS[0]
    await sandbox.make_dir(marker, mode=0o777)
    written_ns = max(
        (entry.ctime_ns for entry in (await sandbox.scan([marker], depth=0)).values()), default=0
    )
    for _ in range(_CLOCK_POLLS):
        if await sandbox.clock_ns() > written_ns:
            return
        await asyncio.sleep(0.001)


async def run_hooks(context: RolloutContext, sandbox: LiveSandbox) -> None:
    """Call the user's `pre_agent_hooks` with the sandbox."""
    for hook in context.config.pre_agent_hooks:
        try:
            await call_user_function(hook, sandbox)
        except BenchError:
            raise
        except Exception as error:
            name = getattr(hook, "__name__", hook)
            raise SetupError(f"The pre-agent hook {name} raised {describe_exception(error)}.") from error


async def _wait_until_healthy(
    context: RolloutContext, sandbox: LiveSandbox, check: Healthcheck | None
) -> None:
    if check is None:
        return
    grace_ends = time.monotonic() + context.config.scaled("setup", check.start_period_sec)
    failures = 0
    while True:
        in_grace = time.monotonic() < grace_ends
        result = await sandbox.exec(
            check.command, timeout_sec=context.config.scaled("setup", check.timeout_sec)
        )
        if result.exit_code == 0:
            return
        if not in_grace:
            failures += 1
        if failures >= max(1, check.retries):
            raise _setup_error(
                context, f"the health check `{check.command}`, tried {failures} times,", result
            )
        pause = check.start_interval_sec if in_grace else check.interval_sec
        await asyncio.sleep(context.config.scaled("setup", pause))


async def _run_setup_command(context: RolloutContext, sandbox: LiveSandbox, command: SetupCommand) -> None:
    where = f"{context.task.manifest}: setup_commands.env"
    place = sandbox if command.service == "main" else await sandbox.service(command.service)
    with context.journal.log(layout.SETUP_LOG, "setup") as log:
        result = await place.exec(
            command.command,
            user=command.user,
            cwd=command.cwd,
            env=resolve_env(command.env, context.config.allow, context.journal, where),
            timeout_sec=context.config.scaled("setup", command.timeout_sec),
            on_output=log,
        )
    if result.exit_code != 0:
        raise _setup_error(context, f"the setup command `{command.command}`", result)


def _setup_error(context: RolloutContext, what: str, result: ExecResult) -> SetupError:
    if result.timed_out:
        ending = "timed out. Raise its limit, or --bench-setup-timeout-multiplier."
    else:
        ending = f"exited with {result.exit_code}. Fix the command or the image."
    output = context.journal.redactor.text(result.stdout + result.stderr)[-2000:]
    return SetupError(f"{context.task.manifest}: {what} {ending}\n{output}".rstrip())
