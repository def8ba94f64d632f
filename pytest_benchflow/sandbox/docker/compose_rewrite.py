"""Rewriting a compose project for one sandbox, so that it shares nothing with other rollouts or the host."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_benchflow.core.errors import TaskError, UnsupportedError
from pytest_benchflow.core.names import short_hash
from pytest_benchflow.sandbox.docker.composefile import KEEP_ALIVE, LOG_FOLDERS, MAIN, is_inside
from pytest_benchflow.sandbox.docker.container import resource_limits
from pytest_benchflow.sandbox.docker.container_group import SHIM, ContainerGroup
from pytest_benchflow.sandbox.docker.engine import Json
from pytest_benchflow.sandbox.docker.gate import is_always_offline, is_gated
from pytest_benchflow.sandbox.docker.proxy_and_ca import proxy_env

#: Keys that are taken out of every service. Published ports would clash between rollouts, and nothing on
#: the host needs them.
_DROPPED_KEYS = ("ports", "build", "env_file", "label_file", "develop", "logging", "profiles")
#: For each limit under `deploy.resources.limits`, the service's own key for it.
_LIMIT_KEYS = {"cpus": "cpus", "memory": "mem_limit", "pids": "pids_limit"}


@dataclass
class ProjectResources:
    """What must be made for a rewritten project before it starts, and how its `main` is started."""

    #: What the project says of each network, by the name that it is to have.
    networks: dict[str, Json] = field(default_factory=dict)
    #: The volumes that stand in for the task's folders, and the folder to copy into each.
    folders: dict[str, Path | None] = field(default_factory=dict)
    #: Single files, as the service, the source and the target.
    files: list[tuple[str, Path, str]] = field(default_factory=list)
    #: Whether the shim is the first process of `main`, as in a sandbox of one container.
    shim_first: bool = False


class ProjectRewriter:
    """An editor that adapts a compose project, in place, to the sandbox of one `ContainerGroup`."""

    def __init__(self, group: ContainerGroup, project: Json, file: Path) -> None:
        self.resources = ProjectResources()
        self._group = group
        self._project = project
        self._file = file
        self._services: dict[str, Json] = project["services"]
        self._gated = is_gated(group.spec)
        self._offline = is_always_offline(group.spec)

    def rewrite(self, shim: Json, mounts: Sequence[Json], env: Mapping[str, str]) -> ProjectResources:
        """Rewrite the project, and return what must be made for it.

        Every service gets the `shim` mount, and `env` under its own variables. `mounts` starts with those of
        the sandbox's spec, which only `main` gets. Every service gets the rest.
        """
        self._project["name"] = f"benchflow-{self._group.id}"
        for key, volume in self._project.setdefault("volumes", {}).items():
            if not volume.get("external"):
                volume.update(name=self._scoped_name(key), labels=self._group.labels)
        self._share_logs()
        if "no_proxy" in env:
            env = {**env, **proxy_env(self._host_names())}
        common_mounts = mounts[len(self._group.spec.mounts) :]
        for name, service in self._services.items():
            self._rewrite_network(name, service)
            self._rewrite_limits(service)
            self._replace_binds(name, service)
            self._add_mounts(service, [shim, *mounts] if name == MAIN else [shim, *common_mounts])
            for key in _DROPPED_KEYS:
                service.pop(key, None)
            own_env = {
                key: value for key, value in service.get("environment", {}).items() if value is not None
            }
            service["environment"] = {**env, **own_env}
            service["labels"] = {**service.get("labels", {}), **self._group.labels}
            service["pull_policy"] = "never"
            service["logging"] = {"driver": "json-file", "options": {"max-size": "4m"}}
        for key, network in self._project.get("networks", {}).items():
            if network.get("external"):
                self._refuse_unless_public(f"network {key} is external")
            else:
                self.resources.networks[self._scoped_name(key)] = network
                self._project["networks"][key] = {"name": self._scoped_name(key), "external": True}
        self._rewrite_main(self._services[MAIN])
        return self.resources

    def _scoped_name(self, key: str) -> str:
        return f"{self._project['name']}_{key}"

    def _host_names(self) -> Iterator[str]:
        """Every name by which a service can be reached."""
        for name, service in self._services.items():
            yield from filter(None, (name, service.get("hostname"), service.get("container_name")))
            for joined in service.get("networks", {}).values():
                yield from (joined or {}).get("aliases", ())

    def _refuse_unless_public(self, reason: str) -> None:
        if self._gated or self._offline:
            raise UnsupportedError(
                f"{self._file}: {reason}, so its network cannot be limited. Remove that key."
            )

    def _rewrite_network(self, name: str, service: Json) -> None:
        """Make a service's network settings fit the sandbox's policy. A fixed name becomes an alias."""
        mode = service.get("network_mode")
        if mode in ("bridge", "default") and self._offline:
            service["network_mode"] = "none"
        elif mode and mode not in ("bridge", "default", "none") and not mode.startswith("service:"):
            self._refuse_unless_public(f"service {name} has network_mode: {mode}")
        if fixed_name := service.pop("container_name", None):
            for key, joined in service.get("networks", {}).items():
                settings = joined or {}
                service["networks"][key] = {**settings, "aliases": [*settings.get("aliases", ()), fixed_name]}
        if self._group.options.dns and service.get("networks"):
            service.setdefault("dns", [str(self._group.options.dns)])
        if self._gated:
            service["cap_drop"] = sorted({*service.get("cap_drop", ()), "NET_RAW"})
        # A restart would begin a new network namespace with no firewall, or a new `main` with no agent.
        if self._gated or name == MAIN:
            service["restart"] = "no"
            service.get("deploy", {}).pop("restart_policy", None)

    def _rewrite_limits(self, service: Json) -> None:
        """Move a service's `deploy` limits to its own keys, cap its CPUs and limit its processes."""
        for key, value in service.get("deploy", {}).get("resources", {}).pop("limits", {}).items():
            if key in _LIMIT_KEYS and float(value):
                service[_LIMIT_KEYS[key]] = value
        if float(service.get("cpus", 0)):
            service["cpus"] = self._group.clamp_cpus(float(service["cpus"]))
        if pids := resource_limits(self._group).get("PidsLimit"):
            service.setdefault("pids_limit", pids)

    def _share_logs(self) -> None:
        """A log folder that a sidecar mounts becomes a volume, which `main` has at the usual place."""
        sidecar_sources: set[str | None] = set()
        for name, service in self._services.items():
            if name != MAIN:
                sidecar_sources.update(mount.get("source") for mount in service.get("volumes", ()))
        main = self._services[MAIN]
        main["volumes"] = [each for each in main.get("volumes", ()) if each.get("source") not in LOG_FOLDERS]
        for source, target in LOG_FOLDERS.items():
            if source in sidecar_sources:
                main["volumes"].append({"type": "bind", "source": source, "target": target})

    def _replace_binds(self, name: str, service: Json) -> None:
        """Replace a service's binds of the task's own files, its secrets and its configs with copies.

        So the engine may be remote, and no rollout changes the task.
        """
        for kind, default_folder in (("secrets", "/run/secrets"), ("configs", "/")):
            for use in [*service.get(kind, ())]:
                if file := self._project[kind][use["source"]].get("file"):
                    service[kind].remove(use)
                    target = Path(default_folder, use.get("target") or use["source"])
                    self.resources.files.append((name, Path(file), str(target)))
        kept = []
        for mount in service.get("volumes", ()):
            source = mount.get("source", "")
            if mount["type"] != "bind" or not (source in LOG_FOLDERS or is_inside(source, self._file.parent)):
                kept.append(mount)
            elif Path(source).is_file():
                if service.get("read_only"):
                    raise TaskError(
                        f"{self._file}: read-only service {name} binds one file. Bind its folder."
                    )
                self.resources.files.append((name, Path(source), mount["target"]))
            else:
                volume = self._scoped_name(f"bind-{short_hash(source)}")
                self.resources.folders[volume] = Path(source) if Path(source).is_dir() else None
                kept.append(self._volume_entry(volume, mount["target"], mount.get("read_only", False)))
        service["volumes"] = kept

    def _add_mounts(self, service: Json, mounts: Sequence[Json]) -> None:
        service["volumes"] += [
            self._volume_entry(each["Source"], each["Target"], read_only=True) for each in mounts
        ]

    def _volume_entry(self, name: str, target: str, read_only: bool) -> Json:
        """Declare an existing volume in the project, and return a service's entry that mounts it."""
        self._project["volumes"][name] = {"name": name, "external": True}
        return {
            "type": "volume",
            "source": name,
            "target": target,
            "read_only": read_only,
            "volume": {"nocopy": True},
        }

    def _rewrite_main(self, main: Json) -> None:
        """Give `main` the sandbox's limits and variables, and the shim as its first process if it can be."""
        host_config = resource_limits(self._group)
        if "NanoCpus" in host_config:
            main["cpus"] = host_config["NanoCpus"] / 1e9
        if "Memory" in host_config:
            main["mem_limit"] = host_config["Memory"]
        if "StorageOpt" in host_config:
            main["storage_opt"] = host_config["StorageOpt"]
        if gpus := self._group.spec.gpus:
            reserved = (
                main.setdefault("deploy", {}).setdefault("resources", {}).setdefault("reservations", {})
            )
            reserved["devices"] = [{"count": gpus, "capabilities": ["gpu"]}]
        main.setdefault("ipc", "shareable")
        main["environment"] |= self._group.spec.env
        # Compose waits on `main` before we can attach to it, so a `main` that serves others must start alone.
        is_awaited = any(MAIN in each.get("depends_on", ()) for each in self._services.values())
        has_own_start = (
            main.get("command") != KEEP_ALIVE or main.get("entrypoint") is not None or "pid" in main
        )
        self.resources.shim_first = not (is_awaited or has_own_start or "healthcheck" in main)
        if self.resources.shim_first:
            main.update(
                entrypoint=[SHIM], command=["serve"], user="0:0", stdin_open=True, tty=False, init=False
            )
            main.update(healthcheck={"disable": True}, logging={"driver": "none"})
