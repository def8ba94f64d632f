"""One example of a hosted environment, run by `vf-eval`, whose model calls go through our proxy."""

import asyncio
import json
import os
import signal
from contextlib import suppress
from pathlib import Path

from pytest_benchflow.core import layout
from pytest_benchflow.core.config import RolloutConfig
from pytest_benchflow.core.consent import HOST_SECRETS, ONE_SECRET
from pytest_benchflow.core.errors import BenchError, SetupError, VerifierError
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.core.journal import tail_of
from pytest_benchflow.core.redact import is_secret
from pytest_benchflow.core.result import Fault, RoleRecord, RolloutResult
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.models.providers.endpoints import resolve_endpoint
from pytest_benchflow.models.proxy.model_proxy import ModelProxy, Route
from pytest_benchflow.rollout.attempt import Attempt, CallerContext
from pytest_benchflow.rollout.retry import retrying
from pytest_benchflow.sources.hosted.episode import Episode, read_episode
from pytest_benchflow.sources.hosted.package import EnvironmentPackage, Installer
from pytest_benchflow.sources.hosted.plan import AGENT, example_of

#: For all of `vf-eval`. An environment's own limits come first.
LIMIT_SEC = 6 * 3600
#: How long `vf-eval` gets to remove its containers once it is told to stop.
GRACE_SEC = 30

_ROLE = "agent"
_TOKEN = "BENCHFLOW_PROXY_API_KEY"
_QUIET = {
    "PRIME_RUNS_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "NO_COLOR": "1",
}


async def run_hosted(
    package: EnvironmentPackage, config: RolloutConfig, caller: CallerContext | None = None
) -> RolloutResult:
    """A fault is not raised: it makes the result `errored` or `unscored`."""
    return await retrying(lambda: _HostedAttempt(config, caller).run(package), config.retry)


class _HostedAttempt(Attempt):
    async def run(self, package: EnvironmentPackage) -> RolloutResult:
        try:
            await self._phases(package)
        except Exception as error:
            self.fail(error)
        except BaseException:
            await self.abandon()
            raise
        return await self.finish()

    async def _phases(self, package: EnvironmentPackage) -> None:
        config, journal, result = self.config, self.journal, self.result
        with journal.phase("preflight"):
            self.claim_folder()
            hub_url = package.on_hub and package.on_hub.url
            result.source = {"env_uid": package.uid, "hub_url": hub_url, "example": example_of(config)}
            result.roles = [RoleRecord(name=_ROLE, agent=AGENT, model=config.model, effort=config.effort)]
            journal.note("Verifiers ran and graded this rollout, with none of our hardening.")
            endpoint = resolve_endpoint(config.model, dialect="chat", config=config)
            proxy = self._open_proxy(f"{result.task}__{config.model}__t{config.trial:02}")
            route = await proxy.route(endpoint, _ROLE)
        with journal.phase("build"), journal.log(layout.BUILD_LOG, "build") as log:
            installer = Installer(config.ca_bundle, log)
            venv = await installer.venv(package, config.ca_bundle)
            env = self._env(installer.env, [venv / "bin", (await installer.path_to_uv()).parent], route)
        with journal.phase("agent"), scratch_folder() as scratch:
            result.source["command"] = command = [
                str(venv / "bin/vf-eval"),
                *_arguments(package, config, route),
            ]
            try:
                await self._evaluate(command, env, scratch, proxy)
            finally:
                self._keep(scratch / "run")
        self._conclude(read_episode(journal.folder / AGENT / "traces.jsonl"), proxy, route)

    def _env(self, installing: dict[str, str], folders: list[Path], route: Route) -> dict[str, str]:
        """The environment is someone else's code, so it gets the host's secrets only with consent."""
        allow, everything = self.config.allow, {**host_env(), **installing}
        env = {
            name: value
            for name, value in everything.items()
            if name not in ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV")
            and (not is_secret(name, value) or HOST_SECRETS in allow or ONE_SECRET + name in allow)
        }
        self.journal.redactor.add_env(env)
        direct = ",".join(filter(None, ["127.0.0.1", env.get("no_proxy") or env.get("NO_PROXY")]))
        path = os.pathsep.join([*map(str, folders), env.get("PATH", os.defpath)])
        ours = {"PATH": path, "no_proxy": direct, "NO_PROXY": direct, _TOKEN: route.token}
        return {**env, **self.config.agent_env, **_QUIET, **ours}

    async def _evaluate(self, command: list[str], env: dict[str, str], cwd: Path, proxy: ModelProxy) -> None:
        output, limit = (
            cwd / "output.txt",
            self.config.scaled("agent", self.config.agent_timeout_sec or LIMIT_SEC),
        )
        with output.open("wb") as file:
            process = await asyncio.create_subprocess_exec(
                *command,
                cwd=cwd,
                env=env,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        waits = [asyncio.ensure_future(process.wait()), asyncio.ensure_future(proxy.halted())]
        try:
            done, _ = await asyncio.wait(waits, timeout=limit, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for wait in waits:
                wait.cancel()
            await _stop(process)
            with self.journal.log(layout.AGENT_LOG, None) as log:
                log(output.read_bytes())
        self.result.agent_exit_code = process.returncode
        if not done:
            raise VerifierError(f"vf-eval was stopped after {limit:g} s. Raise --bench-timeout-multiplier.")

    def _keep(self, run: Path) -> None:
        for file in run.rglob("*"):
            if file.is_file():
                target = self.journal.folder / AGENT / file.relative_to(run)
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(self.journal.redactor.data(file.read_bytes()))

    def _conclude(self, episode: Episode | None, proxy: ModelProxy, route: Route) -> None:
        result, journal = self.result, self.journal
        if episode:
            for event in episode.events():
                journal.event(event)
                result.n_prompts += event.type == "prompt"
            result.source |= {
                "errors": [each.model_dump(exclude_none=True) for each in episode.failures],
                "stop_conditions": [trace.stop_condition for trace in episode.traces],
                "metrics": [trace.metrics for trace in episode.traces],
            }
        # An environment may catch a provider's error, and score the silence.
        hidden = proxy.unrecovered(_ROLE)
        if hidden and not hidden.graded:
            raise hidden
        result.agent_fault = Fault.of(hidden) if hidden else None
        try:
            if episode is None:
                raise (VerifierError if route.answered() else SetupError)(
                    f"vf-eval recorded no rollout of example {example_of(self.config)}. "
                    "Check the environment's arguments, and that it has so many examples.\n"
                    + tail_of(journal.folder / layout.AGENT_LOG, 15)
                )
            self.score(*episode.rewards(bool(route.answered())))
        except BenchError:
            if hidden:
                raise VerifierError(f"The environment gave no reward after this: {hidden}") from None
            raise
        if sum(bool(trace.rewards) for trace in episode.traces) > 1:
            journal.note("The reward is the mean over the episode's scored traces.")


def _arguments(package: EnvironmentPackage, config: RolloutConfig, route: Route) -> list[str]:
    settings = {
        "env.agent.runtime.type": config.sandbox.partition(":")[2],
        **{k if k.startswith("env.") else f"env.taskset.{k}": v for k, v in config.agent_options.items()},
        **({"sampling.reasoning-effort": config.effort} if config.effort else {}),
        "model": route.model or config.model,
        "select.include.idx": example_of(config),
        "client.base-url": f"http://127.0.0.1:{route.port}/v1",
        "client.api-key-var": _TOKEN,
        "output-dir": ".",
        "run.dir": "run",
    }
    words = [
        [f"--{key}", value if isinstance(value, str) else json.dumps(value)]
        for key, value in settings.items()
    ]
    return [package.name, *(word for pair in words for word in pair), "--no-push", "--no-rich"]


async def _stop(process: asyncio.subprocess.Process) -> None:
    try:
        with suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), GRACE_SEC)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    await process.wait()
