"""The images of a compose project, keyed by content like any other."""

from dataclasses import replace
from pathlib import Path

from pytest_benchflow.core.backend import Image, ImageSpec, OutputSink
from pytest_benchflow.core.errors import BuildError, ConfigError, TaskError
from pytest_benchflow.core.files import read_text
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.core.redact import is_secret
from pytest_benchflow.core.scratch import scratch_folder
from pytest_benchflow.sandbox.docker.composefile import MAIN, MAIN_IMAGE, read_project
from pytest_benchflow.sandbox.docker.engine import Json
from pytest_benchflow.sandbox.docker.images import ImageStore
from pytest_benchflow.sandbox.docker.privileges import check_privileges


async def build_project_images(images: ImageStore, spec: ImageSpec, log: OutputSink) -> Image:
    """Build or pull the images of a compose project, and return that of `main`."""
    assert spec.compose
    task_image = await images.get(spec, log) if spec.prebuilt or spec.dockerfile else None
    images.compose_specs[spec.compose] = spec
    try:
        public_env = {name: value for name, value in host_env().items() if not is_secret(name, value)}
        project = await read_project(spec.compose, {}, (), public_env)
        services = {
            name: {key: service[key] for key in ("image", "build", "platform") if key in service}
            for name, service in project["services"].items()
        }
        check_privileges({"services": services}, spec.compose, ())
        by_service = await make_service_images(images, {"services": services}, spec, task_image, log)
        return task_image or by_service[MAIN]
    except (ConfigError, TaskError, BuildError) as error:
        # What failed may need a variable or a consent that only the sandbox has, so it is tried again then.
        if task_image is None or (
            isinstance(error, BuildError) and "$" not in read_text(spec.compose, TaskError)
        ):
            raise
        return task_image


async def make_service_images(
    images: ImageStore, project: Json, task: ImageSpec, task_image: Image | None, log: OutputSink
) -> dict[str, Image]:
    """The image of each service, built or pulled if need be.

    `task_image` is the one from the task's own Dockerfile or prebuilt image, if it has either.
    """
    assert task.compose
    by_service: dict[str, Image] = {}
    by_image_name: dict[str, Image] = {MAIN_IMAGE: task_image} if task_image else {}
    task_build = {"context": str(task.compose.absolute().parent), "dockerfile": "Dockerfile"}
    default_build = task_build if task.dockerfile else None
    # Builds come first, since one service may name the image that another builds.
    for name, service in sorted(project["services"].items(), key=lambda item: not item[1].get("build")):
        spec = ImageSpec(
            f"{task.name}/{name}",
            platform=service.get("platform") or task.platform,
            timeout_sec=task.timeout_sec,
        )
        # A `main` with no `build` of its own is built from the task's Dockerfile, even if it has an `image`.
        if name == MAIN and task_image and service.get("build", default_build) == task_build:
            by_service[name] = task_image
        elif service.get("build"):
            by_service[name] = await _build(images, spec, service["build"], log)
        elif service["image"] in by_image_name:
            by_service[name] = by_image_name[service["image"]]
        elif service["image"] == MAIN_IMAGE:
            raise TaskError(
                f"{task.compose}: service {name} has no image. Add a Dockerfile, or give it `image`."
            )
        else:
            by_service[name] = await images.get(replace(spec, prebuilt=service["image"]), log)
        by_image_name.setdefault(service.get("image", ""), by_service[name])
    return by_service


async def _build(images: ImageStore, spec: ImageSpec, build: Json, log: OutputSink) -> Image:
    flags = [f"--{key}={build[key]}" for key in ("target", "network") if build.get(key)]
    flags += [f"--add-host={entry.replace('=', ':', 1)}" for entry in build.get("extra_hosts", ())]
    flags += [f"--build-arg={k}={v}" for k, v in sorted(build.get("args", {}).items()) if v is not None]
    context = Path(build["context"])
    with scratch_folder() as folder:
        dockerfile = context / build.get("dockerfile", "Dockerfile")
        if inline := build.get("dockerfile_inline"):
            dockerfile = folder / "Dockerfile"
            dockerfile.write_text(inline, "utf-8")
        return await images.get(replace(spec, context=context, dockerfile=dockerfile), log, flags)
