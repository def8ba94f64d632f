"""One example of a hosted environment, run by `vf-eval`, whose model calls go through our proxy.

For an environment of the API before 0.4, `legacy_runner.py` takes the place of `vf-eval`.
"""

import asyncio
import json
import os
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.consent import HOST_SECRETS, ONE_SECRET
from pytest_benchflow.core.errors import BenchError, ConfigError, SetupError, VerifierError
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.core.journal import Journal, tail_of
from pytest_benchflow.core.redact import is_secret
from pytest_benchflow.core.result import Fault, RoleRecord, RolloutResult
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.models.providers.endpoints import resolve_endpoint
from pytest_benchflow.models.proxy.model_proxy import ModelProxy, Route
from pytest_benchflow.rollout.attempt import Attempt, CallerContext, with_retries
from pytest_benchflow.sources.hosted.episode import HostedEpisode, read_episode
from pytest_benchflow.sources.hosted.package import EnvironmentInstaller, EnvironmentPackage, legacy_command
from pytest_benchflow.sources.hosted.plan import AGENT, VERSION_KEY, example_of

#: For all of `vf-eval`. An environment's own limits come first.
LIMIT_SEC = 6 * 3600
#: How long `vf-eval` gets to remove its containers once it is told to stop.
GRACE_SEC = 30

_ROLE = "agent"
_TOKEN = "BENCHFLOW_PROXY_API_KEY"
_QUIET = {
    "PRIME_RUNS_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "DO_NOT_TRACK": "1",
    "NO_COLOR": "1",
    "TQDM_DISABLE": "1",
}


async def run_hosted(
    package: EnvironmentPackage,
    config: RolloutConfig,
    caller: CallerContext | None = None,
    named_runtime: str | None = None,
) -> RolloutResult:
    """Run one example, with retries. A fault is not raised: it makes the result `errored` or `unscored`.

    `named_runtime` is the runtime that the user asked for by name, if any.
    """
    return await with_retries(partial(_run_attempt, package, config, caller, named_runtime), config.retry)


async def _run_attempt(
    package: EnvironmentPackage,
    config: RolloutConfig,
    caller: CallerContext | None,
    named_runtime: str | None,
) -> RolloutResult:
    """A hosted rollout's phases. `vf-eval` makes its own sandbox, and does its own grading."""
    async with Attempt(config, caller) as attempt:
        journal = attempt.journal
        with journal.phase("preflight"):
            attempt.claim_folder()
            hub_url = package.on_hub.url if package.on_hub else None
            source: dict[str, Any] = {
                "env_uid": package.uid,
                "hub_url": hub_url,
                "example": example_of(config),
            }
            role = RoleRecord(name=_ROLE, agent=AGENT, model=config.model, effort=config.effort)
            attempt.record(source=source, roles=[role])
            journal.note("Verifiers ran and graded this rollout, with none of our hardening.")
            endpoint = resolve_endpoint(config.model, dialect="chat", config=config)
            proxy = attempt.open_proxy(f"{attempt.result.task}__{config.model}__t{config.trial:02}")
            route = await proxy.route(endpoint, _ROLE)

        with journal.phase("build"), journal.log(layout.BUILD_LOG, "build") as log:
            installer = EnvironmentInstaller(config.ca_bundle, log)
            version = config.agent_options.get(VERSION_KEY)
            venv = await installer.venv(package, config.ca_bundle, None if version is None else str(version))
            attempt.record(source=attempt.result.source | {"verifiers_version": venv.verifiers_version})
            if venv.legacy:
                _check_legacy_settings(package, config, named_runtime)
                attempt.record(sandbox=f"{AGENT}:subprocess")
                journal.note(
                    f"The environment ran under Verifiers {venv.verifiers_version}, which has no sandbox. If "
                    f"it was written for another release, give --bench-source-env-arg {VERSION_KEY}=RELEASE."
                )
            program_folders = [venv.path / "bin", (await installer.path_to_uv()).parent]
            env = _variables(config, journal, installer.env, program_folders, route)

        with journal.phase("agent"):
            if venv.legacy:
                command = [*legacy_command(venv.path), *_legacy_arguments(package, config, route)]
                env.setdefault("PYTHONHASHSEED", "0")
            else:
                command = [str(venv.path / "bin/vf-eval"), *_arguments(package, config, route)]
            attempt.record(source=attempt.result.source | {"command": command})
            limit_sec = config.scaled("agent", config.agent_timeout_sec or LIMIT_SEC)
            exit_code, timed_out = await _run_vf_eval(command, env, limit_sec, journal, proxy)
            attempt.record(agent_exit_code=exit_code)
            if timed_out:
                raise VerifierError(
                    f"vf-eval was stopped after {limit_sec:g} s. Raise --bench-timeout-multiplier."
                )

        episode = read_episode(journal.folder / AGENT / "traces.jsonl")
        if episode:
            n_prompts = _write_events(episode, journal)
            attempt.record(n_prompts=n_prompts, source=attempt.result.source | _details_of(episode))
        # An environment may catch a provider's error, and score the silence.
        model_error = proxy.unrecovered_fault(_ROLE)
        if model_error and not model_error.graded:
            raise model_error
        if model_error and episode and venv.legacy:
            episode.accept_provider_errors()
        attempt.record(agent_fault=Fault.of(model_error) if model_error else None)
        attempt.score(*_rewards_of(episode, config, journal, route, model_error))
    return attempt.result


def _variables(
    config: RolloutConfig, journal: Journal, installer_env: dict[str, str], folders: list[Path], route: Route
) -> dict[str, str]:
    """The variables of `vf-eval`. It runs someone else's code, so it gets host secrets only with consent."""
    env = {}
    for name, value in {**host_env(), **installer_env}.items():
        allowed = (
            not is_secret(name, value) or HOST_SECRETS in config.allow or ONE_SECRET + name in config.allow
        )
        if allowed and name not in ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV"):
            env[name] = value
    journal.redactor.add_env(env)
    unproxied = env.get("no_proxy") or env.get("NO_PROXY")
    no_proxy = f"127.0.0.1,{unproxied}" if unproxied else "127.0.0.1"
    path = os.pathsep.join([*map(str, folders), env.get("PATH", os.defpath)])
    ours = {"PATH": path, "no_proxy": no_proxy, "NO_PROXY": no_proxy, _TOKEN: route.token}
    return {**env, **config.agent_env, **_QUIET, **ours}


async def _run_vf_eval(
    command: list[str], env: dict[str, str], limit_sec: float, journal: Journal, proxy: ModelProxy
) -> tuple[int | None, bool]:
    """Run `vf-eval` until it ends, times out or is halted by the proxy, and save what it wrote.

    Returns its exit code, and whether it timed out.
    """
    with scratch_folder() as scratch:
        output = scratch / "output.txt"
        with output.open("wb") as file:
            process = await asyncio.create_subprocess_exec(
                *command,
                cwd=scratch,
                env=env,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        waits = [asyncio.ensure_future(process.wait()), asyncio.ensure_future(proxy.wait_for_halt())]
        try:
            done, _ = await asyncio.wait(waits, timeout=limit_sec, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
            try:
                await _stop(process)
                with journal.log(layout.AGENT_LOG, None) as log:
                    log(output.read_bytes())
            finally:
                _save_files(scratch / "run", journal)
    return process.returncode, not done


def _save_files(run_dir: Path, journal: Journal) -> None:
    """Copy what `vf-eval` wrote into the rollout's folder, without secrets."""
    for file in run_dir.rglob("*"):
        if file.is_file():
            target = journal.folder / AGENT / file.relative_to(run_dir)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(journal.redactor.data(file.read_bytes()))


def _write_events(episode: HostedEpisode, journal: Journal) -> int:
    """Write the episode's conversation as the rollout's trajectory, and return the number of prompts."""
    events = list(episode.events())
    for event in events:
        journal.event(event)
    return sum(event.type == "prompt" for event in events)


def _details_of(episode: HostedEpisode) -> dict[str, Any]:
    """What the result's `source` keeps of an episode."""
    return {
        "errors": [each.model_dump(exclude_none=True) for each in episode.failures],
        "stop_conditions": [trace.stop_condition for trace in episode.traces],
        "metrics": [trace.metrics for trace in episode.traces],
    }


def _rewards_of(
    episode: HostedEpisode | None,
    config: RolloutConfig,
    journal: Journal,
    route: Route,
    agent_error: BenchError | None,
) -> tuple[float, dict[str, float]]:
    """The episode's reward and named rewards. Raises where it has none."""
    model_answered = route.answered() > 0
    try:
        if episode is None:
            error_type = VerifierError if model_answered else SetupError
            raise error_type(
                f"vf-eval recorded no rollout of example {example_of(config)}. "
                "Check the environment's arguments, and that it has so many examples.\n"
                + tail_of(journal.folder / layout.AGENT_LOG, 15)
            )
        rewards = episode.rewards(model_answered)
    except BenchError:
        if agent_error:
            raise VerifierError(f"The environment gave no reward after this: {agent_error}") from None
        raise
    if len([trace for trace in episode.traces if trace.rewards]) > 1:
        journal.note("The reward is the mean over the episode's scored traces.")
    for failure in episode.failures:
        journal.note(f"The environment gave its reward after this: {failure.type}: {failure.message[:300]}")
    return rewards


def _arguments(package: EnvironmentPackage, config: RolloutConfig, route: Route) -> list[str]:
    """The arguments that have `vf-eval` run one example, with its model behind our proxy."""
    settings: dict[str, Any] = {"env.agent.runtime.type": config.sandbox.partition(":")[2]}
    for key, value in _environment_settings(config).items():
        settings[key if key.startswith("env.") else f"env.taskset.{key}"] = value
    if config.effort:
        settings["sampling.reasoning-effort"] = config.effort
    settings |= {
        "model": route.model or config.model,
        "select.include.idx": example_of(config),
        "client.base-url": f"http://127.0.0.1:{route.port}/v1",
        "client.api-key-var": _TOKEN,
        "output-dir": ".",
        "run.dir": "run",
    }
    words = [package.name]
    for key, value in settings.items():
        words += [f"--{key}", value if isinstance(value, str) else json.dumps(value)]
    return [*words, "--no-push", "--no-rich"]


def _legacy_arguments(package: EnvironmentPackage, config: RolloutConfig, route: Route) -> list[str]:
    """The arguments that have `legacy_runner.py` run one example, with its model behind our proxy."""
    settings = {
        "name": package.name,
        "arguments": _environment_settings(config),
        "example": example_of(config),
        "model": route.model or config.model,
        "sampling": {"reasoning_effort": config.effort} if config.effort else {},
        "base_url": f"http://127.0.0.1:{route.port}/v1",
        "key_variable": _TOKEN,
    }
    return ["run", json.dumps(settings)]


def _environment_settings(config: RolloutConfig) -> dict[str, Any]:
    return {key: value for key, value in config.agent_options.items() if key != VERSION_KEY}


def _check_legacy_settings(package: EnvironmentPackage, config: RolloutConfig, runtime: str | None) -> None:
    """Raise `ConfigError` for a setting that only Verifiers 0.4 and later can honour."""
    about = f"{package.uid} is for Verifiers before 0.4"
    if runtime not in (None, "subprocess"):
        raise ConfigError(
            f"{about}, which has no {runtime} runtime. To run it on this machine, with no isolation, "
            "give --bench-source-env-runtime=subprocess."
        )
    for key in _environment_settings(config):
        if "." in key:
            raise ConfigError(
                f"--bench-source-env-arg: {about}, and {key} cannot be an argument of its load_environment. "
                "Give the argument's own name, with JSON for a nested value."
            )


async def _stop(process: asyncio.subprocess.Process) -> None:
    """Ask a process to end, and after `GRACE_SEC` kill its whole group."""
    try:
        with suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), GRACE_SEC)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    await process.wait()
