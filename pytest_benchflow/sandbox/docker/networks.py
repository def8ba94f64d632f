"""Networks for compose projects. An engine's own pool ends after about thirty, so we cut small ones."""

import asyncio
import random
import time
from ipaddress import IPv4Network, ip_network

from pytest_benchflow.core.backend import OutputSink
from pytest_benchflow.core.errors import SandboxError
from pytest_benchflow.sandbox.docker.container_group import ContainerGroup
from pytest_benchflow.sandbox.docker.engine import EngineError, Json, uncancellable
from pytest_benchflow.sandbox.docker.firewall import Subnet

PREFIX_LENGTH = 26
WAIT_SEC = 3600
_IPAM_KEYS = {
    "subnet": "Subnet",
    "gateway": "Gateway",
    "ip_range": "IPRange",
    "aux_addresses": "AuxiliaryAddresses",
}


async def create_network(
    site: ContainerGroup, name: str, wanted: Json, *, offline: bool, log: OutputSink
) -> None:
    """Make the network that a project's `wanted` describes. One with a fixed subnet waits for its turn."""
    fixed = [
        {_IPAM_KEYS[key]: value for key, value in each.items() if key in _IPAM_KEYS}
        for each in wanted.get("ipam", {}).get("config", ())
    ]
    # Without an address of its own on the bridge, the host is out of reach too.
    closed = (
        {"com.docker.network.bridge.inhibit_ipv4": "true"} if offline and not site.engine.is_podman else {}
    )
    body = {
        "Name": name,
        "Driver": wanted.get("driver", "bridge"),
        "Labels": site.labels,
        "Internal": offline or wanted.get("internal", False),
        "EnableIPv6": wanted.get("enable_ipv6", False),
        "Options": wanted.get("driver_opts", {}) | closed,
    }
    deadline, refusals, waiting = time.monotonic() + WAIT_SEC, 0, False
    while time.monotonic() < deadline:
        taken = await _taken(site)
        ranges = fixed or _free(site.options.subnet_pool, taken)
        subnets = [ip_network(each["Subnet"], strict=False) for each in ranges if "Subnet" in each]
        if not ranges or any(own.overlaps(other) for own in subnets for other in taken):
            if not waiting:
                log(f"Waiting for addresses in {(subnets or [site.options.subnet_pool])[0]}.\n".encode())
            waiting = True
            await asyncio.sleep(1)
            continue
        try:
            await uncancellable(
                site.engine.call("POST", "/networks/create", {**body, "IPAM": {"Config": ranges}})
            )
            return
        except EngineError:
            # Another rollout may have taken the same addresses first.
            if (refusals := refusals + 1) > 5:
                raise
            await asyncio.sleep(random.uniform(0, 0.3 * refusals))
    raise SandboxError(
        f"No addresses came free for the network {name} in {WAIT_SEC} s. Run `pytest-benchflow clean`, "
        "run fewer of these tasks at once, or widen --bench-sandbox-option subnet-pool=CIDR."
    )


async def _taken(site: ContainerGroup) -> list[Subnet]:
    networks = await site.engine.call("GET", "/networks")
    ranges = [each for network in networks for each in (network.get("IPAM") or {}).get("Config") or ()]
    return [ip_network(each["Subnet"], strict=False) for each in ranges if each.get("Subnet")]


def _free(pool: IPv4Network, taken: list[Subnet]) -> list[Json]:
    length = max(PREFIX_LENGTH, pool.prefixlen)
    size = 2 ** (32 - length)
    count = pool.num_addresses // size
    # A generator of its own, since a suite's plugins may seed the shared one alike in every worker.
    for index in random.Random().sample(range(count), min(count, 256)):
        subnet = IPv4Network((int(pool.network_address) + index * size, length))
        if not any(subnet.overlaps(other) for other in taken):
            return [{"Subnet": str(subnet), "Gateway": str(subnet[1])}]
    return []
