"""The options, credentials and network lists of the hosted backends."""

import os
from ipaddress import ip_network

from pydantic import Field

from pytest_benchflow.core.backend import Network
from pytest_benchflow.core.config import Count
from pytest_benchflow.core.errors import ConfigError
from pytest_benchflow.core.hostenv import host_env
from pytest_benchflow.sandbox.docker.options import BackendOptions

DAY_SEC = 86400


class CloudOptions(BackendOptions):
    """The `--bench-sandbox-option` keys of the hosted backends."""

    region: str | None = None
    #: For a sandbox whose task sets no limit, and for one that may be kept.
    lifetime_sec: float = Field(DAY_SEC, ge=1, le=30 * DAY_SEC)
    #: How long a sandbox may wait for its turn.
    capacity_sec: float = Field(1800, gt=0, le=DAY_SEC)
    #: For tasks that need Docker itself: the machine's image, and what it has on top of the task's limits.
    engine_image: str = "docker:28.3.3-dind"
    engine_cpus: Count = 2
    engine_memory_mb: Count = 4096
    engine_storage_mb: Count = 20480


def service_env(*exported: str) -> dict[str, str]:
    """The host's variables that are not blank, with those from `.env`.

    The SDK reads the variables in `exported` by itself, so it is an error to set one only in `.env`.
    """
    env = {name: value.strip() for name, value in host_env().items() if value.strip()}
    for name in exported:
        if name in env and name not in os.environ:
            raise ConfigError(f"{name} is set in .env, where the service's SDK does not look. Export it.")
    return env


def split_hosts(network: Network) -> tuple[list[str], list[str]]:
    """The names and the address ranges that an allowlist lets through."""
    names, ranges = [], []
    for host in network.hosts if network.mode == "allowlist" else ():
        try:
            ranges.append(str(ip_network(host.strip("[]"), strict=False)))
        except ValueError:
            names.append(host.lower().removesuffix("."))
    return names, ranges
