"""From a task's environment to a running sandbox."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pytest_benchflow.core import layout, templates
from pytest_benchflow.core.backend import Feature, Image, ImageSpec, Mount, Network, SandboxSpec
from pytest_benchflow.core.consent import ONE_SECRET, grants
from pytest_benchflow.core.errors import ConfigError, TaskError, UnsupportedError
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.rollout.scope import Scope
from pytest_benchflow.rollout.setup import make_ready
from pytest_benchflow.sandbox.live import LiveSandbox, start_sandbox
from pytest_benchflow.tasks.model import Task
from pytest_benchflow.tasks.settings import Environment

_LIMITS: dict[str, Feature] = {"cpus": "cpus", "memory_mb": "memory", "storage_mb": "storage"}


@dataclass(frozen=True)
class Blueprint:
    """What a sandbox is made from: the task's environment, or a separate verifier's."""

    settings: Environment
    context_dir: Path | None
    dockerfile: Path | None
    compose_file: Path | None
    #: The policies of the phases that run in it, where they have their own.
    networks: tuple[Network, ...] = ()
    #: Build the Dockerfile even where there is a prebuilt image.
    must_build: bool = False

    @classmethod
    def of(cls, task: Task) -> Self:
        phases = [stage.agent.network for stage in task.resolved_steps]
        phases += [
            stage.verifier.network
            for stage in task.resolved_steps
            if stage.verifier.environment_mode == "shared"
        ]
        networks = dict.fromkeys(phase for phase in phases if phase and phase != task.environment.network)
        return cls(task.environment, task.context_dir, task.dockerfile, task.compose_file, tuple(networks))


def resolve_env(scope: Scope, env: Mapping[str, str], where: str) -> dict[str, str]:
    """Fill a table's templates. `where` is its name in the manifest, such as `verifier.env`."""
    return templates.resolve_env(env, scope.config.allow, scope.journal, f"{scope.task.manifest}: {where}")


def check_features(scope: Scope, blueprint: Blueprint) -> None:
    """Refuse what the backend cannot do, and note the task's limits that it will not enforce."""
    config, settings, backend = scope.config, blueprint.settings, scope.provider
    needs: dict[Feature, object] = {
        "prebuilt": _prebuilt(scope, blueprint),
        "compose": blueprint.compose_file,
        "platform": config.platform,
        "gpus": settings.gpus if config.gpus is None else config.gpus,
        "network-phases": blueprint.networks,
        "keep": config.keep,
        **{feature: getattr(config, name) for name, feature in _LIMITS.items()},
        **{each.mode: True for each in (settings.network, *blueprint.networks) if each.mode != "public"},
    }
    needed = [name for name, need in needs.items() if need]
    missing = [name for name in needed if name not in backend.capabilities.features]
    if missing:
        raise UnsupportedError(
            f"{scope.task.manifest}: the {backend.name} sandbox lacks what this rollout needs: "
            f"{', '.join(missing)}. Choose another --sandbox."
        )
    excluded = {lost: name for name in needed for lost in backend.capabilities.excludes.get(name, ())}
    for lost, cause in sorted(excluded.items()):
        if lost in needed:
            raise UnsupportedError(
                f"{scope.task.manifest}: the {backend.name} sandbox cannot give {lost} together with "
                f"{cause}. Choose another --sandbox."
            )
    for name, feature in _LIMITS.items():
        if getattr(settings, name) and (feature not in backend.capabilities.features or feature in excluded):
            scope.journal.note(f"The {backend.name} sandbox does not enforce the task's {feature} limit.")


def check_blueprint(scope: Scope, blueprint: Blueprint) -> None:
    """Refuse what the backend cannot do, and what the user has not consented to."""
    config = scope.config
    check_features(scope, blueprint)
    resolve_env(scope, blueprint.settings.env, "environment.env")
    if blueprint.compose_file and config.allow:
        # The backend reads a compose file's secrets itself, and has no way to say which it took.
        host = host_env()
        scope.journal.redactor.add_env(
            {name: host[name] for name in host if grants(config.allow, ONE_SECRET + name)}
        )


async def build_image(scope: Scope, blueprint: Blueprint) -> Image:
    config, prebuilt = scope.config, _prebuilt(scope, blueprint)
    if not (prebuilt or blueprint.dockerfile or blueprint.compose_file):
        raise TaskError(
            f"{scope.task.manifest}: the task has no image. Add environment/Dockerfile, or set docker_image."
        )
    if config.context_root and not config.context_root.is_dir():
        raise ConfigError(f"{config.context_root}: is not a folder. Check --bench-context-root.")
    # A verifier's own Dockerfile copies from its tests, wherever the environment's copies from.
    root = config.context_root if blueprint.context_dir == scope.task.context_dir else None
    spec = ImageSpec(
        name=scope.task.path.name,
        context=None if prebuilt else root or blueprint.context_dir,
        dockerfile=None if prebuilt else blueprint.dockerfile,
        prebuilt=prebuilt,
        compose=blueprint.compose_file,
        platform=config.platform,
        timeout_sec=config.scaled("build", blueprint.settings.build_timeout_sec),
    )
    with scope.journal.phase("build"), scope.journal.log(layout.BUILD_LOG, "build") as log:
        return await scope.provider.build(spec, log)


async def open_sandbox(
    scope: Scope,
    blueprint: Blueprint,
    image: Image,
    *,
    mounts: Sequence[Mount] = (),
    lifetime_sec: float | None = None,
) -> LiveSandbox:
    """A sandbox that is healthy and set up. The caller stops it."""
    config, settings, features = scope.config, blueprint.settings, scope.provider.capabilities.features
    limits = {
        name: getattr(config, name) or getattr(settings, name)
        for name, feature in _LIMITS.items()
        if feature in features
    }
    spec = SandboxSpec(
        name=scope.task.path.name,
        image=image,
        job_id=scope.job_id,
        lifetime_sec=lifetime_sec,
        gpus=settings.gpus if config.gpus is None else config.gpus,
        gpu_types=tuple(settings.gpu_types),
        network=settings.network,
        later_networks=blueprint.networks,
        env=resolve_env(scope, settings.env, "environment.env"),
        workdir=settings.workdir,
        mounts=tuple(mounts),
        compose=blueprint.compose_file,
        hidden=(scope.task.path, config.jobs_dir.absolute()),
        allow=frozenset(config.allow),
        keepable=config.keep,
        **limits,
    )
    with scope.journal.phase("sandbox"), scope.journal.log(layout.BUILD_LOG, "build") as log:
        sandbox = await start_sandbox(scope.provider, spec, log)
    try:
        with scope.journal.phase("setup"):
            if blueprint.context_dir and not blueprint.dockerfile and not blueprint.compose_file:
                await sandbox.upload(blueprint.context_dir, sandbox.workdir)
            await make_ready(scope, sandbox, settings)
    except BaseException:
        await sandbox.stop()
        raise
    return sandbox


def _prebuilt(scope: Scope, blueprint: Blueprint) -> str | None:
    wanted = (
        scope.config.build or blueprint.must_build or "prebuilt" not in scope.provider.capabilities.features
    )
    return None if wanted and blueprint.dockerfile else blueprint.settings.docker_image
