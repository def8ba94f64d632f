"""Checking what a compose project wants of the host against what the user consented to.

Keys that are not known to be harmless count as privileges.
"""

from collections.abc import Collection, Iterator
from pathlib import Path

from pytest_benchflow.core.consent import HOST_PATHS, PRIVILEGED, require
from pytest_benchflow.core.errors import UnsupportedError
from pytest_benchflow.sandbox.docker.composefile import LOG_FOLDERS, is_inside
from pytest_benchflow.sandbox.docker.engine import Json

_HARMLESS_KEYS = """
    attach build cap_drop command configs container_name cpu_count cpu_percent cpu_period cpu_quota
    cpu_shares cpus depends_on deploy develop dns dns_opt dns_search domainname entrypoint env_file
    environment expose extra_hosts group_add healthcheck hostname image init label_file labels links logging
    mac_address mem_limit mem_reservation mem_swappiness memswap_limit networks pids_limit platform ports
    profiles pull_policy read_only restart scale secrets shm_size stdin_open stop_grace_period stop_signal
    sysctls tmpfs tty ulimits user volumes working_dir
"""
_NAMESPACE_KEYS = ("network_mode", "pid", "ipc", "uts", "cgroup")
_PRIVATE_NAMESPACE_MODES = ("none", "bridge", "default", "private", "shareable")
_BUILD_KEYS = ("context", "dockerfile", "dockerfile_inline", "args", "target", "network", "extra_hosts")
#: These change nothing in what is built.
_IGNORED_BUILD_KEYS = (
    "tags",
    "labels",
    "cache_from",
    "cache_to",
    "no_cache",
    "pull",
    "platforms",
    "shm_size",
)


def check_privileges(project: Json, file: Path, allow: Collection[str]) -> None:
    """Raise if the project needs a privilege or a host path that `allow` lacks, or is not supported."""
    for name, service in project["services"].items():
        where = f"{file}: service {name}"
        for privilege in _privileges(service):
            require(allow, PRIVILEGED, f"{where} asks for {privilege}")
        for path in _host_paths(service):
            if path not in LOG_FOLDERS and not is_inside(path, file.parent):
                require(allow, HOST_PATHS, f"{where} asks for the host's {path}")
        for key in service.get("build", {}):
            if key not in (*_BUILD_KEYS, *_IGNORED_BUILD_KEYS) and not key.startswith("x-"):
                raise UnsupportedError(f"{where}: build.{key} is not supported. Remove it, or name an image.")
    for name, network in project.get("networks", {}).items():
        is_bridge = network.get("driver", "bridge") == "bridge"
        default_ipam = network.get("ipam", {}).get("driver") in (None, "default")
        if not is_bridge or not default_ipam or network.get("external") or network.get("driver_opts"):
            require(allow, PRIVILEGED, f"{file}: network {name} is not a plain bridge of the task's own")
    for name, volume in project.get("volumes", {}).items():
        if volume.get("external") or volume.get("driver_opts") or volume.get("driver", "local") != "local":
            require(allow, HOST_PATHS, f"{file}: volume {name} is not a plain volume of the task's own")
    for kind in ("secrets", "configs"):
        for name, entry in project.get(kind, {}).items():
            if entry.get("environment") or entry.get("external"):
                raise UnsupportedError(
                    f"{file}: {kind}.{name} is not supported in this form. Give it a `file`."
                )
            if not is_inside(entry.get("file", "."), file.parent):
                require(allow, HOST_PATHS, f"{file}: {kind}.{name} asks for the host's {entry['file']}")


def _privileges(service: Json) -> Iterator[str]:
    """Each setting of a service that counts as a privilege, worded for a message."""
    harmless_keys = _HARMLESS_KEYS.split()
    for key, value in service.items():
        if key in _NAMESPACE_KEYS:
            is_harmless = value.startswith("service:") or value in _PRIVATE_NAMESPACE_MODES
        elif key == "security_opt":
            is_harmless = all(each.startswith("no-new-privileges") for each in value)
        elif key == "volumes_from":
            is_harmless = not any(each.startswith("container:") for each in value)
        elif key in ("post_start", "pre_stop"):
            is_harmless = not any(hook.get("privileged") for hook in value)
        else:
            is_harmless = key in harmless_keys or key.startswith("x-")
        if value and not is_harmless:
            yield f"{key}: {value}"
    if service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices"):
        yield "devices"
    if service.get("build", {}).get("network") not in (None, "default", "none"):
        yield f"build.network: {service['build']['network']}"


def _host_paths(service: Json) -> Iterator[str]:
    """The paths on the host that a service binds or builds from."""
    yield from (each["source"] for each in service.get("volumes", ()) if each["type"] == "bind")
    if build := service.get("build"):
        yield build["context"]
        yield str(Path(build["context"], build.get("dockerfile", "Dockerfile")))
