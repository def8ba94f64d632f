"""Building from a task that was checked out under a strict umask, whose modes `COPY` would keep."""

import asyncio
import stat
from dataclasses import replace
from pathlib import Path

from pytest_benchflow.core.cache import cached_folder
from pytest_benchflow.core.errors import BuildError, TaskError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.rollout.context import RolloutContext
from pytest_benchflow.rollout.environment import EnvironmentSpec
from pytest_benchflow.sandbox.task_files import copy_task_files
from pytest_benchflow.tasks.digest import tree_digest


async def with_readable_files(context: RolloutContext, environment: EnvironmentSpec) -> EnvironmentSpec:
    """The environment on a readable copy of its folder, if that is closed to other users.

    A build that reaches above the folder cannot be moved, and is left as it is.
    """
    source, dockerfile, compose = environment.context_dir, environment.dockerfile, environment.compose_file
    if source is None or source.stat().st_mode & stat.S_IROTH:
        return environment
    if context.config.context_root or (compose and "../" in read_text(compose, TaskError)):
        return environment

    def in_copy(file: Path | None) -> Path | None:
        return copy / file.relative_to(source) if file else None

    key = (await asyncio.to_thread(tree_digest, source)).removeprefix("sha256:")
    try:
        copy = await cached_folder(
            "contexts", key, lambda draft: asyncio.to_thread(copy_task_files, source, draft)
        )
    except OSError as error:
        raise BuildError(f"{source}: cannot be copied ({error}). Check its files' permissions.") from None
    return replace(
        environment, context_dir=copy, dockerfile=in_copy(dockerfile), compose_file=in_copy(compose)
    )
