"""`pytest-benchflow clean`: remove what earlier runs left behind."""

import argparse
import asyncio
import sys
from pathlib import Path

from pytest_benchflow.cli import Handler
from pytest_benchflow.cli.sandbox_option import add_sandbox_option, sandbox_options
from pytest_benchflow.core import layout
from pytest_benchflow.core.backend import Leftover, ProviderSettings, SandboxProvider
from pytest_benchflow.core.cache import locked
from pytest_benchflow.core.errors import BenchError, ConfigError
from pytest_benchflow.core.job import JobRecord
from pytest_benchflow.core.scratch import sweep_scratch
from pytest_benchflow.rewards.downloads import store
from pytest_benchflow.rollout.mutants.shared_folder import sweep_recordings
from pytest_benchflow.sandbox.registry import BACKENDS, get_provider
from pytest_benchflow.sandbox.sweep import (
    BUILD_PREFIX,
    HoldsCache,
    JobState,
    any_alive,
    list_with_job_states,
    remove_all,
)


def clean(parser: argparse.ArgumentParser) -> Handler:
    """`clean`: remove the sandboxes, scratch folders and, if asked, images that finished jobs left."""
    add = parser.add_argument
    add(
        "--sandbox", action="append", metavar="NAME", help="a backend to clean (default: each that is set up)"
    )
    add_sandbox_option(parser)
    add("--list", "--dry-run", action="store_true", help="show what would go, and remove nothing")
    add("--kept", action="store_true", help="also remove the sandboxes that --bench-keep left up")
    add(
        "--job",
        action="append",
        default=[],
        help="only this job (its name, folder or label), wherever it ran",
    )
    add("--images", action="store_true", help="also remove the images that we built, and agents' bundles")
    add("--verifier-cache", action="store_true", help="also remove what --bench-verifier-cache has kept")
    return lambda arguments: asyncio.run(_clean(arguments))


async def _clean(arguments: argparse.Namespace) -> int:
    if arguments.sandbox_option and not arguments.sandbox:
        raise ConfigError("--sandbox-option belongs to one backend. Name it with --sandbox.")
    settings = ProviderSettings(sandbox_options(arguments))
    arguments.job = [_job_label(each) for each in arguments.job]
    failed = False
    for name in arguments.sandbox or BACKENDS.names():
        try:
            provider = get_provider(name, settings)
            await provider.check()
        except BenchError as error:
            if arguments.sandbox:
                raise
            print(f"{name}: skipped. {_first_sentence(str(error))}")
            continue
        try:
            if not await _clean_backend(provider, arguments):
                failed = True
        except BenchError as error:
            print(f"{name}: {error}", file=sys.stderr)
            failed = True
    if not arguments.job and not arguments.sandbox:
        for folder in (*sweep_scratch(dry_run=arguments.list), *sweep_recordings(dry_run=arguments.list)):
            print(f"host: {'would remove' if arguments.list else 'removed'} folder {folder}")
    if arguments.verifier_cache:
        await _clean_verifier_cache(dry_run=arguments.list)
    return 1 if failed else 0


async def _clean_verifier_cache(*, dry_run: bool) -> None:
    """Empty the cache of verifiers' downloads. A running job only has to download again."""
    async with locked(store.LOCK):
        size = store.stored_bytes()
        if not dry_run:
            store.remove_everything()
    print(f"host: {'would remove' if dry_run else 'removed'} {size / 1e6:,.1f} MB of verifiers' downloads")


def _first_sentence(text: str) -> str:
    """The start of a text, to keep a line short. Nothing depends on the words, which may be any package's."""
    return text.partition(". ")[0].rstrip(".") + "."


def _job_label(job: str) -> str:
    """The label on the sandboxes of a job's latest run. Text that names no job's folder is itself a label."""
    for folder in (Path(job), Path("jobs", job)):
        if (folder / layout.JOB).is_file():
            return JobRecord.read(folder).run_id or job
    return job


def _reason_to_keep(leftover: Leftover, state: JobState, arguments: argparse.Namespace) -> str | None:
    """Why a leftover must not be removed, in words for the user, or None if it may be."""
    if leftover.kept:
        if state == "elsewhere":
            return None if arguments.kept and arguments.job else "kept; --kept with --job removes it"
        return None if arguments.kept else "kept; --kept removes it"
    if state == "alive":
        return "its job is running"
    if state == "elsewhere" and not arguments.job:
        return "another machine's or user's job; --job removes it"
    return None


async def _clean_backend(provider: SandboxProvider, arguments: argparse.Namespace) -> bool:
    """Remove one backend's leftovers, and print what became of each. Returns False if a removal failed."""
    found = await list_with_job_states(provider)
    # Each leftover that the arguments select, with the reason to keep it or None.
    reasons: dict[Leftover, str | None] = {}
    for leftover, state in found:
        of_dead_build = state == "dead" and leftover.job_id.startswith(BUILD_PREFIX)
        if not arguments.job or leftover.job_id in arguments.job or of_dead_build:
            reasons[leftover] = _reason_to_keep(leftover, state, arguments)
    if arguments.images and isinstance(provider, HoldsCache):
        any_stays = any(leftover not in reasons or reasons[leftover] for leftover, _ in found)
        # A running job that has no sandbox at this moment may be about to start one.
        in_use = any_stays or any_alive()
        reason = "a running job or a spared sandbox may need it" if in_use else None
        reasons |= dict.fromkeys(await provider.list_cached(), reason)
    unwanted = [leftover for leftover, reason in reasons.items() if not reason]
    failures = {} if arguments.list else await remove_all(provider, unwanted)
    for leftover, reason in reasons.items():
        thing = f"{leftover.kind} {leftover.id}"
        if leftover.job_id:
            thing += f" of job {leftover.job_id}"
        if leftover in failures:
            print(f"{provider.name}: could not remove {thing}. {failures[leftover]}", file=sys.stderr)
        elif reason:
            print(f"{provider.name}: spared {thing} ({reason})")
        else:
            print(f"{provider.name}: {'would remove' if arguments.list else 'removed'} {thing}")
    if not reasons:
        scope = " with that job's label" if arguments.job else ""
        print(f"{provider.name}: nothing to remove{scope}")
    return not failures
