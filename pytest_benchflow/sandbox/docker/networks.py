"""Making the networks of compose projects.

An engine's own pool of addresses ends after about thirty networks, so we cut small subnets from ours.
"""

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
_MAX_REFUSALS = 5
#: How many subnets of the pool are tried in one search for a free one.
_MAX_CANDIDATES = 256
_IPAM_KEYS = {
    "subnet": "Subnet",
    "gateway": "Gateway",
    "ip_range": "IPRange",
    "aux_addresses": "AuxiliaryAddresses",
}


async def create_network(
    group: ContainerGroup, name: str, wanted: Json, *, offline: bool, log: OutputSink
) -> None:
    """Make the network that a project's `wanted` describes. One with a fixed subnet waits for its turn."""
    fixed_ranges = [
        {_IPAM_KEYS[key]: value for key, value in each.items() if key in _IPAM_KEYS}
        for each in wanted.get("ipam", {}).get("config", ())
    ]
    driver_options = dict(wanted.get("driver_opts", {}))
    if offline and not group.engine.is_podman:
        # Without an address of its own on the bridge, the host is out of reach too.
        driver_options["com.docker.network.bridge.inhibit_ipv4"] = "true"
    body = {
        "Name": name,
        "Driver": wanted.get("driver", "bridge"),
        "Labels": group.labels,
        "Internal": offline or wanted.get("internal", False),
        "EnableIPv6": wanted.get("enable_ipv6", False),
        "Options": driver_options,
    }
    deadline = time.monotonic() + WAIT_SEC
    refusals = 0
    waiting = False
    while time.monotonic() < deadline:
        taken = await _subnets_in_use(group)
        ranges = fixed_ranges or _pick_free_range(group.options.subnet_pool, taken)
        subnets = [ip_network(each["Subnet"], strict=False) for each in ranges if "Subnet" in each]
        if not ranges or any(own.overlaps(other) for own in subnets for other in taken):
            if not waiting:
                awaited = subnets[0] if subnets else group.options.subnet_pool
                log(f"Waiting for addresses in {awaited}.\n".encode())
            waiting = True
            await asyncio.sleep(1)
            continue
        try:
            await uncancellable(
                group.engine.call("POST", "/networks/create", {**body, "IPAM": {"Config": ranges}})
            )
            return
        except EngineError:
            # Another rollout may have taken the same addresses first.
            refusals += 1
            if refusals > _MAX_REFUSALS:
                raise
            await asyncio.sleep(random.uniform(0, 0.3 * refusals))
    raise SandboxError(
        f"No addresses came free for the network {name} in {WAIT_SEC} s. Run `pytest-benchflow clean`, "
        "run fewer of these tasks at once, or widen --bench-sandbox-option subnet-pool=CIDR."
    )


async def _subnets_in_use(group: ContainerGroup) -> list[Subnet]:
    subnets = []
    for network in await group.engine.call("GET", "/networks"):
        ranges = (network.get("IPAM") or {}).get("Config") or ()
        subnets += [ip_network(each["Subnet"], strict=False) for each in ranges if each.get("Subnet")]
    return subnets


def _pick_free_range(pool: IPv4Network, taken: list[Subnet]) -> list[Json]:
    """The IPAM configuration of a random free subnet of `pool`. It is empty if none was found."""
    length = max(PREFIX_LENGTH, pool.prefixlen)
    size = 2 ** (32 - length)
    count = pool.num_addresses // size
    # A generator of its own, since a suite's plugins may seed the shared one alike in every worker.
    for index in random.Random().sample(range(count), min(count, _MAX_CANDIDATES)):
        subnet = IPv4Network((int(pool.network_address) + index * size, length))
        if not any(subnet.overlaps(other) for other in taken):
            return [{"Subnet": str(subnet), "Gateway": str(subnet[1])}]
    return []
